"""include/fata.h in ctypes: its constants, enums, callbacks, structs and functions.

The header documents all of them. A type has the header's name in CamelCase, so fata_model_options
is ModelOptions. Opaque handles are c_void_p, and so is memory that the caller must free, since
ctypes would turn a c_char_p into bytes and lose its address. tests/python/test_structure.py
compares this module with the header."""

import array
import ctypes
import enum
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

MAX_RANKS = 8
MAX_TOP_LOGPROBS = 20
MAX_BATCH = 256


class Status(enum.IntEnum):
    OK = 0
    INVALID = 1
    UNSUPPORTED = 2
    IO = 3
    NO_MEMORY = 4
    DEVICE = 5
    CANCELLED = 6


class Finish(enum.IntEnum):
    STOP = 0
    LENGTH = 1
    CANCELLED = 2
    FAILED = 3


class EventKind(enum.IntEnum):
    REASONING = 0
    CONTENT = 1
    CALL = 2
    ARGUMENTS = 3
    CALL_END = 4
    CALL_BROKEN = 5


class Part(enum.IntEnum):
    START = 0
    REASONING = 1
    CONTENT = 2
    CALL = 3
    STOPPED = 4


class Verdict(enum.IntEnum):
    NOT_PROVED = 0
    EQUAL = 1
    DIFFERENT = 2


class Stop(enum.IntEnum):
    EXHAUSTED = 0
    STATES = 1
    BUDGET = 2


