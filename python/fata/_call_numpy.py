"""Calls a graph on NumPy's arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from fata._binding import Binder, Given
from fata._library import InvalidError, UnsupportedError
from fata._program import ALIGNMENT, Dense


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
    for place, array in enumerate(inputs):
        if place in binder.written and not array.flags.writeable:
            raise InvalidError(f"input {place} is appended to, but it is read-only")
        if array.ctypes.data % ALIGNMENT or place in binding.gapped:
            binder.check_copy(place)
            arrays[place] = allocate(binding.inputs[place])
            arrays[place][...] = array
    outputs = [allocate(dense) for dense in binding.outputs]
    binding.program.launch([array.ctypes.data for array in arrays + outputs])
    return outputs
