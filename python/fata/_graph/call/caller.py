"""Calls a graph on tensors of any library. Neither PyTorch nor NumPy is imported until needed.

The tensors of other libraries are viewed as PyTorch's or NumPy's, through DLPack."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

from fata._dtypes import DType
from fata._graph.builder import Builder
from fata._graph.call.binding import Binder
from fata._library import InvalidError, UnsupportedError

DLPACK_CPU, DLPACK_CUDA = 1, 2


def is_of(tensor: object, module: str, class_name: str) -> bool:
    return module in sys.modules and isinstance(tensor, getattr(sys.modules[module], class_name))


def as_kind_of(example: Any, outputs: list[Any]) -> list[Any]:
    """Views the outputs as tensors of the example's library, if that has a from_dlpack."""
    if hasattr(example, "__array_namespace__"):
        home = example.__array_namespace__()
    else:
        modules = (sys.modules.get(c.__module__.partition(".")[0]) for c in type(example).__mro__)
        home = next((module for module in modules if hasattr(module, "from_dlpack")), None)
    if not hasattr(home, "from_dlpack"):
        return outputs
    return [y if isinstance(example, type(y)) else home.from_dlpack(y) for y in outputs]


class Caller:
    def __init__(self, builder: Builder) -> None:
        self._binder = Binder(builder)
        ports = builder.inputs + builder.outputs
        self._has_bfloat16 = any(port.value.dtype is DType.bfloat16 for port in ports)
        self._torch_types: set[type] = set()

    @functools.cached_property
    def _call_torch(self) -> Callable[[Sequence[Any]], list[Any]]:
        from fata._graph.call.torch_tensors import TorchCaller

        return TorchCaller(self._binder)

    def _call_numpy(self, inputs: Sequence[Any]) -> list[Any]:
        from fata._graph.call.numpy_arrays import call_numpy

        return call_numpy(self._binder, inputs)

    def _call_dlpack(self, inputs: Sequence[Any]) -> list[Any]:
        on_cpu = all(x.__dlpack_device__()[0] == DLPACK_CPU for x in inputs)
        run: Callable[[Sequence[Any]], list[Any]]
        if on_cpu and not self._has_bfloat16 and importlib.util.find_spec("numpy"):
            viewer, run = "numpy", self._call_numpy
        elif importlib.util.find_spec("torch"):
            viewer, run = "torch", self._call_torch
        else:
            raise UnsupportedError("DLPack tensors need PyTorch, or on the CPU NumPy; install one")
        view = importlib.import_module(viewer).from_dlpack
        views = [view(x.detach() if is_of(x, "torch", "Tensor") else x) for x in inputs]
        return as_kind_of(inputs[0], run(views))

    def _call_on_stream(self, inputs: Sequence[Any], stream: object) -> list[Any]:
        kind, ordinal = inputs[0].__dlpack_device__() if inputs else (DLPACK_CPU, 0)
        if kind != DLPACK_CUDA:
            raise InvalidError("a stream is given, but the inputs are not on a GPU")
        from fata._graph.call.torch_tensors import on_stream

        with on_stream(stream, ordinal):
            return self(inputs, None)

    def __call__(self, inputs: Sequence[Any], stream: object) -> list[Any]:
        if not isinstance(inputs, (list, tuple)):
            raise TypeError(f"inputs is of type {type(inputs).__name__}, expected a list")
        if stream is None and inputs and self._torch_types.issuperset(map(type, inputs)):
            return self._call_torch(inputs)
        for index, tensor in enumerate(inputs):
            if not hasattr(tensor, "__dlpack__"):
                raise TypeError(
                    f"input {index} is of type {type(tensor).__name__}, expected a tensor of "
                    "PyTorch, NumPy or another library with DLPack"
                )
        if stream is not None:
            return self._call_on_stream(inputs, stream)
        if all(is_of(tensor, "numpy", "ndarray") for tensor in inputs):
            return self._call_numpy(inputs)
        if all(is_of(tensor, "torch", "Tensor") for tensor in inputs):
            self._torch_types.update(map(type, inputs))
            return self._call_torch(inputs)
        return self._call_dlpack(inputs)
