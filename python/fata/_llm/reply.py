"""The results of a generation."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Logprobs:
    """One token's log-probability under the model's distribution, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]
    """The log-probabilities of the likeliest tokens by id, in descending order."""


@dataclass(kw_only=True)
class ToolCall:
    id: str
    """Tells a conversation's calls apart. Give it to the result as `tool_call_id`."""
    name: str
    arguments: dict[str, Any]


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
    """One of "stop", "length" and "tool_calls". In a stream, only the last delta has this, and the
    counts."""
    stop_reason: str | int | None = None
    """The one of `stop` or `stop_token_ids` that ended the reply, if any."""
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    content: str | None = None
    """In a chat, the answer: `text` without the reasoning and the calls."""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    """A stream gives each call once it is whole. One that is malformed stays in the content."""

    @property
    def message(self) -> dict[str, Any]:
        """A chat's whole reply, as the message to append to the conversation."""
        content = self.text if self.content is None else self.content
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"type": "function", "id": call.id, "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message
