"""Text generation.

C code runs on a thread of its own, which hands tokens over through a queue. The caller therefore
notices Ctrl-C at once, and cancelling never waits: the next call's thread does that instead.
"""

import contextlib
import json
import operator
import os
import queue
import tempfile
import threading
import warnings
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, overload

from fata._engine import MAX_BATCH, Engine, ModelOptions
from fata._library import LOOK_SECONDS, FataError, InvalidError, UnsupportedError, interruptible

if TYPE_CHECKING:
    from fata._loaded import LoadedModel

INT32_MAX = 2**31 - 1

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


@dataclass(kw_only=True)
class Reply:
    """A whole reply or, from a stream, what has been added to it."""

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: str | None
    """Either "stop" or "length"; None in a stream, until its last piece."""


class Piece(NamedTuple):
    prompt_index: int
    reply: Reply


class Limits(NamedTuple):
    max_tokens: int
    ignore_eos: bool


class LLM:
    """A language model on one device, which decodes greedily and serves one call at a time.

    `model` is a folder, a Hugging Face id, `random:SHAPE`, or a loaded transformers model, whose
    weights are then used in place. `tokenizer` is a folder, an id or a loaded tokenizer, and by
    default the model's. `device` is "auto", "cpu", "cuda" or "cuda:N". `threads` are the CPU's, and
    `kv_tokens` is the size of the KV pool.
    """

    device: str
    """Describes the device, as "NVIDIA H100 80GB HBM3, sm_90, 132 SMs"."""
    context: int
    """The most tokens of a prompt and its reply together."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Module,
        tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        kv_tokens: int | None = None,
    ) -> None:
        name, loaded = read_model(model)
        options = ModelOptions(
            device=read_device(device),
            threads=read_count("threads", threads),
            kv_tokens=read_count("kv_tokens", kv_tokens),
        )
        if loaded:
            loaded.lend(options)
        self._turn = threading.Lock()
        self._engine = engine = Engine(loaded)
        # It also runs at exit, while a generating thread can still call back into Python.
        self._close = weakref.finalize(self, engine.close)
        try:
            if tokenizer is not None:
                self._open_tokenizer(tokenizer)
            elif not loaded:
                self._find_tokenizer(name)
            info = interruptible(lambda stop: engine.open(name, options, stop))
            self.device = info.device.decode(errors="replace")
            self.context = info.context
            if tokenizer is None and loaded and loaded.tokenizer_name:
                self._guess_tokenizer(c_string("name_or_path", loaded.tokenizer_name))
            if info.fallback:
                reason = info.fallback.decode(errors="replace")
                warnings.warn(f"running on the CPU: {reason}", RuntimeWarning, stacklevel=2)
        except BaseException:
            self.close()
            raise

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
        self, prompt: Prompt, *, max_tokens: int | None = None, ignore_eos: bool = False
    ) -> Reply: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, max_tokens: int | None = None, ignore_eos: bool = False
    ) -> list[Reply]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
    ) -> Reply | list[Reply]:
        """Continues text or token ids, with no chat template. A list of them gives a list."""
        limits = read_limits(max_tokens, ignore_eos)
        value = plain(prompt)
        if is_list(value) and (not value or isinstance(value[0], str) or is_list(plain(value[0]))):
            prompts = [self._encode(f"prompt[{i}]", each) for i, each in enumerate(value)]
            return self._collect(prompts, limits)
        return self._collect([self._encode("prompt", value)], limits)[0]

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Answers a conversation. `variables` go to the chat template, as `tools` does."""
        limits = read_limits(max_tokens, ignore_eos)
        return self._collect([self._encode_chat(messages, variables)], limits)[0]

    def stream(
        self, prompt: Prompt, *, max_tokens: int | None = None, ignore_eos: bool = False
    ) -> Generator[Reply, None, None]:
        """`generate` for one prompt, piece by piece. Closing or dropping the result cancels it."""
        limits = read_limits(max_tokens, ignore_eos)
        return self._stream(self._encode("prompt", prompt), limits)

    def stream_chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Generator[Reply, None, None]:
        """`chat`, piece by piece. Closing or dropping the result cancels it."""
        limits = read_limits(max_tokens, ignore_eos)
        return self._stream(self._encode_chat(messages, variables), limits)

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
            if not os.path.exists(f"{folder}/tokenizer.json"):
                raise UnsupportedError(
                    f"a {type(tokenizer).__name__} saves no tokenizer.json; pass a fast tokenizer"
                )
            self._open_tokenizer(folder)

    def _find_tokenizer(self, name: bytes) -> None:
        """A bare checkpoint still serves token ids."""
        if os.path.isdir(name) and not os.path.lexists(name + b"/tokenizer.json"):
            self._engine.why_no_tokenizer = "the model's folder has no tokenizer.json"
        else:
            self._open_tokenizer(os.fsdecode(name))

    def _guess_tokenizer(self, name: bytes) -> None:
        """A loaded model's name may lead nowhere by now, which matters only to a text prompt."""
        try:
            self._find_tokenizer(name)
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

    def _collect(self, prompts: list[list[int]], limits: Limits) -> list[Reply]:
        replies = [Reply(text="", tokens=[], prompt_tokens=p, finish_reason=None) for p in prompts]
        # A traceback would otherwise keep the generation alive.
        with contextlib.closing(self._pieces(prompts, limits)) as pieces:
            for index, piece in pieces:
                replies[index].text += piece.text
                replies[index].tokens += piece.tokens
                replies[index].finish_reason = piece.finish_reason
        return replies

    def _stream(self, prompt: list[int], limits: Limits) -> Generator[Reply, None, None]:
        with contextlib.closing(self._pieces([prompt], limits)) as pieces:
            for _, piece in pieces:
                if piece.finish_reason:
                    break
                yield piece
        # The model is free by now, since a caller need not ask for more.
        yield piece

    def _pieces(self, prompts: list[list[int]], limits: Limits) -> Generator[Piece, None, None]:
        self._engine.check_open()
        stop = threading.Event()
        results: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
        # The thread holds `self`, whose finalizer must not run inside one of its callbacks.
        thread = threading.Thread(
            target=self._produce, args=(prompts, limits, results, stop), daemon=True
        )
        if not self._turn.acquire(blocking=False):
            raise FataError("the model is in use, by another thread or by a stream that is open")
        try:
            thread.start()
            unfinished = len(prompts)
            while unfinished:
                self._engine.check_open()
                try:
                    result = results.get(timeout=LOOK_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(result, Exception):
                    raise result
                unfinished -= result.reply.finish_reason is not None
                yield result
        finally:
            stop.set()
            self._turn.release()

    def _produce(
        self,
        prompts: list[list[int]],
        limits: Limits,
        results: queue.SimpleQueue[Piece | Exception],
        stop: threading.Event,
    ) -> None:
        first = 0

        def send(row: int, token: int, text: str, reason: str | None = None) -> bool:
            if token >= 0 or text or reason:
                tokens, prompt = [token] if token >= 0 else [], prompts[first + row]
                reply = Reply(text=text, tokens=tokens, prompt_tokens=prompt, finish_reason=reason)
                results.put(Piece(first + row, reply))
            return not stop.is_set()

        try:
            while first < len(prompts) and not stop.is_set():
                reasons = self._engine.generate(prompts[first : first + MAX_BATCH], *limits, send)
                for row, reason in enumerate(reasons):
                    send(row, -1, "", reason)
                first += MAX_BATCH
        except FataError as error:
            # The library counts requests from the start of its own batch.
            results.put(type(error)(f"from prompt[{first}] on: {error}") if first else error)
        except Exception as error:
            results.put(error)


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}, expected {expected}")


