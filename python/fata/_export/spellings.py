"""Spells the operators that the lowering lacks in those that it has, as they are traced. The few
here come before PyTorch's own decompositions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions

from fata._torch import lowering

Tensor = torch.Tensor


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """A program has no empty tensors."""
    filled = [x for x in tensors if x.numel()]
    return torch.cat(filled, dim) if len(filled) < len(tensors) else NotImplemented


def extreme(x: Tensor, *axis: Any) -> Any:
    """Of the position, which is one integer."""
    return x.reshape(()).clone() if x.numel() == 1 and not axis else NotImplemented


def cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if x.shape[dim] > 1:
        return NotImplemented
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64), copy=True)


def repeat(x: Tensor, times: Sequence[int]) -> Tensor:
    x = x.reshape((1,) * (len(times) - x.dim()) + x.shape)
    for axis, count in enumerate(times):
        copies = x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:])
        x = copies.flatten(axis, axis + 1)
    return x.clone()


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims:
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, torch.arange(x.shape[dim]).roll(shift))
    return x


def top_k() -> None:
    """The target of a node with the arguments (x, k, gives_indices), along the last axis."""


def topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """It is kept whole, since the compiler streams experts only by the indices of its own form."""
    if not largest or not x.is_floating_point():
        return NotImplemented
    x = x.clone().transpose(dim, -1)
    dims = (*x.shape[:-1], k)
    indices = x.recorder.capture(top_k, (x, k, True), dims, torch.int64)
    values = x.recorder.capture(top_k, (x, k, False), dims)
    return values.transpose(dim, -1), indices.transpose(dim, -1)


def truncate() -> None:
    """The target of a node that rounds reals towards zero, to integers."""


def to_copy(x: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    truncates = x.is_floating_point() and dtype in (torch.int32, torch.int64)
    return x.recorder.capture(truncate, (x,), x.shape, dtype) if truncates else NotImplemented


def index_put(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Any:
    """Only `x[mask] = number`."""
    mask = indices[0]
    if accumulate or indices[1:] or mask.dtype != torch.bool or value.numel() > 1:
        return NotImplemented
    return torch.where(mask.view(*mask.shape, *[1] * (x.dim() - mask.dim())), value.view(()), x)


def pair(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))


def parts(x: Any) -> Any:
    """The real and the imaginary part. A traced complex tensor is always a view of such pairs."""
    if not isinstance(x, Tensor) or not x.is_complex():
        return x, 0.0
    return torch.view_as_real(x).unbind(-1)


def on_pairs(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The operators on complex numbers that RoPE is written with."""
    aten = torch.ops.aten
    if op is aten.view_as_real.default:
        is_pairs = x.node.target is aten.view_as_complex.default and not x.memory.writes
        return x.recorder.wrap(x.node.args[0]) if is_pairs else NotImplemented
    if op is aten.mul.Tensor:
        (a, b), (c, d) = parts(x), parts(args[0])
        return pair(a * c - b * d, a * d + b * c)
    if op.is_view and op._schema.returns[0].type == torch.TensorType.get():
        return pair(*(op(part.contiguous(), *args, **kwargs) for part in parts(x)))
    return NotImplemented


SPELLINGS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (cat, cumsum, repeat, roll, topk, index_put)},
    "_to_copy": to_copy,
    "new_empty": lambda x, dims, dtype=None, **_: x.new_zeros(dims, dtype=dtype),
    "empty_like": lambda x, dtype=None, **_: torch.zeros_like(x, dtype=dtype),
    "polar": lambda size, angle: pair(size * angle.cos(), size * angle.sin()),
    "max": extreme,
    "min": extreme,
}


@functools.cache
def pytorchs_spellings() -> Any:
    return core_aten_decompositions()


@functools.cache
def spelling_of(op: Any) -> Callable[..., Any] | None:
    """A function with the operator's arguments. It may return NotImplemented."""
    name = op._schema.name.removeprefix("aten::")
    if name in SPELLINGS or lowering.knows(name.replace("bitwise_", "logical_")):
        return SPELLINGS.get(name)
    return pytorchs_spellings().get(op)  # type: ignore[no-any-return]
