"""Calls a graph on PyTorch's tensors. After the first call with some shapes, strides and types, a
call takes only one look-up, the allocation of the outputs and the launch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fata._graph.call.binding import Binder, Binding, Given, open_on_cpu
from fata._graph.program import ALIGNMENT, Dense, Program
from fata._library import InvalidError

Allocator = Callable[[], torch.Tensor]
Launcher = Callable[[Sequence[int]], None]

# Bounds the cache of plans, since views of a growing buffer keep bringing new strides.
MOST_PLANS = 256


def public_stream_handle(ordinal: int) -> int:
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


# Inductor uses this private function too. It is faster, since it makes no Stream object.
stream_handle = getattr(torch._C, "_cuda_getCurrentRawStream", public_stream_handle)


@dataclass(frozen=True)
class Plan:
    binding: Binding
    outputs: list[Allocator]
    launch: Launcher


def allocator(dense: Dense, device: torch.device) -> Allocator:
    dtype = getattr(torch, dense.dtype.name)
    return functools.partial(
        torch.empty_strided, dense.dims, dense.strides, dtype=dtype, device=device
    )


def open_on_gpu(text: str, device: str) -> tuple[Program, Callable[[], None]]:
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise InvalidError(
                "a graph cannot be compiled during a CUDA graph's capture; call it once before, "
                "on tensors with the same strides"
            )
        program = Program(text, device)

    def close() -> None:
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            program.close()

    return program, close


def launcher(program: Program, device: torch.device) -> Launcher:
    """Returns a function that launches the program; on a GPU, on PyTorch's current stream."""
    if device.type != "cuda":
        return program.launch
    ordinal = device.index

    def launch(addresses: Sequence[int]) -> None:
        program.launch(addresses, stream_handle(ordinal))

    def launch_among_several(addresses: Sequence[int]) -> None:
        # A launch makes its GPU the thread's current one, so another one must be restored.
        if torch.cuda.current_device() == ordinal:
            launch(addresses)
        else:
            with torch.cuda.device(ordinal):
                launch(addresses)

    return launch_among_several if torch.cuda.device_count() > 1 else launch


def on_stream(stream: Any, ordinal: int) -> Any:
    """A context in which the stream, or the one with this handle, is the GPU's current one."""
    device = torch.device("cuda", ordinal)
    if isinstance(stream, int):
        external: Any = torch.cuda.ExternalStream
        stream = external(stream, device) if stream else torch.cuda.default_stream(device)
    if not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"the stream is {stream!r}, expected a torch.cuda.Stream or its handle")
    if stream.device != device:
        raise InvalidError(f"the stream is of {stream.device}, but the inputs are on {device}")
    return torch.cuda.stream(stream)


class TorchCaller:
    def __init__(self, binder: Binder) -> None:
        self._binder = binder
        self._plans: dict[tuple[object, ...], Plan] = {}

    def _plan(self, inputs: Sequence[torch.Tensor]) -> Plan:
        given = [
            Given(tuple(t.shape), t.stride(), str(t.dtype).removeprefix("torch."), str(t.device))
            for t in inputs
        ]
        device, on_gpu = inputs[0].device, inputs[0].is_cuda
        binding = self._binder.bind(given, open_on_gpu if on_gpu else open_on_cpu)
        outputs = [allocator(dense, device) for dense in binding.outputs]
        return Plan(binding, outputs, launcher(binding.program, device))

    def _copy(self, plan: Plan, index: int, tensor: torch.Tensor) -> torch.Tensor:
        self._binder.check_copy(index)
        return allocator(plan.binding.inputs[index], tensor.device)().copy_(tensor.detach())

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        key = tuple([(t.shape, t.stride(), t.dtype, t.device) for t in inputs])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(inputs)
        binding = plan.binding
        addresses = []
        copies = []  # They must outlive the launch.
        for index, tensor in enumerate(inputs):
            address = tensor.data_ptr()
            # A view such as z.conj().imag is negated only as PyTorch reads it.
            if address % ALIGNMENT or index in binding.gapped or tensor.is_neg():
                copies.append(self._copy(plan, index, tensor))
                address = copies[-1].data_ptr()
            addresses.append(address)
        outputs = []
        for allocate in plan.outputs:
            outputs.append(allocate())
            addresses.append(outputs[-1].data_ptr())
        plan.launch(addresses)
        return outputs
