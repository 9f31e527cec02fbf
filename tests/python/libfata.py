"""include/fata.h through ctypes, for tests."""

import ctypes as c
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

OK, INVALID, UNSUPPORTED, IO, NO_MEMORY, DEVICE, CALL_CANCELLED = range(7)
STOP, LENGTH, CANCELLED, FAILED = range(4)
NOT_PROVED, EQUAL, DIFFERENT = range(3)
STOP_EXHAUSTED, STOP_STATES, STOP_BUDGET = range(3)

TOKEN_FN = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_int32, c.c_void_p, c.c_size_t)
LINE_FN = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_char_p)
IDS = c.POINTER(c.c_int32)


def struct(**fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


ModelOptions = struct(
    size=c.c_size_t,
    device=c.c_char_p,
    threads=c.c_int32,
    kv_tokens=c.c_int32,
    no_megakernel=c.c_bool,
    profile=c.c_bool,
    progress=c.c_void_p,
    user=c.c_void_p,
    config_json=c.c_char_p,
    weights=c.c_void_p,
    weight_count=c.c_size_t,
    no_prefix_cache=c.c_bool,
    weight_format=c.c_char_p,
    lora=c.c_char_p,
    ranks=c.c_int32,
    mpi=c.c_bool,
    max_context=c.c_int32,
)
Bias = struct(token=c.c_int32, bias=c.c_float)
Sampling = struct(
    size=c.c_size_t,
    temperature=c.c_float,
    top_k=c.c_int32,
    top_p=c.c_float,
    min_p=c.c_float,
    repetition_penalty=c.c_float,
    presence_penalty=c.c_float,
    frequency_penalty=c.c_float,
    biases=c.POINTER(Bias),
    bias_count=c.c_size_t,
    seeded=c.c_bool,
    seed=c.c_uint64,
)
Logprobs = struct(
    position=c.c_int32,
    token=c.c_int32,
    logprob=c.c_float,
    top_count=c.c_int32,
    top_tokens=IDS,
    top_logprobs=c.POINTER(c.c_float),
)
LOGPROBS_FN = c.CFUNCTYPE(None, c.c_void_p, c.POINTER(Logprobs))
END_FN = c.CFUNCTYPE(None, c.c_void_p)
MASK_FN = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.POINTER(c.c_uint32))
APPLY_FN = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_int32)
Info = struct(
    device=c.c_char_p,
    fallback=c.c_char_p,
    vocabulary=c.c_int32,
    context=c.c_int32,
    weight_bytes=c.c_int64,
    kv_bytes=c.c_int64,
    sampling=c.POINTER(Sampling),
    weight_format=c.c_char_p,
)
Request = struct(
    size=c.c_size_t,
    prompt=IDS,
    prompt_count=c.c_size_t,
    max_tokens=c.c_int32,
    ignore_eos=c.c_bool,
    tokenizer=c.c_void_p,
    on_token=TOKEN_FN,
    user=c.c_void_p,
    sampling=c.POINTER(Sampling),
    stops=c.POINTER(c.c_char_p),
    stop_count=c.c_size_t,
    speculate=c.c_bool,
    on_logprobs=LOGPROBS_FN,
    top_logprobs=c.c_int32,
    score_prompt=c.c_bool,
    on_mask=MASK_FN,
    on_end=END_FN,
    finish=c.c_int,
    status=c.c_int,
    error=c.c_char * 1024,
    token_count=c.c_int32,
    cached_tokens=c.c_int32,
    drafted_tokens=c.c_int32,
    accepted_tokens=c.c_int32,
    prompt_ms=c.c_double,
    decode_ms=c.c_double,
    cache_salt=c.c_char_p,
    stops_apply=APPLY_FN,
)
Usage = struct(
    size=c.c_size_t, running=c.c_int32, waiting=c.c_int32, pages=c.c_int32, held_pages=c.c_int32
)
Benchmark = struct(
    size=c.c_size_t,
    batch=c.c_int32,
    context=c.c_int32,
    prompt_tokens=c.c_int32,
    sampling=c.POINTER(Sampling),
    step_ms=c.c_double,
    step_bytes=c.c_double,
    read_bytes_per_second=c.c_double,
    first_token_ms=c.c_double,
)
CompileOptions = struct(
    size=c.c_size_t,
    emit=c.c_char_p,
    arch=c.c_char_p,
    rows=c.c_int32,
    progress=c.c_void_p,
    user=c.c_void_p,
)
Optimization = struct(
    size=c.c_size_t,
    device=c.c_char_p,
    arch=c.c_char_p,
    threads=c.c_int32,
    budget_seconds=c.c_double,
    again=c.c_bool,
    no_default=c.c_bool,
    no_pruning=c.c_bool,
    on_line=LINE_FN,
    progress=c.c_void_p,
    user=c.c_void_p,
    weight_format=c.c_char_p,
    reused=c.c_bool,
    timed=c.c_bool,
    stop=c.c_int,
    verdict=c.c_int,
    states=c.c_int64,
    search_seconds=c.c_double,
    before_us=c.c_double,
    after_us=c.c_double,
)
ProgramOptions = struct(size=c.c_size_t, device=c.c_char_p, threads=c.c_int32, no_tuning=c.c_bool)
Tensor = struct(
    name=c.c_char_p,
    role=c.c_char_p,
    type=c.c_char_p,
    rank=c.c_int32,
    page_length=c.c_int32,
    dims=c.POINTER(c.c_int64),
    strides=c.POINTER(c.c_int64),
)


