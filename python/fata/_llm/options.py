"""The keywords of a generation, and the fields of a fata_request that they become."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from fata._abi import MAX_TOP_LOGPROBS, Bias, Sampling
from fata._arguments import (
    c_string,
    is_list,
    read_bool,
    read_count,
    read_integer,
    read_real,
    wrong_type,
)
from fata._library import InvalidError, library

MAX_FACTOR = 100
FLOAT32_MAX = 3.4e38
# The least value of an option for which the library would take 0 as "off".
ABOVE_ZERO = 1e-30
RANGES = {
    "temperature": (0, MAX_FACTOR),
    "top_p": (ABOVE_ZERO, 1),
    "min_p": (0, 1),
    "repetition_penalty": (ABOVE_ZERO, MAX_FACTOR),
    "presence_penalty": (-MAX_FACTOR, MAX_FACTOR),
    "frequency_penalty": (-MAX_FACTOR, MAX_FACTOR),
}


class Options(TypedDict, total=False):
    """The keywords of a generation. One that is None or left out takes its default, which is the
    model's own if it has one."""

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
    """Each prompt of a list gets a sample of its own from it."""
    logprobs: int | None
    """Asks for each token's log-probability, and for those of this many likeliest tokens."""
    speculate: bool | None
    cache_salt: str | None
    """Calls share the prefix cache only if their salts are equal."""


class Settings:
    """A call's validated options. They are merged with the model's defaults only when the call
    starts, since a loaded model's generation config may have changed by then."""

    def __init__(self, options: Options) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {name!r}")
        given = {name: value for name, value in options.items() if value is not None}
        # Fields of a fata_request. `top_logprobs` is there only if log-probabilities are wanted.
        self.fields = read_fields(given)
        self._sampling = read_sampling(given)
        self._biases = read_biases(given.get("logit_bias", {}))

    def sampling(self, defaults: Sampling, vocabulary: int) -> Sampling:
        sampling, given = Sampling.from_buffer_copy(defaults), self._sampling
        filters = (given.get(name, 0) for name in ("top_k", "top_p", "min_p"))
        sampling.temperature = library().fata_default_temperature(defaults.temperature, *filters)
        for name, value in given.items():
            setattr(sampling, name, value)
        sampling.seeded = "seed" in given
        for bias in self._biases:
            read_integer("a key of logit_bias", bias.token, 0, vocabulary - 1)
        sampling.biases = (Bias * len(self._biases))(*self._biases)
        sampling.bias_count = len(self._biases)
        return sampling


def read_fields(given: dict[str, object]) -> dict[str, Any]:
    stops, salt = read_stops(given.get("stop", [])), given.get("cache_salt", "")
    if not isinstance(salt, str):
        raise wrong_type("cache_salt", salt, "a str")
    fields = {
        "max_tokens": read_count("max_tokens", given.get("max_tokens")),
        "ignore_eos": read_bool("ignore_eos", given.get("ignore_eos", False)),
        "speculate": read_bool("speculate", given.get("speculate", False)),
        "stops": (ctypes.c_char_p * len(stops))(*stops),
        "stop_count": len(stops),
        "cache_salt": c_string("cache_salt", salt),
    }
    if "logprobs" in given:
        fields["top_logprobs"] = read_integer("logprobs", given["logprobs"], 0, MAX_TOP_LOGPROBS)
    return fields


def read_sampling(given: dict[str, object]) -> dict[str, float]:
    values = {name: read_real(name, given[name], *RANGES[name]) for name in RANGES if name in given}
    if "top_k" in given:
        values["top_k"] = read_integer("top_k", given["top_k"], 0)
    if "seed" in given:
        values["seed"] = read_integer("seed", given["seed"], 0, 2**64 - 1)
    return values


def read_biases(biases: object) -> list[Bias]:
    if not isinstance(biases, Mapping):
        raise wrong_type("logit_bias", biases, "a dict from token ids to floats")
    return [
        Bias(
            token=read_integer("a key of logit_bias", token, 0),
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
