"""The rules of the operators that only rearrange elements."""

from collections.abc import Sequence

from fata._graph.builder import Builder, Dims, Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError
from fata._torch.nodes import COPIES, RESHAPES
from fata._torch.rules import Call, fixed, rule, source_of
from fata._torch.sizes import is_long

rule(*RESHAPES, logical=True)(lambda c, x, *_: c.b.reshape(x, c.dims))
# The lowering expands and casts every result to what was traced.
rule(*COPIES, "expand", logical=True)(lambda _call, x, *_, **__: x)


def permuted(b: Builder, x: Value, order: Sequence[int]) -> Value:
    """If only axes of one element move, records a reshape, which merges with neighbouring ones."""
    order = tuple(axis % len(x.dims) for axis in order)
    wide = [axis for axis in order if x.dims[axis] > 1]
    if wide == sorted(wide):
        return b.reshape(x, tuple(x.dims[axis] for axis in order))
    return b.apply("transpose", x, order)


@rule("prims::broadcast_in_dim", logical=True)
def broadcast_in_dim(c: Call, x: Value, shape: object, axes: Sequence[int]) -> Value:
    dims = tuple(x.dims[axes.index(axis)] if axis in axes else 1 for axis in range(len(c.dims)))
    return c.b.reshape(x, dims)


rule("permute", logical=True)(lambda c, x, dims: permuted(c.b, x, dims))


@rule("transpose", "t", logical=True)
def transpose(c: Call, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(len(x.dims)))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return permuted(c.b, x, order)


def sliced(b: Builder, x: Value, axis: int, start: int, count: int) -> Value:
    axis %= len(x.dims)
    if count == x.dims[axis]:
        return x
    # PyTorch pads a mask for its own kernels, and then slices it back.
    if x.op == "concat" and x.arguments[2] == axis and start + count <= source_of(x).dims[axis]:
        return sliced(b, source_of(x), axis, start, count)
    return b.apply("slice", x, axis, start, count)


def from_start(x: Value, axis: int, start: Operand | None) -> int:
    index = fixed(start or 0)
    if index and is_long(x.dims[axis]):
        raise UnsupportedError("it cuts an axis whose extent varies")
    return max(0, index + x.dims[axis]) if index < 0 else index


def strided(c: Call, x: Value, axis: int, first: int, step: int, dims: Dims) -> Value:
    if step == 1:
        return sliced(c.b, x, axis, first, dims[axis])
    indices = c.each("add", c.each("mul", c.b.apply("iota", dims[axis]), step), first)
    return c.b.apply("gather", x, axis, indices)


@rule("slice", logical=True)
def slice_along(
    c: Call, x: Value, dim: int = 0, start: Operand | None = 0, end: object = None, step: int = 1
) -> Value:
    return strided(c, x, dim, from_start(x, dim, start), step, c.dims)


@rule("flip", logical=True)
def flip(c: Call, x: Value, dims: Sequence[int]) -> Value:
    for axis in dims if x.dims else ():
        x = strided(c, x, axis, from_start(x, axis, -1), -1, c.dims)
    return x


@rule("select", logical=True)
def select(c: Call, x: Value, dim: int, index: Operand) -> Value:
    return c.b.reshape(sliced(c.b, x, dim, from_start(x, dim, index), 1), c.dims)


@rule("split_with_sizes", logical=True)
def split_with_sizes(c: Call, x: Value, sizes: Sequence[Operand], dim: int = 0) -> list[Value]:
    counts = list(map(fixed, sizes))
    return [sliced(c.b, x, dim, sum(counts[:i]), count) for i, count in enumerate(counts)]


@rule("split", logical=True)
def split(c: Call, x: Value, size: Operand, dim: int = 0) -> list[Value]:
    if is_long(x.dims[dim]):
        raise UnsupportedError("it cuts an axis whose extent varies")
    whole, rest = divmod(x.dims[dim], fixed(size))
    return split_with_sizes(c, x, [size] * whole + [rest] * (rest > 0), dim)


@rule("unbind", logical=True)
def unbind(c: Call, x: Value, dim: int = 0) -> list[Value]:
    return [c.b.reshape(part, c.dims) for part in split(c, x, 1, dim)]


@rule("cat", logical=True)
def cat(c: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    """Concatenates as a balanced tree, since each concat costs an element one select."""
    if len(tensors) == 1:
        return c.typed(tensors[0])
    half = len(tensors) // 2
    parts = cat(c, tensors[:half], dim), cat(c, tensors[half:], dim)
    return c.b.apply("concat", *parts, dim % len(c.dims))


@rule("stack", logical=True)
def stack(c: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat(c, [c.b.reshape(x, with_extent(c.dims, dim, 1)) for x in tensors], dim)


def with_extent(dims: Dims, axis: int, extent: int) -> Dims:
    axis %= len(dims)
    return (*dims[:axis], extent, *dims[axis + 1 :])


@rule("constant_pad_nd", logical=True)
def pad(c: Call, x: Value, pad: Sequence[Operand], value: Operand = 0) -> Value:
    """A negative count crops, and may crop only what the tensor had."""
    counts = [(-1 - index // 2, index % 2, fixed(count)) for index, count in enumerate(pad)]
    for axis, at_end, count in counts:
        if count < 0:
            start = from_start(x, axis, -count)
            x = sliced(c.b, x, axis, 0 if at_end else start, x.dims[axis] + count)
    for axis, at_end, count in counts:
        if count > 0:
            filling = c.expanded(c.element(value), with_extent(x.dims, axis, count))
            x = cat(c, [x, filling] if at_end else [filling, x], axis)
    return x
