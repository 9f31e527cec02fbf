"""Calls include/fata.h directly, through the package's binding, with nothing checked in Python."""

import ctypes as c
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

# Child processes of the tests import this module without pytest's search path.
sys.path.append(str(Path(__file__).resolve().parents[2] / "python"))

from fata import _abi as abi

OK, INVALID, UNSUPPORTED, IO, NO_MEMORY, DEVICE, CALL_CANCELLED = abi.Status
STOP, LENGTH, CANCELLED, FAILED = abi.Finish


class FataError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Library:
    def __init__(self, build_dir: Path):
        self.dll = abi.load(build_dir / "libfata.so")

    def call(self, name, *args):
        """Calls a function whose last parameter is the error, and raises that."""
        error = abi.Error()
        status = getattr(self.dll, name)(*args, error)
        if status != OK:
            raise FataError(status, error.message.decode(errors="replace"))

    def take(self, pointer, size=-1) -> bytes:
        data = c.string_at(pointer, size)
        self.dll.fata_free(pointer)
        return data

    def emit(self, name, level, arch="cpu", rows=1) -> str:
        options = abi.CompileOptions(emit=level.encode(), arch=arch.encode(), rows=rows)
        text, size = c.c_void_p(), c.c_size_t()
        outputs = c.byref(text), c.byref(size), None
        self.call("fata_compile", str(name).encode(), c.byref(options), *outputs)
        return self.take(text, size.value).decode()

    def optimize(self, name, **fields):
        """Returns the filled struct and the report."""
        optimization, report = abi.Optimization(**fields), c.c_void_p()
        self.call("fata_optimize", str(name).encode(), c.byref(optimization), c.byref(report))
        return optimization, self.take(report).decode()


class Handle:
    """Closes itself at the end of a `with`."""

    def __init__(self, library, kind, name, *args):
        self.library, self.kind, self.handle = library, kind, c.c_void_p()
        library.call(f"fata_{kind}_open", str(name).encode(), *args, c.byref(self.handle))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        getattr(self.library.dll, f"fata_{self.kind}_close")(self.handle)

    def call(self, name, *args):
        self.library.call(name, self.handle, *args)


class Tokenizer(Handle):
    def __init__(self, library, name):
        super().__init__(library, "tokenizer", name, abi.ProgressFn(), None)

    def encode(self, text, function="fata_tokenize"):
        data, ids, count = text.encode(), c.POINTER(c.c_int32)(), c.c_size_t()
        self.call(function, data, len(data), c.byref(ids), c.byref(count))
        return np.frombuffer(self.library.take(ids, 4 * count.value), np.int32).tolist()

    def chat(self, **variables):
        return self.encode(json.dumps(variables), "fata_tokenize_chat")


@dataclass
class Layout:
    name: str
    role: str
    type: str
    page_length: int
    dims: list[int]
    strides: list[int]


class Program(Handle):
    def __init__(self, library, path, device=b"cpu", **options):
        options = abi.ProgramOptions(device=device, **options)
        super().__init__(library, "program", path, c.byref(options))
        self.layouts = []
        while found := library.dll.fata_program_tensor(self.handle, len(self.layouts)):
            t = found.contents
            words = (word.decode() for word in (t.name, t.role, t.type))
            self.layouts.append(
                Layout(*words, t.page_length, t.dims[: t.rank], t.strides[: t.rank])
            )

    def launch(self, addresses):
        array = (c.c_void_p * len(addresses))(*addresses)
        self.call("fata_program_launch", array, len(addresses), None)
        self.call("fata_program_wait", None)


@dataclass
class Ask:
    prompt: list[int]
    max_tokens: int = 0
    ignore_eos: bool = False
    tokenizer: Tokenizer | None = None
    cancel_after: int | None = None
    sampling: dict | None = None  # The arguments of make_sampling.
    stops: tuple[bytes, ...] = ()
    speculate: bool = False
    top_logprobs: int | None = None  # None asks for no log-probabilities.
    score_prompt: bool = False
    mask: Callable | None = None  # From the reply's tokens to the allowed ids, and if it may end.
    cache_salt: bytes | None = None
    stops_apply: Callable | None = None  # Takes the next token.
    stop_tokens: tuple[int, ...] = ()
    min_tokens: int = 0


@dataclass
class Score:
    position: int
    token: int
    logprob: float
    tops: dict[int, float]


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    text: bytes = b""
    finish: int | None = None
    scores: list[Score] = field(default_factory=list)
    request: c.Structure | None = field(default=None, compare=False, repr=False)


