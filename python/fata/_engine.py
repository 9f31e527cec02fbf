"""A fata_model and its tokenizer, behind locks that let any thread close them at any time."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import TYPE_CHECKING

from fata._library import FataError, InvalidError, Sized, call, library

if TYPE_CHECKING:
    from fata._loaded import LoadedModel

MAX_BATCH = 16
# By fata_finish.
FINISH_REASONS = ("stop", "length", "cancelled")

ProgressFn = ctypes.CFUNCTYPE(c_bool, c_void_p, c_char_p, c_int64, c_int64)
TokenFn = ctypes.CFUNCTYPE(c_bool, c_void_p, c_int32, c_void_p, c_size_t)


class Weight(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("type", c_char_p),
        ("rank", c_int32),
        ("dims", POINTER(c_int64)),
        ("address", c_void_p),
    ]


class ModelOptions(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("device", c_char_p),
        ("threads", c_int32),
        ("kv_tokens", c_int32),
        ("no_megakernel", c_bool),
        ("profile", c_bool),
        ("progress", ProgressFn),
        ("user", c_void_p),
        ("config_json", c_char_p),
        ("weights", POINTER(Weight)),
        ("weight_count", c_size_t),
    ]


class ModelInfo(ctypes.Structure):
    _fields_ = [
        ("device", c_char_p),
        ("fallback", c_char_p),
        ("vocabulary", c_int32),
        ("context", c_int32),
        ("weight_bytes", c_int64),
        ("kv_bytes", c_int64),
    ]


class Request(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("prompt", POINTER(c_int32)),
        ("prompt_count", c_size_t),
        ("max_tokens", c_int32),
        ("ignore_eos", c_bool),
        ("tokenizer", c_void_p),
        ("on_token", TokenFn),
        ("user", c_void_p),
        ("finish", ctypes.c_int),
        ("token_count", c_int32),
        ("prompt_ms", c_double),
        ("decode_ms", c_double),
    ]


class Engine:
    def __init__(self, loaded: "LoadedModel | None") -> None:
        self.library = library()
        self.loaded = loaded
        self.model = c_void_p()
        self.tokenizer = c_void_p()
        self.why_no_tokenizer = "the model has no tokenizer"
        self.closed = False
        self.process = os.getpid()
        # Held while C code opens or generates, and while it encodes. Closing takes both.
        self.running = threading.Lock()
        self.encoding = threading.Lock()

    def check_open(self) -> None:
        if self.closed:
            raise InvalidError("the model is closed")
        if self.process != os.getpid():
            raise FataError("a model does not survive a fork; open it in the child process")

    def open_tokenizer(self, name: bytes, stop: threading.Event) -> None:
        progress = ProgressFn(lambda *_: not stop.is_set())
        with self.running:
            self.check_open()
            call("fata_tokenizer_open", name, progress, None, byref(self.tokenizer))

    def open(self, name: bytes, options: ModelOptions, stop: threading.Event) -> ModelInfo:
        """The result is valid until `close`, which must follow a failure too."""
        options.progress = ProgressFn(lambda *_: not stop.is_set())
        with self.running:
            self.check_open()
            if self.loaded:
                self.loaded.settle()
            call("fata_model_open", name, byref(options), byref(self.model))
            info = self.library.fata_info
            info.restype = c_void_p
            return ModelInfo.from_address(info(self.model))

    def close(self) -> None:
        """Ends a generation that is under way."""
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
            call(function, self.tokenizer, data, c_size_t(len(data)), byref(ids), byref(count))
        try:
            return ids[: count.value]
        finally:
            self.library.fata_free(ids)

    def generate(
        self,
        prompts: Sequence[list[int]],
        max_tokens: int,
        ignore_eos: bool,
        on_token: Callable[[int, int, str], bool],
    ) -> list[str]:
        """Returns the finish reasons of up to MAX_BATCH prompts. `on_token` gets a prompt's index
        and what a fata_token_fn gets, and must not raise."""

        def receive(index: int | None, token: int, text: int, length: int) -> bool:
            decoded = ctypes.string_at(text, length).decode(errors="replace")
            return on_token(index or 0, token, decoded) and not self.closed

        callback = TokenFn(receive)
        with self.running:
            self.check_open()
            if self.loaded:
                self.loaded.settle()
            requests = [
                Request(
                    prompt=(c_int32 * len(prompt))(*prompt),
                    prompt_count=len(prompt),
                    max_tokens=max_tokens,
                    ignore_eos=ignore_eos,
                    tokenizer=self.tokenizer,
                    on_token=callback,
                    user=index,
                )
                for index, prompt in enumerate(prompts)
            ]
            pointers = (POINTER(Request) * len(requests))(*map(ctypes.pointer, requests))
            call("fata_generate", self.model, pointers, c_size_t(len(requests)))
        self.check_open()
        return [FINISH_REASONS[request.finish] for request in requests]
