"""Activations: what a layer has written to a [rows, width] tensor.

Mirage's layers pass q, k and v, or gate and up, as one fused tensor, which the next layer splits.
An activation therefore records nothing until a reader says which columns it wants. If the reader's
split matches the fusion, the parts go straight to it and are never concatenated."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fata._graph.builder import Builder, Dims, Expression, Value, ops


def spans(widths: Sequence[int]) -> list[tuple[int, int]]:
    """The start and the count of each width, when they lie end to end."""
    return list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))


def joined(parts: Sequence[Expression]) -> Expression:
    return functools.reduce(lambda left, right: ops.concat(left, right, -1), parts)


def interleaved(values: Sequence[Value], runs: int, dims: Dims) -> Expression:
    """Cuts each value into equal runs, and takes one run of each value in turn. With two runs, q, k
    and v become q0 k0 v0 q1 k1 v1."""
    cut = [ops.reshape(x, (runs, math.prod(x.dims) // runs)) for x in values]
    return ops.reshape(joined(cut), dims)


@dataclass
class Activation:
    scope: str
    width: int

    def whole(self, b: Builder) -> Value:
        raise NotImplementedError

    def split(self, b: Builder, widths: Sequence[int], groups: int = 1) -> list[Value]:
        """Undoes fuse_tensors: gives the parts of these widths, of which each group has a share."""
        whole = self.whole(b)
        rows = whole.dims[0]
        grouped = ops.reshape(whole, (rows, groups, self.width // groups))
        return [
            b.let(
                self.scope,
                ops.reshape(ops.slice(grouped, 2, start // groups, count // groups), (rows, count)),
            )
            for start, count in spans(widths)
        ]


@dataclass
class Plain(Activation):
    value: Value

    def whole(self, b: Builder) -> Value:
        return self.value


@dataclass
class PartialArgmax(Plain):
    """The values or the indices that an argmax_partial_layer has written."""

    best: Value  # The argmax of the whole row, which the compiler splits in its own way.


@dataclass
class Product(Activation):
    """The result of a linear layer. Splitting its columns splits the rows of the weight instead."""

    operand: Value
    weight: Value
    cast: str | None
    # After a split, `whole` joins these, so that the weight is read only once.
    parts: list[Value] = field(default_factory=list)

    def _times(self, b: Builder, weight: Expression) -> Value:
        product = ops.linear(self.operand, weight)
        return b.let(self.scope, ops[self.cast](product) if self.cast else product)

    def whole(self, b: Builder) -> Value:
        if self.parts:
            return b.let(self.scope, joined(self.parts))
        return self._times(b, self.weight)

    def split(self, b: Builder, widths: Sequence[int], groups: int = 1) -> list[Value]:
        if groups > 1:
            return super().split(b, widths, groups)
        self.parts = [
            self._times(b, ops.slice(self.weight, 0, start, count))
            for start, count in spans(widths)
        ]
        return self.parts


@dataclass
class Products(Activation):
    """The result of a linear layer whose weight is from fuse_tensors: one product for each part."""

    parts: list[Activation]
    groups: int

    def whole(self, b: Builder) -> Value:
        values = [part.whole(b) for part in self.parts]
        rows = values[0].dims[0]
        return b.let(self.scope, interleaved(values, rows * self.groups, (rows, self.width)))

    def split(self, b: Builder, widths: Sequence[int], groups: int = 1) -> list[Value]:
        if groups == self.groups and list(widths) == [part.width for part in self.parts]:
            return [part.whole(b) for part in self.parts]
        return super().split(b, widths, groups)
