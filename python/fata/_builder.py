"""Records a tensor program, and writes it in the text format of docs/superoptimizer.md.

The compiler alone knows the rules for shapes: a statement is tried as a program of its own. The
builder adds what the format lacks: PyTorch's types and rounding, and layouts other than row-major.
Inputs are called x0, x1, ... and outputs y0, y1, ..."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fata._arguments import INT32_MAX
from fata._compiler import emit
from fata._dtypes import DType
from fata._layout import Order, inverse, row_major
from fata._library import FataError, InvalidError
from fata._text import spell_call, spell_input, spell_output, spell_program

Dims = tuple[int, ...]

CASTS = {dtype.value: dtype for dtype in DType}
# The operands whose types decide the result's, where not all do.
TYPED_OPERANDS = {"select": slice(1, None), "gather": slice(1), "append": slice(1)}
VIEWS = {"reshape", "transpose", "slice", "repeat"}
COMPARISONS = {"less", "less_equal", "equal"}
# A last bit of an operand can change their whole result.
DECISIONS = COMPARISONS | {"argmax", "i32", "i64"}
# Their result is one of their operands.
CHOICES = {"select", "minimum", "maximum", "clamp"}


@dataclass(frozen=True, eq=False)
class Value:
    """An input or the result of a statement. Kernels may hold it in a wider type than `dtype`."""

    number: int
    op: str
    arguments: tuple["Argument", ...]
    dims: Dims
    dtype: DType


Argument = Value | int | float | Dims
# In elements. A pair is a scalar input and its factor.
Strides = tuple[int | tuple[Value, int], ...]


@dataclass(frozen=True)
class Port:
    """An input or an output, and how it lies in memory."""

    value: Value
    order: Order
    strides: Strides | None = None  # Of an input that is not dense. They replace the order.
    is_scalar: bool = False


def spell(argument: Argument) -> str:
    if isinstance(argument, Value):
        return f"%{argument.number}"
    return str(list(argument)) if isinstance(argument, tuple) else repr(argument)


@functools.lru_cache(maxsize=4096)
def result_of(declarations: tuple[str, ...], expression: str) -> tuple[Dims, DType]:
    """The extents and the type of an expression in the text format."""
    try:
        printed = emit(spell_program([*declarations, spell_output("y", expression)]), "graph")
    except FataError as error:
        # The place is in a text that the caller never saw.
        raise type(error)(re.sub(r"^line \d+, column \d+: ", "", str(error))) from None
    name, extents = re.findall(r"# (\w+)\[(.*)\]", printed)[-1]
    return tuple(map(int, re.findall(r"\d+", extents))), CASTS[name]


def real_type(op: str, arguments: Sequence[Argument]) -> DType | None:
    """As in PyTorch, neither a number nor an integer tensor widens a real one."""
    operands = arguments[TYPED_OPERANDS.get(op, slice(None))]
    reals = {a.dtype for a in operands if isinstance(a, Value) and not a.dtype.is_integer}
    return DType.float32 if len(reals) > 1 else next(iter(reals), None)


def spell_operand(op: str, argument: Argument, word: str, common: DType | None) -> str:
    """It is rounded where more precision would make PyTorch's result another."""
    narrow = common if common and common.is_narrow and op in COMPARISONS | CHOICES else None
    if not isinstance(argument, Value):
        return (
            repr(narrow.nearest(argument)) if narrow and not isinstance(argument, tuple) else word
        )
    if argument.dtype.is_integer:
        return f"{narrow.value}({word})" if narrow else word
    is_exact = argument.op == "input" or argument.op in COMPARISONS
    rounds = argument.dtype.is_narrow and op in DECISIONS and not is_exact
    return f"{argument.dtype.value}({word})" if rounds else word


def spell_statement(op: str, arguments: Sequence[Argument], words: Sequence[str]) -> str:
    """The words stand for the arguments."""
    common = real_type(op, arguments)
    operands = list(words)
    for place in range(op == "select", len(operands)):
        operands[place] = spell_operand(op, arguments[place], words[place], common)
    if op == "select" and common is None and any(isinstance(a, Value) for a in arguments[1:]):
        # The text format would give integers the type of the condition.
        condition = arguments[0]
        if isinstance(condition, Value) and condition.dtype is not DType.int32:
            operands[0] = f"i32({operands[0]} != 0)"
    return spell_call(op, operands)


def infer(op: str, arguments: Sequence[Argument]) -> tuple[Dims, DType]:
    declarations, words = [], []
    for place, argument in enumerate(arguments):
        if isinstance(argument, Value):
            role = "state" if (op, place) == ("append", 0) else "input"
            declarations.append(spell_input(role, f"a{place}", argument.dtype, argument.dims))
            words.append(f"a{place}")
        elif isinstance(argument, float) and math.isnan(argument):
            raise InvalidError(f"{op}: argument {place + 1} is NaN, expected a number")
        else:
            words.append(spell(argument))
    dims, dtype = result_of(tuple(declarations), spell_statement(op, arguments, words))
    if op in CASTS or dtype.is_integer:
        return dims, dtype
    return dims, real_type(op, arguments) or DType.float32


