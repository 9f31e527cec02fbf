"""Declares the inputs of a launch, with the strides that PyTorch's tensors have."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from fata._graph.builder import Builder, Dims, Value
from fata._graph.layout import row_major, strides_of
from fata._library import UnsupportedError
from fata._torch.sizes import CAPACITY, Sizes, Varying, dtype_of, is_long, traced

# A bool tensor is read as 32-bit words. One whose strides vary is declared with this many.
MOST_WORDS = 2**29


@dataclass(frozen=True)
class Source:
    """Where a launch gets one input of the program: a node's address, value, extent or stride."""

    node: Node
    kind: str  # "address", "number", "extent" or "stride".
    axis: int = 0
    unit: int = 1


class Inputs:
    def __init__(self, builder: Builder, sizes: Sizes) -> None:
        self._b = builder
        self._sizes = sizes
        self._length: Value | None = None
        self.sources: list[Source] = []

    def scalar(self, source: Source) -> Value:
        self.sources.append(source)
        return self._b.add_scalar()

    def length(self) -> Value:
        if self._length is None:
            raise UnsupportedError("no tensor gives the attention's length")
        return self._length

    def _declare(self, node: Node, dims: Dims, strides: list[int | tuple[Value, int]]) -> Value:
        dense = strides_of(dims, row_major(len(dims)))
        plain = all(e == 1 or s == d for e, s, d in zip(dims, strides, dense, strict=True))
        self.sources.append(Source(node, "address"))
        return self._b.add_input(dims, dtype_of(node), strides=None if plain else tuple(strides))

    def _strides(self, node: Node) -> list[int | tuple[Value, int]]:
        return [
            (self.scalar(Source(node, "stride", axis, stride.unit)), stride.unit)
            if isinstance(stride, Varying)
            else stride
            for axis, stride in enumerate(self._sizes.strides(node))
        ]

    def _subscript(self, extent: int) -> Value:
        """The indices along an axis. On an axis of varying length they are clamped to that
        length."""
        every = self._b.apply("iota", extent)
        if not is_long(extent):
            return every
        return self._b.apply("minimum", every, self._b.apply("sub", self.length(), 1))

    def _bools(self, node: Node, dims: Dims) -> Value:
        """Reads a bool tensor. The format has no 8-bit type, so each byte is taken from an i32
        word."""
        b = self._b
        strides = self._strides(node)
        offset = b.reshape(b.apply("constant", 0), (1,) * len(dims))
        for axis, (extent, stride) in enumerate(zip(dims, strides, strict=True)):
            step = b.apply("mul", *stride) if isinstance(stride, tuple) else stride
            along = b.reshape(self._subscript(extent), (extent, *[1] * (len(dims) - 1 - axis)))
            offset = b.apply("add", offset, b.apply("mul", along, step))
        last = sum(
            math.inf if isinstance(stride, tuple) else (extent - 1) * stride
            for extent, stride in zip(dims, strides, strict=True)
        )
        if 4 * MOST_WORDS <= last < math.inf:
            raise UnsupportedError("a bool tensor is too large")
        words = self._declare(node, (int(min(last, 4 * MOST_WORDS - 1)) // 4 + 1,), [1])
        word = b.apply("gather", words, 0, b.apply("quotient", offset, 4))
        # Make the word non-negative: its top byte may lie past the tensor's end, and hold anything.
        word = b.apply("add", b.apply("i64", word), 2**31)
        for bit, factor in ((b.apply("quotient", offset, 2), 2**16), (offset, 256)):
            shifted = b.apply("quotient", word, factor)
            word = b.apply("select", b.apply("remainder", bit, 2), shifted, word)
        return b.apply("i32", b.apply("remainder", word, 2))

    def tensor(self, node: Node) -> Value:
        dims = self._sizes.dims(node)
        long_axes = [axis for axis, extent in enumerate(dims) if is_long(extent)]
        if long_axes and self._length is None:
            extent = self.scalar(Source(node, "extent", long_axes[0]))
            sinks = dims[long_axes[0]] - CAPACITY
            self._length = self._b.apply("sub", extent, sinks) if sinks else extent
        if traced(node).dtype == torch.bool:
            return self._bools(node, dims)
        strides = self._strides(node)
        # An axis of stride 0 is declared with extent 1 and then repeated, so that the compiler
        # knows that its elements are equal.
        stored = tuple(n if s or is_long(n) else 1 for n, s in zip(dims, strides, strict=True))
        value = self._declare(node, stored, strides)
        for axis in reversed(range(len(dims))):
            if stored[axis] != dims[axis]:
                value = self._b.apply("repeat", value, axis, dims[axis])
        for axis in long_axes:
            value = self._b.apply("gather", value, axis, self._subscript(dims[axis]))
        return value

    def state(self, node: Node, order: Dims) -> Value:
        """Declares a cache that the launch appends to, with its axes in this order."""
        dims, strides = self._sizes.dims(node), self._strides(node)
        return self._declare(node, tuple(dims[i] for i in order), [strides[i] for i in order])
