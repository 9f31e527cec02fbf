"""What a generation gives."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Logprobs:
    """Of the model's own distribution at one token, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]
    """By token id, the likeliest first."""


@dataclass(kw_only=True)
class Reply:
    """A whole reply or, from a stream, what has been added to it."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: list[int]
    logprobs: list[Logprobs] = field(default_factory=list)
    """One for each of `tokens`, if they were asked for."""
    finish_reason: str | None = None
    """Either "stop" or "length". In a stream, only the last piece has this and the counts."""
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
