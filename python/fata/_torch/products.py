"""The rules of matrix products, and of appending to a cache."""

import math
from typing import Any

from fata._graph.builder import Builder, Dims, Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError
from fata._torch import attention, rules
from fata._torch.indices import wrapped
from fata._torch.rules import Call, constant_of, rule, unexpanded
from fata._torch.views import permuted, with_extent


def multiply(c: Call, x: Value, y: Value) -> Value:
    if x.dims[-1] == 1:
        return c.each("mul", x, y)
    if not c.is_real:
        raise UnsupportedError("only reals are multiplied as matrices")
    if mean := attention.weighted_mean(c, x, y):
        return mean
    # The operands' type decides the product's precision, and so whether it gets tensor cores.
    return c.b.apply("matmul", c.cast(x, c.dtype), unexpanded(c.cast(y, c.dtype), kept=2))


@rule("mm", "bmm")
def matmul(c: Call, x: Value, y: Value) -> Value:
    product = multiply(c, x, y)
    return product if x.dims[-1] == 1 else c.b.reshape(product, c.dims)


@rule("mv", "dot")
def matrix_vector(c: Call, x: Value, y: Value) -> Value:
    x, y = c.cast(x, c.dtype), c.cast(y, c.dtype)
    rows = c.b.reshape(x, (math.prod(x.dims[:-1]), x.dims[-1]))
    return c.b.reshape(c.b.apply("linear", c.b.reshape(y, (1, *y.dims)), rows), c.dims)


@rule("addmm", "baddbmm")
def add_product(
    c: Call, bias: Value, x: Value, y: Value, beta: Operand = 1, alpha: Operand = 1
) -> Operand:
    product = multiply(c, x, y)
    if x.dims[-1] == 1:
        product = c.expanded(product, c.dims)
    bias = unexpanded(bias)
    if math.prod(bias.dims[:-1]) > 1:
        bias = c.b.reshape(c.expanded(bias, c.dims), product.dims)
    else:
        bias = c.b.reshape(bias, bias.dims[-1:])
    scaled = rules.mul(c, product, alpha)
    total = scaled if constant_of(beta) == 0 else rules.add(c, scaled, bias, beta)
    return c.b.reshape(c.tensor(total), c.dims)


def appended(c: Call, name: str, arguments: Any) -> tuple[int, Value, Value]:
    """The axis, the places and the new values of an index_copy or an index_put."""
    if name == "index_copy":
        axis, places, fresh = arguments
        c.require(places, 0, c.dims[axis])
        return axis % len(c.dims), places, fresh
    (*skipped, places), fresh, *accumulates = arguments
    if any(skipped) or any(accumulates) or places is None or len(places.dims) != 1:
        raise UnsupportedError("it does not replace whole positions along one axis")
    axis = len(skipped)
    fresh = c.expanded(fresh, with_extent(c.dims, axis, places.dims[0]))
    return axis, wrapped(c, places, c.dims[axis]), fresh


def append(b: Builder, state: Value, order: Dims, places: Value, fresh: Value) -> Value:
    """The state has PyTorch's axes in `order`, and the result has them as PyTorch does."""
    fresh = permuted(b, fresh, order)
    batch, count = fresh.dims[:2]
    rows = b.apply("iota", batch * count)
    positions = b.apply("gather", b.reshape(places, (count,)), 0, b.apply("remainder", rows, count))
    values = b.reshape(fresh, (batch * count, *fresh.dims[2:]))
    version = b.apply("append", state, b.apply("quotient", rows, count), positions, values)
    return b.apply("transpose", version, tuple(order.index(axis) for axis in range(len(order))))
