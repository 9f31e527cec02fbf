"""The keywords of a generation, and the fields of a fata_request that they become."""

import ctypes
import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, TypedDict

from fata._abi import MAX_TOP_LOGPROBS, Bias, Sampling, int32_array
from fata._arguments import (
    c_string,
    is_list,
    read_bool,
    read_count,
    read_integer,
    read_real,
    wrong_type,
)
from fata._library import InvalidError, quick_library
from fata._llm.tokenizer import read_ids

MAX_FACTOR = 100
FLOAT32_MAX = 3.4e38
# The least value of an option for which the library would take 0 as "off".
ABOVE_ZERO = 1e-30
THINKING_SWITCHES = ("enable_thinking", "thinking")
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
    min_tokens: int | None
    """No end of sequence, stop token or stop string ends a reply within this many tokens."""
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    """In a chat, these apply to the content, unless they are tags such as `</think>`."""
    stop_token_ids: Sequence[int] | None
    """Such a token ends the reply, also with `ignore_eos`. It is in `tokens`, but adds no text."""
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    """Each reply of a call gets a sample of its own from it."""
    logprobs: int | None
    """Asks for each token's log-probability, and for those of this many likeliest tokens."""
    prompt_logprobs: int | None
    """The same for the prompt's tokens."""
    schema: Mapping[str, Any] | type | None
    """A JSON Schema, or a pydantic model, that the reply must fit. In a chat it applies to the
    content, and leaves the reasoning free."""
    speculate: bool | None
    cache_salt: str | None
    """Calls share the prefix cache only if their salts are equal."""


class ChatOptions(Options, total=False):
    """The keywords of a chat."""

    tools: Sequence[Mapping[str, Any]] | None
    """In OpenAI's form. The parameters of a function with `"strict": True` are enforced."""
    tool_choice: str | Mapping[str, Any] | None
    """As in OpenAI's API, or a tool's name. A call that is required always fits its parameters."""
    continue_final_message: bool | None
    """The reply goes on with the last message, in place of beginning a new one."""
    variables: Mapping[str, Any] | None
    """More variables for the chat template, such as `enable_thinking`."""


def given_options(options: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Those that are not None. `kind` is Options or ChatOptions."""
    for name in options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    return {name: value for name, value in options.items() if value is not None}


class Settings:
    """A prompt's validated options. They are merged with the model's defaults only when the call
    starts, since a loaded model's generation config may have changed by then."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.logprobs = read_top_count("logprobs", given)
        self.prompt_logprobs = read_top_count("prompt_logprobs", given)
        self.stops = read_stops(given.get("stop", []))
        stop_ids = given.get("stop_token_ids", [])
        self.stop_token_ids = read_ids(
            "stop_token_ids", sorted(stop_ids) if isinstance(stop_ids, Set) else stop_ids
        )
        self.variables = read_variables(given)
        self.has_tools = "tools" in given  # Even with tool_choice="none", calls may be in the chat.
        self.schema = read_schema(given.get("schema"))
        self.demands: dict[str, Any] = read_tools(given) | {  # For fata_prepare_reply.
            "schema": self.schema,
            "stop": self.stops,
            "may_reason": all(self.variables.get(key, True) for key in THINKING_SWITCHES),
        }
        self.fields = self._read_fields(given)  # Of a fata_request.
        self._sampling = read_sampling(given)
        self._biases = read_biases(given.get("logit_bias", {}))

    def sampling(self, defaults: Sampling, vocabulary: int, has_siblings: bool) -> Sampling:
        sampling, given = Sampling.from_buffer_copy(defaults), self._sampling
        filters = (given.get(name, 0) for name in ("top_k", "top_p", "min_p"))
        usual = quick_library().fata_default_temperature(defaults.temperature, *filters)
        # Greedy replies would all be the same, which nobody who asks for several means.
        sampling.temperature = usual or float(has_siblings)
        for name, value in given.items():
            setattr(sampling, name, value)
        sampling.seeded = "seed" in given
        for bias in self._biases:
            read_integer("a key of logit_bias", bias.token, 0, vocabulary - 1)
        sampling.biases = (Bias * len(self._biases))(*self._biases)
        sampling.bias_count = len(self._biases)
        return sampling

    def _read_fields(self, given: Mapping[str, Any]) -> dict[str, Any]:
        stops, salt = [c_string("stop", text) for text in self.stops], given.get("cache_salt", "")
        if not isinstance(salt, str):
            raise wrong_type("cache_salt", salt, "a str")
        return {
            "max_tokens": read_count("max_tokens", given.get("max_tokens")),
            "min_tokens": read_integer("min_tokens", given.get("min_tokens", 0), 0),
            "ignore_eos": read_bool("ignore_eos", given.get("ignore_eos", False)),
            "speculate": read_bool("speculate", given.get("speculate", False)),
            "stops": (ctypes.c_char_p * len(stops))(*stops),
            "stop_count": len(stops),
            "stop_tokens": int32_array(self.stop_token_ids),
            "stop_token_count": len(self.stop_token_ids),
            "cache_salt": c_string("cache_salt", salt),
        }


def read_top_count(name: str, given: Mapping[str, Any]) -> int | None:
    return read_integer(name, given[name], 0, MAX_TOP_LOGPROBS) if name in given else None


def read_variables(given: Mapping[str, Any]) -> dict[str, Any]:
    """The chat template's variables, other than the messages."""
    variables = given.get("variables", {})
    if not isinstance(variables, Mapping):
        raise wrong_type("variables", variables, "a dict")
    if read_bool("continue_final_message", given.get("continue_final_message", False)):
        return {**variables, "continue_final_message": True}
    return dict(variables)


def read_schema(schema: Any) -> dict[str, Any] | None:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping | None):
        raise wrong_type("schema", schema, "a dict or a pydantic model")
    return None if schema is None else dict(schema)


def read_tools(given: Mapping[str, Any]) -> dict[str, Any]:
    tools, choice = given.get("tools", []), given.get("tool_choice", "auto")
    if not is_list(tools) or not all(isinstance(tool, Mapping) for tool in tools):
        raise wrong_type("tools", tools, "a list of dicts")
    tools = [dict(tool) for tool in tools]
    if isinstance(choice, Mapping) and isinstance(function := choice.get("function"), Mapping):
        return {"tools": tools, "tool": function.get("name", "")}
    if not isinstance(choice, str):
        raise wrong_type("tool_choice", choice, "'auto', 'none', 'required' or a tool's name")
    if choice in ("auto", "required"):
        return {"tools": tools, "needs_call": choice == "required"}
    return {} if choice == "none" else {"tools": tools, "tool": choice}


def read_sampling(given: Mapping[str, Any]) -> dict[str, float]:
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


def read_stops(stop: Any) -> list[str]:
    texts = stop if is_list(stop) else [stop]
    for text in texts:
        if not isinstance(text, str):
            raise wrong_type("stop", text, "a str or a list of them")
        if not text:
            raise InvalidError("stop has an empty string")
    return list(texts)
