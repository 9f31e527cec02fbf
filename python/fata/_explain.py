"""Says what torch.compile(backend="fata") does with a function."""

import importlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Part:
    """One launch: the ATen operators that it does, less views, and its tensor program."""

    operators: tuple[str, ...]
    program: str

    def __str__(self) -> str:
        counts = Counter(self.operators).items()
        return "Fata: " + ", ".join(f"{name} x{n}" if n > 1 else name for name, n in counts)


@dataclass(frozen=True)
class Left:
    """An operator that PyTorch runs."""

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


# Not by thread, since a backward pass may have one of its own.
listening: list[Explanation] = []


def note_call(steps: list[Part | Left]) -> None:
    for explanation in listening:
        explanation.steps += steps


def note_compilation() -> None:
    for explanation in listening:
        explanation.compilations += 1


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls a function or module once under torch.compile, with all its side effects, and tells
    what ran where. One that is compiled already keeps its options."""
    torch = importlib.import_module("torch")
    inner = getattr(function, "forward", function)
    if not hasattr(inner, "_torchdynamo_orig_callable"):
        backend = importlib.import_module("fata._torch.backend").backend
        function = torch.compile(function, backend=backend)
    explanation = Explanation()
    listening.append(explanation)
    try:
        explanation.result = function(*args, **kwargs)
    finally:
        listening.remove(explanation)
    return explanation
