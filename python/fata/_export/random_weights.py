"""Random float32 weights of any size, in little memory."""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence

import torch

from fata._library import NoMemoryError

# A larger tensor is this many values, mapped again and again. That is a prime number of 64 KB
# pages, so that a matrix's rows seldom repeat.
PERIOD = 251 * 2**14
MAP_FIXED = 0x10


def repeated(values: torch.Tensor, count: int) -> torch.Tensor:
    """`count` elements that repeat `values`, which must fill whole pages."""
    size = values.nbytes
    total = math.ceil(count / len(values)) * size
    file = os.memfd_create("fata-export")
    try:
        os.ftruncate(file, total)
        whole = torch.frombuffer(mmap.mmap(file, total), dtype=values.dtype)
        whole[: len(values)] = values
        remap = ctypes.CDLL(None).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED
        for address in range(whole.data_ptr() + size, whole.data_ptr() + total, size):
            if remap(address, size, access, flags, file, 0) != address:
                raise NoMemoryError(f"cannot map {total} bytes of random weights")
    finally:
        os.close(file)
    return whole[:count]


def draw(name: str, dims: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    count = math.prod(dims)
    values = torch.randn(min(count, PERIOD), generator=generator)
    if sum(extent > 1 for extent in dims) > 1:
        values /= math.sqrt(dims[-1])
    else:
        values = values * 0.1 + ("bias" not in name)
    return (repeated(values, count) if count > PERIOD else values).view(tuple(dims))