def plain(value: Any) -> Any:
    """Arrays and tensors become lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def read_integer(name: str, value: Any, least: int) -> int:
    """ctypes would silently wrap what does not fit."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, value, "an int")
    number = operator.index(value)
    if not least <= number <= INT32_MAX:
        raise InvalidError(f"{name} is {number}, expected {least} to {INT32_MAX}")
    return number


def read_count(name: str, value: object) -> int:
    """The library's default is 0."""
    return 0 if value is None else read_integer(name, value, 1)


def read_limits(max_tokens: object, ignore_eos: object) -> Limits:
    if not isinstance(ignore_eos, bool):
        raise wrong_type("ignore_eos", ignore_eos, "a bool")
    return Limits(read_count("max_tokens", max_tokens), ignore_eos)


def c_string(name: str, text: str | os.PathLike[str]) -> bytes:
    data = os.fsencode(text)
    if b"\0" in data:
        raise InvalidError(f"{name} has a NUL character")
    return data


def read_model(model: object) -> tuple[bytes, "LoadedModel | None"]:
    if isinstance(model, str | os.PathLike):
        return c_string("model", model), None
    if not hasattr(model, "named_parameters"):
        raise wrong_type(
            "model", model, "a folder, a Hugging Face id, random:SHAPE or a transformers model"
        )
    from fata._loaded import LoadedModel

    loaded = LoadedModel(model)
    return loaded.label.encode(), loaded


def read_device(device: object) -> bytes:
    if not isinstance(device, str):
        raise wrong_type("device", device, "'auto', 'cpu', 'cuda' or 'cuda:N'")
    return c_string("device", device)
