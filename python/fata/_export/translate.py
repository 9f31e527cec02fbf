"""Lowers a traced step with the torch.compile back end's rules, and turns the program into terms.

A term has no axes of one element but those that its operator needs. So the trace's axes for the
batch and the sequence go, and with them most of its views. Casts between reals go too, since a
model's kernels compute in float32."""

import collections
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fata._dtypes import DType
from fata._export.attention import Attention, unviewed
from fata._export.interfaces import past
from fata._export.recorder import constant
from fata._export.rope import joined_angles, turned_product
from fata._export.spellings import top_k, truncate
from fata._export.terms import REDUCERS, Term, Terms, padded, wide, with_units
from fata._export.trace import Step, Stored, position, refusal, token, weight
from fata._graph.builder import CASTS, Dims, Value
from fata._library import FataError
from fata._torch.attention import match_by_hand
from fata._torch.lowering import Lowering
from fata._torch.nodes import name_of
from fata._torch.rules import unexpanded
from fata._torch.sizes import Sizes, dtype_of, traced

CAPTURED = (constant, weight, token, position, past, top_k, truncate)
INTEGER_STEPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
# A table's values are float32, which has all integers up to this.
EXACT_INTEGERS = 2**24


def stack_of(node: Node) -> Stored | None:
    """Recognises `torch.stack` of a checkpoint's tensors whose names count up from 0."""
    parts: Any = node.args[0] if name_of(node) == "stack" and not any(node.args[1:]) else None
    if not parts or any(part.target is not weight for part in parts):
        return None
    names = [part.args[0].name for part in parts]
    for digit in re.finditer("0", names[0]):
        before, after = names[0][: digit.start()], names[0][digit.end() :]
        if names == [f"{before}{i}{after}" for i in range(len(names))] and before[-1:] == ".":
            return Stored(f"{before}*{after}", (before, after))
    return None


def live_nodes(step: Step) -> list[Node]:
    needed = {step.logits}
    for node in reversed(list(step.graph.nodes)):
        if stored := stack_of(node):
            node.target, node.args = weight, (stored,)
        if node in needed:
            needed.update(node.all_input_nodes)
        else:
            step.graph.erase_node(node)
    return list(step.graph.nodes)


class Program:
    """The lowered step. A captured node is an input of it."""

    def __init__(self, step: Step) -> None:
        self._lowering = Lowering(Sizes({}, ()))
        self._b = self._lowering.builder
        self.captured: dict[Value, tuple[Any, tuple[Any, ...]]] = {}
        self.modules: list[str] = []  # By a value's number.
        for node in live_nodes(step):
            try:
                self._lower(node)
            except FataError as error:
                raise refusal(node.meta["module"], f"{name_of(node)}: {error}") from None
            self.modules += [node.meta["module"]] * (len(self._b.values) - len(self.modules))
        self.logits: Value = self._lowering.value_of(step.logits)

    def _input(self, target: Any, args: tuple[Any, ...], dims: Dims, dtype: DType) -> Value:
        value = self._b.add_input(dims, dtype)
        self.captured[value] = target, args
        return value

    def _constant(self, x: torch.Tensor, dtype: DType) -> Value:
        """As a number or a count if it can be, and with no axis along which it does not vary."""
        b, dims = self._b, tuple(x.shape)
        for axis in range(x.dim()):
            first = x.narrow(axis, 0, 1)
            x = first if not x.stride(axis) or bool((x == first).all()) else x
        flat = x.flatten().to(torch.int64 if dtype.is_integer else torch.float32)
        if flat.isnan().any():
            raise FataError("it has NaN; on the meta device, _init_weights must set each buffer")
        steps = flat.diff()
        if len(flat) == 1:
            value = b.apply("constant", flat.item())
        elif dtype.is_integer and bool((steps == steps[0]).all()):
            value = b.apply("iota", len(flat))
            value = value if steps[0] == 1 else b.apply("mul", value, int(steps[0]))
            value = value if flat[0] == 0 else b.apply("add", value, int(flat[0]))
        elif dtype.is_integer and flat.abs().max() > EXACT_INTEGERS:
            raise FataError(f"it has an integer over {EXACT_INTEGERS}")
        else:
            values = flat.float().numpy().tobytes()
            value = self._input(constant, (values,), tuple(x.shape), DType.float32)
        value = b.reshape(value, tuple(x.shape))
        value = value if value.dtype is dtype else b.apply(dtype.value, value)
        for axis in reversed(range(len(dims))):
            if value.dims[axis] < dims[axis]:
                value = b.apply("repeat", value, axis, dims[axis])
        return value

    def _lower(self, node: Node) -> None:
        if node.target not in CAPTURED:
            self._lowering.lower([node])
        elif node.target is constant:
            self._lowering.define(node, self._constant(node.meta["values"], dtype_of(node)))
        else:
            args = tuple(
                self._lowering.value_of(each) if isinstance(each, Node) else each
                for each in node.args
            )
            dims = tuple(traced(node).shape)
            self._lowering.define(node, self._input(node.target, args, dims, dtype_of(node)))

    def operands(self, value: Value) -> list[Value]:
        args = self.captured[value][1] if value in self.captured else value.arguments
        return [each for each in args if isinstance(each, Value)]

    def live(self) -> list[Value]:
        needed = {self.logits}
        for value in reversed(self._b.values):
            needed.update(self.operands(value) if value in needed else ())
        return [value for value in self._b.values if value in needed]


