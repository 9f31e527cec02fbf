"""A fata_model and its tokenizer, behind locks that let any thread close them at any time."""

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, byref, c_int32, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from fata import _abi
from fata._library import FataError, InvalidError, call, library
from fata._llm.options import Settings
from fata._llm.reply import Logprobs, Reply

if TYPE_CHECKING:
    from fata._llm.loaded.model import LoadedModel


class Delta(NamedTuple):
    """What has been added to the reply to one prompt of a call."""

    prompt_index: int
    reply: Reply


class Description(NamedTuple):
    """The facts of fata_model_info that an LLM shows, which stay readable after it is closed."""

    device: str = ""
    context: int = 0
    weights: str = ""


def for_prompt(sampling: _abi.Sampling, index: int) -> _abi.Sampling:
    """Gives each prompt of a list its own seed. The first keeps the call's seed, and the others get
    a hash of it. With `seed + index`, a caller who counts seeds up would see samples repeat."""
    own = _abi.Sampling.from_buffer_copy(sampling)
    if index:
        digest = hashlib.sha256(f"{sampling.seed} {index}".encode()).digest()
        own.seed = int.from_bytes(digest[:8], "little")
    return own


def copy_logprobs(found: _abi.Logprobs) -> Logprobs:
    top = {found.top_tokens[i]: found.top_logprobs[i] for i in range(found.top_count)}
    return Logprobs(token=found.token, logprob=found.logprob, top=top)


class Engine:
    def __init__(self, loaded: "LoadedModel | None", options: _abi.ModelOptions) -> None:
        self.library = library()
        self.loaded = loaded
        self.options = options
        self.description = Description()
        self.model = c_void_p()
        self.tokenizer = c_void_p()
        self.why_no_tokenizer = "the model has no tokenizer"
        self.fallback: bytes | None = None
        self.fallbacks: list[str] = []  # Warnings that the user has not yet been given.
        self.closed = False
        self.process = os.getpid()
        # `running` is held while C code opens the model or generates, and `encoding` while it
        # tokenizes. Closing takes both.
        self.running = threading.Lock()
        self.encoding = threading.Lock()

    def check_open(self) -> None:
        if self.closed:
            raise InvalidError("the model is closed")
        if self.process != os.getpid():
            raise FataError("a model does not survive a fork; open it in the child process")

    def open_tokenizer(self, name: bytes, stop: threading.Event) -> None:
        progress = _abi.ProgressFn(lambda *_: not stop.is_set())
        with self.running:
            self.check_open()
            call("fata_tokenizer_open", name, progress, None, byref(self.tokenizer))

    def open(self, name: bytes, stop: threading.Event) -> None:
        """The caller must call `close` even if this fails."""
        self.options.progress = _abi.ProgressFn(lambda *_: not stop.is_set())
        with self.running, self.current_weights():
            if not self.loaded:
                call("fata_model_open", name, byref(self.options), byref(self.model))
            self.note_info()

    @contextlib.contextmanager
    def current_weights(self) -> Iterator[None]:
        """For a loaded model, brings `self.model` up to date with its parameters and config."""
        self.check_open()
        if not self.loaded:
            yield
            return
        with self.loaded.synchronized(self.model, self.options):
            self.note_info()
            yield

    def note_info(self) -> None:
        info = self.library.fata_info(self.model).contents
        self.description = Description(
            info.device.decode(errors="replace"), info.context, info.weight_format.decode()
        )
        before, self.fallback = self.fallback, info.fallback
        if self.fallback and self.fallback != before:
            self.fallbacks.append(self.fallback.decode(errors="replace"))

    def close(self) -> None:
        """Cancels a generation that is under way, and waits for it to end."""
        self.closed = True
        # A forked child has neither the model's threads nor its CUDA context.
        if self.process == os.getpid():
            guard = (
                self.loaded.keeping_current_device() if self.loaded else contextlib.nullcontext()
            )
            with self.running, self.encoding, guard:
                self.library.fata_model_close(self.model)
                self.library.fata_tokenizer_close(self.tokenizer)
                self.model.value = self.tokenizer.value = self.loaded = None

    def encode(self, function: str, text: str) -> list[int]:
        data, ids, count = text.encode(), POINTER(c_int32)(), c_size_t()
        with self.encoding:
            self.check_open()
            if not self.tokenizer:
                raise InvalidError(
                    f"{self.why_no_tokenizer}; pass token ids, or open it with tokenizer="
                )
            call(function, self.tokenizer, data, len(data), byref(ids), byref(count))
        try:
            return ids[: count.value]
        finally:
            self.library.fata_free(ids)

    def generate(
        self,
        prompts: Sequence[list[int]],
        settings: Settings,
        send: Callable[[Delta], None],
        stop: threading.Event,
    ) -> None:
        """Passes the replies to `send`, delta by delta. The last delta of each prompt has its
        finish reason. `send` is called from C, so it must not raise."""
        deltas = [Reply(prompt_tokens=prompt) for prompt in prompts]

        def going() -> bool:
            return not (stop.is_set() or self.closed)

        def on_logprobs(index: int | None, logprobs: Any) -> None:
            deltas[index or 0].logprobs.append(copy_logprobs(logprobs.contents))

        def on_token(user: int | None, token: int, text: int, length: int) -> bool:
            if token >= 0 or length:
                index = user or 0
                delta, deltas[index] = deltas[index], Reply(prompt_tokens=prompts[index])
                delta.text = ctypes.string_at(text, length).decode(errors="replace")
                delta.tokens = [token] if token >= 0 else []
                send(Delta(index, delta))
            return going()

        callbacks: dict[str, Any] = {"on_token": _abi.TokenFn(on_token)}
        if "top_logprobs" in settings.fields:
            callbacks["on_logprobs"] = _abi.LogprobsFn(on_logprobs)
        with self.running, self.current_weights():
            info = self.library.fata_info(self.model).contents
            sampling = settings.sampling(info.sampling.contents, info.vocabulary)
            requests = [
                _abi.Request(
                    prompt=_abi.int32_array(prompt),
                    prompt_count=len(prompt),
                    tokenizer=self.tokenizer,
                    user=index,
                    sampling=ctypes.pointer(for_prompt(sampling, index)),
                    **settings.fields,
                    **callbacks,
                )
                for index, prompt in enumerate(prompts)
            ]
            self.run(requests, going)
            self.note_info()
        self.check_open()
        for index, request in enumerate(requests):
            if request.status:
                which = f"prompt[{index}]: " if len(requests) > 1 else ""
                raise InvalidError(which + request.error.message.decode())
        for index, (delta, request) in enumerate(zip(deltas, requests, strict=True)):
            delta.finish_reason = _abi.Finish(request.finish).name.lower()
            delta.cached_tokens = request.cached_tokens
            delta.drafted_tokens = request.drafted_tokens
            delta.accepted_tokens = request.accepted_tokens
            send(Delta(index, delta))

    def run(self, requests: list[_abi.Request], going: Callable[[], bool]) -> None:
        """Runs the requests until they end or `going` returns false. fata_generate does not serve
        here: a waiting request gets no callback through which it could be cancelled."""
        try:
            for index, request in enumerate(requests):
                try:
                    call("fata_submit", self.model, byref(request))
                except FataError as error:
                    if len(requests) == 1:
                        raise
                    raise type(error)(f"prompt[{index}]: {error}") from None
            while going() and self.advance():
                pass
        finally:
            for request in requests:
                self.library.fata_cancel(self.model, byref(request))
            while self.advance():
                pass

    def advance(self) -> int:
        unfinished = c_size_t()
        call("fata_advance", self.model, byref(unfinished))
        return unfinished.value
