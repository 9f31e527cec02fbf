"""The rules of the operators that walk along an axis: running sums, ranks and pools. Tensor
programs have no loop that carries a value, so each result is a reducer of its own."""

import functools
import math
from collections.abc import Sequence

from fata._dtypes import DType
from fata._graph.builder import Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError
from fata._torch import views
from fata._torch.indices import along_axis, with_an_axis
from fata._torch.rules import Call, check_work, fixed, rule

SCAN_BLOCK = 16
LARGEST_POOL = 64


def around(c: Call, x: Value, dim: int) -> Value:
    """As [what is before the axis, the axis, what is after it]."""
    dims = with_an_axis(c, x).dims
    axis = dim % len(dims)
    return c.b.reshape(x, (math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])))


def running_sums(c: Call, x: Value, inclusive: bool) -> Value:
    """Along the middle of three axes. Each block adds its own terms to those of earlier blocks."""
    b = c.b
    outer, count, inner = x.dims
    size = min(count, SCAN_BLOCK)
    blocks = -(-count // size)
    if blocks * size > count:
        zeros = c.expanded(c.cast(c.tensor(0.0), x.dtype), (outer, blocks * size - count, inner))
        x = b.apply("concat", x, zeros, 1)
    terms = b.reshape(x, (outer, blocks, 1, size, inner))
    places = b.apply("iota", size)
    seen = b.apply(
        "less_equal" if inclusive else "less",
        b.reshape(places, (size, 1)),
        b.reshape(places, (size, 1, 1)),
    )
    sums = b.apply("sum", b.apply("select", seen, terms, 0), 3)
    if blocks > 1:
        totals = b.reshape(b.apply("sum", terms, 3), (outer, blocks, inner))
        earlier = b.reshape(running_sums(c, totals, False), (outer, blocks, 1, 1, inner))
        sums = b.apply("add", sums, earlier)
    return views.sliced(b, b.reshape(sums, (outer, blocks * size, inner)), 1, 0, count)


@rule("cumsum")
def cumsum(c: Call, x: Value, dim: int, dtype: object = None) -> Value:
    if not c.is_real:
        raise UnsupportedError("only reals are reduced")
    return c.b.reshape(running_sums(c, around(c, c.cast(x, c.dtype), dim), True), c.dims)


def comes_before(c: Call, a: Value, b: Value, largest: bool) -> Value:
    """Strictly. A NaN is the largest."""
    low, high = (b, a) if largest else (a, b)
    is_nan = c.each("less", c.each("equal", high, high), c.each("equal", low, low))
    return c.each("maximum", c.each("less", low, high), is_nan)


@rule("topk")
def top_k(
    c: Call, x: Value, k: Operand, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    """An element's place is the number of those that come before it. Of equals, the first wins."""
    b = c.b
    x = c.cast(x, c.dtype)
    rows = around(c, x if x.dtype.is_integer else b.apply("f32", x), dim)
    outer, count, inner = rows.dims
    check_work(math.prod(rows.dims), count)
    own, other = (b.reshape(rows, (outer, *axes, inner)) for axes in ((count, 1), (1, count)))
    places = b.apply("iota", count)
    is_earlier = b.apply("less", b.reshape(places, (count, 1)), b.reshape(places, (count, 1, 1)))
    ties_too = b.apply("sub", 1, comes_before(c, own, other, largest))
    before = b.apply("select", is_earlier, ties_too, comes_before(c, other, own, largest))
    ranks = b.reshape(b.apply("sum", b.apply("f32", before), 2), (outer, 1, count, inner))
    wanted = b.reshape(b.apply("iota", fixed(k)), (fixed(k), 1, 1))
    indices = b.reshape(b.apply("argmax", b.apply("equal", ranks, wanted), 2), c.dims)
    return [along_axis(c, x, dim, indices), c.cast(indices, DType.int64)]


@rule("sort")
def sort(
    c: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    return top_k(c, x, with_an_axis(c, x).dims[dim], dim, descending)


def pair(values: Sequence[int] | int) -> Sequence[int]:
    return [values] * 2 if isinstance(values, int) else list(values) * (2 // len(values))


def pooled(
    c: Call, op: str, x: Value, size: Sequence[int], stride: Sequence[int], is_plain: bool
) -> Value:
    size, stride = pair(size), pair(stride or size)
    if not is_plain or not c.is_real or math.prod(size) > LARGEST_POOL:
        raise UnsupportedError(f"Fata pools up to {LARGEST_POOL} reals, and with no padding")
    for axis in (-2, -1):
        shape = views.with_extent(x.dims, axis, c.dims[axis])
        parts = (views.strided(c, x, axis, at, stride[axis], shape) for at in range(size[axis]))
        x = functools.reduce(functools.partial(c.b.apply, op), parts)
    return x


@rule("avg_pool2d")
def average_pool(
    c: Call,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    is_plain = not any(pair(padding)) and not ceil_mode and divisor_override is None
    total = pooled(c, "add", x, kernel_size, stride, is_plain)
    return c.each("div", total, math.prod(pair(kernel_size)))


@rule("max_pool2d_with_indices")
def max_pool(
    c: Call,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    is_plain = not any(pair(padding)) and not ceil_mode and set(pair(dilation)) == {1}
    return [pooled(c, "maximum", x, kernel_size, stride, is_plain)]
