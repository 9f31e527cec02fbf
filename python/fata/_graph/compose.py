"""Operators of Python and of Mirage that take several statements of the text format."""

import math

from fata._dtypes import DType
from fata._graph.builder import Builder, Dims, Value
from fata._library import InvalidError

Operand = Value | int | float

# The largest exponent that becomes multiplications. More of them would round too often.
LONGEST_PRODUCT = 8


def absolute(b: Builder, x: Value) -> Value:
    return b.apply("maximum", x, b.apply("neg", x)) if x.dtype.is_integer else b.apply("abs", x)


def floor_divide(b: Builder, x: Operand, y: Operand) -> Value:
    """Python's `//`. The format's `quotient` takes only a positive divisor and rounds towards zero,
    so both signs need correcting. A tensor's element that is 0 as a divisor gives 0."""
    if y == 0:
        raise InvalidError("an integer is divided by 0")
    if not isinstance(y, Value) and y > 0:
        rounded_up = b.apply("less", b.apply("remainder", x, y), 0)
        return b.apply("sub", b.apply("quotient", x, y), rounded_up)
    is_negative = b.apply("less", y, 0)
    size = b.apply("quotient", x, b.apply("select", is_negative, b.apply("neg", y), y))
    quotient = b.apply("select", is_negative, b.apply("neg", size), size)
    # Negating the lowest integer overflows, so dividing it by itself has given 0 so far.
    quotient = b.apply("select", b.apply("mul", is_negative, b.apply("equal", x, y)), 1, quotient)
    rest = b.apply("sub", x, b.apply("mul", quotient, y))
    opposed = b.apply("select", is_negative, b.apply("less", 0, rest), b.apply("less", rest, 0))
    return b.apply("select", y, b.apply("sub", quotient, opposed), 0)


def modulo(b: Builder, x: Operand, y: Operand) -> Value:
    if not isinstance(y, Value) and y > 0:
        rest = b.apply("remainder", x, y)
        return b.apply("select", b.apply("less", rest, 0), b.apply("add", rest, y), rest)
    return b.apply("select", y, b.apply("sub", x, b.apply("mul", floor_divide(b, x, y), y)), 0)


def whole_power(b: Builder, x: Value, exponent: int) -> Value:
    if exponent < 0:
        return b.apply("div", 1, whole_power(b, x, -exponent))
    if exponent < 2:
        return x if exponent else b.apply(x.dtype.value, b.apply("select", x, 1, 1))
    half = whole_power(b, x, exponent // 2)
    square = b.apply("mul", half, half)
    return b.apply("mul", square, x) if exponent % 2 else square


def power(b: Builder, x: Operand, y: Operand) -> Value:
    """A constant exponent becomes multiplications or a root where possible. That keeps an integer
    exact, and is cheaper than `pow`."""
    if isinstance(y, Value):
        return b.apply("pow", x, y)
    x = x if isinstance(x, Value) else b.apply("constant", x)
    if x.dtype.is_integer and (isinstance(y, float) or y < 0):
        x = b.apply(DType.float32.value, x)
    if x.dtype.is_integer or y in range(-2, LONGEST_PRODUCT + 1):
        return whole_power(b, x, int(y))
    if abs(y) == 0.5:
        return b.apply("sqrt" if y > 0 else "rsqrt", x)
    return b.apply("pow", x, y)


def rms_norm(b: Builder, x: Value, normalized: Dims, epsilon: float) -> Value:
    """Normalizes over the last dimensions, whose extents are `normalized`."""
    count = len(normalized)
    if not count or x.dims[-count:] != normalized:
        raise InvalidError(
            f"rms_norm: normalized_shape is {list(normalized)}, expected the last extents of "
            f"{list(x.dims)}"
        )
    rows = b.reshape(x, (*x.dims[:-count], math.prod(normalized)))
    return b.reshape(b.apply("rms_norm", rows, epsilon), x.dims)
