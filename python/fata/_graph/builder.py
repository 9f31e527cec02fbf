"""Records a tensor program, and writes it in the text format of docs/superoptimizer.md.

Kernel graphs, torch.compile and PersistentKernel all build their programs here. Python does not
repeat the rules for shapes: it has the compiler parse each statement as a small program, and reads
the result's shape from that. The builder adds what the format lacks: PyTorch's types and rounding,
and layouts other than row-major.

Stored tunings are found by the graph that the compiler prints, node for node. So a change to the
order or the spelling of statements makes users lose theirs."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fata._arguments import INT32_MAX
from fata._dtypes import DType
from fata._graph.compiler import emit
from fata._graph.layout import Order, inverse, row_major
from fata._library import FataError, InvalidError

Dims = tuple[int, ...]

CASTS = {dtype.value: dtype for dtype in DType}
# For these operators, only some of the operands decide the type of the result.
TYPED_OPERANDS = {"select": slice(1, None), "gather": slice(1), "append": slice(1)}
VIEWS = {"reshape", "transpose", "slice", "repeat"}
COMPARISONS = {"less", "less_equal", "equal"}
# For these operators, the last bit of an operand can change the whole result.
DECISIONS = COMPARISONS | {"argmax", "i32", "i64"}
# These operators return one of their operands.
CHOICES = {"select", "minimum", "maximum", "clamp"}


@dataclass(frozen=True, eq=False)
class Value:
    """An input or the result of a statement. Kernels may hold it in a wider type than `dtype`."""

    number: int
    op: str
    arguments: tuple["Argument", ...]
    dims: Dims
    dtype: DType
    scope: str = ""  # Labels the kernels that compute it, in plans and profiles.


Argument = Value | int | float | Dims


@dataclass(frozen=True)
class Application:
    """A call that has not been recorded yet. Its arguments may be such calls too."""

    op: str
    arguments: tuple["Argument | Application", ...]


Expression = Value | Application


class Operations:
    """Spells expressions for Builder.let: `ops.mul(ops.silu(gate), up)`, or `ops["f32"](x)`."""

    def __getitem__(self, op: str) -> Callable[..., Application]:
        return lambda *arguments: Application(op, arguments)

    def __getattr__(self, op: str) -> Callable[..., Application]:
        return self[op]


ops = Operations()

# A stride is a number of elements, or a pair of a scalar input and the factor to multiply it by.
Strides = tuple[int | tuple[Value, int], ...]


@dataclass(frozen=True)
class Port:
    """An input or an output, and how it lies in memory."""

    value: Value
    order: Order
    strides: Strides | None = None  # For an input that is not dense. They replace the order.
    role: str = "input"  # The keyword that declares an input. One that is appended to is a "state".
    name: str | None = None  # By default, inputs are x0, x1, ... and outputs y0, y1, ...


def printable(name: str) -> str:
    return re.sub(r"[^ -~]", "_", name)


def quote(name: str) -> str:
    return json.dumps(printable(name))


def spell_call(op: str, words: Iterable[str]) -> str:
    return f"{op}({', '.join(words)})"


def spell_input(role: str, name: str, dtype: DType, dims: Iterable[int]) -> str:
    return f"{role} {name}: {dtype.value}{list(dims)}"


def spell_program(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in ("fata 1", *lines))


def spell(argument: Argument | Application) -> str:
    if isinstance(argument, Application):
        return spell_call(argument.op, map(spell, argument.arguments))
    if isinstance(argument, Value):
        return f"%{argument.number}"
    return str(list(argument)) if isinstance(argument, tuple) else repr(argument)


@functools.lru_cache(maxsize=4096)
def result_of(declarations: tuple[str, ...], expression: str) -> tuple[Dims, DType]:
    """The extents and the type of an expression in the text format."""
    try:
        printed = emit(spell_program([*declarations, f"output y = {expression}"]), "graph")
    except FataError as error:
        # Drop the line and column, which refer to a text that the caller never saw.
        raise type(error)(re.sub(r"^line \d+, column \d+: ", "", str(error))) from None
    name, extents = re.findall(r"# (\w+)\[(.*)\]", printed)[-1]
    return tuple(map(int, re.findall(r"\d+", extents))), CASTS[name]


def real_type(op: str, arguments: Sequence[Argument]) -> DType | None:
    """The common floating-point type of the operands, if they have one. As in PyTorch, neither a
    number nor an integer tensor widens it."""
    operands = arguments[TYPED_OPERANDS.get(op, slice(None))]
    reals = {a.dtype for a in operands if isinstance(a, Value) and not a.dtype.is_integer}
    return DType.float32 if len(reals) > 1 else next(iter(reals), None)


def spell_operand(op: str, argument: Argument, word: str, common: DType | None) -> str:
    """Rounds the operand to its 16-bit type where extra precision would change the result. For
    example, PyTorch's `x == 0.1` compares a float16 `x` with the float16 nearest to 0.1."""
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
    """Spells a call with PyTorch's rounding. `words` has the text of each argument."""
    common = real_type(op, arguments)
    operands = list(words)
    for index in range(op == "select", len(operands)):
        operands[index] = spell_operand(op, arguments[index], words[index], common)
    if op == "select" and common is None and any(isinstance(a, Value) for a in arguments[1:]):
        # The text format would give integers the type of the condition.
        condition = arguments[0]
        if isinstance(condition, Value) and condition.dtype is not DType.int32:
            operands[0] = f"i32({operands[0]} != 0)"
    return spell_call(op, operands)


