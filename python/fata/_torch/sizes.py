"""Gives a graph's symbolic sizes their values for one plan.

A symbol is either fixed, so that a new value needs a new plan, or it counts an attention's keys. An
axis with such a length is called *long*. Programs have static shapes, so they give a long axis the
extent CAPACITY, and each launch passes the true length as a scalar."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from fata._dtypes import DType
from fata._graph.builder import Dims
from fata._library import UnsupportedError

# This extent marks a long axis. A tensor that really has it, which is unlikely, stays with PyTorch.
CAPACITY = 2**21 - 64
# A length is a symbol plus a number, and neither is more than this.
LONGEST = CAPACITY // 2
# A softmax may have this many more entries than there are keys.
MOST_SINKS = 16

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType} | {torch.bool: DType.int32}


def is_long(extent: int) -> bool:
    return CAPACITY <= extent <= CAPACITY + MOST_SINKS


def formula(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def traced(node: Node) -> Any:
    """The fake tensor or symbolic number. Of several results, the first."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, (tuple, list)) and value else value


def has_tensor(node: Node) -> bool:
    return isinstance(traced(node), torch.Tensor)


def dtype_of(node: Node) -> DType:
    """The node's type in a program, where a bool is an int32 that is 0 or 1."""
    tensor = traced(node)
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        raise UnsupportedError(f"Fata has no {tensor.dtype} tensors of layout {tensor.layout}")
    if tensor.is_neg():
        raise UnsupportedError("a view is negated only as PyTorch reads it")
    return DTYPES[tensor.dtype]


@dataclass(frozen=True)
class Varying:
    """A stride that is a multiple of `unit`, and changes with the length."""

    unit: int


class Sizes:
    def __init__(self, fixed: Mapping[sympy.Symbol, int], lengths: Iterable[sympy.Expr]) -> None:
        self._fixed = {symbol: sympy.Integer(value) for symbol, value in fixed.items()}
        settled = (length.xreplace(self._fixed) for length in lengths)
        self._lengths = [length for length in settled if length.as_coeff_Add()[0] <= LONGEST]

    def _settle(self, size: Any) -> sympy.Expr:
        return formula(size).xreplace(self._fixed)

    def number(self, size: Any) -> int | float | None:
        """The value of a size in this plan, or None if it varies from call to call."""
        if not isinstance(size, SYMBOLIC):
            return size if isinstance(size, (int, float)) else None
        value = self._settle(size)
        if value.free_symbols:
            return None
        return float(value) if isinstance(size, torch.SymFloat) else int(value or 0)

    def _length(self, size: Any) -> tuple[sympy.Expr, int]:
        for length in self._lengths:
            surplus = self._settle(size) - length
            if surplus.is_Integer and 0 <= surplus <= MOST_SINKS:
                return length, int(surplus)
        raise UnsupportedError("an extent varies, and is not the length of an attention")

    def extent(self, size: Any) -> int:
        known = self.number(size)
        if known is None:
            return CAPACITY + self._length(size)[1]
        if known == 0 or is_long(int(known)):
            raise UnsupportedError(f"an extent is {known}")
        return int(known)

    def dims(self, node: Node) -> Dims:
        return tuple(map(self.extent, traced(node).shape))

    def lengths(self, node: Node) -> set[sympy.Expr]:
        """The varying lengths among the node's extents."""
        shape = traced(node).shape if has_tensor(node) else ()
        return {self._length(size)[0] for size in shape if self.number(size) is None}

    def strides(self, node: Node) -> list[int | Varying]:
        """The node's strides in elements. An axis of one element gets the stride 0."""
        strides: list[int | Varying] = []
        for extent, stride in zip(self.dims(node), traced(node).stride(), strict=True):
            known = self.number(stride) if extent > 1 else 0
            if known is None:
                strides.append(Varying(max(1, int(self._settle(stride).as_content_primitive()[0]))))
            else:
                strides.append(int(known))
        return strides
