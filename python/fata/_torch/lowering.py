"""Turns nodes of an ATen graph into a tensor program. What it cannot do raises a FataError."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fata._builder import Builder, Dims, Value
from fata._dtypes import DType
from fata._layout import order_of
from fata._library import UnsupportedError
from fata._torch import products, rules
from fata._torch.decompose import COMPOUNDS, decomposed
from fata._torch.inputs import Inputs, Source
from fata._torch.nodes import APPENDS, CASTS, PERMUTES, RESHAPES, name_of, operand, written_back
from fata._torch.sizes import CAPACITY, Sizes, dtype_of, has_tensor, is_long, traced

# Of one launch, as of a model's step.
MOST_APPENDED_ROWS = 16


def later_dims(node: Node, sizes: Sizes) -> list[Dims]:
    found = []
    while len(node.users) == 1:
        before, node = node, next(iter(node.users))
        if name_of(node) not in RESHAPES | PERMUTES:
            break
        try:
            dims = sizes.dims(node)
        except UnsupportedError:
            break
        wide = [[extent for extent in d if extent > 1] for d in (sizes.dims(before), dims)]
        if name_of(node) in PERMUTES and wide[0] != wide[1]:
            break
        found.append(dims)
    return found


def check_types(node: Node, name: str) -> None:
    """Refuses what the graph level would compute otherwise than PyTorch."""
    result = traced(node)
    given = [traced(source) for source in node.all_input_nodes if has_tensor(source)]
    if any(t.device != result.device and (t.dim() or not t.is_cpu) for t in given):
        raise UnsupportedError("its tensors are on different devices")
    if result.device.type not in ("cpu", "cuda", "meta"):
        raise UnsupportedError(f"Fata does not run on {result.device.type}")
    if result.dtype == torch.bool and name not in rules.LOGICAL:
        raise UnsupportedError("Fata has no such operator on bools")
    if result.dtype == torch.int32 and name in ("mul", "pow"):
        raise UnsupportedError("Fata's products of int32 would not wrap around")
    changes = name in CASTS and given[0].dtype != result.dtype
    if changes and not result.dtype.is_floating_point and given[0].dtype.itemsize > 1:
        widens = (given[0].dtype, result.dtype) == (torch.int32, torch.int64)
        if not widens and result.dtype != torch.bool:
            raise UnsupportedError(f"Fata's cast to {result.dtype} would saturate")
    if name == "view" and given[0].dtype != result.dtype:
        raise UnsupportedError("it reads bytes as another type")
    if name in ("index", "index_put") and any(tensor.dtype == torch.bool for tensor in given[1:]):
        raise UnsupportedError("it indexes by a mask")


def trailing_count(dims: Dims) -> int:
    return math.prod(dims[dims.index(CAPACITY) + 1 :])


def stays_within_length(value: Value) -> bool:
    """Whether it leaves a long axis as it is, so that what lies past the length stays there."""
    long = [extent for extent in value.dims if is_long(extent)]
    sources = [a.dims for a in value.arguments if isinstance(a, Value) and CAPACITY in a.dims]
    if long != [CAPACITY]:
        return not long and not sources
    if value.op == "reshape":
        return all(trailing_count(dims) == trailing_count(value.dims) for dims in sources)
    if value.op == "matmul":
        return value.dims[-1] == CAPACITY and len(sources) == 1
    if value.op == "softmax":
        return value.arguments[1] != value.dims.index(CAPACITY)
    return True


class Lowering:
    def __init__(self, sizes: Sizes) -> None:
        self.builder = Builder()
        self.inputs = Inputs(self.builder, sizes)
        self._sizes = sizes
        self._values: dict[Node, Any] = {}
        self._bounded: set[Value] = set()

    def _argument(self, argument: Any) -> Any:
        """A node that has not been lowered is an input."""
        if not isinstance(argument, Node):
            return int(argument) if isinstance(argument, bool) else argument
        if argument in self._values:
            return self._values[argument]
        if has_tensor(argument):
            self._values[argument] = self.inputs.tensor(argument)
        elif (number := self._sizes.number(traced(argument))) is not None:
            self._values[argument] = number
        elif isinstance(traced(argument), torch.SymInt):
            self._values[argument] = self.inputs.scalar(Source(argument, "number"))
        else:
            raise UnsupportedError("an argument varies from call to call")
        return self._values[argument]

    def _call(self, node: Node) -> rules.Call:
        is_real = not dtype_of(node).is_integer
        dims, later = self._sizes.dims(node), later_dims(node, self._sizes)
        return rules.Call(self.builder, dims, is_real, later, self.inputs.length, self._bounded)

    def _compound(self, node: Node) -> Any:
        graph, tensors = decomposed(node, self._sizes)
        placeholders = graph.find_nodes(op="placeholder")
        self._values.update(zip(placeholders, map(self._argument, tensors), strict=True))
        self.lower(inner for inner in graph.nodes if inner.op == "call_function")
        return map_aggregate(graph.output_node().args[0], self._argument)

    def _append(self, node: Node) -> Value:
        cache, c = operand(node, 0), self._call(node)
        axis, places, fresh = products.appended(c, name_of(node), self._arguments(node.args[1:]))
        if not written_back(node) or traced(cache).stride() != traced(node).stride():
            raise UnsupportedError("it is not the only use of a cache that is updated in place")
        if not c.is_real or len(c.dims) < 3 or axis == 0 or any(map(is_long, c.dims)):
            raise UnsupportedError("a cache must be real and [batch, ...], with fixed extents")
        if fresh.dims[0] * fresh.dims[axis] > MOST_APPENDED_ROWS:
            raise UnsupportedError(f"it writes more than {MOST_APPENDED_ROWS} positions")
        if traced(node).is_cuda and traced(node).dtype != torch.bfloat16:
            raise UnsupportedError(
                "on a GPU, attention streams only a bfloat16 cache that it writes"
            )
        order = (0, axis, *(other for other in range(1, len(c.dims)) if other != axis))
        return products.append(self.builder, self.inputs.state(cache, order), order, places, fresh)

    def _arguments(self, arguments: Any) -> Any:
        return map_aggregate(arguments, self._argument)

    def _apply(self, node: Node) -> Any:
        name = name_of(node)
        if name == "getitem":
            return self._values[operand(node, 0)][node.args[1]]
        if name in COMPOUNDS:
            return self._compound(node)
        if not has_tensor(node):
            raise UnsupportedError("Fata has no such operator")
        if traced(node).dtype == torch.bool:
            name = name.replace("bitwise_", "logical_")
        if name not in rules.RULES and name not in APPENDS:
            raise UnsupportedError("Fata has no such operator")
        check_types(node, name)
        if name in APPENDS:
            return self._append(node)
        c = self._call(node)
        result = rules.RULES[name](c, *self._arguments(node.args), **self._arguments(node.kwargs))
        if isinstance(node.meta["val"], (tuple, list)):
            return result if isinstance(result, list) else [result]
        if name in CASTS and traced(node).dtype == torch.bool:
            result = result if traced(operand(node, 0)).dtype == torch.bool else c.truth(result)
        return c.expanded(c.typed(c.tensor(result)), c.dims)

    def lower(self, nodes: Iterable[Node]) -> None:
        """In topological order."""
        for node in nodes:
            result = self._values[node] = self._apply(node)
            if isinstance(node.meta.get("val"), (tuple, list)) and any(
                name_of(user) != "getitem"
                or (user.users and user.args[1] not in range(len(result)))
                for user in node.users
            ):
                raise UnsupportedError("a further result of it is needed, as for a backward pass")

    def export(self, node: Node) -> None:
        dims, strides = self._sizes.dims(node), self._sizes.strides(node)
        fixed = [stride for stride in strides if isinstance(stride, int)]
        if len(fixed) < len(dims) or any(map(is_long, dims)):
            raise UnsupportedError("the size of a result varies with the attention's length")
        order = order_of(dims, fixed)
        if order is None:
            raise UnsupportedError("a result has gaps")
        dtype = dtype_of(node)
        cast = "i64" if dtype is DType.int64 else dtype.value
        self.builder.add_output(self.builder.apply(cast, self._values[node]), order)

    def text(self) -> str:
        for value in self.builder.live():
            if value not in self._bounded and not stays_within_length(value):
                raise UnsupportedError("only attention can have an axis whose extent varies")
        return self.builder.text()
