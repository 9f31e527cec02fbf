"""The result of fata.explain, and the hooks through which the back end fills it in."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Part:
    """One launch of Fata: the ATen operators that it computes, except views, and its program."""

    operators: tuple[str, ...]
    program: str

    def __str__(self) -> str:
        counts = Counter(self.operators).items()
        return "Fata: " + ", ".join(f"{name} x{n}" if n > 1 else name for name, n in counts)


@dataclass(frozen=True)
class Left:
    """An operator that is left to PyTorch, and why."""

    operator: str
    reason: str

    def __str__(self) -> str:
        return f"PyTorch: {self.operator}, since {self.reason}"


@dataclass(eq=False)
class Explanation:
    steps: list[Part | Left] = field(default_factory=list)  # In the order of running.
    compilations: int = 0  # The graphs that were planned anew.
    result: Any = field(default=None, repr=False)

    @property
    def launches(self) -> list[Part]:
        return [step for step in self.steps if isinstance(step, Part)]

    @property
    def left(self) -> list[Left]:
        return [step for step in self.steps if isinstance(step, Left)]

    def __str__(self) -> str:
        lines = Counter(map(str, self.steps)).items()
        head = f"launches: {len(self.launches)}; operators left to PyTorch: {len(self.left)}"
        return "\n".join([head, *(f"{line} ({n} times)" if n > 1 else line for line, n in lines)])


# The explanations being recorded. This is not thread-local, since a backward pass may run on a
# thread of its own.
listening: list[Explanation] = []


def note_call(steps: list[Part | Left]) -> None:
    for explanation in listening:
        explanation.steps += steps


def note_compilation() -> None:
    for explanation in listening:
        explanation.compilations += 1
