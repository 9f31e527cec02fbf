"""The tensors of a kernel graph, and Python's operators on them."""

import numbers
import operator
from collections.abc import Callable, Iterable
from typing import SupportsIndex

from fata._dtypes import DType
from fata._graph import compose
from fata._graph.builder import Builder, Dims, Value
from fata._library import InvalidError

Rule = Callable[[Builder, compose.Operand, compose.Operand], Value]
Method = Callable[["Tensor", "Tensor | float"], "Tensor"]


def as_dims(extents: Iterable[SupportsIndex]) -> Dims:
    return tuple(map(operator.index, extents))


def as_number(number: object) -> int | float:
    if isinstance(number, numbers.Integral):
        return int(number)
    if isinstance(number, numbers.Real):
        return float(number)
    raise TypeError(f"an operand is of type {type(number).__name__}, expected a number")


def as_value(builder: Builder, tensor: object) -> Value:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"an operand is of type {type(tensor).__name__}, expected a tensor of the kernel graph"
        )
    if tensor._builder is not builder:
        raise InvalidError(f"{tensor} belongs to another graph")
    return tensor._value


def as_operand(builder: Builder, operand: object) -> compose.Operand:
    return as_number(operand) if isinstance(operand, numbers.Real) else as_value(builder, operand)


def infix(rule: str | Rule) -> tuple[Method, Method]:
    """Makes the two methods of an infix operator, such as __add__ and __radd__."""

    def combine(b: Builder, left: object, right: object) -> "Tensor":
        x, y = as_operand(b, left), as_operand(b, right)
        return Tensor(b, b.apply(rule, x, y) if isinstance(rule, str) else rule(b, x, y))

    return (
        lambda self, other: combine(self._builder, self, other),
        lambda self, other: combine(self._builder, other, self),
    )


class Shaped:
    """What the tensors of kernel graphs and of block graphs have in common."""

    _value: Value

    @property
    def num_dims(self) -> int:
        return len(self._value.dims)

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    def dim(self, i: int) -> int:
        """The extent of a dimension. A negative one counts from the end."""
        if not -self.num_dims <= i < self.num_dims:
            raise IndexError(f"{self} has no dimension {i}")
        return self._value.dims[i]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype.name}{list(self._value.dims)}>"


class Tensor(Shaped):
    """A value in a kernel graph. It has a shape and a type, but no elements."""

    # This makes a NumPy scalar on the left of an operator defer to this class.
    __array_ufunc__ = None

    def __init__(self, builder: Builder, value: Value) -> None:
        self._builder = builder
        self._value = value

    __add__, __radd__ = infix("add")
    __sub__, __rsub__ = infix("sub")
    __mul__, __rmul__ = infix("mul")
    __truediv__, __rtruediv__ = infix("div")
    __floordiv__, __rfloordiv__ = infix(compose.floor_divide)
    __mod__, __rmod__ = infix(compose.modulo)
    __pow__, __rpow__ = infix(compose.power)
    __matmul__, __rmatmul__ = infix("matmul")
    __lt__, __gt__ = infix("less")
    __le__, __ge__ = infix("less_equal")

    def __neg__(self) -> "Tensor":
        return Tensor(self._builder, self._builder.apply("neg", self._value))

    def __pos__(self) -> "Tensor":
        return self

    def __abs__(self) -> "Tensor":
        return Tensor(self._builder, compose.absolute(self._builder, self._value))

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no elements yet, so it is neither true nor false; use select")
