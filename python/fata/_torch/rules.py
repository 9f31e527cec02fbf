"""The rules that translate ATen operators to a tensor program. A rule takes a Call and the
operator's arguments, under the names of its schema. The lowering casts and expands its result to
what was traced."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fata._dtypes import DType
from fata._graph import compose
from fata._graph.builder import CASTS, Builder, Dims, Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
# The operators whose rules are also right for a result of type bool.
LOGICAL: set[str] = set()
# Where a rule reads a whole axis for each element, it may read this many, or else this much in all.
SHORT_AXIS, SMALL_WORK = 256, 2**28


def stands_for(found: DType, traced: DType) -> bool:
    """Whether a value may represent a tensor of the traced type. 16-bit ones may be kept wide."""
    return found is traced or (found is DType.float32 and traced.is_narrow)


@dataclass(frozen=True)
class Call:
    """What a rule knows of the node that it translates, and helpers for recording statements."""

    b: Builder
    dims: Dims  # The shape of the result.
    dtype: DType
    is_bool: bool
    used: dict[int, Dims]  # Of several results, the shapes of those that are used.
    takes_bools: bool  # Whether the first operand is a bool tensor.
    length: Callable[[], Value]  # The true extent of a long axis (see sizes.py).
    bounded: set[Value]  # The statements that reduce a long axis and stop at its true extent.
    # require(indices, low, high) adds a check that low <= indices < high.
    require: Callable[[Value, int, int], None]

    @property
    def is_real(self) -> bool:
        return not self.dtype.is_integer

    def each(self, op: str, *operands: Operand) -> Value:
        """Records an elementwise operator, on operands whose expansions are left to
        broadcasting."""
        return self.b.apply(op, *(unexpanded(x) if isinstance(x, Value) else x for x in operands))

    def tensor(self, x: Operand) -> Value:
        return x if isinstance(x, Value) else self.b.apply("constant", x)

    def truth(self, x: Operand) -> Value:
        return self.each("select", x, 1, 0)

    def expanded(self, x: Value, dims: Dims) -> Value:
        x = self.b.reshape(x, (1,) * (len(dims) - len(x.dims)) + x.dims)
        for axis in reversed(range(len(dims))):
            if x.dims[axis] == 1 and dims[axis] > 1:
                x = self.b.apply("repeat", x, axis, dims[axis])
        return x

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.expanded(self.each(dtype.value, x), x.dims)

    def typed(self, x: Operand) -> Value:
        """Casts to the result's type. float32 may stand for 16 bits: only the user's casts
        round."""
        x = self.tensor(x)
        return x if stands_for(x.dtype, self.dtype) else self.cast(x, self.dtype)

    def element(self, x: Operand) -> Value:
        """Converts a value or a number as PyTorch does when it stores one in the result."""
        if isinstance(x, Value):
            return self.cast(self.truth(x) if self.is_bool else x, self.dtype)
        number = int(bool(x)) if self.is_bool else float(x) if self.is_real else int(x)
        return self.cast(self.tensor(number), self.dtype)

    def iota(self, axis: int) -> Value:
        """The subscript along an axis of the result."""
        rest = len(self.dims) - 1 - axis % len(self.dims)
        return self.b.reshape(self.b.apply("iota", self.dims[axis]), (self.dims[axis], *[1] * rest))


def rule(*names: str, logical: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        LOGICAL.update(names if logical else ())
        return function

    return register


def source_of(x: Value, index: int = 0) -> Value:
    source = x.arguments[index]
    if not isinstance(source, Value):
        raise UnsupportedError(f"{x.op} has a number where a tensor is needed")
    return source


def unexpanded(x: Value, kept: int = 0) -> Value:
    """Strips the repeats that broadcasting would do anyway, except in the last `kept` axes."""
    while x.op == "repeat" and isinstance(axis := x.arguments[1], int):
        if source_of(x).dims[axis] > 1 or axis >= len(x.dims) - kept:
            break
        x = source_of(x)
    return x


def constant_of(x: Operand) -> float | None:
    """The number that fills `x`, or None. Casts are ignored, so compare the result only with a
    number that every type holds exactly."""
    while isinstance(x, Value) and x.op in ("reshape", "repeat", "constant", *CASTS):
        inner = x.arguments[0]
        assert not isinstance(inner, tuple)
        x = inner
    return None if isinstance(x, Value) else x


def fixed(x: Operand) -> int:
    if isinstance(x, Value):
        raise UnsupportedError("an argument varies from call to call")
    return int(x)


def check_work(elements: int, reads: int) -> None:
    if reads > SHORT_AXIS and elements * reads > SMALL_WORK:
        raise UnsupportedError(f"reading {reads} elements for each one would be slower")


def alias(name: str, op: str, logical: bool = False) -> None:
    rule(name, logical=logical)(lambda c, *operands: c.each(op, *operands))


for same in ("neg", "sqrt", "rsqrt", "exp", "log", "tanh", "sin", "cos", "sigmoid", "silu", "erf"):
    alias(same, same)
alias("minimum", "minimum")
alias("maximum", "maximum")
alias("lt", "less", logical=True)
alias("le", "less_equal", logical=True)
alias("eq", "equal", logical=True)
alias("where", "select", logical=True)
rule("gt", logical=True)(lambda c, x, other: c.each("less", other, x))
rule("ge", logical=True)(lambda c, x, other: c.each("less_equal", other, x))
rule("ne", logical=True)(lambda c, x, other: c.each("sub", 1, c.each("equal", x, other)))
rule("logical_not", logical=True)(lambda c, x: c.each("equal", x, 0))
rule("logical_and", logical=True)(lambda c, x, y: c.each("minimum", c.truth(x), c.truth(y)))
rule("logical_or", logical=True)(lambda c, x, y: c.each("maximum", c.truth(x), c.truth(y)))
rule("logical_xor", logical=True)(lambda c, x, y: RULES["ne"](c, c.truth(x), c.truth(y)))
rule("masked_fill", logical=True)(
    lambda c, x, mask, value: c.each("select", mask, c.element(value), x)
)
rule("reciprocal")(lambda c, x: c.each("div", 1, x))
rule("abs")(lambda c, x: compose.absolute(c.b, unexpanded(x)))
rule("relu")(lambda c, x: c.each("relu", x) if c.is_real else c.each("maximum", x, 0))


@rule("clamp")
def clamp(c: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else c.each("maximum", x, min)
    return x if max is None else c.each("minimum", x, max)


rule("clamp_min")(lambda c, x, min: clamp(c, x, min=min))
rule("clamp_max")(lambda c, x, max: clamp(c, x, max=max))


@rule("mul")
def mul(c: Call, x: Operand, other: Operand) -> Operand:
    return x if constant_of(other) == 1 else c.each("mul", x, other)


@rule("add")
def add(c: Call, x: Operand, other: Operand, alpha: Operand = 1) -> Operand:
    other = mul(c, other, alpha)
    # Adding 0 is skipped only for integers, since it turns a real -0.0 into 0.0.
    return x if constant_of(other) == 0 and not c.is_real else c.each("add", x, other)


def operands_of(x: Value) -> list[Operand]:
    return [argument for argument in x.arguments if not isinstance(argument, tuple)]


@rule("sub")
def sub(c: Call, x: Operand, other: Operand, alpha: Operand = 1) -> Value:
    return c.each("sub", x, mul(c, other, alpha))


rule("rsub")(lambda c, x, other, alpha=1: sub(c, other, x, alpha))


def check_divisor(c: Call, other: Operand) -> None:
    if c.is_real or isinstance(other, Value) or other <= 0:
        raise UnsupportedError("only integers round a quotient, and only by a positive number")


@rule("div")
def div(c: Call, x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return c.each("div", x, other)
    check_divisor(c, other)
    if rounding_mode == "trunc":
        return c.each("quotient", x, other)
    return compose.floor_divide(c.b, x, other)


rule("floor_divide")(lambda c, x, other: div(c, x, other, "floor"))


@rule("remainder")
def remainder(c: Call, x: Operand, other: Operand) -> Value:
    check_divisor(c, other)
    return compose.modulo(c.b, x, other)


@rule("pow")
def power(c: Call, x: Operand, exponent: Operand) -> Value:
    if not c.is_real and (isinstance(exponent, Value) or exponent < 0):
        raise UnsupportedError("an integer's exponent must be a number, and not negative")
    return compose.power(c.b, x, exponent)


@rule("gelu")
def gelu(c: Call, x: Value, approximate: str = "none") -> Value:
    return c.each("gelu" if approximate == "none" else "gelu_tanh", x)


@rule("gelu_backward")
def gelu_backward(c: Call, grad: Value, x: Value, approximate: str = "none") -> Value:
    square = c.each("mul", x, x)
    if approximate == "none":
        share = c.each("add", c.each("mul", c.each("erf", c.each("mul", x, 0.5**0.5)), 0.5), 0.5)
        slope = c.each("mul", c.each("exp", c.each("mul", square, -0.5)), (2 * math.pi) ** -0.5)
    else:
        scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
        inner = c.each("add", c.each("mul", square, scale * cubic), scale)
        share = c.each("sigmoid", c.each("mul", x, inner))
        inner_slope = c.each("add", c.each("mul", square, 3 * scale * cubic), scale)
        slope = c.each("mul", c.each("mul", share, c.each("sub", 1, share)), inner_slope)
    return c.each("mul", grad, c.each("add", share, c.each("mul", x, slope)))


@rule("arange")
def arange(c: Call, *bounds: Operand, **_options: object) -> Operand:
    start, step = (0 if len(bounds) == 1 else bounds[0]), (bounds[2] if len(bounds) > 2 else 1)
    if not c.is_real and any(isinstance(bound, float) for bound in bounds):
        raise UnsupportedError("it counts in integers between real bounds")
    counts = c.cast(c.iota(0), DType.float32 if c.is_real else DType.int64)
    return add(c, mul(c, counts, step), start)


def filler(index: int | None, number: int = 0) -> Callable[..., Operand]:
    def fill(c: Call, *arguments: Operand, **_options: object) -> Value:
        return c.element(number if index is None else arguments[index])

    return fill


rule("scalar_tensor", logical=True)(filler(0))
rule("full", "full_like", "fill", logical=True)(filler(1))
rule("new_full", logical=True)(filler(2))
rule("zeros", "zeros_like", "new_zeros", logical=True)(filler(None, 0))
rule("ones", "ones_like", "new_ones", logical=True)(filler(None, 1))


@rule("tril", logical=True)
def tril(c: Call, x: Value, diagonal: Operand = 0) -> Value:
    return c.each("select", c.each("less_equal", c.iota(-1), add(c, c.iota(-2), diagonal)), x, 0)


@rule("triu", logical=True)
def triu(c: Call, x: Value, diagonal: Operand = 0) -> Value:
    return c.each("select", c.each("less", c.iota(-1), add(c, c.iota(-2), diagonal)), 0, x)


def reduced(c: Call, op: str, x: Value, dim: Sequence[int] | int | None) -> Value:
    """Reduces over the axes `dim`. As in PyTorch, none means all."""
    axes = [dim] if isinstance(dim, int) else dim or range(len(x.dims))
    # A float32 counts exactly up to 2**24.
    if not c.is_real and not (c.takes_bools and math.prod(x.dims) <= 2**24 * math.prod(c.dims)):
        raise UnsupportedError("only reals and bools are reduced")
    x = c.typed(x) if c.is_real else c.cast(x, DType.float32)
    for axis in sorted((axis % len(x.dims) for axis in axes if x.dims), reverse=True):
        x = c.b.apply(op, x, axis) if x.dims[axis] > 1 else x
    return c.b.reshape(x, c.dims)


def reducer(op: str) -> Callable[..., Value]:
    def reduce(c: Call, x: Value, dim: Any = None, *_keepdim: bool, **_options: object) -> Value:
        if op == "min":
            return c.each("neg", reduced(c, "max", c.b.apply("neg", x), dim))
        return reduced(c, op, x, dim)

    return reduce


rule("sum")(reducer("sum"))
rule("mean")(reducer("mean"))
rule("amax")(reducer("max"))
rule("amin")(reducer("min"))


@rule("var_mean")
def variance_and_mean(
    c: Call, x: Value, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    axes = {axis % len(x.dims) for axis in dim} if dim and x.dims else set(range(len(x.dims)))
    mean = reduced(c, "mean", x, dim)
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.dims))
    centred = c.b.apply("sub", x, c.b.reshape(mean, kept))
    freedom = math.prod(x.dims[axis] for axis in axes) - (1 if correction is None else correction)
    total = reduced(c, "sum", c.b.apply("mul", centred, centred), dim)
    return [c.each("div", total, max(freedom, 0)), mean]


rule("var")(lambda c, *args, **kwargs: variance_and_mean(c, *args, **kwargs)[0])
rule("std")(lambda c, *args, **kwargs: c.each("sqrt", RULES["var"](c, *args, **kwargs)))
rule("sign")(lambda c, x: c.each("sub", c.each("less", 0, x), c.each("less", x, 0)))


@rule("argmax")
def argmax(c: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    rows = c.b.reshape(x, (math.prod(x.dims),)) if dim is None or not x.dims else x
    return c.b.reshape(c.b.apply("argmax", rows, dim or 0), c.dims)


def negated(c: Call, x: Value) -> Value:
    if x.dtype.is_integer:
        raise UnsupportedError("the lowest integer cannot be negated")
    return c.b.apply("neg", x)


rule("argmin")(lambda c, x, *args, **kwargs: argmax(c, negated(c, x), *args, **kwargs))


def extreme(op: str) -> Callable[..., Any]:
    def reduce(c: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        value = reducer(op)(c, x, dim)
        if dim is None:
            return value
        x = c.cast(x, c.dtype)
        return [value, c.cast(argmax(c, x if op == "max" else negated(c, x), dim), DType.int64)]

    return reduce


rule("max")(extreme("max"))
rule("min")(extreme("min"))


@rule("_softmax")
def softmax(c: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return c.b.apply("softmax", c.typed(x), dim % max(len(x.dims), 1))


@rule("_safe_softmax")
def safe_softmax(c: Call, x: Value, dim: int, dtype: object = None) -> Value:
    empty = c.each("equal", c.b.apply("max", c.typed(x), dim), -math.inf)
    return c.b.apply("select", empty, 0, softmax(c, x, dim))
