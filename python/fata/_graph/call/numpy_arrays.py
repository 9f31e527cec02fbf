"""Calls a graph on NumPy's arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from fata._graph.call.binding import Binder, Given
from fata._graph.program import ALIGNMENT, Dense
from fata._library import InvalidError, UnsupportedError


def allocate(dense: Dense) -> Any:
    try:
        dtype = numpy.dtype(dense.dtype.name)
    except TypeError:
        raise UnsupportedError(
            f"NumPy has no {dense.dtype.name}; import ml_dtypes, or pass PyTorch's tensors"
        ) from None
    memory = numpy.empty(math.prod(dense.dims) * dtype.itemsize + ALIGNMENT, numpy.uint8)
    strides = [stride * dtype.itemsize for stride in dense.strides]
    return numpy.ndarray(dense.dims, dtype, memory, -memory.ctypes.data % ALIGNMENT, strides)


def describe(array: Any) -> Given:
    strides = [stride / max(array.itemsize, 1) for stride in array.strides]
    return Given(array.shape, strides, str(array.dtype), "cpu")


def call_numpy(binder: Binder, inputs: Sequence[Any]) -> list[Any]:
    binding = binder.bind([describe(array) for array in inputs])
    arrays = list(inputs)
    for index, array in enumerate(inputs):
        if index in binder.written and not array.flags.writeable:
            raise InvalidError(f"input {index} is appended to, but it is read-only")
        if array.ctypes.data % ALIGNMENT or index in binding.gapped:
            binder.check_copy(index)
            arrays[index] = allocate(binding.inputs[index])
            arrays[index][...] = array
    outputs = [allocate(dense) for dense in binding.outputs]
    binding.program.launch([array.ctypes.data for array in arrays + outputs])
    return outputs