def declare_input(name: str, role: str, port: Port, order: Order) -> list[str]:
    value = port.value
    stored = [value.dims[dim] for dim in order]
    expression = name
    if order != row_major(len(order)):
        expression = f"transpose({expression}, {list(inverse(order))})"
    line = spell_input("scalar" if port.is_scalar else role, name, value.dtype, stored)
    if port.strides is not None:
        words = (
            f"{spell(s[0])} * {s[1]}" if isinstance(s, tuple) else str(s) for s in port.strides
        )
        line += f" strides({', '.join(words)})"
    return [line, f"{spell(value)} = {expression}"]


def declare_output(name: str, value: Value, order: Order) -> str:
    expression = spell(value)
    if order != row_major(len(order)):
        expression = f"transpose({expression}, {list(order)})"
    return spell_output(name, spell_call(value.dtype.value, [expression]))


class Builder:
    """Equal statements give one value. A statement that fails changes nothing."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._known: dict[str, Value] = {}

    def _add(self, op: str, arguments: tuple[Argument, ...], dims: Dims, dtype: DType) -> Value:
        self.values.append(Value(len(self.values), op, arguments, dims, dtype))
        return self.values[-1]

    def add_input(
        self, dims: Dims, dtype: DType, order: Order | None = None, strides: Strides | None = None
    ) -> Value:
        result_of((spell_input("input", f"x{len(self.inputs)}", dtype, dims),), "0")
        value = self._add("input", (), dims, dtype)
        self.inputs.append(Port(value, order or row_major(len(dims)), strides))
        return value

    def add_scalar(self) -> Value:
        self.inputs.append(Port(self._add("input", (), (), DType.int32), (), is_scalar=True))
        return self.inputs[-1].value

    def add_output(self, value: Value, order: Order | None = None) -> None:
        self.outputs.append(Port(value, order or row_major(len(value.dims))))

    def apply(self, op: str, *arguments: Argument) -> Value:
        """Any call of the text format."""
        if any(isinstance(a, Value) and not a.dtype.is_integer for a in arguments):
            arguments = tuple(
                float(a) if isinstance(a, int) and abs(a) > INT32_MAX else a for a in arguments
            )
        key = f"{op} {' '.join(map(spell, arguments))}"
        if key not in self._known:
            if op == "append" and all(port.value is not arguments[0] for port in self.inputs):
                raise InvalidError("append: the cache is not an input of the graph")
            self._known[key] = self._add(op, arguments, *infer(op, arguments))
        return self._known[key]

    def apply_apart(self, op: str, *arguments: Argument) -> Value:
        """Like apply, but no equal statement shares the value."""
        return self._add(op, arguments, *infer(op, arguments))

    def reshape(self, value: Value, dims: Dims) -> Value:
        """Like apply, but a chain of reshapes becomes one, or none."""
        source = value.arguments[0] if value.op == "reshape" else value
        assert isinstance(source, Value)
        return source if source.dims == dims else self.apply("reshape", source, dims)

    def live(self) -> list[Value]:
        """The inputs, and the statements that an output or an append needs, in order."""
        needed = {port.value for port in self.inputs + self.outputs}
        for value in reversed(self.values):
            if value in needed or value.op == "append":
                needed.update([value], (a for a in value.arguments if isinstance(a, Value)))
        return [value for value in self.values if value in needed]

    def written_inputs(self) -> set[int]:
        """The places of the inputs that are appended to."""
        caches = {value.arguments[0] for value in self.values if value.op == "append"}
        return {place for place, port in enumerate(self.inputs) if port.value in caches}

    def text(self, orders: Sequence[Order] | None = None, row_major_outputs: bool = False) -> str:
        """The program for inputs that lie in these orders, or else as they were declared."""
        written = self.written_inputs()
        if not self.outputs and not written:
            raise InvalidError("the graph has no output; call mark_output")
        lines = []
        for place, port in enumerate(self.inputs):
            role = "state" if place in written else "input"
            order = orders[place] if orders else port.order
            if place in written and order != row_major(len(order)):
                raise InvalidError(f"input {place} is appended to, so it must be row-major")
            lines += declare_input(f"x{place}", role, port, order)
        for value in self.live():
            if value.op != "input":
                words = list(map(spell, value.arguments))
                lines.append(
                    f"{spell(value)} = {spell_statement(value.op, value.arguments, words)}"
                )
        for place, port in enumerate(self.outputs):
            order = row_major(len(port.order)) if row_major_outputs else port.order
            lines.append(declare_output(f"y{place}", port.value, order))
        return spell_program(lines)
