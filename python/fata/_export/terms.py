"""The statements of a manifest's module, for one row. Equal statements are one term.

The constructors put views and products in the forms that the compiler fuses: no reshape comes
between a product and its epilogue, and a fused matrix is sliced before it is multiplied."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fata._graph.builder import Dims

COMMUTATIVE = {"add", "mul"}
REDUCERS = {"sum", "mean", "max", "argmax"}
LEAVES = {"token", "position", "weight", "table", "iota", "constant"}
VIEWS = {"reshape", "transpose", "slice", "repeat", "concat", "gather"}
NOT_ELEMENTWISE = REDUCERS | LEAVES | VIEWS | {"matmul", "softmax", "ranked", "past", "cached"}


@dataclass(frozen=True, eq=False)
class Term:
    op: str
    args: tuple[Any, ...]
    dims: Dims  # Of one row. Axes in `args` count from the first of these.
    by_row: bool  # Whether it differs from row to row, and so has an axis of rows before `dims`.
    reads_past: bool  # Whether it holds positions that no attention has masked.
    scope: str
    number: int  # Counts in the order of the model's code.

    @property
    def source(self) -> "Term":
        return self.args[0]  # type: ignore[no-any-return]

    @property
    def operands(self) -> list["Term"]:
        return [each for each in self.args if isinstance(each, Term)]

    @property
    def is_elementwise(self) -> bool:
        return self.op not in NOT_ELEMENTWISE


Operand = Term | int | float


def wide(dims: Sequence[int]) -> Dims:
    return tuple(extent for extent in dims if extent > 1)


def replaced(dims: Dims, axis: int, *extents: int) -> Dims:
    return (*dims[:axis], *extents, *dims[axis + 1 :])


def padded(dims: Dims, rank: int) -> Dims:
    return (1,) * (rank - len(dims)) + dims


def broadcast(shapes: Sequence[Dims]) -> Dims:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*(padded(dims, rank) for dims in shapes), strict=True)))


def with_units(x: Term) -> Term:
    """What the term is, but for axes of one element."""
    return x.source if x.op == "reshape" and wide(x.source.dims) == wide(x.dims) else x


def spread(dims: Dims, narrow: Dims, layout: Dims) -> Dims:
    """An operand's `dims`, when its result `narrow` takes the axes of one element of `layout`."""
    own = iter([n for n, whole in zip(padded(dims, len(narrow)), narrow, strict=True) if whole > 1])
    return tuple(next(own) if extent > 1 else 1 for extent in layout)


def same_axis(axis: int, narrow: Dims, layout: Dims) -> int:
    return [i for i, extent in enumerate(layout) if extent > 1][len(wide(narrow[:axis]))]


def matrix_of(x: Term) -> Term | None:
    """The weight that the term is a view of. Of a stack, some matrices may have been gathered."""
    while x.op in ("transpose", "slice") or (
        x.op == "gather" and x.args[1] == 0 and len(x.source.dims) == 3
    ):
        x = x.source
    return x if x.op == "weight" else None


