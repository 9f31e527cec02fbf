"""The element types of tensors."""

import ctypes
import enum
import importlib
import math
from typing import Any


class DType(enum.Enum):
    """A member's name is the type's name in NumPy and PyTorch; its value is the text format's."""

    float16 = "f16"
    bfloat16 = "bf16"
    float32 = "f32"
    int32 = "i32"
    int64 = "i64"

    @property
    def is_integer(self) -> bool:
        return self in (DType.int32, DType.int64)

    @property
    def is_narrow(self) -> bool:
        """Whether kernels compute it in a wider type."""
        return self in (DType.float16, DType.bfloat16)

    def nearest(self, number: float) -> float:
        """Rounds a number to this 16-bit type as PyTorch does: to float32 first."""
        bits, least, most = (11, -13, 16) if self is DType.float16 else (8, -125, 128)
        single = ctypes.c_float(number).value
        if math.isinf(single):
            return single
        step = 2.0 ** (max(math.frexp(single)[1], least) - bits)
        size = round(abs(single) / step) * step
        return math.copysign(size if size < 2.0**most else math.inf, single)

    def __repr__(self) -> str:
        return f"fata.{self.name}"

    __str__ = __repr__


float16 = DType.float16
bfloat16 = DType.bfloat16
float32 = DType.float32
int32 = DType.int32
int64 = DType.int64


def checked_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise TypeError(f"the dtype is {dtype!r}, expected one of {', '.join(map(repr, DType))}")
    return dtype


def convert_dtype_to_torch_type(dtype: DType) -> Any:
    """The torch.dtype of the same name."""
    return getattr(importlib.import_module("torch"), checked_dtype(dtype).name)