def infer(op: str, arguments: Sequence[Argument]) -> tuple[Dims, DType]:
    declarations, words = [], []
    for index, argument in enumerate(arguments):
        if isinstance(argument, Value):
            role = "state" if (op, index) == ("append", 0) else "input"
            declarations.append(spell_input(role, f"a{index}", argument.dtype, argument.dims))
            words.append(f"a{index}")
        elif isinstance(argument, float) and math.isnan(argument):
            raise InvalidError(f"{op}: argument {index + 1} is NaN, expected a number")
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
    line = spell_input(role, name if port.name is None else quote(port.name), value.dtype, stored)
    if port.strides is not None:
        words = (
            f"{spell(s[0])} * {s[1]}" if isinstance(s, tuple) else str(s) for s in port.strides
        )
        line += f" strides({', '.join(words)})"
    if port.name is not None:
        line += f" as {name}"  # A caller's names need not be unique.
    return [line, f"{spell(value)} = {expression}"]


def declare_output(name: str, port: Port, order: Order, casts: bool) -> str:
    expression = spell(port.value)
    if order != row_major(len(order)):
        expression = f"transpose({expression}, {list(order)})"
    if casts:
        expression = spell_call(port.value.dtype.value, [expression])
    return f"output {name if port.name is None else quote(port.name)} = {expression}"


class Builder:
    """Equal statements give one value. A statement that fails changes nothing.

    By default the text declares the inputs first, leaves out unused statements, and rounds as
    PyTorch does. A `verbatim` builder writes exactly what was recorded, in that order."""

    _verbatim = False  # For a builder from a pickle that lacks it.

    def __init__(self, verbatim: bool = False) -> None:
        self._verbatim = verbatim
        self.values: list[Value] = []
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._known: dict[str, Value] = {}

    def _add(
        self, op: str, arguments: tuple[Argument, ...], dims: Dims, dtype: DType, scope: str = ""
    ) -> Value:
        self.values.append(Value(len(self.values), op, arguments, dims, dtype, scope))
        return self.values[-1]

    def add_input(
        self,
        dims: Dims,
        dtype: DType,
        order: Order | None = None,
        strides: Strides | None = None,
        role: str = "input",
        name: str | None = None,
    ) -> Value:
        # This raises if the compiler refuses the shape.
        result_of((spell_input("input", f"x{len(self.inputs)}", dtype, dims),), "0")
        value = self._add("input", (), dims, dtype)
        self.inputs.append(Port(value, order or row_major(len(dims)), strides, role, name))
        return value

    def add_scalar(self) -> Value:
        self.inputs.append(Port(self._add("input", (), (), DType.int32), (), role="scalar"))
        return self.inputs[-1].value

    def add_output(self, value: Value, order: Order | None = None, name: str | None = None) -> None:
        self.outputs.append(Port(value, order or row_major(len(value.dims)), name=name))

    def apply(self, op: str, *arguments: Argument) -> Value:
        """Records any call of the text format."""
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

    def let(self, scope: str, expression: Expression) -> Value:
        """Records nested calls under a scope. Equal expressions give one value, but the calls
        inside an expression are not shared with any other."""
        key = spell(expression)
        if key not in self._known:
            self._known[key] = self.let_apart(scope, expression)
        return self._known[key]

    def let_apart(self, scope: str, expression: Expression) -> Value:
        """Like let, but no equal expression shares the value."""
        if isinstance(expression, Value):
            return expression
        arguments = tuple(
            self.let_apart(scope, a) if isinstance(a, Application) else a
            for a in expression.arguments
        )
        return self._add(expression.op, arguments, *infer(expression.op, arguments), scope)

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
        """The indices of the inputs that are appended to."""
        caches = {value.arguments[0] for value in self.values if value.op == "append"}
        return {index for index, port in enumerate(self.inputs) if port.value in caches}

    def _declarations(self, orders: Sequence[Order] | None) -> dict[Value, list[str]]:
        written, declarations = self.written_inputs(), {}
        for index, port in enumerate(self.inputs):
            role = "state" if index in written else port.role
            order = orders[index] if orders else port.order
            if index in written and order != row_major(len(order)):
                raise InvalidError(f"input {index} is appended to, so it must be row-major")
            declarations[port.value] = declare_input(f"x{index}", role, port, order)
        return declarations

    def _statement(self, value: Value) -> str:
        words = list(map(spell, value.arguments))
        if self._verbatim:
            return spell_call(value.op, words)
        return spell_statement(value.op, value.arguments, words)

    def text(self, orders: Sequence[Order] | None = None, row_major_outputs: bool = False) -> str:
        """The program for inputs that lie in these orders, or else as they were declared."""
        if not self.outputs and not self.written_inputs():
            raise InvalidError("the graph has no output; call mark_output")
        declarations = self._declarations(orders)
        values = self.values
        if not self._verbatim:
            values = [*declarations, *(value for value in self.live() if value.op != "input")]
        lines, scope = [], ""
        for value in values:
            if value in declarations:
                lines += declarations[value]
                continue
            if value.scope != scope:
                scope = value.scope
                lines.append(f"scope {quote(scope)}")
            lines.append(f"{spell(value)} = {self._statement(value)}")
        for index, port in enumerate(self.outputs):
            order = row_major(len(port.order)) if row_major_outputs else port.order
            lines.append(declare_output(f"y{index}", port, order, casts=not self._verbatim))
        return spell_program(lines)
