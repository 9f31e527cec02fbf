"""Mirage's offline mode: each request has a prompt of its own length, and starts at position 0."""

from collections.abc import Sequence
from typing import Any

from fata._library import InvalidError


class Requests:
    """Each request's tokens so far, and the position that its next iteration embeds."""

    def __init__(
        self, tokens: Any, lengths: Sequence[int], end: int, end_ids: Sequence[int]
    ) -> None:
        self.texts = [row[:count] for row, count in zip(tokens.tolist(), lengths, strict=True)]
        self.steps = [0] * len(lengths)
        self._lengths, self._end, self._end_ids = lengths, end, end_ids

    def check(self, width: int, vocabulary: int | None) -> None:
        for row, (count, text) in enumerate(zip(self._lengths, self.texts, strict=True)):
            if not 1 <= count <= width:
                raise InvalidError(f"prompt_lengths[{row}] is {count}, expected 1 to {width}")
            if vocabulary and not 0 <= min(text) <= max(text) < vocabulary:
                raise InvalidError(
                    f"the prompt of request {row} has an id outside 0 to {vocabulary - 1}"
                )

    def live(self) -> list[int]:
        return [
            row
            for row, (step, text) in enumerate(zip(self.steps, self.texts, strict=True))
            if step < self._end and (step < self._lengths[row] or text[step] not in self._end_ids)
        ]

    def take(self, chosen: Sequence[int]) -> None:
        for row in self.live():
            self.steps[row] += 1
            if self.steps[row] == len(self.texts[row]):
                self.texts[row].append(chosen[row])

    def next_run(self, most_steps: int) -> tuple[list[int], list[int], int]:
        """Its tokens, its positions and its iterations, which is one while any request is within
        its prompt. A request that has ended runs again from 0, since its cache is now unused."""
        live = self.live()
        steps = min(most_steps, *(self._end - self.steps[row] for row in live))
        if any(self.steps[row] + 1 < self._lengths[row] for row in live):
            steps = 1
        positions = [step if row in live else 0 for row, step in enumerate(self.steps)]
        return [text[at] for text, at in zip(self.texts, positions, strict=True)], positions, steps
