"""Divides an ATen graph into launches, and what PyTorch runs between them.

A *heavy* node computes reals, and belongs to one launch or to PyTorch. A *light* one is a view, a
copy, a constant or integer arithmetic. It is recomputed by each launch that needs it, and by
PyTorch."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from fata._graph import compiler
from fata._graph.program import Dense
from fata._library import InvalidError, UnsupportedError
from fata._torch import nodes
from fata._torch.inputs import Source
from fata._torch.lowering import Lowering
from fata._torch.nodes import APPENDS, COPIES, PRODUCTS, VIEWS, name_of, operand, unviewed
from fata._torch.sizes import CAPACITY, Sizes, has_tensor, traced

# A kernel's argument holds at most this many addresses.
MOST_TENSORS = 500
# PyTorch's time is estimated as one kernel for each operator: a fixed cost, plus the time of its
# bytes or of its multiplications. The figures are for an H100, like those of the cost model.
KERNEL_NS, BYTES_PER_NS = 3000, 2500
# In 16 bits, in tf32 and in float32. Fused attention reaches about two thirds of these.
HALF_RATE, TF32_RATE, FLOAT_RATE = 340_000, 170_000, 25_000
ATTENTION_SHARE = 2 / 3
TOLERATED_RATIO = 1.5
# A product that takes this long is judged alone too, by this share of that ratio, so that no
# launch hides a slow one.
LONG_NS, ALONE_SHARE = 20_000, 0.8
# A launch whose length varies is judged at this share of its capacity: 4,096 keys.
JUDGED_SHARE = 4096 / CAPACITY

REFUSALS = (InvalidError, UnsupportedError)


@dataclass(frozen=True)
class Run:
    """One launch."""

    members: tuple[Node, ...]
    text: str
    sources: list[Source]
    outputs: list[Node]
    appends: list[Node]
    device: torch.device
    flags: Dense | None  # The program's last output, if it checks indices.
    range_error: str  # The message to raise if a flag is 0.


@dataclass
class Scan:
    """The state of one pass over the graph. `steps` has what runs, in order: a node for PyTorch, or
    the list of a launch's nodes. `open` is the launch that is still taking nodes."""

    steps: list[Node | list[Node]] = field(default_factory=list)
    light: set[Node] = field(default_factory=set)
    open: list[Node] = field(default_factory=list)
    behind: list[Node] = field(default_factory=list)  # Light nodes that wait for the open launch.
    pending: set[Node] = field(default_factory=set)  # The nodes of `open` and `behind`.

    def close(self) -> None:
        self.steps += [self.open, *self.behind] if self.open else []
        self.open, self.behind, self.pending = [], [], set()


def is_part(node: Node) -> bool:
    """Whether the node selects one result of a heavy node. It always stays with that node."""
    return name_of(node) == "getitem" and name_of(operand(node, 0)) not in nodes.SPLITS


def with_parts(node: Node) -> list[Node]:
    return [node, *(user for user in node.users if is_part(user) and user.users)]


def rate_of(dtype: torch.dtype) -> float:
    """PyTorch's multiplications in a nanosecond."""
    if dtype != torch.float32:
        return HALF_RATE
    return TF32_RATE if torch.backends.cuda.matmul.fp32_precision == "tf32" else FLOAT_RATE


def is_always_light(node: Node) -> bool:
    name = name_of(node)
    if name in VIEWS:
        return not is_part(node)
    if not nodes.is_real(node):
        return name not in nodes.INTEGER_REDUCERS
    return name in nodes.FILLS or not any(map(has_tensor, node.all_input_nodes))


