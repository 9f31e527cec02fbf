"""A fata_model and its tokenizer, behind locks that let any thread close them at any time."""

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import (
    POINTER,
    byref,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
)
from typing import TYPE_CHECKING, Any, NamedTuple

from fata._library import ERROR_BYTES, FataError, InvalidError, Sized, call, library
from fata._reply import Logprobs, Reply

if TYPE_CHECKING:
    from fata._loaded import LoadedModel
    from fata._options import Settings

# By fata_finish.
FINISH_REASONS = ("stop", "length", "cancelled")

ProgressFn = ctypes.CFUNCTYPE(c_bool, c_void_p, c_char_p, c_int64, c_int64)
TokenFn = ctypes.CFUNCTYPE(c_bool, c_void_p, c_int32, c_void_p, c_size_t)


class Piece(NamedTuple):
    prompt_index: int
    reply: Reply


class Bias(ctypes.Structure):
    _fields_ = [("token", c_int32), ("bias", c_float)]


class Sampling(Sized):
    _fields_ = [
        ("size", c_size_t),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("biases", POINTER(Bias)),
        ("bias_count", c_size_t),
        ("seeded", c_bool),
        ("seed", ctypes.c_uint64),
    ]


def for_prompt(sampling: Sampling, index: int) -> Sampling:
    """The first prompt of a list has the call's seed. Each other has a hash, since with `seed +
    index` a loop that counts its seeds up would get its earlier samples again."""
    own = Sampling.from_buffer_copy(sampling)
    if index:
        digest = hashlib.sha256(f"{sampling.seed} {index}".encode()).digest()
        own.seed = int.from_bytes(digest[:8], "little")
    return own


class TokenLogprobs(ctypes.Structure):
    _fields_ = [
        ("position", c_int32),
        ("token", c_int32),
        ("logprob", c_float),
        ("top_count", c_int32),
        ("top_tokens", POINTER(c_int32)),
        ("top_logprobs", POINTER(c_float)),
    ]

    def copy(self) -> Logprobs:
        top = {self.top_tokens[i]: self.top_logprobs[i] for i in range(self.top_count)}
        return Logprobs(token=self.token, logprob=self.logprob, top=top)


LogprobsFn = ctypes.CFUNCTYPE(None, c_void_p, POINTER(TokenLogprobs))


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
        ("no_prefix_cache", c_bool),
        ("weight_format", c_char_p),
        ("lora", c_char_p),
        ("ranks", c_int32),
        ("mpi", c_bool),
        ("max_context", c_int32),
    ]


class ModelInfo(ctypes.Structure):
    _fields_ = [
        ("device", c_char_p),
        ("fallback", c_char_p),
        ("vocabulary", c_int32),
        ("context", c_int32),
        ("weight_bytes", c_int64),
        ("kv_bytes", c_int64),
        ("sampling", POINTER(Sampling)),
        ("weight_format", c_char_p),
        ("rank", c_int32),
        ("copied_bytes", c_int64),
    ]


def model_info(model: c_void_p) -> ModelInfo:
    """Valid until the model is closed."""
    info = library().fata_info
    info.restype = c_void_p
    return ModelInfo.from_address(info(model))


class Description(NamedTuple):
    device: str = ""
    context: int = 0
    weights: str = ""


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
        ("sampling", POINTER(Sampling)),
        ("stops", POINTER(c_char_p)),
        ("stop_count", c_size_t),
        ("speculate", c_bool),
        ("on_logprobs", LogprobsFn),
        ("top_logprobs", c_int32),
        ("score_prompt", c_bool),
        ("on_mask", c_void_p),
        ("on_end", c_void_p),
        ("finish", ctypes.c_int),
        ("status", ctypes.c_int),
        ("error", ctypes.c_char * ERROR_BYTES),
        ("token_count", c_int32),
        ("cached_tokens", c_int32),
        ("drafted_tokens", c_int32),
        ("accepted_tokens", c_int32),
        ("prompt_ms", c_double),
        ("decode_ms", c_double),
        ("cache_salt", c_char_p),
    ]


class Engine:
    def __init__(self, loaded: "LoadedModel | None", options: ModelOptions) -> None:
        self.library = library()
        self.loaded = loaded
        self.options = options
        self.description = Description()
        self.model = c_void_p()
        self.tokenizer = c_void_p()
        self.why_no_tokenizer = "the model has no tokenizer"
        self.fallback: bytes | None = None
        self.fallbacks: list[str] = []  # That the user has not been told of.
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

    def open(self, name: bytes, stop: threading.Event) -> None:
        """`close` must follow a failure too."""
        self.options.progress = ProgressFn(lambda *_: not stop.is_set())
        with self.running, self.current_weights():
            if not self.loaded:
                call("fata_model_open", name, byref(self.options), byref(self.model))
            self.note_info()

    @contextlib.contextmanager
    def current_weights(self) -> Iterator[None]:
        """Within this, `model` is open on the weights that a loaded model has now."""
        self.check_open()
        if not self.loaded:
            yield
            return
        with self.loaded.lending(self.model, self.options):
            self.note_info()
            yield

    def note_info(self) -> None:
        info = model_info(self.model)
        self.description = Description(
            info.device.decode(errors="replace"), info.context, info.weight_format.decode()
        )
        before, self.fallback = self.fallback, info.fallback
        if self.fallback and self.fallback != before:
            self.fallbacks.append(self.fallback.decode(errors="replace"))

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
        settings: "Settings",
        send: Callable[[Piece], None],
        stop: threading.Event,
    ) -> None:
        """Each prompt's last piece has its finish reason. `send` must not raise."""
        pieces = [Reply(prompt_tokens=prompt) for prompt in prompts]

        def going() -> bool:
            return not (stop.is_set() or self.closed)

        def on_logprobs(index: int | None, logprobs: Any) -> None:
            pieces[index or 0].logprobs.append(logprobs.contents.copy())

        def on_token(user: int | None, token: int, text: int, length: int) -> bool:
            if token >= 0 or length:
                index = user or 0
                piece, pieces[index] = pieces[index], Reply(prompt_tokens=prompts[index])
                piece.text = ctypes.string_at(text, length).decode(errors="replace")
                piece.tokens = [token] if token >= 0 else []
                send(Piece(index, piece))
            return going()

        callbacks: dict[str, Any] = {"on_token": TokenFn(on_token)}
        if "top_logprobs" in settings.fields:
            callbacks["on_logprobs"] = LogprobsFn(on_logprobs)
        with self.running, self.current_weights():
            info = model_info(self.model)
            sampling = settings.sampling(info.sampling.contents, info.vocabulary)
            requests = [
                Request(
                    prompt=(c_int32 * len(prompt))(*prompt),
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
                raise InvalidError(which + request.error.decode())
        for index, (piece, request) in enumerate(zip(pieces, requests, strict=True)):
            piece.finish_reason = FINISH_REASONS[request.finish]
            piece.cached_tokens = request.cached_tokens
            piece.drafted_tokens = request.drafted_tokens
            piece.accepted_tokens = request.accepted_tokens
            send(Piece(index, piece))

    def run(self, requests: list[Request], going: Callable[[], bool]) -> None:
        """Unlike fata_generate, this also cancels the requests that still wait."""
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
