"""The results of a generation."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Logprobs:
    """One token's log-probability under the model's distribution, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]
    """The log-probabilities of the likeliest tokens by id, in descending order."""


@dataclass(kw_only=True)
class Reply:
    """A whole reply or, in a stream, a delta: what has been added since the last one."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: list[int]
    logprobs: list[Logprobs] = field(default_factory=list)
    """One for each of `tokens`, if they were asked for."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """One for each of `prompt_tokens`, if they were asked for, and None for the first. In a stream,
    the first delta has them."""
    finish_reason: str | None = None
    """Either "stop" or "length". In a stream, only the last delta has this and the counts."""
    stop_reason: str | int | None = None
    """The one of `stop` or `stop_token_ids` that ended the reply, if any."""
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
