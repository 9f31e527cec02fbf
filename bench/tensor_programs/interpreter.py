"""Runs the text of a tensor program with PyTorch's operators: in float64 as the oracle, or in the
program's own types as eager code. It shares nothing with Fata's parser.

A comment `# eager: CODE` gives one more eager spelling: Python statements that semicolons separate,
of which the last is the outputs' value. It sees the inputs, the named constants and EAGER_NAMES.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Function = Callable[..., Sequence[Tensor]]

TYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "i32": torch.int32,
    "i64": torch.int64,
}
SYMBOLS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "unequal",
}
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "unequal")
ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow")


@dataclass(frozen=True, eq=False)
class Node:
    """An operand is a node, a number or a tuple of numbers. Equal expressions share a node."""

    op: str
    args: tuple[Any, ...]


class Input(NamedTuple):
    name: str
    role: str
    dtype: torch.dtype
    dims: tuple[int, ...]


def extreme(of_tensors: Callable[..., Tensor], bound: str) -> Callable[[Any, Any], Tensor]:
    def apply(a: Any, b: Any) -> Tensor:
        a, b = (a, b) if isinstance(a, Tensor) else (b, a)
        return of_tensors(a, b) if isinstance(b, Tensor) else a.clamp(**{bound: b})

    return apply


def matmul(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype) @ b.to(dtype)


def sum_of_product(a: Tensor, b: Tensor, axis: int) -> Tensor:
    """A matrix product that is spelt as a sum never stores its terms."""
    shape = torch.Size(torch.broadcast_shapes(a.shape, b.shape))  # type: ignore[no-untyped-call]
    if shape.numel() <= max(a.numel(), b.numel()) or a.dtype != b.dtype:
        return (a * b).sum(axis, keepdim=True)
    axes = "abcdefgh"[: len(shape)]
    formula = f"{axes[-a.dim() :]},{axes[-b.dim() :]}->{axes.replace(axes[axis], '')}"
    return torch.einsum(formula, a, b).unsqueeze(axis)


def gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """The indices must be in range."""
    axis %= x.dim()
    taken = x.index_select(axis, indices.flatten())
    return taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Any, causal: bool) -> Tensor:
    """SDPA's fused kernels want four axes, of which the second may broadcast the keys."""
    shape = (*q.shape[:-1], v.shape[-1])
    q, k, v = (x.reshape(-1, *x[None].shape[-3:]) for x in (q, k, v))
    mixed = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return mixed.reshape(shape)


ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "erf", "tanh", "sin", "cos")},
    "div": operator.truediv,
    "rsqrt": lambda x: x**-0.5,
    "quotient": lambda a, b: int(a / b),
    "remainder": lambda a, b: int(math.fmod(a, b)),
    "minimum": min,
    "maximum": max,
    "abs": abs,
    "constant": lambda x: x,
}
ON_TENSORS: dict[str, Callable[..., Any]] = {
    **{name: ON_NUMBERS[name] for name in ARITHMETIC},
    **{
        name: getattr(operator, own)
        for name, own in zip(COMPARISONS, ("lt", "le", "gt", "ge", "eq", "ne"), strict=True)
    },
    **{name: getattr(torch, name) for name in ("abs", "sqrt", "rsqrt", "exp", "log", "erf")},
    **{name: getattr(torch, name) for name in ("tanh", "sin", "cos", "relu", "sigmoid", "clamp")},
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "minimum": extreme(torch.minimum, "max"),
    "maximum": extreme(torch.maximum, "min"),
    "quotient": functools.partial(torch.div, rounding_mode="trunc"),
    "remainder": torch.fmod,
    "select": lambda condition, a, b: torch.where(condition.bool(), a, b),
    "matmul": matmul,
    "sum": lambda x, axis: x.sum(axis, keepdim=True),
    "mean": lambda x, axis: x.mean(axis, keepdim=True),
    "max": lambda x, axis: x.amax(axis, keepdim=True),
    "argmax": lambda x, axis: x.argmax(axis, keepdim=True),
    "softmax": torch.softmax,
    "reshape": torch.reshape,
    "transpose": lambda x, order=None: x.permute(order) if order else x.mT,
    "slice": torch.narrow,
    "concat": lambda a, b, axis: torch.cat([a, b], axis),
    "repeat": lambda x, axis, times: x.repeat_interleave(times, axis),
    "gather": gather,
    "allreduce": lambda x: x,
    "rms_norm": lambda x, epsilon, gain=None: functional.rms_norm(x, x.shape[-1:], gain, epsilon),
    # The language has no calls for the rest.
    "layer_norm": lambda x, epsilon, gain=None, bias=None: functional.layer_norm(
        x, x.shape[-1:], gain, bias, epsilon
    ),
    "sum_of_product": sum_of_product,
    "attention": attention,
}


def gradients(function: Callable[..., Tensor], seed: Tensor | None, *at: Tensor) -> Any:
    """The forward and the backward pass, since a program has no saved activations either."""
    leaves = [x.detach().requires_grad_() for x in at]
    return torch.autograd.grad(function(*leaves), leaves, seed)


