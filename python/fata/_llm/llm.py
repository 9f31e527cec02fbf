"""The LLM class.

Each generation runs its C code on a thread of its own, which hands tokens over through a queue. The
caller therefore notices Ctrl-C at once. Cancelling does not wait for that thread to end; the next
call's thread waits for it instead, on the engine's lock.
"""

import contextlib
import dataclasses
import json
import os
import queue
import tempfile
import threading
import warnings
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, overload

from fata._abi import ModelOptions
from fata._arguments import (
    c_string,
    is_list,
    plain,
    read_bool,
    read_count,
    read_integer,
    wrong_type,
)
from fata._library import POLL_SECONDS, FataError, FileError, UnsupportedError, interruptible
from fata._llm.engine import Delta, Engine
from fata._llm.options import Options, Settings
from fata._llm.reply import Reply

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fata._llm.loaded.model import LoadedModel


Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Module(Protocol):
    """A loaded transformers model."""

    @property
    def named_parameters(self) -> Any: ...


class Tokenizer(Protocol):
    """A loaded transformers tokenizer."""

    @property
    def save_pretrained(self) -> Any: ...


class LLM:
    """A language model on one device, which serves one call at a time.

    model: A folder, a Hugging Face id, `random:SHAPE`, or a loaded transformers model. Each call
        uses the parameters that a loaded model has at that time, in place.
    tokenizer: A folder, an id or a loaded tokenizer. The default is the model's.
    device: "auto", "cpu", "cuda" or "cuda:N".
    threads: The number of CPU threads.
    kv_tokens: How many tokens the KV cache holds, for all prompts together.
    max_context: The most tokens of a prompt and its reply together.
    prefix_cache: Whether a prompt reuses the KV cache of an earlier one with the same beginning.
        It is on by default, except for a loaded model, where it makes each call read all weights
        to see whether they have changed.
    weights: The weight format: "auto", "stored", "packed", "fp8", "int8" or "int4".
    lora: The folder of a PEFT adapter.
    tp: The number of tensor-parallel ranks.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Module,
        tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        kv_tokens: int | None = None,
        max_context: int | None = None,
        prefix_cache: bool | None = None,
        weights: str = "auto",
        lora: str | os.PathLike[str] | None = None,
        tp: int | None = None,
    ) -> None:
        name, loaded = read_model(model)
        if prefix_cache is None:
            prefix_cache = not loaded
        options = ModelOptions(
            device=read_device(device),
            threads=read_count("threads", threads),
            kv_tokens=read_count("kv_tokens", kv_tokens),
            max_context=read_count("max_context", max_context),
            no_prefix_cache=not read_bool("prefix_cache", prefix_cache),
            weight_format=read_weights(weights),
            lora=read_lora(lora),
            ranks=read_count("tp", tp),
        )
        self._turn = threading.Lock()
        self._engine = engine = Engine(loaded, options)
        # A finalizer also runs at exit, early enough that a generating thread can still call back
        # into Python.
        self._close = weakref.finalize(self, engine.close)
        try:
            if tokenizer is not None:
                self._open_tokenizer(tokenizer)
            elif not loaded:
                self._find_tokenizer(name)
            interruptible(lambda stop: engine.open(name, stop))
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
        self, prompt: Prompt, **options: "Unpack[Options]"
    ) -> Reply: ...

    @overload
    def generate(self, prompt: Sequence[Prompt], **options: "Unpack[Options]") -> list[Reply]: ...

    def generate(
        self, prompt: Prompt | Sequence[Prompt], **options: "Unpack[Options]"
    ) -> Reply | list[Reply]:
        """Continues text or token ids, with no chat template. A list of them gives a list."""
        settings = Settings(options)
        value = plain(prompt)
        if is_list(value) and (not value or isinstance(value[0], str) or is_list(plain(value[0]))):
            prompts = [self._encode(f"prompt[{i}]", each) for i, each in enumerate(value)]
            return self._collect(prompts, settings)
        return self._collect([self._encode("prompt", value)], settings)[0]

    def chat(
        self,
        messages: Messages,
        *,
        variables: Mapping[str, Any] | None = None,
        **options: "Unpack[Options]",
    ) -> Reply:
        """Answers a conversation. `variables` go to the chat template, as `tools` does."""
        return self._collect([self._encode_chat(messages, variables)], Settings(options))[0]

    def stream(self, prompt: Prompt, **options: "Unpack[Options]") -> Generator[Reply, None, None]:
        """Streams `generate` for one prompt. Closing or dropping the generator cancels it."""
        return self._stream(self._encode("prompt", prompt), Settings(options))

    def stream_chat(
        self,
        messages: Messages,
        *,
        variables: Mapping[str, Any] | None = None,
        **options: "Unpack[Options]",
    ) -> Generator[Reply, None, None]:
        """Streams `chat`. Closing or dropping the generator cancels it."""
        return self._stream(self._encode_chat(messages, variables), Settings(options))

    def _warn_of_fallback(self) -> None:
        while self._engine.fallbacks:
            warnings.warn(self._engine.fallbacks.pop(0), RuntimeWarning, stacklevel=3)

    def _open_tokenizer(self, tokenizer: object) -> None:
        if isinstance(tokenizer, str | os.PathLike):
            name, engine = c_string("tokenizer", tokenizer), self._engine
            interruptible(lambda stop: engine.open_tokenizer(name, stop))
            return
        # A model has save_pretrained too.
        if not (hasattr(tokenizer, "save_pretrained") and hasattr(tokenizer, "tokenize")):
            raise wrong_type("tokenizer", tokenizer, "a folder, an id or a transformers tokenizer")
        with tempfile.TemporaryDirectory(prefix="fata-tokenizer-") as folder:
            tokenizer.save_pretrained(folder)
            try:
                self._open_tokenizer(folder)
            except FileError as error:
                raise UnsupportedError(
                    f"a {type(tokenizer).__name__} saves no files that Fata reads; pass a fast "
                    "tokenizer"
                ) from error

    def _find_tokenizer(self, name: bytes) -> None:
        """A folder whose tokenizer is missing or unsupported is no error, since the model can still
        take token ids."""
        try:
            self._open_tokenizer(os.fsdecode(name))
        except (FileError, UnsupportedError) as error:
            if not os.path.isdir(name):
                raise
            self._engine.why_no_tokenizer = str(error)

    def _guess_tokenizer(self, loaded: "LoadedModel") -> None:
        """Tries the place that the model was loaded from. That may no longer exist, so a failure is
        reported only when a text prompt needs the tokenizer."""
        from fata._llm.loaded.revision import tokenizer_name

        try:
            if name := tokenizer_name(loaded.module):
                self._find_tokenizer(c_string("name_or_path", name))
        except FataError as error:
            self._engine.why_no_tokenizer = f"the model's tokenizer did not open ({error})"

    def _encode(self, name: str, prompt: object) -> list[int]:
        self._engine.check_open()
        if isinstance(prompt, str):
            return self._engine.encode("fata_tokenize", prompt)
        ids = plain(prompt)
        if not is_list(ids):
            raise wrong_type(name, prompt, "a str or a list of token ids")
        return [read_integer(f"{name}[{i}]", token, 0) for i, token in enumerate(ids)]

    def _encode_chat(self, messages: Messages, variables: Mapping[str, Any] | None) -> list[int]:
        if not is_list(messages):
            raise wrong_type("messages", messages, "a list of dicts with a role and content")
        for i, message in enumerate(messages):
            if not isinstance(message, Mapping):
                raise wrong_type(f"messages[{i}]", message, "a dict with a role and content")
        if not isinstance(variables, Mapping | None):
            raise wrong_type("variables", variables, "a dict")
        chat = {**(variables or {}), "messages": [dict(message) for message in messages]}
        text = json.dumps(chat, ensure_ascii=False, allow_nan=False)
        return self._engine.encode("fata_tokenize_chat", text)

    def _collect(self, prompts: list[list[int]], settings: Settings) -> list[Reply]:
        replies = [Reply(prompt_tokens=prompt) for prompt in prompts]
        # Close the generator explicitly, or an exception's traceback would keep it running.
        with contextlib.closing(self._deltas(prompts, settings)) as deltas:
            for index, delta in deltas:
                reply = replies[index]
                reply.text += delta.text
                reply.tokens += delta.tokens
                reply.logprobs += delta.logprobs
                if delta.finish_reason:
                    replies[index] = dataclasses.replace(
                        delta, text=reply.text, tokens=reply.tokens, logprobs=reply.logprobs
                    )
        return replies

    def _stream(self, prompt: list[int], settings: Settings) -> Generator[Reply, None, None]:
        with contextlib.closing(self._deltas([prompt], settings)) as deltas:
            for _, delta in deltas:
                if delta.finish_reason:
                    break
                yield delta
        # The last delta is yielded after the model is released, since the caller may never resume
        # this generator.
        yield delta

    def _deltas(self, prompts: list[list[int]], settings: Settings) -> Generator[Delta, None, None]:
        self._engine.check_open()
        stop = threading.Event()
        results: queue.SimpleQueue[Delta | Exception] = queue.SimpleQueue()
        # The thread keeps `self` alive, so that the finalizer cannot run inside one of its
        # callbacks.
        thread = threading.Thread(
            target=self._produce, args=(prompts, settings, results, stop), daemon=True
        )
        if not self._turn.acquire(blocking=False):
            raise FataError("the model is in use, by another thread or by a stream that is open")
        try:
            thread.start()
            unfinished = len(prompts)
            while unfinished:
                self._engine.check_open()
                try:
                    result = results.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(result, Exception):
                    raise result
                self._warn_of_fallback()
                unfinished -= result.reply.finish_reason is not None
                yield result
        finally:
            stop.set()
            self._turn.release()

    def _produce(
        self,
        prompts: list[list[int]],
        settings: Settings,
        results: queue.SimpleQueue[Delta | Exception],
        stop: threading.Event,
    ) -> None:
        try:
            self._engine.generate(prompts, settings, results.put, stop)
        except Exception as error:
            results.put(error)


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