class Partitioner:
    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self._nodes: list[Node] = list(graph.nodes)
        self._order = {node: index for index, node in enumerate(self._nodes)}
        self._sizes = sizes
        self._cuts: set[Node] = set()  # Each of these nodes must begin a new launch.
        self._built: dict[tuple[Node, ...], Run | str] = {}
        self.reasons: dict[Node, str] = {}
        for node in self._nodes:
            if node.op == "call_function" and name_of(node) != "getitem":
                self._try_alone(node)

    def _multiplications(self, node: Node) -> float:
        name = name_of(node)
        if name in PRODUCTS:
            return math.prod(self._sizes.dims(node)) * self._sizes.dims(nodes.factors(node)[0])[-1]
        if name not in nodes.FUSED_ATTENTIONS | nodes.ATTENTION_GRADIENTS:
            return 0
        is_gradient = name in nodes.ATTENTION_GRADIENTS
        q, k = (self._sizes.dims(operand(node, i + is_gradient)) for i in range(2))
        products = 5 if is_gradient else 2
        seen = 0.5 if nodes.argument(node, "is_causal") else 1
        return products * math.prod(q) * k[-2] * seen / ATTENTION_SHARE

    def _try_alone(self, node: Node) -> None:
        try:
            Lowering(self._sizes).lower([node])
            if len(self._lengths([node])) > 1:
                raise UnsupportedError("it has two extents that vary")
            if self._is_judged_alone(node):
                # PyTorch's result would be written and read once more.
                handover = 2 * self._bytes(node) / BYTES_PER_NS / self._pytorch_ns([node])
                self._build(with_parts(node), set(), TOLERATED_RATIO * ALONE_SHARE + handover)
        except REFUSALS as error:
            self.reasons[node] = str(error)

    def _is_judged_alone(self, node: Node) -> bool:
        """Not the products of an attention that is spelled out, which together store no scores."""
        if not traced(node).is_cuda or not self._multiplications(node) or self._lengths([node]):
            return False
        return name_of(node) != "bmm" and self._pytorch_ns([node]) > LONG_NS

    def _lengths(self, some: list[Node]) -> set[object]:
        return self._lengths_of(n for node in some for n in (node, *nodes.read_by(node)))

    def _lengths_of(self, tensors: Iterable[Node]) -> set[object]:
        return {length for tensor in tensors for length in self._sizes.lengths(tensor)}

    def _must_begin(self, node: Node, scan: Scan) -> bool:
        if node in self._cuts or traced(node).device != traced(scan.open[0]).device:
            return True
        if self._lengths([node]) and len(self._lengths([node, *scan.open])) > 1:
            return True
        # If two kernels each recomputed the operand, they might round it differently, and the
        # maximum would equal no element. A new launch reads the operand from memory.
        return nodes.is_found_again(node) and unviewed(operand(node, 0)) in scan.pending

    def _place(self, node: Node, scan: Scan) -> None:
        whole = operand(node, 0) if name_of(node) == "getitem" else node
        taken = whole.op == "call_function" and whole not in self.reasons
        heavy = taken and not is_always_light(node) and not is_part(node)
        if heavy and scan.open and self._must_begin(node, scan):
            scan.close()
        waits = not scan.pending.isdisjoint(node.all_input_nodes)
        if not taken:
            if waits or node.op == "output" or nodes.mutates(node):
                scan.close()
            scan.steps.append(node)
        elif is_always_light(node) or (name_of(node) in COPIES and not waits):
            scan.light.add(node)
            (scan.behind if waits else scan.steps).append(node)
            scan.pending.update([node] if waits else [])
        elif not is_part(node):
            members = with_parts(node)
            scan.open += members
            scan.pending.update(members)

    def _scan(self) -> Scan:
        scan = Scan()
        for node in self._nodes:
            self._place(node, scan)
        return scan

    def _takers(self, node: Node, light: set[Node]) -> Iterator[Node]:
        """The users of the node, looking through light nodes."""
        pending, seen = [node], set()
        while pending:
            users = [user for user in pending.pop().users if user not in seen]
            seen.update(users)
            pending += (user for user in users if user in light)
            yield from (
                user for user in users if user not in light and (user.users or not is_part(user))
            )

    def _share(self, tensors: list[Node]) -> float:
        return JUDGED_SHARE if self._lengths_of(tensors) else 1

    def _bytes(self, node: Node) -> float:
        elements = math.prod(self._sizes.dims(node)) * self._share([node])
        return elements * int(traced(node).dtype.itemsize)

    def _pytorch_ns(self, members: list[Node]) -> float:
        def time(node: Node) -> float:
            tensors = [n for n in (node, *nodes.read_by(node)) if has_tensor(n)]
            work = self._multiplications(node) * self._share(tensors) / rate_of(traced(node).dtype)
            return KERNEL_NS + max(sum(map(self._bytes, tensors)) / BYTES_PER_NS, work)

        return sum(time(node) for node in members if not is_part(node))

    def _check_cost(self, run: Run, tolerated: float) -> None:
        """Refuses a launch that is too large, or much slower than PyTorch. Speed is not checked on
        the CPU, which is for trying things out."""
        on_gpu = run.device.type == "cuda"
        if on_gpu and len(run.sources) + len(run.outputs) + bool(run.flags) > MOST_TENSORS:
            raise UnsupportedError(f"a launch takes at most {MOST_TENSORS} tensors")
        arch = "sm_90" if on_gpu else "cpu"
        if re.search(rf"edge \w+\[[\d,]*{CAPACITY}", compiler.emit(run.text, "mugraph", arch)):
            raise UnsupportedError("the size of a result varies with the attention's length")
        if on_gpu:
            own_ns = compiler.estimate_ns(run.text, arch)
            if self._lengths(list(run.members)):
                own_ns = KERNEL_NS + own_ns * JUDGED_SHARE
            ratio = own_ns / self._pytorch_ns(list(run.members))
            if ratio > tolerated:
                raise UnsupportedError(f"the cost model expects {ratio:.1f} times PyTorch's time")

    def _build(self, members: list[Node], light: set[Node], tolerated: float) -> Run:
        own = set(members)
        needed, pending = set(members), list(members)
        while pending:
            fresh = (light & set(pending.pop().all_input_nodes)) - needed
            needed |= fresh
            pending += fresh
        lowering = Lowering(self._sizes)
        lowering.lower(sorted(needed, key=self._order.__getitem__))
        appends = [node for node in members if name_of(node) in APPENDS]
        outputs = [
            node
            for node in members
            if node not in appends and not own.issuperset(self._takers(node, light))
        ]
        for node in outputs:
            lowering.export(node)
        flags = None
        if (value := lowering.range_check.flags()) is not None:
            lowering.builder.add_output(value)
            flags = Dense(value.dims, (1, 1), value.dtype)
        run = Run(
            tuple(members),
            lowering.text(),
            lowering.inputs.sources,
            outputs,
            appends,
            traced(members[0]).device,
            flags,
            lowering.range_check.message(),
        )
        self._check_cost(run, tolerated)
        return run

    def _run_of(self, members: list[Node], scan: Scan) -> Run | str:
        """The launch of these nodes, or the reason why there can be none."""
        key = tuple(members)
        if key not in self._built:
            try:
                self._built[key] = self._build(members, scan.light, TOLERATED_RATIO)
            except REFUSALS as error:
                self._built[key] = str(error)
        return self._built[key]

    def _failures(self, scan: Scan) -> list[tuple[list[Node], str]]:
        runs = ((s, self._run_of(s, scan)) for s in scan.steps if isinstance(s, list))
        return [(members, run) for members, run in runs if isinstance(run, str)]

    def _narrowest(self, members: list[Node], light: set[Node]) -> Node | None:
        """Where to cut a launch in two: in its middle half, the member before which the fewest
        elements are live."""
        starts = [node for node in members[1:] if not is_part(node)]
        middle = starts[len(starts) // 4 : len(starts) - len(starts) // 4]
        spans = [
            (
                self._order[node],
                max((self._order[user] for user in self._takers(node, light)), default=0),
                math.prod(self._sizes.dims(node)),
            )
            for node in members
            if name_of(node) not in APPENDS
        ]
        return min(
            middle,
            key=lambda start: sum(
                n for first, last, n in spans if first < self._order[start] <= last
            ),
            default=None,
        )

    def steps(self) -> list[Node | Run]:
        """Cuts each launch that is refused in two, until single operators at fault are left to
        PyTorch. Then removes each cut that has turned out to be needless."""
        while failures := self._failures(scan := self._scan()):
            for members, reason in failures:
                if start := self._narrowest(members, scan.light):
                    self._cuts.add(start)
                else:
                    self.reasons[members[0]] = reason
        for cut in sorted(self._cuts, key=self._order.__getitem__):
            self._cuts.remove(cut)
            if self._failures(self._scan()):
                self._cuts.add(cut)
        scan = self._scan()
        steps = [self._run_of(s, scan) if isinstance(s, list) else s for s in scan.steps]
        return [step for step in steps if not isinstance(step, str)]
