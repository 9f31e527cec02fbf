"""The tensors of a PersistentKernel, and the checks on a layer's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fata._dtypes import DType
from fata._graph.builder import Value
from fata._library import InvalidError, UnsupportedError
from fata._mirage.persistent.activations import Activation

# An expected shape. An int must match, and a str names an extent that may be anything.
Shape = Sequence[int | str]


@dataclass(eq=False, repr=False)
class Buffer:
    """A tensor that layers read and write. Only an attached one has memory."""

    _owner: object
    name: str
    dims: tuple[int, ...]
    dtype: DType
    _memory: Any = None  # The caller's tensor, from attach_input.
    _parts: Sequence["Buffer"] = ()  # The inputs of fuse_tensors.
    _groups: int = 1
    _written: Activation | None = None  # What the latest layer has written to it.
    _declared: Value | None = None  # The program's input, once a layer has read `_memory`.
    _is_cache: bool = False

    @property
    def num_dims(self) -> int:
        return len(self.dims)

    def dim(self, i: int) -> int:
        """The extent of a dimension. A negative one counts from the end."""
        if not -self.num_dims <= i < self.num_dims:
            raise IndexError(f"{self} has no dimension {i}")
        return self.dims[i]

    def __repr__(self) -> str:
        return f"'{self.name}' ({self.dtype.name}{list(self.dims)})"


@dataclass(frozen=True)
class Checks:
    """Checks the arguments of one layer. A layer passes all of its checks before it records
    anything, so a failure leaves the kernel usable. A check of a shape returns the extents."""

    layer: str
    owner: object
    device: object

    def fail(self, message: str) -> InvalidError:
        return InvalidError(f"{self.layer}: {message}")

    def own(self, role: str, tensor: object) -> None:
        if not isinstance(tensor, Buffer):
            raise TypeError(
                f"{self.layer}: {role} is of type {type(tensor).__name__}, expected a tensor from "
                "attach_input, new_tensor or fuse_tensors"
            )
        if tensor._owner is not self.owner:
            raise self.fail(f"{role} {tensor} belongs to another kernel")

    def pair(self, role: str, tensors: Sequence[Buffer]) -> tuple[Buffer, Buffer]:
        if not isinstance(tensors, (list, tuple)) or len(tensors) != 2:
            raise TypeError(f"{self.layer}: {role} is {tensors}, expected (values, indices)")
        return tensors[0], tensors[1]

    def shaped(
        self, role: str, tensor: Buffer, shape: Shape, integer: bool = False
    ) -> tuple[int, ...]:
        self.own(role, tensor)
        if len(shape) != tensor.num_dims or any(
            isinstance(wanted, int) and wanted != found
            for wanted, found in zip(shape, tensor.dims, strict=True)
        ):
            raise self.fail(
                f"{role} is {tensor}, expected the shape [{', '.join(map(str, shape))}]"
            )
        if tensor.dtype.is_integer != integer:
            dtypes = "int64 or int32" if integer else "bfloat16, float16 or float32"
            raise self.fail(f"{role} is {tensor}, expected the dtype {dtypes}")
        if tensor._memory is not None and tensor._memory.device != self.device:
            raise self.fail(
                f"{role} {tensor} is on {tensor._memory.device}, but tokens is on {self.device}"
            )
        if tensor._memory is not None and not tensor._memory.is_contiguous():
            raise self.fail(
                f"{role} {tensor} has the strides {list(tensor._memory.stride())}, but it is not "
                "copied, so it must be contiguous"
            )
        return tensor.dims

    def read(
        self, role: str, tensor: Buffer, shape: Shape, integer: bool = False
    ) -> tuple[int, ...]:
        self.shaped(role, tensor, shape, integer)
        for part in tensor._parts:
            self.read(f"{role}'s part", part, part.dims)
        if tensor._is_cache:
            raise self.fail(f"{role} {tensor} is the cache of an earlier layer")
        if tensor._memory is None and not tensor._parts and not tensor._written:
            raise self.fail(f"{role} {tensor} has not been written by any layer")
        return tensor.dims

    def write(
        self, role: str, tensor: Buffer, shape: Shape, *reads: Buffer, integer: bool = False
    ) -> tuple[int, ...]:
        """`reads` are the operands of the same layer, which count as read before this write."""
        self.shaped(role, tensor, shape, integer)
        if tensor._parts or tensor._is_cache:
            raise self.fail(f"{role} {tensor} is {'fused' if tensor._parts else 'a cache'}")
        if tensor._declared or (tensor in reads and not tensor._written):
            raise UnsupportedError(
                f"{self.layer}: {role} {tensor} is read before it is written, but only a cache "
                "carries values from one iteration to the next"
            )
        return tensor.dims

    def cache(self, role: str, tensor: Buffer, shape: Shape) -> tuple[int, ...]:
        self.shaped(role, tensor, shape)
        if tensor._memory is None:
            raise self.fail(f"{role} {tensor} is not from attach_input")
        if tensor._is_cache or tensor._declared or tensor._written:
            raise self.fail(f"{role} {tensor} is already used by an earlier layer")
        return tensor.dims
