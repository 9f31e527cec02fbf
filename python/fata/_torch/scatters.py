"""The rules of the operators that write a part of a tensor. Tensor programs only read, so each
element of the result looks for what is written to it."""

import math

from fata._graph.builder import Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError
from fata._torch import rules, views
from fata._torch.indices import along_axis, with_an_axis
from fata._torch.rules import Call, check_work, fixed, rule
from fata._torch.scans import around
from fata._torch.sizes import is_long

rule("copy", logical=True)(lambda c, _x, src, non_blocking=False: c.element(src))


@rule("slice_scatter", logical=True)
def slice_scatter(
    c: Call,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Operand | None = None,
    end: object = None,
    step: Operand = 1,
) -> Value:
    if is_long(x.dims[dim]):
        raise UnsupportedError("it cuts an axis whose extent varies")
    b, src, step = c.b, c.element(src), fixed(step)
    first, count = views.from_start(x, dim, start), src.dims[dim]
    if step == 1:
        ends = (0, first), (first + count, x.dims[dim] - first - count)
        before, after = ([views.sliced(b, x, dim, *end)] if end[1] else [] for end in ends)
        return views.cat(c, [*before, src, *after], dim)
    offsets = b.apply("sub", b.apply("iota", x.dims[dim]), first)
    nearest = b.apply("clamp", b.apply("quotient", offsets, step), 0, count - 1)
    is_written = b.apply("equal", b.apply("mul", nearest, step), offsets)
    mask = b.reshape(is_written, c.iota(dim).dims)
    return b.apply("select", mask, b.apply("gather", src, dim, nearest), x)


@rule("select_scatter", logical=True)
def select_scatter(c: Call, x: Value, src: Value, dim: int, index: Operand) -> Value:
    is_written = c.each("equal", c.iota(dim), views.from_start(x, dim, index))
    part = c.b.reshape(c.element(src), views.with_extent(c.dims, dim, 1))
    return c.each("select", is_written, part, x)


def zeros(c: Call) -> Value:
    return c.expanded(c.element(0), c.dims)


rule("slice_backward")(lambda c, grad, _sizes, *place: slice_scatter(c, zeros(c), grad, *place))
rule("select_backward")(lambda c, grad, _sizes, *place: select_scatter(c, zeros(c), grad, *place))


def matches_of(c: Call, index: Value, dim: int) -> Value:
    """[outer, the result's axis, the index's axis, inner]: whether the index names that element."""
    outer, count, inner = index.dims
    extent = (c.dims or (1,))[dim]
    check_work(math.prod(c.dims), count)
    c.require(index, 0, extent)
    places = c.b.reshape(c.b.apply("iota", extent), (extent, 1, 1))
    return c.b.apply("equal", c.b.reshape(index, (outer, 1, count, inner)), places)


def added(c: Call, x: Value, matches: Value, terms: Value) -> Value:
    if not c.is_real:
        raise UnsupportedError("only reals are reduced")
    outer, count, inner = terms.dims
    chosen = c.b.apply("select", matches, c.b.reshape(terms, (outer, 1, count, inner)), 0)
    return c.each("add", x, c.b.reshape(c.b.apply("sum", chosen, 2), c.dims))


def scattered(c: Call, dim: int, index: Value, src: Operand) -> tuple[Value, Value]:
    """The matches, and the source in the index's shape."""
    index = with_an_axis(c, index)
    if views.with_extent(index.dims, dim, 1) != views.with_extent(c.dims or (1,), dim, 1):
        raise UnsupportedError("its index covers only a part of the other axes")
    source = (
        with_an_axis(c, src) if isinstance(src, Value) else c.expanded(c.element(src), index.dims)
    )
    for axis, extent in enumerate(index.dims):
        source = views.sliced(c.b, source, axis, 0, extent)
    return matches_of(c, around(c, index, dim), dim), source


@rule("scatter", logical=True)
def scatter(c: Call, x: Value, dim: int, index: Value, src: Operand) -> Value:
    """Of several writes to one element the last wins, as on PyTorch's CPU."""
    b = c.b
    matches, source = scattered(c, dim, index, src)
    count = matches.dims[2]
    turns = b.apply("f32", b.reshape(b.apply("iota", count), (count, 1)))
    last = b.reshape(b.apply("max", b.apply("select", matches, turns, -1.0), 2), c.dims)
    written = along_axis(c, source, dim, b.apply("i32", b.apply("maximum", last, 0.0)))
    return b.apply("select", b.apply("i32", b.apply("less", last, 0.0)), x, written)


@rule("scatter_add")
def scatter_add(c: Call, x: Value, dim: int, index: Value, src: Value) -> Value:
    matches, source = scattered(c, dim, index, src)
    return added(c, x, matches, around(c, source, dim))


@rule("index_add")
def index_add(
    c: Call, x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1
) -> Value:
    terms = around(c, c.expanded(c.tensor(rules.mul(c, source, alpha)), source.dims), dim)
    return added(c, x, matches_of(c, c.b.reshape(index, (1, math.prod(index.dims), 1)), dim), terms)


@rule("embedding_dense_backward")
def embedding_backward(
    c: Call, grad: Value, indices: Value, _rows: object, padding: Operand, by_frequency: bool
) -> Value:
    if by_frequency:
        raise UnsupportedError("it scales by frequency")
    rows = c.b.reshape(grad, (math.prod(indices.dims), c.dims[1]))
    total = index_add(c, zeros(c), 0, indices, rows)
    return c.each("select", c.each("equal", c.iota(0), padding), 0, total)
