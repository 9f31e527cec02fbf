"""Launches a run's program on PyTorch's tensors."""

import weakref
from typing import Any

import torch
from torch.fx import Node

from fata._arguments import INT32_MAX
from fata._binding import open_on_cpu
from fata._call_torch import allocator, launcher, open_on_gpu, stream_handle
from fata._library import InvalidError
from fata._program import ALIGNMENT, Dense
from fata._torch.partition import Run
from fata._torch.sizes import Sizes, Varying, dtype_of, traced

# Of torch._assert_async on a GPU.
LONGEST_MESSAGE = 250


class OutOfRangeError(InvalidError, IndexError):
    """PyTorch raises an IndexError for some operators, and a RuntimeError for others."""


class Kernel:
    """A compiled program. Its launches share a workspace, so one on a new stream waits for those on
    the last."""

    def __init__(self, text: str, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        program, close = (open_on_gpu if on_gpu else open_on_cpu)(text, str(device))
        # At exit the driver may be gone.
        weakref.finalize(self, close).atexit = False
        self.program = program
        self._launch = launcher(program, device)
        self._ordinal = device.index if on_gpu else None
        self._handle: int | None = None
        self._stream: torch.cuda.Stream | None = None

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


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A number on the host, as a dynamic float is, travels by value, which a capture allows."""
    if tensor.numel() > 1:
        return tensor.to(device)
    return torch.full(tensor.shape, tensor.item(), dtype=tensor.dtype, device=device)


def buffer_of(node: Node, sizes: Sizes) -> Dense:
    strides = tuple(int(sizes.number(stride) or 1) for stride in traced(node).stride())
    return Dense(sizes.dims(node), strides, dtype_of(node))


def check_flags(flags: torch.Tensor, complaint: str) -> None:
    """On a GPU it waits for nothing: as with eager's own asserts, the next wait raises."""
    if flags.is_cuda:
        torch._assert_async(flags if len(flags) == 1 else flags.all(), complaint[:LONGEST_MESSAGE])
    elif not flags.all():
        raise OutOfRangeError(complaint)


class Launch:
    """Takes the values of `arguments`, and returns those of the run's outputs and appends."""

    def __init__(self, run: Run, sizes: Sizes, kernel: Kernel) -> None:
        self.arguments: list[Node] = list(dict.fromkeys(source.node for source in run.sources))
        places = {node: place for place, node in enumerate(self.arguments)}
        self._kernel = kernel
        self._count = len(run.sources)
        slots = [(slot, places[source.node], source) for slot, source in enumerate(run.sources)]
        self._addresses = [(slot, place) for slot, place, s in slots if s.kind == "address"]
        self._scalars = [slot for slot in slots if slot[2].kind != "address"]
        self._expected = {
            place: sizes.strides(self.arguments[place]) for _, place in self._addresses
        }
        self._device = run.device
        self._foreign = {
            place for place in self._expected if traced(self.arguments[place]).device != run.device
        }
        self._accepted: list[object] = [None] * len(self.arguments)
        self._caches = [places[node.all_input_nodes[0]] for node in run.appends]
        self._made = [
            (place, node.name, [sizes.number(n) for n in traced(node).shape], traced(node).dtype)
            for place in self._expected
            if (node := self.arguments[place]).op != "placeholder"
        ]
        self._complaint = run.complaint if run.flags else None
        buffers = [buffer_of(node, sizes) for node in run.outputs]
        buffers += [run.flags] if run.flags else []
        kernel.program.check_outputs(buffers)
        self._outputs = [allocator(buffer, run.device) for buffer in buffers]

    def _as_traced(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """Dynamo guards the graph's inputs, but what an operator makes may belie its fake."""
        for place, name, dims, dtype in self._made:
            tensor = given[place]
            if tensor.dim() != len(dims) or any(
                n not in (found, None) for n, found in zip(dims, tensor.shape, strict=True)
            ):
                raise InvalidError(
                    f"{name} gives the shape {list(tensor.shape)}, but was traced as {dims}"
                )
            if tensor.dtype != dtype or tensor.is_neg():
                given = (*given[:place], tensor.to(dtype).resolve_neg(), *given[place + 1 :])
        return given

    def _conformed(self, place: int, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy if it is not aligned or does not lie as it was traced."""
        strides = [
            -(-given // stride.unit) * stride.unit if isinstance(stride, Varying) else stride
            for stride, given in zip(self._expected[place], tensor.stride(), strict=True)
        ]
        axes = zip(tensor.shape, strides, tensor.stride(), strict=True)
        if tensor.data_ptr() % ALIGNMENT or any(n > 1 and a != b for n, a, b in axes):
            return relaid(tensor, strides)
        self._accepted[place] = tensor.stride()
        return tensor

    def __call__(self, *given: Any) -> list[torch.Tensor]:
        given = self._as_traced(given)
        if self._foreign:
            given = tuple(
                sent(value, self._device) if place in self._foreign else value
                for place, value in enumerate(given)
            )
        words = [0] * self._count
        copies = {}
        accepted = self._accepted
        for slot, place in self._addresses:
            tensor = given[place]
            address = tensor.data_ptr()
            if address % ALIGNMENT or tensor.stride() != accepted[place]:
                copies[place] = self._conformed(place, tensor)
                address = copies[place].data_ptr()
            words[slot] = address
        for slot, place, source in self._scalars:
            value: Any = copies.get(place, given[place])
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
        if self._complaint:
            check_flags(outputs.pop(), self._complaint)
        for place in self._caches:
            if copies and copies.get(place, given[place]) is not given[place]:
                given[place].detach().copy_(copies[place])
            outputs.append(given[place])
        return outputs
