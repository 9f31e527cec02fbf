"""Launches a run's program on PyTorch's tensors."""

import weakref
from typing import Any

import torch
from torch.fx import Node

from fata._arguments import INT32_MAX
from fata._graph.call.binding import open_on_cpu
from fata._graph.call.torch_tensors import allocator, launcher, open_on_gpu, stream_handle
from fata._graph.program import ALIGNMENT, Dense
from fata._library import InvalidError
from fata._torch.partition import Run
from fata._torch.sizes import Sizes, Varying, dtype_of, traced

# torch._assert_async takes no longer message on a GPU.
LONGEST_MESSAGE = 250


class OutOfRangeError(InvalidError, IndexError):
    """PyTorch raises an IndexError for some operators, and a RuntimeError for others."""


class Kernel:
    """A compiled program. Its launches share a workspace, so a launch on another stream first waits
    for the previous stream."""

    def __init__(self, text: str, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        program, close = (open_on_gpu if on_gpu else open_on_cpu)(text, str(device))
        # Do not close it at exit, when the driver may be gone.
        weakref.finalize(self, close).atexit = False
        self.program = program
        self._launch = launcher(program, device)
        self._ordinal = device.index if on_gpu else None
        self._handle: int | None = None
        self._stream: torch.cuda.Stream | None = None
        program.warn()

    def _change_stream(self, handle: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(self._ordinal)
        if self._stream is not None:
            stream.wait_stream(self._stream)
        self._stream, self._handle = stream, handle

    def __call__(self, words: list[int]) -> None:
        if self._ordinal is not None and (handle := stream_handle(self._ordinal)) != self._handle:
            self._change_stream(handle)
        self._launch(words)


def relaid(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a CPU tensor to the device. Dynamo passes a dynamic float as a CPU scalar, which is
    sent by value, since a CUDA graph's capture allows no copy from the host."""
    if tensor.numel() > 1:
        return tensor.to(device)
    return torch.full(tensor.shape, tensor.item(), dtype=tensor.dtype, device=device)


def buffer_of(node: Node, sizes: Sizes) -> Dense:
    strides = tuple(int(sizes.number(stride) or 1) for stride in traced(node).stride())
    return Dense(sizes.dims(node), strides, dtype_of(node))


def check_flags(flags: torch.Tensor, range_error: str) -> None:
    """Raises if an index was out of range. On a GPU this does not synchronize: as with eager's
    device-side asserts, the next synchronization raises."""
    if flags.is_cuda:
        torch._assert_async(
            flags if len(flags) == 1 else flags.all(), range_error[:LONGEST_MESSAGE]
        )
    elif not flags.all():
        raise OutOfRangeError(range_error)


class Launch:
    """Takes the values of `arguments`, and returns those of the run's outputs and appends."""

    def __init__(self, run: Run, sizes: Sizes, kernel: Kernel) -> None:
        self.arguments: list[Node] = list(dict.fromkeys(source.node for source in run.sources))
        indices = {node: index for index, node in enumerate(self.arguments)}
        self._kernel = kernel
        self._count = len(run.sources)
        slots = [(slot, indices[source.node], source) for slot, source in enumerate(run.sources)]
        self._addresses = [(slot, index) for slot, index, s in slots if s.kind == "address"]
        self._scalars = [slot for slot in slots if slot[2].kind != "address"]
        self._expected = {
            index: sizes.strides(self.arguments[index]) for _, index in self._addresses
        }
        self._device = run.device
        self._foreign = {
            index for index in self._expected if traced(self.arguments[index]).device != run.device
        }
        self._accepted: list[object] = [None] * len(self.arguments)
        self._caches = [indices[node.all_input_nodes[0]] for node in run.appends]
        self._made = [
            (index, node.name, [sizes.number(n) for n in traced(node).shape], traced(node).dtype)
            for index in self._expected
            if (node := self.arguments[index]).op != "placeholder"
        ]
        self._range_error = run.range_error if run.flags else None
        buffers = [buffer_of(node, sizes) for node in run.outputs]
        buffers += [run.flags] if run.flags else []
        kernel.program.check_outputs(buffers)
        self._outputs = [allocator(buffer, run.device) for buffer in buffers]

    def _as_traced(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """Checks the tensors that PyTorch's operators have made. Dynamo guards the graph's inputs,
        but an operator's real result may differ from the fake tensor that it was traced with."""
        for index, name, dims, dtype in self._made:
            tensor = given[index]
            if tensor.dim() != len(dims) or any(
                n not in (found, None) for n, found in zip(dims, tensor.shape, strict=True)
            ):
                raise InvalidError(
                    f"{name} gives the shape {list(tensor.shape)}, but was traced as {dims}"
                )
            if tensor.dtype != dtype or tensor.is_neg():
                given = (*given[:index], tensor.to(dtype).resolve_neg(), *given[index + 1 :])
        return given

    def _conformed(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy if it is not aligned or does not lie as it was traced."""
        strides = [
            -(-given // stride.unit) * stride.unit if isinstance(stride, Varying) else stride
            for stride, given in zip(self._expected[index], tensor.stride(), strict=True)
        ]
        axes = zip(tensor.shape, strides, tensor.stride(), strict=True)
        if tensor.data_ptr() % ALIGNMENT or any(n > 1 and a != b for n, a, b in axes):
            return relaid(tensor, strides)
        self._accepted[index] = tensor.stride()
        return tensor

    def __call__(self, *given: Any) -> list[torch.Tensor]:
        given = self._as_traced(given)
        if self._foreign:
            given = tuple(
                to_device(value, self._device) if index in self._foreign else value
                for index, value in enumerate(given)
            )
        words = [0] * self._count
        copies = {}
        accepted = self._accepted
        for slot, index in self._addresses:
            tensor = given[index]
            address = tensor.data_ptr()
            if address % ALIGNMENT or tensor.stride() != accepted[index]:
                copies[index] = self._conformed(index, tensor)
                address = copies[index].data_ptr()
            words[slot] = address
        for slot, index, source in self._scalars:
            value: Any = copies.get(index, given[index])
            if source.kind == "extent":
                value = value.shape[source.axis]
            elif source.kind == "stride":
                value = value.stride(source.axis) // source.unit
            if abs(value) > INT32_MAX:
                raise InvalidError(f"a {source.kind} is {value}, which does not fit 32 bits")
            words[slot] = value
        outputs = [allocate() for allocate in self._outputs]
        words += [output.data_ptr() for output in outputs]
        self._kernel(words)
        if self._range_error:
            check_flags(outputs.pop(), self._range_error)
        for index in self._caches:
            if copies and copies.get(index, given[index]) is not given[index]:
                given[index].detach().copy_(copies[index])
            outputs.append(given[index])
        return outputs