EAGER_NAMES = {
    "torch": torch,
    "F": functional,
    "sdpa": functional.scaled_dot_product_attention,
    "sdpa_kernel": sdpa_kernel,
    "SDPBackend": SDPBackend,
    "gradients": gradients,
    "inf": math.inf,
}


def statements(text: str) -> Iterable[str]:
    """With each name as Python would have it."""
    text = re.sub(
        r'"(\\.|[^"\\\n])*"|#.*', lambda m: f"q{m[0].encode().hex()}" * (m[0][0] == '"'), text
    )
    pending = ""
    for line in re.sub(r"%(\d+)", r"node_\1", text).splitlines():
        pending += f" {line}"
        if sum(map(pending.count, "([")) == sum(map(pending.count, ")]")):
            if not re.fullmatch(r"\s*((fata|scope) +\w+\s*)?", pending):
                yield pending.strip()
            pending = ""


def in_order(outputs: Iterable[Node]) -> list[Node]:
    """Operands come before their users."""
    seen: dict[Node, None] = {}

    def visit(node: Any) -> None:
        if isinstance(node, Node) and node not in seen:
            for operand in node.args:
                visit(operand)
            seen[node] = None

    for output in outputs:
        visit(output)
    return list(seen)


def is_constant(node: Node) -> bool:
    return all(own.op != "input" for own in in_order([node]))


