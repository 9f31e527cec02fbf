"""The LLM class."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, overload

from fata._abi import ModelOptions
from fata._arguments import c_string, is_list, plain, read_bool, read_count, wrong_type
from fata._export.export import can_export
from fata._library import FataError, FileError, InvalidError, UnsupportedError, interruptible
from fata._llm.batch import Batch, Encoder
from fata._llm.engine import Engine
from fata._llm.job import Job
from fata._llm.options import ChatOptions, Options, Settings, given_options
from fata._llm.reply import Reply
from fata._llm.start import Start, start_chat, start_text
from fata._llm.tokenizer import LoadedTokenizer, Messages, Tokenizer, read_ids
from fata._llm.worker import Worker

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fata._llm.loaded.model import LoadedModel


Prompt = str | Sequence[int]


class Module(Protocol):
    """A loaded transformers model."""

    @property
    def named_parameters(self) -> Any: ...


class LLM:
    """A language model on one device, which batches the calls of all threads together.

    model: A folder, a GGUF file, a Hugging Face id, `random:SHAPE`, or a loaded transformers model
        or PeftModel. Each call uses the parameters that a loaded model has at that time, in place.
        One of a family that Fata lacks, or with hooks or changed code, is exported (`fata.export`).
    tokenizer: A folder, an id or a loaded tokenizer. The default is the model's.
    device: "auto", "cpu", "cuda" or "cuda:N".
    threads: The number of CPU threads.
    kv_tokens: How many tokens the KV cache holds, for all prompts together.
    max_context: The most tokens of a prompt and its reply together.
    max_batch: The most prompts that run side by side. The default is up to 256.
    prefix_cache: Whether a prompt reuses the KV cache of an earlier one with the same beginning.
        It is on by default. With a loaded model, each call then reads all weights, and drops the
        cache if they have changed.
    weights: The weight format: "auto", "stored", "packed", "fp8", "int8", "int4", or a type of GGUF
        such as "q8_0".
    activations: "auto", "exact" or "rounded": whether the CPU rounds what it multiplies weights by.
        By default it does so only for GGUF's files and types.
    lora: The folder of a PEFT adapter.
    tp: The number of tensor-parallel ranks.
    trust_remote_code: Whether exporting a folder or an id may run the code that comes with it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Module,
        tokenizer: str | os.PathLike[str] | LoadedTokenizer | Tokenizer | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        kv_tokens: int | None = None,
        max_context: int | None = None,
        max_batch: int | None = None,
        prefix_cache: bool | None = None,
        weights: str = "auto",
        activations: str = "auto",
        lora: str | os.PathLike[str] | None = None,
        tp: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        name, loaded = read_model(model)
        options = ModelOptions(
            device=read_device(device),
            threads=read_count("threads", threads),
            kv_tokens=read_count("kv_tokens", kv_tokens),
            max_context=read_count("max_context", max_context),
            max_batch=read_count("max_batch", max_batch),
            no_prefix_cache=not (prefix_cache is None or read_bool("prefix_cache", prefix_cache)),
            weight_format=read_weights(weights),
            activations=read_activations(activations),
            lora=read_lora(lora),
            ranks=read_count("tp", tp),
        )
        self._engine = engine = Engine(loaded, options)
        self._worker = Worker(engine)
        self._why_no_tokenizer = "the model has no tokenizer"
        # A finalizer also runs at exit, early enough that a generating thread can still call back
        # into Python.
        self._close = weakref.finalize(self, engine.close)
        try:
            if isinstance(tokenizer, Tokenizer):
                engine.tokenizer = tokenizer
            elif tokenizer is not None:
                engine.tokenizer = Tokenizer(tokenizer)
            elif not loaded:
                self._find_tokenizer(name)
            self._open(name, read_bool("trust_remote_code", trust_remote_code))
            if tokenizer is None and loaded:
                self._guess_tokenizer(loaded)
            self._warn_of_fallback()
        except BaseException:
            self.close()
            raise

    @property
    def device(self) -> str:
        """Describes the device, as "NVIDIA H100 80GB HBM3, sm_90, 132 SMs"."""
        return self._engine.description.device

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its reply together."""
        return self._engine.description.context

    @property
    def weights(self) -> str:
        """Describes the weights' format, as "packed, 12.13 bits a weight"."""
        return self._engine.description.weights

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises InvalidError if the model has none. A tokenizer outlives its model."""
        tokenizer = self._engine.tokenizer
        self._engine.check_open()
        if not tokenizer:
            raise InvalidError(
                f"{self._why_no_tokenizer}; pass token ids, or open it with tokenizer="
            )
        return tokenizer

    def close(self) -> None:
        """Frees the model. A call or stream that is under way raises InvalidError."""
        self._close()

    def __enter__(self) -> "LLM":
        self._engine.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # A str is also a sequence of str, and the first match wins.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: None = None, **options: "Unpack[Options]"
    ) -> Reply: ...

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: int, **options: "Unpack[Options]"
    ) -> list[Reply]: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        each: Sequence[Mapping[str, Any]] | None = None,
        *,
        n: None = None,
        **options: "Unpack[Options]",
    ) -> list[Reply]: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        each: Sequence[Mapping[str, Any]] | None = None,
        *,
        n: int,
        **options: "Unpack[Options]",
    ) -> list[list[Reply]]: ...

    def generate(self, prompt: Any, each: Any = None, *, n: Any = None, **options: Any) -> Any:
        """Continues text or token ids, with no chat template. A list of them gives a list. The
        keywords are those of `fata.Options`.

        each: For a list, a dict of keywords for each prompt, which outrank the call's.
        n: Gives a list of this many replies in place of each one. Above 1, a greedy model samples
            at temperature 1, unless `temperature` is given.
        """
        value = plain(prompt)
        is_batch = is_list(value) and (
            not value or isinstance(value[0], str) or is_list(plain(value[0]))
        )
        batch = Batch("prompt", value, is_batch, Options, options, each, n)
        return self._collect(batch, self._encode)

    @overload
    def chat(
        self, messages: Messages, *, n: None = None, **options: "Unpack[ChatOptions]"
    ) -> Reply: ...

    @overload
    def chat(
        self, messages: Messages, *, n: int, **options: "Unpack[ChatOptions]"
    ) -> list[Reply]: ...

    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        each: Sequence[Mapping[str, Any]] | None = None,
        *,
        n: None = None,
        **options: "Unpack[ChatOptions]",
    ) -> list[Reply]: ...

    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        each: Sequence[Mapping[str, Any]] | None = None,
        *,
        n: int,
        **options: "Unpack[ChatOptions]",
    ) -> list[list[Reply]]: ...

    def chat(self, messages: Any, each: Any = None, *, n: Any = None, **options: Any) -> Any:
        """Answers a conversation. A list of them gives a list. The keywords are those of
        `fata.ChatOptions`, and `each` and `n` are as for `generate`."""
        is_batch = is_list(messages) and (not messages or is_list(messages[0]))
        batch = Batch("messages", messages, is_batch, ChatOptions, options, each, n)
        return self._collect(batch, self._encode_chat)

    def stream(self, prompt: Prompt, **options: "Unpack[Options]") -> Generator[Reply, None, None]:
        """Streams `generate` for one prompt. Closing or dropping the generator cancels it."""
        settings = Settings(given_options(options, Options))
        return self._stream(Job(self._encode("prompt", prompt, settings), settings, streams=True))

    def stream_chat(
        self, messages: Messages, **options: "Unpack[ChatOptions]"
    ) -> Generator[Reply, None, None]:
        """Streams `chat`. Closing or dropping the generator cancels it."""
        settings = Settings(given_options(options, ChatOptions))
        start = self._encode_chat("messages", messages, settings)
        return self._stream(Job(start, settings, streams=True))

    def _open(self, name: bytes, trust_remote_code: bool) -> None:
        engine = self._engine
        try:
            interruptible(lambda stop: engine.open(name, stop))
        except UnsupportedError as error:
            has_files = not engine.loaded and not name.startswith(b"random:")
            if not (has_files and "fata export" in str(error) and can_export()):
                raise
            from fata._export.folder import manifest_of

            engine.options.manifest = manifest_of(os.fsdecode(name), trust_remote_code).encode()
            interruptible(lambda stop: engine.open(name, stop))

    def _warn_of_fallback(self) -> None:
        # Another thread may take the last warning first.
        with contextlib.suppress(IndexError):
            while self._engine.fallbacks:
                warnings.warn(self._engine.fallbacks.pop(0), RuntimeWarning, stacklevel=3)

    def _find_tokenizer(self, name: bytes) -> None:
        """A folder or file whose tokenizer is missing or unsupported is no error, since the model
        can still take token ids."""
        try:
            self._engine.tokenizer = Tokenizer(os.fsdecode(name))
        except (FileError, UnsupportedError) as error:
            if not os.path.exists(name):
                raise
            self._why_no_tokenizer = str(error)

    def _guess_tokenizer(self, loaded: "LoadedModel") -> None:
        """Tries the place that the model was loaded from. That may no longer exist, so a failure is
        reported only when a text prompt needs the tokenizer."""
        from fata._llm.loaded.revision import tokenizer_name

        try:
            if name := tokenizer_name(loaded.module):
                self._find_tokenizer(c_string("name_or_path", name))
        except FataError as error:
            self._why_no_tokenizer = f"the model's tokenizer did not open ({error})"

    def _encode(self, name: str, prompt: object, settings: Settings) -> Start:
        self._engine.check_open()
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
        else:
            ids = read_ids(name, prompt, "a str or a list of token ids")
        if settings.schema is None:
            return Start(ids)
        return start_text(self.tokenizer, ids, settings.schema)

    def _encode_chat(self, name: str, messages: Messages, settings: Settings) -> Start:
        return start_chat(self.tokenizer, name, messages, settings)

    def _collect(self, batch: Batch, encode: Encoder) -> Any:
        jobs, replies = batch.jobs(encode), {}
        # Close the generator explicitly, or an exception's traceback would keep it running.
        with contextlib.closing(self._worker.run(jobs, self)) as results:
            for job, reply in results:
                self._warn_of_fallback()
                replies[job] = reply
        return batch.arrange([replies[job] for job in jobs])

    def _stream(self, job: Job) -> Generator[Reply, None, None]:
        with contextlib.closing(self._worker.run([job], self)) as results:
            for _, delta in results:
                self._warn_of_fallback()
                yield delta


def read_model(model: object) -> tuple[bytes, "LoadedModel | None"]:
    if isinstance(model, str | os.PathLike):
        return c_string("model", model), None
    if not hasattr(model, "named_parameters"):
        raise wrong_type(
            "model", model, "a folder, a Hugging Face id, random:SHAPE or a transformers model"
        )
    from fata._llm.loaded.model import LoadedModel

    loaded = LoadedModel(model)
    return loaded.label.encode(), loaded


def read_weights(weights: object) -> bytes:
    if not isinstance(weights, str):
        raise wrong_type("weights", weights, "'auto', 'stored', 'packed', 'fp8', 'int8' or 'int4'")
    return c_string("weights", weights)


def read_activations(activations: object) -> bytes:
    if not isinstance(activations, str):
        raise wrong_type("activations", activations, "'auto', 'exact' or 'rounded'")
    return c_string("activations", activations)


def read_lora(lora: object) -> bytes | None:
    if lora is None:
        return None
    if not isinstance(lora, str | os.PathLike):
        raise wrong_type("lora", lora, "a folder")
    return c_string("lora", lora)


def read_device(device: object) -> bytes:
    if not isinstance(device, str):
        raise wrong_type("device", device, "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return c_string("device", device)
