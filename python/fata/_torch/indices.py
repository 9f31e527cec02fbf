"""The rules of the operators that take indices, and the check that those are in range.

A tensor program clamps a gather's index and drops an append's row, so no address is out of bounds.
But PyTorch raises for such an index. So a launch also computes a flag, from which its caller
raises, unless interval analysis shows that all indices are in range."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from fata._dtypes import DType
from fata._graph.builder import VIEWS, Builder, Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError
from fata._torch.rules import Call, add, mul, operands_of, rule, unexpanded
from fata._torch.sizes import is_long

Interval = tuple[int, int]

# More indices than this are checked by several blocks, each with a flag of its own.
LONGEST_CHECK = 2**14
MOST_FLAGS = 128
# Over two intervals, these operators reach their least and greatest result at the intervals' ends.
MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
}


class RangeCheck:
    """Collects the range checks of all the indices of one launch."""

    def __init__(self, builder: Builder) -> None:
        self._b = builder
        self._intervals: dict[Value, Interval] = {}
        # Vectors that are 1 where an index is out of range, grouped by their length.
        self._outside: dict[int, list[Value]] = {}
        self._demands: dict[str, None] = {}

    def _interval(self, x: Operand) -> Interval:
        """Bounds of an integer value that hold for all inputs of the program."""
        if not isinstance(x, Value):
            return int(x), int(x)
        if x not in self._intervals:
            most = 2 ** (31 if x.dtype is DType.int32 else 63) - 1
            found = self._derive(x)
            fits = found is not None and -most <= found[0] <= found[1] <= most
            self._intervals[x] = found if found and fits else (-most - 1, most)
        return self._intervals[x]

    def _derive(self, x: Value) -> Interval | None:
        given = operands_of(x)
        if x.op == "argmax" and isinstance(given[0], Value):
            return 0, given[0].dims[self._interval(given[1])[0]] - 1
        if any(isinstance(a, Value) and not a.dtype.is_integer for a in given):
            return None
        if x.op in VIEWS | {"constant", "gather", "i32", "i64"}:
            return self._interval(given[0])
        if x.op == "iota":
            return 0, x.dims[0] - 1
        if x.op == "select":
            low, high = self._interval(given[0])
            chosen = given[2:] if low == high == 0 else given[1:]
            ends = [end for branch in chosen for end in self._interval(branch)]
        elif x.op in MONOTONIC:
            left, right = map(self._interval, given)
            ends = [MONOTONIC[x.op](a, b) for a in left for b in right]
        else:
            return None
        return min(ends), max(ends)

    def require(self, name: str, indices: Value, lowest: int, extent: int) -> None:
        if is_long(extent):
            raise UnsupportedError("it indexes an axis whose extent varies")
        low, high = self._interval(indices)
        if lowest <= low and high < extent:
            return
        b, indices = self._b, unexpanded(indices)
        below, above = b.apply("less", indices, lowest), b.apply("less_equal", extent, indices)
        count = math.prod(indices.dims)
        outside = b.reshape(b.apply("maximum", below, above), (count,))
        self._outside.setdefault(count, []).append(outside)
        self._demands[f"{name} takes {lowest} to {extent - 1}"] = None

    def _any(self, values: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self._b.apply, "maximum"), dict.fromkeys(values))

    def flags(self) -> Value | None:
        """A value whose elements are all 1 if every index is in range, or None if none needs a
        check."""
        b = self._b
        by_rows: dict[int, list[Value]] = {}
        for count, values in self._outside.items():
            rows = math.gcd(count, MOST_FLAGS) if count > LONGEST_CHECK else 1
            outside = b.reshape(b.apply("f32", self._any(values)), (rows, count // rows))
            by_rows.setdefault(rows, []).append(b.apply("max", outside, 1))
        if not by_rows:
            return None
        parts = map(self._any, by_rows.values())
        joined = functools.reduce(lambda x, y: b.apply("concat", x, y, 0), parts)
        return b.apply("i32", b.apply("equal", joined, 0))

    def message(self) -> str:
        return f"an index is out of range: {'; '.join(self._demands)}"


def wrapped(c: Call, indices: Value, extent: int) -> Value:
    """A negative index counts from the end."""
    c.require(indices, -extent, extent)
    return c.b.apply(
        "select", c.each("less", indices, 0), c.b.apply("add", indices, extent), indices
    )


def with_an_axis(c: Call, x: Value) -> Value:
    """PyTorch indexes a scalar as a vector of one element."""
    return c.b.reshape(x, x.dims or (1,))


@rule("index_select", logical=True)
def index_select(c: Call, x: Value, dim: int, index: Value) -> Value:
    x = with_an_axis(c, x)
    c.require(index, 0, x.dims[dim])
    return c.b.reshape(c.b.apply("gather", x, dim, index), c.dims)


rule("embedding")(lambda c, weight, indices, *_, **__: index_select(c, weight, 0, indices))


def along_axis(c: Call, x: Value, dim: int, index: Value) -> Value:
    """torch.gather, for an index of the result's shape."""
    x = with_an_axis(c, x)
    flat: Operand = 0
    for axis, extent in enumerate(x.dims):
        along = index if axis == dim % len(x.dims) else c.iota(axis)
        flat = add(c, along, mul(c, flat, extent))
    return c.b.apply("gather", c.b.reshape(x, (math.prod(x.dims),)), 0, flat)


@rule("gather", logical=True)
def gather(c: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    c.require(index, 0, with_an_axis(c, x).dims[dim])
    return along_axis(c, x, dim, index)


@rule("index", logical=True)
def index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    axes = [axis for axis, given in enumerate(indices) if given is not None]
    first, end = axes[0], axes[-1] + 1
    if len(axes) != end - first:
        raise UnsupportedError("its indices are not on neighbouring axes")
    flat: Operand = 0
    for given, extent in zip(indices[first:end], x.dims[first:end], strict=True):
        assert given is not None
        flat = c.b.apply("add", wrapped(c, given, extent), mul(c, flat, extent))
    rows = c.b.reshape(x, (*x.dims[:first], math.prod(x.dims[first:end]), *x.dims[end:]))
    return c.b.apply("gather", rows, first, flat)
