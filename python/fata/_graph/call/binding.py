"""Checks a call's tensors against a graph, and keeps a compiled program for each layout."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fata._graph.builder import Builder, Dims, Port
from fata._graph.layout import Order, order_of, strides_of
from fata._graph.program import Dense, Program
from fata._library import InvalidError

Opener = Callable[[str, str], tuple[Program, Callable[[], None]]]

# Kept apart from the binders, since a lock cannot be copied, and a forked child must not inherit
# one that another thread holds.
_compiling: "weakref.WeakKeyDictionary[Binder, threading.Lock]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_compiling.clear)


@dataclass(frozen=True)
class Given:
    """All that matters of a caller's tensor, except its address."""

    dims: Dims
    strides: Sequence[float]  # In elements.
    dtype: str
    device: str


@dataclass(frozen=True)
class Binding:
    program: Program
    inputs: list[Dense]  # The layouts that the program expects.
    gapped: list[int]  # The indices of the inputs that are not dense, and so must be copied.
    outputs: list[Dense]


def with_rank_of(tensor: Given, port: Port) -> Given:
    """Adds or drops leading axes of one element, if that gives the port's shape."""
    dims = port.value.dims
    rank = max(len(dims), len(tensor.dims))
    if (1,) * (rank - len(dims)) + dims != (1,) * (rank - len(tensor.dims)) + tuple(tensor.dims):
        return tensor
    strides = [*[0] * (rank - len(tensor.dims)), *tensor.strides]
    return Given(dims, strides[rank - len(dims) :], tensor.dtype, tensor.device)


def open_on_cpu(text: str, device: str) -> tuple[Program, Callable[[], None]]:
    program = Program(text, device)
    return program, program.close


class Binder:
    """The builder must get no new input, output or append while this is in use."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.written = builder.written_inputs()
        self._outputs = [
            Dense(port.value.dims, strides_of(port.value.dims, port.order), port.value.dtype)
            for port in builder.outputs
        ]
        self._programs: dict[tuple[str, tuple[Order, ...]], Program] = {}

    def _check(self, given: Sequence[Given]) -> None:
        ports = self._builder.inputs
        if len(given) != len(ports):
            raise InvalidError(f"there are {len(given)} inputs, but the graph has {len(ports)}")
        for index, (tensor, port) in enumerate(zip(given, ports, strict=True)):
            for what, found, expected in (
                ("the shape", list(tensor.dims), list(port.value.dims)),
                ("the dtype", tensor.dtype, port.value.dtype.name),
            ):
                if found != expected:
                    raise InvalidError(f"input {index} has {what} {found}, expected {expected}")
            if tensor.device != given[0].device:
                raise InvalidError(
                    f"input {index} is on {tensor.device}, but input 0 is on {given[0].device}"
                )
        if given and given[0].device.partition(":")[0] not in ("cpu", "cuda"):
            raise InvalidError(f"the inputs are on {given[0].device}, expected cpu or cuda")

    def check_copy(self, index: int) -> None:
        if index in self.written:
            raise InvalidError(
                f"input {index} is appended to, so it must be row-major and aligned to 16 bytes"
            )

    def _compile(self, device: str, orders: tuple[Order, ...], opener: Opener) -> None:
        with _compiling.setdefault(self, threading.Lock()):
            if (device, orders) not in self._programs:
                program, close = opener(self._builder.text(orders), device)
                # Do not close it at exit, when the driver may be gone.
                weakref.finalize(self, close).atexit = False
                program.check_outputs(self._outputs)
                self._programs[device, orders] = program
                program.warn()

    def bind(self, given: Sequence[Given], opener: Opener = open_on_cpu) -> Binding:
        builder = self._builder
        ports = builder.inputs
        given = [*map(with_rank_of, given, ports), *given[len(ports) :]]
        self._check(given)
        found = [order_of(tensor.dims, tensor.strides) for tensor in given]
        orders = tuple(o or port.order for o, port in zip(found, builder.inputs, strict=True))
        device = given[0].device if given else "cpu"
        if (device, orders) not in self._programs:
            self._compile(device, orders, opener)
        inputs = [
            Dense(port.value.dims, strides_of(port.value.dims, order), port.value.dtype)
            for port, order in zip(builder.inputs, orders, strict=True)
        ]
        gapped = [index for index, order in enumerate(found) if order is None]
        return Binding(self._programs[device, orders], inputs, gapped, self._outputs)
