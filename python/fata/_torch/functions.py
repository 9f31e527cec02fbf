"""The rules of elementwise functions that tensor programs lack, and so spell out."""

import math
from collections.abc import Callable, Sequence

from fata._dtypes import DType
from fata._graph.builder import Value
from fata._graph.compose import Operand
from fata._torch.rules import Call, rule

# From here on, every float32 is a whole number.
ALL_WHOLE = 2.0**23


def polynomial(c: Call, x: Value, coefficients: Sequence[float]) -> Operand:
    """The coefficients begin with the constant one."""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = c.each("add", c.each("mul", x, total), coefficient)
    return total


def near_zero(c: Call, x: Value, radius: float, series: Value, plain: Value) -> Value:
    return c.each("select", c.each("less", c.each("abs", x), radius), series, plain)


@rule("log1p")
def log1p(c: Call, x: Value) -> Value:
    """Near 0 it is 2 atanh(x / (2 + x))."""
    z = c.each("div", x, c.each("add", x, 2))
    series = c.each("mul", z, polynomial(c, c.each("mul", z, z), [2 / n for n in range(1, 11, 2)]))
    return near_zero(c, x, 0.375, series, c.each("log", c.each("add", x, 1)))


@rule("expm1")
def expm1(c: Call, x: Value) -> Value:
    series = c.each("mul", x, polynomial(c, x, [1 / math.factorial(n) for n in range(1, 9)]))
    return near_zero(c, x, 0.5, series, c.each("sub", c.each("exp", x), 1))


@rule("xlogy")
def xlogy(c: Call, x: Operand, y: Operand) -> Value:
    x, y = (c.cast(c.tensor(z), DType.float32) for z in (x, y))
    is_zero = c.each("mul", c.each("equal", x, 0), c.each("equal", y, y))
    return c.each("select", is_zero, 0.0, c.each("mul", x, c.each("log", y)))


rule("log2")(lambda c, x: c.each("mul", c.each("log", x), 1 / math.log(2)))
rule("log10")(lambda c, x: c.each("mul", c.each("log", x), 1 / math.log(10)))
rule("exp2")(lambda c, x: c.each("pow", 2.0, x))
rule("isnan", logical=True)(lambda c, x: c.each("sub", 1, c.each("equal", x, x)))


def rounding(name: str) -> Callable[[Callable[[Call, Value, Value], Value]], None]:
    """Registers a function of x and its whole part, which says where to round away from zero."""

    def register(goes_outward: Callable[[Call, Value, Value], Value]) -> None:
        def rounded(c: Call, x: Value) -> Value:
            if not c.is_real:
                return x
            x = c.each("f32", c.cast(x, c.dtype))
            whole = c.cast(c.each("i32", x), DType.float32)
            step = c.each("select", c.each("less", x, 0), -1.0, 1.0)
            moved = c.each("add", whole, c.each("mul", step, goes_outward(c, x, whole)))
            # A zero keeps the sign of x.
            signed = c.each("select", moved, moved, c.each("mul", x, 0.0))
            return c.each("select", c.each("less", c.each("abs", x), ALL_WHOLE), signed, x)

        rule(name)(rounded)

    return register


rounding("trunc")(lambda c, _x, _whole: c.tensor(0.0))
rounding("floor")(lambda c, x, whole: c.each("less", x, whole))
rounding("ceil")(lambda c, x, whole: c.each("less", whole, x))


@rounding("round")
def to_even(c: Call, x: Value, whole: Value) -> Value:
    rest = c.each("abs", c.each("sub", x, whole))
    is_odd = c.each("f32", c.each("remainder", c.each("i32", c.each("abs", x)), 2))
    return c.each("select", c.each("equal", rest, 0.5), is_odd, c.each("less", 0.5, rest))