def make_sampling(biases=None, **fields):
    pairs = list((biases or {}).items())
    array = (abi.Bias * len(pairs))(*pairs)
    return c.pointer(
        abi.Sampling(biases=array, bias_count=len(pairs), seeded="seed" in fields, **fields)
    )


def make_reply(ask: Ask) -> Reply:
    """An empty reply, which its request fills in."""
    reply = Reply()

    def on_token(_, token, text, length):
        reply.text += c.string_at(text, length)
        if token >= 0:
            reply.tokens.append(token)
        return len(reply.tokens) != ask.cancel_after

    def on_logprobs(_, pointer):
        s = pointer.contents
        tops = {s.top_tokens[i]: s.top_logprobs[i] for i in range(s.top_count)}
        reply.scores.append(Score(s.position, s.token, s.logprob, tops))

    def on_mask(_, words):
        allowed, may_end = ask.mask(reply.tokens)
        for token in allowed:
            words[token // 32] |= 1 << token % 32
        return may_end

    def on_end(_):
        reply.finish = reply.request.finish

    reply.request = abi.Request(
        prompt=abi.int32_array(ask.prompt),
        prompt_count=len(ask.prompt),
        max_tokens=ask.max_tokens,
        ignore_eos=ask.ignore_eos,
        tokenizer=ask.tokenizer and ask.tokenizer.handle,
        on_token=abi.TokenFn(on_token),
        sampling=None if ask.sampling is None else make_sampling(**ask.sampling),
        stops=(c.c_char_p * len(ask.stops))(*ask.stops),
        stop_count=len(ask.stops),
        speculate=ask.speculate,
        on_logprobs=abi.LogprobsFn() if ask.top_logprobs is None else abi.LogprobsFn(on_logprobs),
        top_logprobs=ask.top_logprobs or 0,
        score_prompt=ask.score_prompt,
        on_end=abi.EndFn(on_end),
        on_mask=abi.MaskFn(on_mask) if ask.mask else abi.MaskFn(),
        cache_salt=ask.cache_salt,
        stop_tokens=abi.int32_array(ask.stop_tokens),
        stop_token_count=len(ask.stop_tokens),
        min_tokens=ask.min_tokens,
        stops_apply=abi.StopsApplyFn(lambda _, t: ask.stops_apply(t))
        if ask.stops_apply
        else abi.StopsApplyFn(),
    )
    return reply


class Model(Handle):
    """The prefix cache is off unless asked for, since most tests compare replies bit for bit."""

    def __init__(self, library, name, device="cpu", prefix_cache=False, **options):
        options = abi.ModelOptions(
            device=device.encode(), no_prefix_cache=not prefix_cache, **options
        )
        super().__init__(library, "model", name, c.byref(options))
        self.info = library.dll.fata_info(self.handle).contents

    def logits(self, tokens) -> np.ndarray:
        out = np.empty((len(tokens), self.info.vocabulary), np.float32)
        address = out.ctypes.data_as(c.POINTER(c.c_float))
        self.call("fata_logits", abi.int32_array(tokens), len(tokens), address)
        return out

    def batch(self, asks: list[Ask]) -> list[Reply]:
        replies = [make_reply(ask) for ask in asks]
        pointers = (c.POINTER(abi.Request) * len(asks))(*(c.pointer(r.request) for r in replies))
        self.call("fata_generate", pointers, len(asks))
        for reply in replies:
            assert reply.request.token_count == len(reply.tokens)
        return replies

    def submit(self, ask: Ask) -> Reply:
        """The caller keeps the reply until it has ended."""
        reply = make_reply(ask)
        self.call("fata_submit", c.byref(reply.request))
        return reply

    def drain(self, asks: list[Ask]) -> list[Reply]:
        """As batch, but a request may fail."""
        replies = [self.submit(ask) for ask in asks]
        while self.advance():
            pass
        return replies

    def cancel(self, reply: Reply):
        self.library.dll.fata_cancel(self.handle, c.byref(reply.request))

    def advance(self) -> int:
        unfinished = c.c_size_t()
        self.call("fata_advance", c.byref(unfinished))
        return unfinished.value

    def usage(self):
        usage = abi.ModelUsage()
        self.call("fata_usage", c.byref(usage))
        return usage.running, usage.waiting, usage.held_pages

    def generate(self, *args, **kwargs) -> Reply:
        return self.batch([Ask(*args, **kwargs)])[0]

    def bench(self, **fields):
        benchmark = abi.Benchmark(**fields)
        self.call("fata_bench", c.byref(benchmark))
        return benchmark

    def profile(self) -> tuple[bytes, bytes]:
        trace, table = c.c_void_p(), c.c_void_p()
        self.call("fata_profile", c.byref(trace), c.byref(table))
        return self.library.take(trace), self.library.take(table)