def sized(kind, **fields):
    return kind(size=c.sizeof(kind), **fields)


def id_array(tokens):
    return (c.c_int32 * len(tokens))(*tokens)


class FataError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Library:
    def __init__(self, build_dir: Path):
        self.dll = c.CDLL(str(build_dir / "libfata.so"))
        self.dll.fata_info.restype = c.POINTER(Info)
        self.dll.fata_has_chat_template.restype = c.c_bool
        self.dll.fata_program_tensor.restype = c.POINTER(Tensor)

    def call(self, name, *args):
        """Calls a function whose last parameter is the error, and raises that."""
        error = c.create_string_buffer(1024)
        status = getattr(self.dll, name)(*args, error)
        if status != OK:
            raise FataError(status, error.value.decode(errors="replace"))

    def take(self, pointer, size=-1) -> bytes:
        data = c.string_at(pointer, size)
        self.dll.fata_free(pointer)
        return data

    def emit(self, name, level, arch="cpu", rows=1) -> str:
        options = sized(CompileOptions, emit=level.encode(), arch=arch.encode(), rows=rows)
        text, size = c.c_void_p(), c.c_size_t()
        outputs = c.byref(text), c.byref(size), None
        self.call("fata_compile", str(name).encode(), c.byref(options), *outputs)
        return self.take(text, size.value).decode()

    def optimize(self, name, **fields):
        """Returns the filled struct and the report."""
        optimization, report = sized(Optimization, **fields), c.c_void_p()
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
        super().__init__(library, "tokenizer", name, None, None)

    def encode(self, text, function="fata_tokenize"):
        data, ids, count = text.encode(), IDS(), c.c_size_t()
        self.call(function, data, c.c_size_t(len(data)), c.byref(ids), c.byref(count))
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
        options = sized(ProgramOptions, device=device, **options)
        super().__init__(library, "program", path, c.byref(options))
        self.layouts = []
        while found := library.dll.fata_program_tensor(self.handle, c.c_size_t(len(self.layouts))):
            t = found.contents
            words = (word.decode() for word in (t.name, t.role, t.type))
            self.layouts.append(
                Layout(*words, t.page_length, t.dims[: t.rank], t.strides[: t.rank])
            )

    def launch(self, addresses):
        array = (c.c_void_p * len(addresses))(*addresses)
        self.call("fata_program_launch", array, c.c_size_t(len(addresses)), None)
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
    array = (Bias * len(pairs))(*pairs)
    return c.pointer(
        sized(Sampling, biases=array, bias_count=len(pairs), seeded="seed" in fields, **fields)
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

    reply.request = sized(
        Request,
        prompt=id_array(ask.prompt),
        prompt_count=len(ask.prompt),
        max_tokens=ask.max_tokens,
        ignore_eos=ask.ignore_eos,
        tokenizer=ask.tokenizer and ask.tokenizer.handle,
        on_token=TOKEN_FN(on_token),
        sampling=None if ask.sampling is None else make_sampling(**ask.sampling),
        stops=(c.c_char_p * len(ask.stops))(*ask.stops),
        stop_count=len(ask.stops),
        speculate=ask.speculate,
        on_logprobs=LOGPROBS_FN() if ask.top_logprobs is None else LOGPROBS_FN(on_logprobs),
        top_logprobs=ask.top_logprobs or 0,
        score_prompt=ask.score_prompt,
        on_end=END_FN(on_end),
        on_mask=MASK_FN(on_mask) if ask.mask else MASK_FN(),
        cache_salt=ask.cache_salt,
        stops_apply=APPLY_FN(lambda _, t: ask.stops_apply(t)) if ask.stops_apply else APPLY_FN(),
    )
    return reply


class Model(Handle):
    """The prefix cache is off unless asked for, since most tests compare replies bit for bit."""

    def __init__(self, library, name, device="cpu", prefix_cache=False, **options):
        options = sized(
            ModelOptions, device=device.encode(), no_prefix_cache=not prefix_cache, **options
        )
        super().__init__(library, "model", name, c.byref(options))
        self.info = library.dll.fata_info(self.handle).contents

    def logits(self, tokens) -> np.ndarray:
        out = np.empty((len(tokens), self.info.vocabulary), np.float32)
        address = out.ctypes.data_as(c.c_void_p)
        self.call("fata_logits", id_array(tokens), c.c_size_t(len(tokens)), address)
        return out

    def batch(self, asks: list[Ask]) -> list[Reply]:
        replies = [make_reply(ask) for ask in asks]
        pointers = (c.POINTER(Request) * len(asks))(*(c.pointer(r.request) for r in replies))
        self.call("fata_generate", pointers, c.c_size_t(len(asks)))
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
        usage = sized(Usage)
        self.call("fata_usage", c.byref(usage))
        return usage.running, usage.waiting, usage.held_pages

    def generate(self, *args, **kwargs) -> Reply:
        return self.batch([Ask(*args, **kwargs)])[0]

    def bench(self, **fields):
        benchmark = sized(Benchmark, **fields)
        self.call("fata_bench", c.byref(benchmark))
        return benchmark

    def profile(self) -> tuple[bytes, bytes]:
        trace, table = c.c_void_p(), c.c_void_p()
        self.call("fata_profile", c.byref(trace), c.byref(table))
        return self.library.take(trace), self.library.take(table)
