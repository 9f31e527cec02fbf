"""The keywords of a generation, and the fields of a fata_request that they become."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from fata._arguments import (
    c_string,
    is_list,
    read_bool,
    read_count,
    read_integer,
    read_real,
    wrong_type,
)
from fata._engine import Bias, Sampling
from fata._library import InvalidError

MAX_TOP_LOGPROBS = 20
MAX_FACTOR = 100
FLOAT32_MAX = 3.4e38
# To the library, 0 means off.
ABOVE_ZERO = 1e-30
FILTERS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
RANGES = {
    "temperature": (0, MAX_FACTOR),
    "top_p": (ABOVE_ZERO, 1),
    "min_p": (0, 1),
    "repetition_penalty": (ABOVE_ZERO, MAX_FACTOR),
    "presence_penalty": (-MAX_FACTOR, MAX_FACTOR),
    "frequency_penalty": (-MAX_FACTOR, MAX_FACTOR),
}


class Options(TypedDict, total=False):
    """What is None or left out takes its default, which for sampling is the model's own."""

    max_tokens: int | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None
    """Asks for each token's log-probability, and for those of this many likeliest tokens."""
    speculate: bool | None


def request_fields(options: Options, defaults: Sampling, vocabulary: int) -> dict[str, Any]:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    given = {name: value for name, value in options.items() if value is not None}
    stops = read_stops(given.get("stop", []))
    fields = {
        "max_tokens": read_count("max_tokens", given.get("max_tokens")),
        "ignore_eos": read_bool("ignore_eos", given.get("ignore_eos", False)),
        "speculate": read_bool("speculate", given.get("speculate", False)),
        "sampling": ctypes.pointer(read_sampling(given, defaults, vocabulary)),
        "stops": (ctypes.c_char_p * len(stops))(*stops),
        "stop_count": len(stops),
    }
    if "logprobs" in given:
        fields["top_logprobs"] = read_integer("logprobs", given["logprobs"], 0, MAX_TOP_LOGPROBS)
    return fields


def read_sampling(given: dict[str, object], defaults: Sampling, vocabulary: int) -> Sampling:
    sampling = Sampling.from_buffer_copy(defaults)
    for name, (least, most) in RANGES.items():
        if name in given:
            setattr(sampling, name, read_real(name, given[name], least, most))
    sampling.top_k = read_integer("top_k", given.get("top_k", sampling.top_k), 0)
    # A filter would do nothing to greedy decoding, so it asks for sampling.
    filters = any(given.get(name, off) != off for name, off in FILTERS_OFF.items())
    if filters and sampling.temperature == 0 and "temperature" not in given:
        sampling.temperature = 1
    sampling.seeded = "seed" in given
    sampling.seed = read_integer("seed", given.get("seed", 0), 0, 2**64 - 1)
    biases = read_biases(given.get("logit_bias", {}), vocabulary)
    sampling.biases, sampling.bias_count = (Bias * len(biases))(*biases), len(biases)
    return sampling


def read_biases(biases: object, vocabulary: int) -> list[Bias]:
    if not isinstance(biases, Mapping):
        raise wrong_type("logit_bias", biases, "a dict from token ids to floats")
    return [
        Bias(
            token=read_integer("a key of logit_bias", token, 0, vocabulary - 1),
            bias=read_real(f"logit_bias[{token}]", bias, -math.inf, FLOAT32_MAX),
        )
        for token, bias in biases.items()
    ]


def read_stops(stop: Any) -> list[bytes]:
    texts = stop if is_list(stop) else [stop]
    for text in texts:
        if not isinstance(text, str):
            raise wrong_type("stop", text, "a str or a list of them")
        if not text:
            raise InvalidError("stop has an empty string")
    return [c_string("stop", text) for text in texts]
