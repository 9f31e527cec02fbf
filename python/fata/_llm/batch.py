"""Turns a call's prompts and options into jobs, and their replies into the call's result."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fata._arguments import is_list, read_count, wrong_type
from fata._library import FataError, InvalidError
from fata._llm.job import Job
from fata._llm.options import Settings, given_options
from fata._llm.reply import Reply
from fata._llm.start import Start

# Takes a prompt's name, the prompt and its settings.
Encoder = Callable[[str, Any, Settings], Start]


class Batch:
    def __init__(
        self,
        name: str,
        prompts: Any,
        is_batch: bool,
        kind: type,
        shared: Mapping[str, Any],
        each: Any,
        n: Any,
    ) -> None:
        """`name` is the argument's, and `kind` is Options or ChatOptions."""
        self._name, self._is_batch = name, is_batch
        self._prompts = prompts if is_batch else [prompts]
        self._shared = given_options(shared, kind)
        self._settings = Settings(self._shared)
        own = self._read_each(each)
        counts = [read_count("n", options.pop("n", None)) or read_count("n", n) for options in own]
        self._own = [given_options(options, kind) for options in own]
        self._is_nested = any(counts)
        self._counts = [count or 1 for count in counts]

    def jobs(self, encode: Encoder) -> list[Job]:
        return [job for index in range(len(self._prompts)) for job in self._jobs_of(index, encode)]

    def arrange(self, replies: list[Reply]) -> Any:
        """Takes the replies in the order of the jobs."""
        rest = iter(replies)
        groups = [list(itertools.islice(rest, count)) for count in self._counts]
        for first, *others in groups:
            for reply in others:
                reply.prompt_logprobs = first.prompt_logprobs and list(first.prompt_logprobs)
        results = groups if self._is_nested else replies
        return results if self._is_batch else results[0]

    def _read_each(self, each: Any) -> list[dict[str, Any]]:
        if each is None:
            return [{} for _ in self._prompts]
        if not is_list(each) or not all(isinstance(options, Mapping) for options in each):
            raise wrong_type("each", each, "a list of dicts")
        if not self._is_batch:
            raise InvalidError("each is given, but the prompts are not in a list")
        if len(each) != len(self._prompts):
            raise InvalidError(
                f"each has {len(each)} entries, but there are {len(self._prompts)} prompts"
            )
        return [dict(options) for options in each]

    def _jobs_of(self, index: int, encode: Encoder) -> Iterator[Job]:
        name = f"{self._name}[{index}]" if self._is_batch else self._name
        label = name if len(self._prompts) > 1 else ""
        own, n = self._own[index], self._counts[index]
        try:
            settings = Settings(self._shared | own) if own else self._settings
            start = encode(name, self._prompts[index], settings)
        except (FataError, TypeError) as error:
            if not label or str(error).startswith(label):
                raise
            raise type(error)(f"{label}: {error}") from None
        seed_index = 0 if "seed" in own else index
        for sample in range(n):
            yield Job(start, settings, label=label, seed_index=seed_index, sample=sample, n=n)