class Translation:
    def __init__(self, program: Program) -> None:
        self._program, self._t = program, Terms()
        self._terms: dict[Value, Term] = {}
        self._users: dict[Value, list[Value]] = collections.defaultdict(list)
        # For the largest of a softmax's results: the logits that they are of.
        self._chosen_logits: dict[Term, Term] = {}
        values = program.live()
        for value in values:
            for operand in program.operands(value):
                self._users[operand].append(value)
        for value in values:
            self._t.scope = program.modules[value.number]
            self._terms[value] = self._t.reshape(self._translate(value), wide(value.dims))
        self.logits = self._t.for_each_row(self._terms[program.logits])

    def _with_axes(self, x: Any, kept: Sequence[bool]) -> Any:
        """The operand, with those of the result's last axes that are kept."""
        if not isinstance(x, Value):
            return x
        dims = padded(x.dims, len(kept))
        return self._t.reshape(
            self._terms[x], tuple(n for n, k in zip(dims, kept, strict=True) if k)
        )

    def _along(self, x: Value, axis: int) -> tuple[Term, int]:
        axis %= len(x.dims)
        kept = [extent > 1 or i == axis for i, extent in enumerate(x.dims)]
        return self._with_axes(x, kept), sum(kept[:axis])

    def _top_k(self, x: Term, k: int, gives_indices: bool) -> Term:
        """As graph_top_k in src/ir/compose.c: an element's place is the number that beat it."""
        t, outer, count = self._t, x.dims[:-1], x.dims[-1]
        inner = with_units(x)
        if inner.op == "softmax" and wide(inner.dims[inner.args[1] :]) == (count,):
            return self._top_probabilities(t.reshape(inner.source, x.dims), k, gives_indices)
        own, others = t.reshape(x, (*outer, count, 1)), t.reshape(x, (*outer, 1, count))
        earlier = t.each("less", t.iota(count), t.reshape(t.iota(count), (count, 1)))
        ties = t.each("less_equal", own, others)
        before = t.each("f32", t.each("select", earlier, ties, t.each("less", own, others)))
        places = t.swapped(t.reduce("sum", before, -1))
        holds = t.each("equal", places, t.reshape(t.iota(k), (k, 1)))
        if gives_indices:
            return t.ranked("argmax", holds)
        return t.ranked("sum", t.each("select", holds, others, 0.0))

    def _top_probabilities(self, logits: Term, k: int, gives_indices: bool) -> Term:
        """A softmax keeps the order, so the routing need not wait for it."""
        t, chosen = self._t, self._top_k(logits, k, gives_indices)
        if gives_indices:
            return chosen
        top = t.slice(chosen, len(chosen.dims) - 1, 0, 1)
        total = t.reduce("sum", t.each("exp", t.each("sub", logits, top)), -1)
        shares = t.each("div", t.each("exp", t.each("sub", chosen, top)), total)
        self._chosen_logits[shares] = chosen
        return shares

    def _captured(self, value: Value) -> Term:
        target, args = self._program.captured[value]
        if target is top_k:
            return self._top_k(self._along(args[0], -1)[0], *args[1:])
        if target is truncate:
            return self._t.each("i64", self._terms[args[0]])
        if target is past:
            return self._t.make("past", (self._terms[args[0]],), wide(value.dims))
        op = "table" if target is constant else target.__name__
        return self._t.make(op, args, value.dims if target is weight else wide(value.dims))

    def _matmul(self, value: Value, a: Value, b: Value) -> Term:
        a = unexpanded(a, kept=2)
        batch = [extent > 1 for extent in value.dims[:-2]]
        right = self._with_axes(b, [*batch, True, True])
        right = self._t.swapped(right) if value.op == "linear" else right
        found = match_by_hand(a) if a.op == "div" and right.reads_past else None
        if found and self._terms[found[0]].reads_past:
            scores, sink = (self._terms[x] if isinstance(x, Value) else x for x in found)
            assert isinstance(scores, Term)
            return Attention(self._t, scores, right).result(sink)
        if not right.by_row and math.prod(right.dims[:-2]) == 1 and self._terms[a].by_row:
            return self._t.matmul(self._along(a, -1)[0], self._t.reshape(right, right.dims[-2:]))
        return self._t.matmul(self._with_axes(a, [*batch, True, True]), right)

    def _integer_step(self, value: Value, args: list[Any]) -> Term:
        """Indices that PyTorch has flattened are full of zeros and ones."""
        t, op, (a, b) = self._t, value.op, map(unviewed, args)
        if isinstance(a, int) and isinstance(b, int) and not wide(value.dims):
            return t.make("constant", (INTEGER_STEPS[op](a, b),), ())
        if b == (op == "mul") and isinstance(args[0], Term) and args[0].dims == wide(value.dims):
            return args[0]
        # Tokens and positions have 32 bits here, which a product or a large sum may outgrow.
        grows = op == "mul" or any(isinstance(x, int) and abs(x) > EXACT_INTEGERS for x in (a, b))
        widens = grows and any(isinstance(x, Term) and x.by_row for x in args)
        return t.each(op, t.each("i64", args[0]) if widens else args[0], args[1])

    def _elementwise(self, value: Value) -> Term:
        t, op, first = self._t, value.op, value.arguments[0]
        args = [self._with_axes(x, [n > 1 for n in value.dims]) for x in value.arguments]
        if op in CASTS and isinstance(first, Value):
            is_idle = first.dtype.is_integer == value.dtype.is_integer
            cast = "i32" if value.dtype.is_integer else "f32"
            return self._terms[first] if is_idle else t.each(cast, *args)
        if op in INTEGER_STEPS and value.dtype is DType.int64:
            return self._integer_step(value, args)
        if op == "mul" and (turned := turned_product(t, *args)):
            return turned
        chosen = self._chosen_logits.get(args[0])
        if op == "div" and chosen and args[1] is t.reduce("sum", args[0], -1):
            return t.reduce("softmax", chosen, -1)
        return t.each(op, *args)

    def _is_only_sliced(self, x: Value, axis: int) -> bool:
        users = self._users[x]
        counts = [user.arguments[3] for user in users if user.op == "slice"]
        return len(counts) == len(users) and sum(counts) <= x.dims[axis]  # type: ignore[arg-type]

    def _translate(self, value: Value) -> Term:
        t, op = self._t, value.op
        args: Any = value.arguments
        if op == "input":
            return self._captured(value)
        if op in ("constant", "iota"):
            return (
                t.make(op, args, value.dims) if value.dims != (1,) else t.make("constant", (0,), ())
            )
        if op == "reshape":
            return self._terms[args[0]]
        if op == "transpose":
            axes = [axis for axis, extent in enumerate(args[0].dims) if extent > 1]
            order = tuple(axes.index(axis) for axis in args[1] if axis in axes)
            return t.transpose(self._terms[args[0]], order)
        if op in ("matmul", "linear"):
            return self._matmul(value, *args)
        if op == "concat":
            (a, axis), (b, _) = (self._along(x, args[2]) for x in args[:2])
            return joined_angles(t, a, b) or t.concat(a, b, axis=axis)
        if op not in REDUCERS | {"softmax", "slice", "repeat", "gather"}:
            return self._elementwise(value)
        x, axis = self._along(args[0], args[1])
        if op == "slice":
            return t.slice(x, axis, args[2], args[3], self._is_only_sliced(args[0], args[1]))
        if op == "gather":
            found = t.gather(x, axis, self._terms[args[2]])
            is_picked = x.by_row and self._terms[args[2]].by_row
            return t.each("i32", found) if is_picked and value.dtype.is_integer else found
        return t.repeat(x, axis, args[2]) if op == "repeat" else t.reduce(op, x, axis)


def translate(step: Step) -> Term:
    """The term of the logits. It takes the step's graph apart."""
    logits = culprit = Translation(Program(step)).logits
    while culprit.reads_past:
        earlier = next((x for x in culprit.operands if x.reads_past), None)
        if earlier is None or (culprit.op == "matmul" and culprit.args[1].reads_past):
            raise refusal(culprit.scope, f"{culprit.op}: it reads the cache, but not by a softmax")
        culprit = earlier
    return logits
