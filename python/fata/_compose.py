"""Operators of Python and of Mirage that take several statements of the text format."""

import math

from fata._builder import Builder, Dims, Value
from fata._dtypes import DType
from fata._library import InvalidError

Operand = Value | int | float

LONGEST_PRODUCT = 2**20


def absolute(b: Builder, x: Operand) -> Value:
    return b.apply("maximum", x, b.apply("neg", x))


def floor_divide(b: Builder, x: Operand, y: Operand) -> Value:
    borrows = b.apply("less", b.apply("remainder", x, y), 0)
    return b.apply("sub", b.apply("quotient", x, y), borrows)


def modulo(b: Builder, x: Operand, y: Operand) -> Value:
    rest = b.apply("remainder", x, y)
    return b.apply("select", b.apply("less", rest, 0), b.apply("add", rest, y), rest)


def whole_power(b: Builder, x: Value, exponent: int) -> Value:
    if exponent < 0:
        return b.apply("div", 1, whole_power(b, x, -exponent))
    if exponent < 2:
        return x if exponent else b.apply(x.dtype.value, b.apply("select", x, 1, 1))
    half = whole_power(b, x, exponent // 2)
    square = b.apply("mul", half, half)
    return b.apply("mul", square, x) if exponent % 2 else square


def power_by_logarithm(b: Builder, x: Value, y: Operand) -> Value:
    return b.apply("exp", b.apply("mul", y, b.apply("log", x)))


def signed_power(b: Builder, x: Value, y: Value) -> Value:
    """A negative base has a power only where the exponent is whole, and 0 to the 0 is 1."""
    whole = b.apply("i32", y)
    base = b.apply("select", b.apply("equal", y, whole), absolute(b, x), x)
    size = power_by_logarithm(b, base, y)
    flips = b.apply("mul", b.apply("less", x, 0), b.apply("remainder", whole, 2))
    return b.apply("select", y, b.apply("select", flips, b.apply("neg", size), size), 1)


def power(b: Builder, x: Operand, y: Operand) -> Value:
    if not isinstance(x, Value):
        if not isinstance(y, Value):
            return power(b, b.apply("constant", x), y)
        if x > 0:
            return b.apply("exp", b.apply("mul", y, math.log(x)))
        result = signed_power(b, b.apply("constant", float(x)), y)
        return result if y.dtype.is_integer else b.apply(y.dtype.value, result)
    if isinstance(y, Value):
        return signed_power(b, x, y)
    if x.dtype.is_integer and isinstance(y, float):
        x = b.apply(DType.float32.value, x)
    if abs(y) <= LONGEST_PRODUCT and y == int(y):
        return whole_power(b, x, int(y))
    if abs(y) == 0.5:
        return b.apply("sqrt" if y > 0 else "rsqrt", x)
    return power_by_logarithm(b, x, y)


def rms_norm(b: Builder, x: Value, normalized: Dims, epsilon: float) -> Value:
    """Over the last dimensions, whose extents are `normalized`."""
    count = len(normalized)
    if not count or x.dims[-count:] != normalized:
        raise InvalidError(
            f"rms_norm: normalized_shape is {list(normalized)}, expected the last extents of "
            f"{list(x.dims)}"
        )
    rows = b.reshape(x, (*x.dims[:-count], math.prod(normalized)))
    return b.reshape(b.apply("rms_norm", rows, epsilon), x.dims)
