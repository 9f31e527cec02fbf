"""Turns nodes of an ATen graph into a tensor program. It raises a FataError for what it lacks."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fata._graph.builder import Builder, Dims, Value
from fata._graph.layout import order_of
from fata._library import UnsupportedError
from fata._torch import functions, products, rules, scatters  # noqa: F401 - They add rules.
from fata._torch.decompose import COMPOUNDS, decomposed
from fata._torch.indices import RangeCheck
from fata._torch.inputs import Inputs, Source
from fata._torch.nodes import APPENDS, CASTS, name_of, needed_arguments, operand, written_back
from fata._torch.promotion import check_numbers, check_types, promoted
from fata._torch.sizes import CAPACITY, DTYPES, Sizes, dtype_of, has_tensor, is_long, traced

# One launch appends at most as many rows to a cache as a model's step has.
MOST_APPENDED_ROWS = 16


def knows(name: str) -> bool:
    return name in rules.RULES or name in APPENDS | COMPOUNDS


@functools.cache
def takes(name: str, count: int, keywords: tuple[str, ...]) -> bool:
    """Whether a rule has these arguments. An operator may have overloads with others."""
    try:
        inspect.signature(rules.RULES[name]).bind(None, *[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def typed_as(c: rules.Call, x: Value, tensor: torch.Tensor) -> Value:
    return dataclasses.replace(c, dtype=DTYPES[tensor.dtype]).typed(x)


def trailing_count(dims: Dims) -> int:
    return math.prod(dims[dims.index(CAPACITY) + 1 :])


def stays_within_length(value: Value) -> bool:
    """Whether the statement keeps a long axis (see sizes.py) intact. Otherwise the garbage past the
    true length could reach the results."""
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
        self.range_check = RangeCheck(self.builder)
        self._sizes = sizes
        self._values: dict[Node, Any] = {}
        self._bounded: set[Value] = set()

    def _argument(self, argument: Any) -> Any:
        """The value of a node's argument. A node that has not been lowered becomes an input."""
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

    def value_of(self, node: Node) -> Any:
        return self._values[node]

    def define(self, node: Node, value: Any) -> None:
        """Gives a node its value, in place of lowering it."""
        self._values[node] = value

    def _call(self, node: Node) -> rules.Call:
        return rules.Call(
            self.builder,
            self._sizes.dims(node),
            dtype_of(node),
            traced(node).dtype == torch.bool,
            {
                user.args[1]: self._sizes.dims(user)  # type: ignore[misc]
                for user in node.users
                if name_of(user) == "getitem" and user.users and has_tensor(user)
            },
            any(has_tensor(x) and traced(x).dtype == torch.bool for x in node.all_input_nodes[:1]),
            self.inputs.length,
            self._bounded,
            functools.partial(self.range_check.require, name_of(node)),
        )

    def _compound(self, node: Node) -> Any:
        graph, tensors = decomposed(node, self._sizes)
        placeholders = graph.find_nodes(op="placeholder")
        self._values.update(zip(placeholders, map(self._argument, tensors), strict=True))
        self.lower(inner for inner in graph.nodes if inner.op == "call_function")
        return map_aggregate(graph.output_node().args[0], self._argument)

    def _append(self, node: Node) -> Value:
        cache, c = operand(node, 0), self._call(node)
        if not written_back(node) or traced(cache).stride() != traced(node).stride():
            raise UnsupportedError("it is not the only use of a cache that is updated in place")
        if not c.is_real or len(c.dims) < 3 or any(map(is_long, c.dims)):
            raise UnsupportedError("a cache must be real and [batch, ...], with fixed extents")
        axis, positions, fresh = products.appended(c, name_of(node), self._arguments(node.args[1:]))
        if axis == 0:
            raise UnsupportedError("a cache's first axis must be its batch")
        if fresh.dims[0] * fresh.dims[axis] > MOST_APPENDED_ROWS:
            raise UnsupportedError(f"it writes more than {MOST_APPENDED_ROWS} positions")
        if traced(node).is_cuda and not c.dtype.is_narrow:
            raise UnsupportedError("on a GPU, attention streams only a 16-bit cache")
        order = (0, axis, *(other for other in range(1, len(c.dims)) if other != axis))
        return products.append(
            self.builder, self.inputs.state(cache, order), order, positions, fresh
        )

    def _arguments(self, arguments: Any) -> Any:
        return map_aggregate(arguments, self._argument)

    def _apply(self, node: Node) -> Any:
        name = name_of(node)
        if name == "getitem":
            return self._values[operand(node, 0)][node.args[1]]
        if not has_tensor(node):
            raise UnsupportedError("Fata has no such operator")
        if traced(node).dtype == torch.bool:
            name = name.replace("bitwise_", "logical_")
        if not knows(name):
            raise UnsupportedError("Fata has no such operator")
        check_types(node, name)
        if name in COMPOUNDS:
            return self._compound(node)
        if name in APPENDS:
            return self._append(node)
        c = self._call(node)
        args, kwargs = self._arguments(needed_arguments(node)), self._arguments(node.kwargs)
        if not takes(name, len(args), tuple(kwargs)):
            raise UnsupportedError("Fata has no such form of the operator")
        check_numbers(node, name, args, kwargs)
        result = rules.RULES[name](c, *promoted(c, node, name, args), **kwargs)
        if isinstance(node.meta["val"], (tuple, list)):
            results = zip(
                result if isinstance(result, list) else [result], node.meta["val"], strict=False
            )
            return [
                None if x is None or tensor is None else typed_as(c, x, tensor)
                for x, tensor in results
            ]
        # The user's casts round. Those that a decomposition adds, on the meta device, need not.
        converts = name in CASTS and traced(operand(node, 0)).dtype != traced(node).dtype
        if converts and (c.is_bool or not traced(node).is_meta):
            result = c.element(result)
        return c.expanded(c.typed(result), c.dims)

    def _check(self, node: Node, value: Value | None) -> None:
        """Compares a rule's result with the traced tensor, so that a wrong rule cannot overrun
        memory."""
        if value is None and not node.users:
            return
        if value is None:
            raise UnsupportedError("Fata lacks one of its results")
        dims, dtype = self._sizes.dims(node), dtype_of(node)
        if value.dims != dims or not rules.stands_for(value.dtype, dtype):
            raise UnsupportedError(
                f"Fata's result would be {value.dtype.name}{list(value.dims)}, and PyTorch's is "
                f"{dtype.name}{list(dims)}"
            )

    def lower(self, nodes: Iterable[Node]) -> None:
        """The nodes must come in topological order."""
        for node in nodes:
            result = self._values[node] = self._apply(node)
            if not isinstance(node.meta.get("val"), (tuple, list)):
                self._check(node, result)
                continue
            for user in node.users:
                index = user.args[1] if name_of(user) == "getitem" else None
                if isinstance(index, int) and index < len(result):
                    self._check(user, result[index])
                elif index is None or user.users:
                    raise UnsupportedError(
                        "a further result of it is needed, as for a backward pass"
                    )

    def export(self, node: Node) -> None:
        dims, strides = self._sizes.dims(node), self._sizes.strides(node)
        fixed = [stride for stride in strides if isinstance(stride, int)]
        if len(fixed) < len(dims) or any(map(is_long, dims)):
            raise UnsupportedError("the size of a result varies with the attention's length")
        order = order_of(dims, fixed)
        if order is None:
            raise UnsupportedError("a result has gaps")
        value, dtype = self._values[node], dtype_of(node)
        stored = value if value.dtype is dtype else self.builder.apply(dtype.value, value)
        self.builder.add_output(stored, order)

    def text(self) -> str:
        for value in self.builder.live():
            if value not in self._bounded and not stays_within_length(value):
                raise UnsupportedError("only attention can have an axis whose extent varies")
        return self.builder.text()
