"""A graph at one set of sizes: Fata's launches, with PyTorch's operators between them."""

import contextlib
import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fata._graph import compiler
from fata._library import NoMemoryError, UnsupportedError
from fata._torch import nodes
from fata._torch.explanation import Left, Part
from fata._torch.launch import Kernel, Launch
from fata._torch.nodes import APPENDS, VIEWS, name_of, operand, written_back
from fata._torch.partition import Partitioner, Run
from fata._torch.sizes import Sizes, has_tensor, traced

LIGHT = "PyTorch needs it, and it only copies, fills or works on integers"


def counted_up(node: Node) -> int | None:
    """If the node is the copy_ of an integer `counter += step`, returns the step."""
    if name_of(node) != "copy_" or nodes.is_real(node) or name_of(operand(node, 1)) != "add":
        return None
    total = operand(node, 1)
    counter, step = total.args
    alone = counter is node.args[0] and len(total.users) == 1 and not total.kwargs
    return step if alone and type(step) is int and not node.users else None


class Planner:
    def __init__(self, module: GraphModule, sizes: Sizes, tunes: bool) -> None:
        self._module = module
        self._sizes = sizes
        self._tunes = tunes
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._kernels: dict[tuple[str, torch.device], Kernel] = {}
        self._counters: dict[int, list[Node]] = defaultdict(list)

    def _kernel(self, run: Run) -> Kernel:
        if (run.text, run.device) not in self._kernels:
            if self._tunes:
                # If the search fails, the default kernels are used.
                with contextlib.suppress(UnsupportedError, NoMemoryError):
                    compiler.optimize(run.text, str(run.device), again=False)
            self._kernels[run.text, run.device] = Kernel(run.text, run.device)
        return self._kernels[run.text, run.device]

    def _add_launch(self, run: Run) -> None:
        launch = Launch(run, self._sizes, self._kernel(run))

        def fata_launch(*given: Any) -> list[torch.Tensor]:
            return launch(*given)

        arguments = tuple(self._copies[node] for node in launch.arguments)
        results = self._graph.call_function(fata_launch, arguments)
        for index, node in enumerate(run.outputs + run.appends):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, index))

    def _add_operator(self, node: Node) -> None:
        if name_of(node) == "copy_" and is_in_place(operand(node, 1)):
            self._copies[node] = self._copies[operand(node, 1)]
        elif (step := counted_up(node)) is not None:
            self._counters[step].append(self._copies[operand(node, 0)])
        else:
            # A StaticCache has a counter for each layer. One kernel at the end increments them all.
            for step, counters in self._counters.items() if node.op == "output" else ():
                self._graph.call_function(torch.ops.aten._foreach_add_.Scalar, (counters, step))
            self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
            if is_in_place(node):
                self._copies[node].target = getattr(torch.ops.aten, f"{name_of(node)}_").default

    def build(self) -> tuple[GraphModule, list[Part | Left]]:
        partitioner = Partitioner(self._module.graph, self._sizes)
        steps = partitioner.steps()
        needed = needed_by_pytorch(steps)
        explained: list[Part | Left] = []
        for step in steps:
            if isinstance(step, Run):
                self._add_launch(step)
                names = [name_of(node) for node in step.members if name_of(node) != "getitem"]
                explained.append(Part(tuple(names), step.text))
            elif step in needed:
                self._add_operator(step)
                if is_work(step):
                    explained.append(Left(name_of(step), partitioner.reasons.get(step, LIGHT)))
        return GraphModule(self._module, self._graph), explained


def is_in_place(node: Node) -> bool:
    """Whether a cache's update can be done in place, instead of on a copy that is copied back."""
    return (
        name_of(node) in APPENDS
        and written_back(node) is not None
        and traced(node).stride() == traced(operand(node, 0)).stride()
    )


def is_work(node: Node) -> bool:
    if name_of(node) == "copy_" and is_in_place(operand(node, 1)):
        return False
    return (
        node.op == "call_function" and has_tensor(node) and name_of(node) not in VIEWS | {"empty"}
    )


def needed_by_pytorch(steps: list[Node | Run]) -> set[Node]:
    needed: set[Node] = set()
    for step in reversed(steps):
        if isinstance(step, Run):
            needed.update(source.node for source in step.sources)
        elif step in needed or step.is_impure():
            sources = step.all_input_nodes
            needed.update([step], sources[:1] if counted_up(step) is not None else sources)
    return needed
