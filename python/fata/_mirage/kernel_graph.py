"""Kernel graphs: building, calling, optimizing and comparing them."""

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fata._dtypes import DType, checked_dtype
from fata._graph import compiler
from fata._graph.builder import Builder, Dims
from fata._graph.call.caller import Caller
from fata._graph.layout import Order, order_of, row_major, strides_of
from fata._library import InvalidError, UnsupportedError
from fata._mirage import saved
from fata._mirage.block_graph import BlockGraph
from fata._mirage.operators import Operators
from fata._mirage.picture import write_picture
from fata._mirage.tensor import Tensor, as_dims

FileName = str | os.PathLike[str]

# The error bound of the verifier's random test, which an "equal" verdict states.
BOUND = "a difference of degree d would pass with probability at most d * 4.4e-19"

gpu_ordinal = 0


def set_gpu_device_id(device_id: int) -> None:
    """Chooses the GPU for superoptimize and visualize. A call runs where its tensors are."""
    global gpu_ordinal
    if operator.index(device_id) < 0:
        raise InvalidError(f"the GPU's id is {device_id}, expected 0 or more")
    gpu_ordinal = operator.index(device_id)


def declared_order(dims: Dims, strides: Sequence[int] | None) -> Order | None:
    """The order in memory that the strides describe, or None if they are not dense."""
    if strides is None:
        return row_major(len(dims))
    if len(strides) != len(dims):
        raise InvalidError(f"the strides {list(strides)} do not fit the shape {list(dims)}")
    return order_of(dims, as_dims(strides))


