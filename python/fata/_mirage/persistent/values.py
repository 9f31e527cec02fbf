"""What a layer has written: [rows, width]. Its form is kept until a reader says which columns it
wants, so that fused parts are never put together only to be cut again."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from fata._mirage.persistent.text import Text


def spans(widths: Sequence[int]) -> list[tuple[int, int]]:
    """The start and the count of each, when they lie end to end."""
    return list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))


def joined(values: Sequence[str]) -> str:
    return functools.reduce(lambda left, right: f"concat({left}, {right}, -1)", values)


def interleaved(values: Sequence[str], sizes: Sequence[int], runs: int, dims: Sequence[int]) -> str:
    """Cuts each value, of that many elements, into equal runs, and takes one of each in turn."""
    cut = [f"reshape({x}, [{runs}, {size // runs}])" for x, size in zip(values, sizes, strict=True)]
    return f"reshape({joined(cut)}, {list(dims)})"


@dataclass
class Activation:
    scope: str
    width: int

    def whole(self, text: Text) -> str:
        raise NotImplementedError

    def split(self, text: Text, widths: Sequence[int], groups: int = 1) -> list[str]:
        """Undoes fuse_tensors: gives the parts of these widths, of which each group has a share."""
        grouped = f"reshape({self.whole(text)}, [{text.rows}, {groups}, {self.width // groups}])"
        return [
            text.let(
                self.scope,
                f"reshape(slice({grouped}, 2, {start // groups}, {count // groups}), "
                f"[{text.rows}, {count}])",
            )
            for start, count in spans(widths)
        ]


@dataclass
class Plain(Activation):
    value: str

    def whole(self, text: Text) -> str:
        return self.value


@dataclass
class Ranking(Plain):
    """The values or the indices of an argmax by chunks."""

    best: str  # Of all chunks. The compiler cuts that argmax by itself.


@dataclass
class Product(Activation):
    """A run of its columns is a product of its own, with those rows of the weight."""

    operand: str
    weight: str
    cast: str
    pieces: list[str] = field(default_factory=list)  # So that the weight is read only once.

    def _times(self, text: Text, weight: str) -> str:
        return text.let(self.scope, f"{self.cast}(linear({self.operand}, {weight}))")

    def whole(self, text: Text) -> str:
        if self.pieces:
            return text.let(self.scope, joined(self.pieces))
        return self._times(text, self.weight)

    def split(self, text: Text, widths: Sequence[int], groups: int = 1) -> list[str]:
        if groups > 1:
            return super().split(text, widths, groups)
        self.pieces = [
            self._times(text, f"slice({self.weight}, 0, {start}, {count})")
            for start, count in spans(widths)
        ]
        return self.pieces


@dataclass
class Products(Activation):
    """With a weight from fuse_tensors."""

    parts: list[Activation]
    groups: int

    def whole(self, text: Text) -> str:
        values = [part.whole(text) for part in self.parts]
        sizes = [text.rows * part.width for part in self.parts]
        runs = text.rows * self.groups
        return text.let(self.scope, interleaved(values, sizes, runs, (text.rows, self.width)))

    def split(self, text: Text, widths: Sequence[int], groups: int = 1) -> list[str]:
        if groups == self.groups and list(widths) == [part.width for part in self.parts]:
            return [part.whole(text) for part in self.parts]
        return super().split(text, widths, groups)