class Interpreter:
    def __init__(self, text: str, device: str) -> None:
        self.device = device
        self.inputs: list[Input] = []
        self.outputs: list[Node] = []
        self.names: dict[str, Any] = {"inf": math.inf}
        self.nodes: dict[tuple[Any, ...], Node] = {}
        self.eager_codes = re.findall(r"^# eager: (.*)", text, re.MULTILINE)
        for statement in statements(text):
            self.read(statement)
        used = {TYPES.get(node.op) for node in self.nodes.values()} | {x.dtype for x in self.inputs}
        self.coarsest = next(
            (t for t in (torch.bfloat16, torch.float16) if t in used), torch.float32
        )

    def read(self, statement: str) -> None:
        if found := re.fullmatch(r"(output +)?(\w+) *= *(.*)", statement):
            self.names[found[2]] = self.value(ast.parse(found[3], mode="eval").body)
            if found[1]:
                self.outputs.append(self.names[found[2]])
        elif found := re.fullmatch(
            r"(input|weight) +(\w+) *: *(\w+) *(\[.*])(?: +as +(\w+))?", statement
        ):
            dims = self.value(ast.parse(found[4], mode="eval").body)
            name = found[5] or found[2]
            self.names[name] = self.node("input", len(self.inputs))
            self.inputs.append(Input(name, found[1], TYPES[found[3]], dims))
        else:
            raise NotImplementedError(f"PyTorch has no counterpart of `{statement}`")

    def node(self, op: str, *args: Any) -> Any:
        if op in ON_NUMBERS and not any(isinstance(x, Node) for x in args):
            return ON_NUMBERS[op](*args)
        if op == "linear":
            return self.node("matmul", args[0], self.node("transpose", args[1]))
        if op == "sum" and args[0].op == "mul" and all(isinstance(x, Node) for x in args[0].args):
            return self.node("sum_of_product", *args[0].args, args[1])
        key = (op, *(x if isinstance(x, Node) else repr(x) for x in args))
        return self.nodes.setdefault(key, Node(op, args))

    def value(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(number):
                return number
            case ast.Name(name):
                return self.names[name]
            case ast.List(items):
                return tuple(map(self.value, items))
            case ast.UnaryOp(ast.USub(), x):
                return self.node("neg", self.value(x))
            case ast.BinOp(a, symbol, b):
                return self.node(SYMBOLS[type(symbol)], self.value(a), self.value(b))
            case ast.Compare(a, [relation], [b]):
                return self.node(SYMBOLS[type(relation)], self.value(a), self.value(b))
            case ast.Call(ast.Name(name), args):
                return self.node(name, *map(self.value, args))
        raise ValueError(f"`{ast.unparse(tree)}` is no expression of the language")

    def apply(self, op: str, args: list[Any], exact: bool) -> Any:
        weak = torch.float64 if exact else self.coarsest
        if op == "iota":
            return torch.arange(args[0], dtype=torch.int32, device=self.device)
        if op in TYPES:
            dtype = torch.float64 if exact and op[0] != "i" else TYPES[op]
            return args[0].to(dtype) if isinstance(args[0], Tensor) else args[0]
        tensors = [x for x in args if isinstance(x, Tensor)]
        if op == "select" and len(tensors) == 1:
            return torch.full_like(args[0], args[2], dtype=weak).masked_fill(
                args[0].bool(), args[1]
            )
        if op in ARITHMETIC and not any(x.is_floating_point() for x in tensors):
            masks = [x.dtype == torch.bool for x in tensors]
            # Masks take the type of what they meet, and positions need all their bits.
            dtype = weak if all(masks) else torch.promote_types(weak, torch.float32)
            if op == "div" or any(isinstance(x, float) for x in args):
                args = [x.to(dtype) if isinstance(x, Tensor) else x for x in args]
            elif any(masks) and (op != "mul" or len(tensors) == 1):
                args = [x.int() if isinstance(x, Tensor) else x for x in args]
        elif op == "sub":
            real = next(x.dtype for x in tensors if x.is_floating_point())
            args = [x.to(real) if getattr(x, "dtype", None) == torch.bool else x for x in args]
        return ON_TENSORS[op](*args)

    def function(
        self, outputs: Sequence[Node], exact: bool = False, watch: Callable[..., None] | None = None
    ) -> Function:
        """What depends on no input is worked out once, as a user would keep a mask. Any other value
        is dropped after its last use. `watch` gets each node, its operands and its value."""
        constants: dict[Node, Any] = {}
        order = in_order(outputs)
        last_user = {x: node for node in order for x in node.args if isinstance(x, Node)}

        def evaluate(node: Node, values: dict[Node, Any]) -> None:
            args = [values[x] if isinstance(x, Node) else x for x in node.args]
            values[node] = self.apply(node.op, args, exact)
            if watch:
                watch(node, args, values[node])

        for node in filter(is_constant, order):
            evaluate(node, constants)

        def run(*inputs: Tensor) -> list[Tensor]:
            values = dict(constants)
            for node in order:
                if node.op == "input":
                    x = inputs[node.args[0]]
                    values[node] = x.double() if exact and x.is_floating_point() else x
                elif node not in constants:
                    evaluate(node, values)
                    for x in node.args:
                        if last_user.get(x) is node and x not in outputs:
                            values.pop(x, None)
            return [values[node].contiguous() for node in outputs]

        return run

    def fuse_norm(self, node: Node) -> Node | None:
        def is_vector(x: Any) -> bool:
            return isinstance(x, Node) and x.op == "input" and len(self.inputs[x.args[0]].dims) == 1

        match node:
            case Node("rms_norm", (Node("sub", (x, Node("mean", (y, -1)))), epsilon)) if x is y:
                return Node("layer_norm", (x, epsilon))
            case Node("mul", (Node("rms_norm" | "layer_norm" as op, (x, epsilon)), gain)):
                return Node(op, (x, epsilon, gain)) if is_vector(gain) else None
            case Node("add", (Node("layer_norm", (x, epsilon, gain)), bias)) if is_vector(bias):
                return Node("layer_norm", (x, epsilon, gain, bias))
        return None

    def fuse_attention(self, node: Node) -> Node | None:
        match node:
            case Node("matmul", (Node("softmax", (scores, -1)), v)):
                causal, scale = False, 1.0
                mask: Node | None = None
            case _:
                return None
        match scores:
            case Node("select", (Node() as given, Node() as inner, hidden)) if hidden == -math.inf:
                scores, mask = inner, given
                if is_constant(given):
                    (seen,) = self.function([given])()
                    causal = seen.dim() == 2 and torch.equal(seen, torch.ones_like(seen).tril())
        match scores:
            case Node("mul" | "div" as op, (Node() as inner, float() | int() as number)):
                scores, scale = inner, number if op == "mul" else 1 / number
        match scores:
            case Node("matmul", (q, Node("transpose", (k,)))):
                return Node("attention", (q, k, v, scale, None if causal else mask, causal))
        return None

    def fused(self, *rules: Callable[[Node], Node | None]) -> list[Node]:
        new: dict[Any, Node] = {}
        for node in in_order(self.outputs):
            new[node] = Node(node.op, tuple(new.get(x, x) for x in node.args))
            for rule in rules:
                new[node] = rule(new[node]) or new[node]
        return [new[node] for node in self.outputs]

    def from_code(self, code: str) -> Function:
        names = dict(EAGER_NAMES)
        for name in set(re.findall(r"\w+", code)) & self.names.keys():
            value = self.names[name]
            if isinstance(value, Node) and is_constant(value):
                (names[name],) = self.function([value])()
        *steps, last = code.split("; ")
        lines = [f"def eager({', '.join(x.name for x in self.inputs)}):", *steps, f"return {last}"]
        exec("\n    ".join(lines), names)
        eager: Any = names["eager"]
        return eager if len(self.outputs) > 1 else lambda *inputs: [eager(*inputs)]

    def eager_spellings(self) -> list[Function]:
        """The text's own if it has any. Else the operators that it names, with SDPA and without."""
        if self.eager_codes:
            return [self.from_code(code) for code in self.eager_codes]
        graphs = [self.fused(self.fuse_norm, self.fuse_attention), self.fused(self.fuse_norm)]
        attends = any(node.op == "attention" for node in in_order(graphs[0]))
        return [self.function(outputs) for outputs in graphs[: 1 + attends]]

    def bound_of(self, index: int) -> int:
        """An integer input stays below the extent that it indexes or is compared with."""
        own = self.node("input", index)
        for node in in_order(self.outputs):
            for other in node.args if own in node.args else ():
                if node.op in COMPARISONS and isinstance(other, Node) and other.op == "iota":
                    return int(other.args[0])
                if node.op == "gather" and other is node.args[0] and other.op == "input":
                    return int(self.inputs[other.args[0]].dims[node.args[1]])
        return 2