class KernelGraph(Operators):
    """A tensor program. It is compiled when it is first called on a device and a layout."""

    def __init__(self) -> None:
        self._builder = Builder()
        self._caller: Caller | None = None
        self._optimized_for_cpu = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy or an unpickled graph starts with no call cache."""
        vars(self).update(state, _caller=None)

    @property
    def cygraph(self) -> "KernelGraph":
        """The graph itself, under the name that Mirage's scripts pass to generate_cuda_program."""
        return self

    def new_input(
        self,
        dims: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: DType = DType.float16,
    ) -> Tensor:
        """Adds an input. The strides name the layout to optimize for. A call may pass any other."""
        dims = as_dims(dims)
        value = self._builder.add_input(dims, checked_dtype(dtype), declared_order(dims, strides))
        self._caller = None
        return Tensor(self._builder, value)

    def mark_output(self, A: Tensor, strides: Sequence[int] | None = None) -> None:
        value = self._value(A)
        order = declared_order(value.dims, strides)
        if order is None:
            raise UnsupportedError(
                f"the strides {strides} of the output {A} leave gaps or overlap; expected a "
                "permutation of row-major"
            )
        self._builder.add_output(value, order)
        self._caller = None

    def append(self, cache: Tensor, requests: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        """Writes values[row] at [requests[row], positions[row]] of an input, in the caller's own
        memory, and returns the new version. The old one may have no other use."""
        result = self._apply("append", *map(self._value, (cache, requests, positions, values)))
        self._caller = None
        return result

    def customized(self, inputs: Sequence[Tensor], block_graph: BlockGraph) -> list[Tensor]:
        """Applies a block graph to `inputs`, in the order of its new_input calls. Returns its
        outputs."""
        values = block_graph._translate(self._builder, [self._value(x) for x in inputs])
        return [Tensor(self._builder, value) for value in values]

    def get_graph_structure(self) -> "KernelGraph":
        """What a visualizer draws, which is the graph itself."""
        return self

    def get_input_dtensors(self) -> list[Tensor]:
        return [Tensor(self._builder, port.value) for port in self._builder.inputs]

    def get_input_dtensor_shape_and_stride(self, A: Tensor) -> tuple[Dims, Dims]:
        for port in self._builder.inputs:
            if port.value is self._value(A):
                return port.value.dims, strides_of(port.value.dims, port.order)
        raise InvalidError(f"{A} is not an input of the graph")

    def __call__(
        self,
        inputs: Sequence[Any],
        stream: Any = None,
        *,
        outputs: Sequence[Tensor] = (),
        target_cc: object = None,
        num_warp_groups: object = None,
        pipeline_stages: object = None,
        profiling: object = None,
        file_id: object = None,
        enable_online_softmax: object = None,
    ) -> list[Any]:
        """Returns new tensors of the inputs' kind and device. On a GPU it queues its kernels on the
        stream, by default PyTorch's current one. A graph's launches must not overlap.

        If no output is marked yet, `outputs` are. Arguments of type object are Mirage's hints."""
        for output in () if self._builder.outputs else outputs:
            self.mark_output(output)
        if self._caller is None:
            caller = Caller(self._builder)
            self._caller = self._caller or caller  # Another thread may have been faster.
        return self._caller(inputs, stream)

    def superoptimize(
        self,
        config: object = None,
        backend: str = "cuda",
        verbose: bool = False,
        *,
        imaps: object = None,
        omaps: object = None,
        griddims: object = None,
        blockdims: object = None,
        fmaps: object = None,
        franges: object = None,
        warmup_iters: object = None,
        profile_iters: object = None,
        use_cached_graphs: bool = True,
        use_graph_dataset: object = None,
        previous_checkpoint: object = None,
        save_codes: object = None,
    ) -> "KernelGraph":
        """Searches for the fastest kernels, and returns a copy of the graph that runs them. Without
        a GPU, "cuda" means the CPU. Arguments of type object are Mirage's hints, and unused."""
        if backend not in ("cuda", "cpu"):
            raise UnsupportedError(f"the backend is {backend!r}, expected 'cuda' or 'cpu'")
        gpu = f"cuda:{gpu_ordinal}" if gpu_ordinal else "auto"
        device = "cpu" if backend == "cpu" else gpu
        report = compiler.optimize(self._builder.text(), device, again=not use_cached_graphs)
        if verbose:
            print(report, end="")
        optimized = KernelGraph()
        optimized._builder = saved.loads(saved.dumps(self._builder), "the graph")
        optimized._optimized_for_cpu = backend == "cpu"
        return optimized

    def visualize(self, file_name: FileName) -> None:
        """Draws the kernels that run on this machine, their block graphs and their thread graphs.
        The suffix is .dot, .svg or .png; without one, it is .png if Graphviz is installed."""
        arch = "cpu" if self._optimized_for_cpu else compiler.architecture(gpu_ordinal)
        write_picture(compiler.emit(self._builder.text(), "dot", arch), Path(file_name))

    def to_json(self, filename: FileName) -> None:
        Path(filename).write_text(saved.dumps(self._builder), encoding="utf-8")

    def from_json(self, filename: FileName) -> None:
        """Replaces this graph by the one that to_json saved."""
        self._builder = saved.loads(Path(filename).read_bytes(), os.fspath(filename))
        self._caller = None
        self._optimized_for_cpu = False


def new_kernel_graph() -> KernelGraph:
    return KernelGraph()


class visualizer:  # noqa: N801 - It has Mirage's name.
    def __init__(self, output_filename: FileName) -> None:
        self._file_name = output_filename

    def draw_graphs(self, graph: KernelGraph) -> None:
        graph.visualize(self._file_name)


def builder_of(graph: object) -> Builder:
    if not isinstance(graph, KernelGraph):
        raise TypeError(f"the graph is of type {type(graph).__name__}, expected a kernel graph")
    return graph._builder


@dataclass(frozen=True)
class Equivalence:
    """True only if the verdict is "equal"; the others are "different" and "not proved"."""

    verdict: str
    detail: str  # The bound, the element that differs, or why there is no proof.

    def __bool__(self) -> bool:
        return self.verdict == "equal"


def equivalent(graph_a: KernelGraph, graph_b: KernelGraph) -> Equivalence:
    """Whether two graphs compute the same over the reals. Inputs and outputs are matched by their
    order, whatever their strides."""
    text_a, text_b = (
        b.text([row_major(len(port.order)) for port in b.inputs], row_major_outputs=True)
        for b in (builder_of(graph_a), builder_of(graph_b))
    )
    verdict, detail = compiler.verify(text_a, text_b)
    return Equivalence(verdict, f"{detail}; {BOUND}" if verdict == "equal" else detail)


def generate_cuda_program(
    graph: KernelGraph,
    target_cc: int = 90,
    input_strides: Sequence[Sequence[int]] | None = None,
    *,
    num_warp_groups: object = None,
    pipeline_stages: object = None,
    profiling: object = None,
    enable_online_softmax: object = None,
) -> dict[str, str]:
    """The kernel's CUDA source, under the key "code". Needs no GPU, and ignores Mirage's hints."""
    builder = builder_of(graph)
    orders: list[Order] = []
    if input_strides is not None:
        if len(input_strides) != len(builder.inputs):
            raise InvalidError(
                f"input_strides has {len(input_strides)} entries, but the graph has "
                f"{len(builder.inputs)} inputs"
            )
        for port, strides in zip(builder.inputs, input_strides, strict=True):
            order = declared_order(port.value.dims, strides)
            if order is None:
                raise UnsupportedError(
                    f"the strides {strides} of input {len(orders)} leave gaps or overlap; expected "
                    "a permutation of row-major"
                )
            orders.append(order)
    return {"code": compiler.emit(builder.text(orders), "cuda", f"sm_{operator.index(target_cc)}")}
