"""A fata_model, behind a lock that lets any thread close it at any time."""

import contextlib
import os
import threading
from ctypes import byref, c_void_p
from typing import TYPE_CHECKING, NamedTuple

from fata import _abi
from fata._library import FataError, InvalidError, call, library, quick_library

if TYPE_CHECKING:
    from fata._llm.loaded.model import LoadedModel
    from fata._llm.tokenizer import Tokenizer


class Description(NamedTuple):
    """The facts of fata_model_info that an LLM shows, which stay readable after it is closed."""

    device: str = ""
    context: int = 0
    weights: str = ""


class Engine:
    def __init__(self, loaded: "LoadedModel | None", options: _abi.ModelOptions) -> None:
        self.library = library()
        self.loaded = loaded
        self.options = options
        self.description = Description()
        self.model = c_void_p()
        self.tokenizer: Tokenizer | None = None
        self.fallback: bytes | None = None
        self.fallbacks: list[str] = []  # Warnings that the user has not yet been given.
        self.closed = False
        self.process = os.getpid()
        self.running = threading.Lock()  # Held by the thread that opens the model or generates.

    def check_open(self) -> None:
        if self.closed:
            raise InvalidError("the model is closed")
        if self.process != os.getpid():
            raise FataError("a model does not survive a fork; open it in the child process")

    def open(self, name: bytes, stop: threading.Event) -> None:
        """The caller must call `close` even if this fails."""
        self.options.progress = _abi.ProgressFn(lambda *_: not stop.is_set())
        with self.running:
            self.check_open()
            if not self.loaded:
                call("fata_model_open", name, byref(self.options), byref(self.model))
            self.follow_weights(is_idle=True)
            self.release_weights()

    def follow_weights(self, is_idle: bool) -> bool:
        """As LoadedModel.follow, for any model."""
        if self.loaded and not self.loaded.follow(self.model, self.options, is_idle):
            return False
        self.note_info()
        return True

    def release_weights(self) -> None:
        if self.loaded:
            self.loaded.release()

    @property
    def info(self) -> _abi.ModelInfo:
        return quick_library().fata_info(self.model).contents  # type: ignore[no-any-return]

    def note_info(self) -> None:
        info = self.info
        self.description = Description(
            info.device.decode(errors="replace"), info.context, info.weight_format.decode()
        )
        before, self.fallback = self.fallback, info.fallback
        if self.fallback and self.fallback != before:
            self.fallbacks.append(self.fallback.decode(errors="replace"))

    def advance(self) -> None:
        call("fata_advance", self.model, None)
        self.note_info()

    def close(self) -> None:
        """Waits for the thread that generates, which cancels its requests."""
        self.closed = True
        # A forked child has neither the model's threads nor its CUDA context.
        if self.process == os.getpid():
            guard = (
                self.loaded.keeping_current_device() if self.loaded else contextlib.nullcontext()
            )
            with self.running, guard:
                self.library.fata_model_close(self.model)
                self.model.value = self.tokenizer = self.loaded = None