class Terms:
    def __init__(self) -> None:
        self.scope = ""
        self._known: dict[Any, Term] = {}

    def make(self, op: str, args: tuple[Any, ...], dims: Dims) -> Term:
        key = op, dims, *((type(each), each) for each in args)
        if key not in self._known:
            operands = [each for each in args if isinstance(each, Term)]
            by_row = op in ("token", "position") or any(each.by_row for each in operands)
            reads_past = op == "past" or (op != "cached" and any(x.reads_past for x in operands))
            self._known[key] = Term(
                op, args, dims, by_row, reads_past, self.scope, len(self._known)
            )
        return self._known[key]

    def iota(self, count: int) -> Term:
        return self.make("iota", (count,), (count,))

    def position(self) -> Term:
        return self.make("position", (), ())

    def reshape(self, x: Term, dims: Dims) -> Term:
        if x.dims != dims and x.op == "reshape":
            x = x.source
        return x if x.dims == dims else self.make("reshape", (x,), dims)

    def aligned(self, x: Term, rank: int) -> Term:
        """For broadcasting. The axis of rows needs all the others written out."""
        dims = padded(x.dims, rank)
        while not x.by_row and dims[:1] == (1,):
            dims = dims[1:]
        return self.reshape(x, dims)

    def for_each_row(self, x: Term) -> Term:
        return x if x.by_row else self.each("select", self.position(), x, x)

    def each(self, op: str, *operands: Operand) -> Term:
        terms = [x for x in operands if isinstance(x, Term)]
        if not terms:
            return self.make(op, operands, ())
        dims = broadcast([x.dims for x in terms])
        whole = [x for x in terms if x.by_row and math.prod(x.dims) == math.prod(dims)]
        layouts = {with_units(x).dims for x in whole}
        layout = layouts.pop() if len(layouts) == 1 else dims
        args = [
            self.aligned(self.reshape(x, spread(x.dims, dims, layout)), len(layout))
            if isinstance(x, Term)
            else x
            for x in operands
        ]
        if op in COMMUTATIVE and not getattr(args[0], "by_row", False):
            args = args[::-1] if getattr(args[1], "by_row", False) else args
        by_row = any(x.by_row for x in terms)
        own = layout if by_row else broadcast([x.dims for x in args if isinstance(x, Term)])
        return self.reshape(self.make(op, tuple(args), own), dims)

    def along(self, x: Term, axis: int, apply: Callable[[Term, int], Term], extent: int) -> Term:
        """Applies an operator on one axis before a reshape that only adds or drops units."""
        inner = with_units(x) if x.dims[axis] > 1 else x
        own = axis if inner is x else same_axis(axis, x.dims, inner.dims)
        return self.reshape(apply(inner, own), replaced(x.dims, axis, extent))

    def reduce(self, op: str, x: Term, axis: int) -> Term:
        extent = x.dims[axis] if op == "softmax" else 1
        return self.along(
            x,
            axis % len(x.dims),
            lambda x, axis: self.make(op, (x, axis), replaced(x.dims, axis, extent)),
            extent,
        )

    def ranked(self, op: str, x: Term) -> Term:
        """Reduces x [..., k, count] to [..., k], for a top-k. The fuser stores what this last
        reshape gives, so no operator is moved before it."""
        reduced = self.make(op, (x, len(x.dims) - 1), (*x.dims[:-1], 1))
        return self.make("ranked", (reduced,), x.dims[:-1])

    def transpose(self, x: Term, order: Dims) -> Term:
        if x.op == "transpose":
            x, order = x.source, tuple(x.args[1][axis] for axis in order)
        if x.op == "concat" and matrix_of(x.args[1]):
            parts = (self.transpose(part, order) for part in x.operands)
            return self.concat(*parts, axis=order.index(x.args[2]))
        if order == tuple(sorted(order)):
            return x
        return self.make("transpose", (x, order), tuple(x.dims[axis] for axis in order))

    def swapped(self, x: Term) -> Term:
        rank = len(x.dims)
        return self.transpose(x, (*range(rank - 2), rank - 1, rank - 2))

    def repeat(self, x: Term, axis: int, times: int) -> Term:
        return self.make("repeat", (x, axis, times), replaced(x.dims, axis, x.dims[axis] * times))

    def concat(self, *parts: Term, axis: int) -> Term:
        a, b = parts
        if a.by_row != b.by_row:
            a, b = self.for_each_row(a), self.for_each_row(b)
        return self.make(
            "concat", (a, b, axis), replaced(a.dims, axis, a.dims[axis] + b.dims[axis])
        )

    def slice(self, x: Term, axis: int, start: int, count: int, splits: bool = False) -> Term:
        """With `splits`, nothing needs the whole, so a product gives way to one for each part."""
        if count == x.dims[axis]:
            return x
        if with_units(x) is not x:
            return self.along(x, axis, lambda x, i: self.slice(x, i, start, count, splits), count)
        if x.op == "slice" and x.args[1] == axis:
            return self.slice(x.source, axis, x.args[2] + start, count)
        if x.op == "concat" and x.args[2] == axis:
            first = x.source.dims[axis]
            if start + count <= first:
                return self.slice(x.source, axis, start, count)
            if start >= first:
                return self.slice(x.args[1], axis, start - first, count)
        if x.op == "transpose" and matrix_of(x):
            return self.transpose(self.slice(x.source, x.args[1][axis], start, count), x.args[1])
        if splits and axis == len(x.dims) - 1 and (part := self._outputs(x, start, count)):
            return part
        return self.make("slice", (x, axis, start, count), replaced(x.dims, axis, count))

    def _outputs(self, x: Term, start: int, count: int) -> Term | None:
        """Some outputs of a linear layer, with their bias."""

        def cut(whole: Term) -> Term:
            return self.slice(whole, len(whole.dims) - 1, start, count)

        if x.op == "matmul":
            matrix = matrix_of(x.args[1])
            is_whole = matrix and x.dims[-1] in matrix.dims[-2:]
            return self.matmul(x.source, cut(x.args[1])) if is_whole else None
        if x.op == "add" and [each.dims[-1:] for each in x.operands] == [x.dims[-1:]] * 2:
            product = self._outputs(x.source, start, count) if x.source.op == "matmul" else None
            return product and self.each("add", product, cut(x.args[1]))
        return None

    def gather(self, x: Term, axis: int, indices: Term) -> Term:
        dims = replaced(x.dims, axis, *indices.dims)
        if x.op == "concat" and not x.by_row and axis == 0 < x.args[2]:
            parts = (self.gather(part, 0, indices) for part in x.operands)
            return self.concat(*parts, axis=x.args[2] + len(indices.dims) - 1)
        if indices.by_row and x.by_row:
            return self.reshape(self._pick(x, axis, indices), dims)
        if indices.by_row and axis > 0:
            # The rows must come first.
            first = self.transpose(x, (axis, *range(axis), *range(axis + 1, len(x.dims))))
            own = len(indices.dims)
            order = (*range(own, own + axis), *range(own), *range(own + axis, len(dims)))
            return self.transpose(self.gather(first, 0, indices), order)
        return self.make("gather", (x, axis, indices), dims)

    def _pick(self, x: Term, axis: int, indices: Term) -> Term:
        """A gather takes the same indices from every row, so each row compares its own."""
        before, count, after = wide(x.dims[:axis]), x.dims[axis], wide(x.dims[axis + 1 :])
        units = (1,) * len(after)
        wanted = self.reshape(indices, (math.prod(indices.dims), 1, *units))
        hits = self.each("equal", wanted, self.reshape(self.iota(count), (count, *units)))
        found = with_units(indices)
        if found.op == "ranked" and found.source.source.dims[-1] == count and x.dims == (count,):
            holds = found.source.source
            return self.ranked("sum", self.each("select", holds, self.reshape(x, (1, count)), 0.0))
        chosen = self.each("select", hits, self.reshape(x, (*before, 1, count, *after)), 0.0)
        return self.reduce("sum", chosen, len(before) + 1)

    def matmul(self, a: Term, b: Term) -> Term:
        """If `b` is one matrix for all rows, `a` may be a vector."""
        if b.op == "concat" and b.args[2] == len(b.dims) - 1:
            parts = [self.matmul(a, part) for part in b.operands]
            return self.concat(*parts, axis=len(parts[0].dims) - 1)
        if len(b.dims) == 2 and not b.by_row:
            return self.make("matmul", (a, b), (*a.dims[:-1], b.dims[-1]))
        batch, inner = broadcast([a.dims[:-2], b.dims[:-2]]), with_units(a)
        is_repeated = inner.op == "repeat" and wide(inner.source.dims) == wide(a.dims[-2:])
        if is_repeated and inner.args[1] < len(inner.dims) - len(wide(a.dims[-2:])):
            a = self.reshape(inner.source, a.dims[-2:]) if b.dims[:-2] == batch else a
        a, b = (self.reshape(x, padded(x.dims, len(batch) + 2)) if x.by_row else x for x in (a, b))
        return self.make("matmul", (a, b), (*batch, a.dims[-2], b.dims[-1]))