class Sized(Structure):
    """A struct whose first field is its size, which is filled in unless it is given."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"size": ctypes.sizeof(self)} | fields)


class Error(Structure):
    _fields_ = (("message", c_char * 1024),)


ProgressFn = CFUNCTYPE(c_bool, c_void_p, c_char_p, c_int64, c_int64)


class Weight(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("rank", c_int32),
        ("dims", POINTER(c_int64)),
        ("address", c_void_p),
    )


class ModelOptions(Sized):
    _fields_ = (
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
        ("max_batch", c_int32),
        ("compile_ahead", c_bool),
        ("manifest", c_char_p),
        ("activations", c_char_p),
    )


class ReplyForm(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("warning", c_char_p),
        ("takes_tools", c_bool),
        ("reasoning_begin", c_char_p),
        ("reasoning_end", c_char_p),
        ("content_begin", c_char_p),
        ("calls_begin", c_char_p),
        ("calls_end", c_char_p),
        ("call", c_char_p),
        ("other_call", c_char_p),
        ("call_separator", c_char_p),
        ("argument", c_char_p),
        ("argument_separator", c_char_p),
        ("string_argument", c_char_p),
        ("quote", c_char_p),
    )


class ReaderOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("prompt", POINTER(c_int32)),
        ("prompt_count", c_size_t),
        ("tools", c_char_p),
        ("stops", POINTER(c_char_p)),
        ("stop_count", c_size_t),
        ("streams_calls", c_bool),
        ("one_call", c_bool),
        ("calls_first", c_bool),
        ("is_constrained", c_bool),
    )


class Event(Structure):
    _fields_ = (("kind", c_int), ("text", c_void_p), ("length", c_size_t))


class Bias(Structure):
    _fields_ = (("token", c_int32), ("bias", c_float))


class Sampling(Sized):
    _fields_ = (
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
        ("seed", c_uint64),
    )


class ModelInfo(Structure):
    _fields_ = (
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
        ("max_batch", c_int32),
    )


class ModelUsage(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("running", c_int32),
        ("waiting", c_int32),
        ("pages", c_int32),
        ("held_pages", c_int32),
    )


class RuleKind(enum.IntEnum):
    LITERAL = 0
    PAIR = 1
    EITHER = 2
    REPEAT = 3
    ONE_OF = 4
    NONE_OF = 5
    TOKEN = 6
    SCHEMA = 7
    ARGUMENTS = 8
    UNTIL = 9


class Rule(Structure):
    _fields_ = (
        ("kind", c_int),
        ("first", c_int32),
        ("second", c_int32),
        ("min", c_int32),
        ("max", c_int32),
        ("token", c_int32),
        ("text", c_char_p),
        ("length", c_size_t),
        ("name", c_char_p),
    )


TokenFn = CFUNCTYPE(c_bool, c_void_p, c_int32, c_void_p, c_size_t)


class Logprobs(Structure):
    _fields_ = (
        ("position", c_int32),
        ("token", c_int32),
        ("logprob", c_float),
        ("top_count", c_int32),
        ("top_tokens", POINTER(c_int32)),
        ("top_logprobs", POINTER(c_float)),
    )


LogprobsFn = CFUNCTYPE(None, c_void_p, POINTER(Logprobs))
MaskFn = CFUNCTYPE(c_bool, c_void_p, POINTER(c_uint32))
EndFn = CFUNCTYPE(None, c_void_p)
StopsApplyFn = CFUNCTYPE(c_bool, c_void_p, c_int32)


class Request(Sized):
    _fields_ = (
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
        ("on_mask", MaskFn),
        ("on_end", EndFn),
        ("finish", c_int),
        ("status", c_int),
        ("error", Error),
        ("token_count", c_int32),
        ("cached_tokens", c_int32),
        ("drafted_tokens", c_int32),
        ("accepted_tokens", c_int32),
        ("prompt_ms", c_double),
        ("decode_ms", c_double),
        ("cache_salt", c_char_p),
        ("stops_apply", StopsApplyFn),
        ("stop_tokens", POINTER(c_int32)),
        ("stop_token_count", c_size_t),
        ("min_tokens", c_int32),
        ("matched_stop", c_int32),
        ("grammar", c_void_p),
    )


class TranscriptEvent(Structure):
    _fields_ = (("kind", c_int), ("length", c_size_t))


class Transcript(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("reader", c_void_p),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("text", c_void_p),
        ("text_length", c_size_t),
        ("scored_tokens", POINTER(c_int32)),
        ("logprobs", POINTER(c_float)),
        ("logprob_count", c_size_t),
        ("events", POINTER(TranscriptEvent)),
        ("event_count", c_size_t),
        ("event_text", c_void_p),
        ("event_text_length", c_size_t),
        ("out_of_memory", c_bool),
        ("lookahead", c_void_p),
    )


class Benchmark(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("batch", c_int32),
        ("context", c_int32),
        ("prompt_tokens", c_int32),
        ("sampling", POINTER(Sampling)),
        ("step_ms", c_double),
        ("step_bytes", c_double),
        ("read_bytes_per_second", c_double),
        ("first_token_ms", c_double),
        ("longest_context", c_int32),
    )


class CompileOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("emit", c_char_p),
        ("arch", c_char_p),
        ("rows", c_int32),
        ("progress", ProgressFn),
        ("user", c_void_p),
        ("loop", c_bool),
        ("weight_format", c_char_p),
        ("lora", c_char_p),
        ("ranks", c_int32),
        ("max_context", c_int64),
        ("prefill", c_bool),
    )


LineFn = CFUNCTYPE(c_bool, c_void_p, c_char_p)


class Optimization(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("arch", c_char_p),
        ("threads", c_int32),
        ("budget_seconds", c_double),
        ("again", c_bool),
        ("no_default", c_bool),
        ("no_pruning", c_bool),
        ("on_line", LineFn),
        ("progress", ProgressFn),
        ("user", c_void_p),
        ("weight_format", c_char_p),
        ("reused", c_bool),
        ("timed", c_bool),
        ("stop", c_int),
        ("verdict", c_int),
        ("states", c_int64),
        ("search_seconds", c_double),
        ("before_us", c_double),
        ("after_us", c_double),
    )


class ProgramOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("threads", c_int32),
        ("no_tuning", c_bool),
    )


class Tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("role", c_char_p),
        ("type", c_char_p),
        ("rank", c_int32),
        ("page_length", c_int32),
        ("dims", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


class LoopOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("threads", c_int32),
        ("profile", c_bool),
        ("ranks", c_int32),
        ("rank", c_int32),
    )


StepFn = CFUNCTYPE(c_bool, c_void_p, POINTER(c_int32))


class LoopRequest(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", POINTER(c_int32)),
        ("positions", POINTER(c_int32)),
        ("rows", c_size_t),
        ("steps", c_int32),
        ("end_ids", POINTER(c_int32)),
        ("end_id_count", c_size_t),
        ("on_step", StepFn),
        ("user", c_void_p),
    )


# Each function's result, then its parameters.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "fata_version": (c_char_p,),
    "fata_free": (None, c_void_p),
    "fata_doctor": (c_void_p,),
    "fata_tokenizer_close": (None, c_void_p),
    "fata_token_bytes": (c_void_p, c_void_p, c_int32, POINTER(c_size_t)),
    "fata_added_token": (c_int32, c_void_p, c_char_p, c_size_t),
    "fata_has_chat_template": (c_bool, c_void_p),
    "fata_reply_form_of": (POINTER(ReplyForm), c_void_p),
    "fata_is_marker": (c_bool, c_void_p, c_int32),
    "fata_reader_twin": (c_void_p, c_void_p),
    "fata_reader_close": (None, c_void_p),
    "fata_reader_push": (None, c_void_p, c_int32, c_char_p, c_size_t),
    "fata_reader_finish": (None, c_void_p),
    "fata_reader_next": (c_bool, c_void_p, POINTER(Event)),
    "fata_reader_part": (c_int, c_void_p),
    "fata_reader_matched_stop": (c_int32, c_void_p),
    "fata_reader_stops_apply": (c_bool, c_void_p, c_int32),
    "fata_grammar_free": (None, c_void_p),
    "fata_model_close": (None, c_void_p),
    "fata_default_temperature": (c_float, c_float, c_int32, c_double, c_double),
    "fata_info": (POINTER(ModelInfo), c_void_p),
    "fata_transcript_on_token": (c_bool, c_void_p, c_int32, c_void_p, c_size_t),
    "fata_transcript_on_logprobs": (None, c_void_p, POINTER(Logprobs)),
    "fata_transcript_stops_apply": (c_bool, c_void_p, c_int32),
    "fata_transcript_finish": (None, POINTER(Transcript)),
    "fata_transcript_clear": (None, POINTER(Transcript)),
    "fata_interrupt": (None, c_void_p),
    "fata_cancel": (None, c_void_p, POINTER(Request)),
    "fata_program_close": (None, c_void_p),
    "fata_program_tensor": (POINTER(Tensor), c_void_p, c_size_t),
    "fata_program_warnings": (c_char_p, c_void_p),
    "fata_loop_close": (None, c_void_p),
}
# These functions return a fata_status, and take a fata_error after the listed parameters.
FALLIBLE: dict[str, tuple[Any, ...]] = {
    "fata_pull": (c_char_p, ProgressFn, c_void_p, POINTER(c_void_p)),
    "fata_tokenizer_open": (c_char_p, ProgressFn, c_void_p, POINTER(c_void_p)),
    "fata_tokenize": (c_void_p, c_char_p, c_size_t, POINTER(POINTER(c_int32)), POINTER(c_size_t)),
    "fata_tokenize_bare": (
        c_void_p,
        c_char_p,
        c_size_t,
        POINTER(POINTER(c_int32)),
        POINTER(c_size_t),
    ),
    "fata_detokenize": (
        c_void_p,
        POINTER(c_int32),
        c_size_t,
        c_bool,
        POINTER(c_void_p),
        POINTER(c_size_t),
    ),
    "fata_set_chat_template": (c_void_p, c_char_p, c_size_t),
    "fata_tokenize_chat": (
        c_void_p,
        c_char_p,
        c_size_t,
        POINTER(POINTER(c_int32)),
        POINTER(c_size_t),
    ),
    "fata_tokenize_history": (
        c_void_p,
        c_char_p,
        c_size_t,
        POINTER(POINTER(c_int32)),
        POINTER(c_size_t),
    ),
    "fata_reader_open": (c_void_p, POINTER(ReaderOptions), POINTER(c_void_p)),
    "fata_grammar_from_schema": (c_void_p, c_char_p, c_size_t, POINTER(c_void_p)),
    "fata_grammar_from_rules": (c_void_p, POINTER(Rule), c_size_t, c_int32, POINTER(c_void_p)),
    "fata_prepare_reply": (
        c_void_p,
        POINTER(c_int32),
        c_size_t,
        c_char_p,
        POINTER(c_void_p),
        POINTER(c_void_p),
    ),
    "fata_model_open": (c_char_p, POINTER(ModelOptions), POINTER(c_void_p)),
    "fata_follow": (c_void_p,),
    "fata_update_weights": (c_void_p, POINTER(Weight), c_size_t),
    "fata_update_generation_config": (c_void_p, c_char_p),
    "fata_prepare": (c_void_p,),
    "fata_usage": (c_void_p, POINTER(ModelUsage)),
    "fata_submit": (c_void_p, POINTER(Request)),
    "fata_advance": (c_void_p, POINTER(c_size_t)),
    "fata_generate": (c_void_p, POINTER(POINTER(Request)), c_size_t),
    "fata_logits": (c_void_p, POINTER(c_int32), c_size_t, POINTER(c_float)),
    "fata_bench": (c_void_p, POINTER(Benchmark)),
    "fata_profile": (c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "fata_compile": (
        c_char_p,
        POINTER(CompileOptions),
        POINTER(c_void_p),
        POINTER(c_size_t),
        POINTER(c_void_p),
    ),
    "fata_verify": (c_char_p, c_char_p, POINTER(c_int), POINTER(c_void_p)),
    "fata_optimize": (c_char_p, POINTER(Optimization), POINTER(c_void_p)),
    "fata_program_open": (c_char_p, POINTER(ProgramOptions), POINTER(c_void_p)),
    "fata_program_launch": (c_void_p, POINTER(c_void_p), c_size_t, c_void_p),
    "fata_program_wait": (c_void_p, c_void_p),
    "fata_loop_open": (
        c_char_p,
        POINTER(c_void_p),
        c_size_t,
        POINTER(LoopOptions),
        POINTER(c_void_p),
    ),
    "fata_loop_run": (c_void_p, POINTER(LoopRequest)),
    "fata_loop_profile": (c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}
SIGNATURES |= {name: (c_int, *parameters, POINTER(Error)) for name, parameters in FALLIBLE.items()}


def load(path: Path, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Opens libfata.so, and gives each function its signature."""
    library = kind(str(path))
    for name, (result, *parameters) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def int32_array(values: Sequence[int]) -> "ctypes.Array[c_int32]":
    return (c_int32 * len(values)).from_buffer_copy(array.array("i", list(values)))
