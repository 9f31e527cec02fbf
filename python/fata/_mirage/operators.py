"""The operators of a kernel graph. docs/superoptimizer.md gives their meaning."""

import operator
from collections.abc import Sequence

from fata._dtypes import DType, checked_dtype
from fata._graph import compose
from fata._graph.builder import Argument, Builder, Value
from fata._mirage.tensor import Tensor, as_dims, as_number, as_operand, as_value

Operand = Tensor | float


class Operators:
    """Each method records one operator, and returns its result."""

    _builder: Builder

    def _value(self, tensor: Tensor) -> Value:
        return as_value(self._builder, tensor)

    def _apply(self, op: str, *arguments: Argument) -> Tensor:
        return Tensor(self._builder, self._builder.apply(op, *arguments))

    def _elementwise(self, op: str, *operands: Operand) -> Tensor:
        return self._apply(op, *(as_operand(self._builder, operand) for operand in operands))

    def _along(self, op: str, A: Tensor, *integers: int) -> Tensor:
        return self._apply(op, self._value(A), *as_dims(integers))

    def add(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("add", A, B)

    def sub(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("sub", A, B)

    def mul(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("mul", A, B)

    def div(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("div", A, B)

    def minimum(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("minimum", A, B)

    def maximum(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("maximum", A, B)

    def less(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("less", A, B)

    def less_equal(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("less_equal", A, B)

    def equal(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("equal", A, B)

    def quotient(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("quotient", A, B)

    def remainder(self, A: Operand, B: Operand) -> Tensor:
        return self._elementwise("remainder", A, B)

    def pow(self, A: Operand, B: Operand) -> Tensor:
        b = self._builder
        return Tensor(b, compose.power(b, as_operand(b, A), as_operand(b, B)))

    def neg(self, A: Tensor) -> Tensor:
        return self._elementwise("neg", A)

    def abs(self, A: Tensor) -> Tensor:
        return Tensor(self._builder, compose.absolute(self._builder, self._value(A)))

    def erf(self, A: Tensor) -> Tensor:
        return self._elementwise("erf", A)

    def sqrt(self, A: Tensor) -> Tensor:
        return self._elementwise("sqrt", A)

    def rsqrt(self, A: Tensor) -> Tensor:
        return self._elementwise("rsqrt", A)

    def exp(self, A: Tensor) -> Tensor:
        return self._elementwise("exp", A)

    def log(self, A: Tensor) -> Tensor:
        return self._elementwise("log", A)

    def tanh(self, A: Tensor) -> Tensor:
        return self._elementwise("tanh", A)

    def sin(self, A: Tensor) -> Tensor:
        return self._elementwise("sin", A)

    def cos(self, A: Tensor) -> Tensor:
        return self._elementwise("cos", A)

    def relu(self, A: Tensor) -> Tensor:
        return self._elementwise("relu", A)

    def sigmoid(self, A: Tensor) -> Tensor:
        return self._elementwise("sigmoid", A)

    def silu(self, A: Tensor) -> Tensor:
        return self._elementwise("silu", A)

    def gelu(self, A: Tensor) -> Tensor:
        return self._elementwise("gelu", A)

    def gelu_tanh(self, A: Tensor) -> Tensor:
        return self._elementwise("gelu_tanh", A)

    def square(self, A: Tensor) -> Tensor:
        return self.mul(A, A)

    def clamp(self, A: Tensor, min_val: Operand, max_val: Operand) -> Tensor:
        return self._elementwise("clamp", A, min_val, max_val)

    def select(self, condition: Tensor, A: Operand, B: Operand) -> Tensor:
        """A where the condition is not 0, and else B."""
        return self._elementwise("select", condition, A, B)

    def cast(self, A: Tensor, dtype: DType) -> Tensor:
        return self._apply(checked_dtype(dtype).value, self._value(A))

    def constant(self, number: float) -> Tensor:
        """A float32 or int32 tensor with no dimensions."""
        return self._apply("constant", as_number(number))

    def iota(self, count: int) -> Tensor:
        return self._apply("iota", operator.index(count))

    def matmul(self, A: Tensor, B: Tensor) -> Tensor:
        """[..., M, K] by [..., K, N]."""
        return self._apply("matmul", self._value(A), self._value(B))

    def linear(self, A: Tensor, weight: Tensor) -> Tensor:
        """[..., M, K] by [..., N, K]."""
        return self._apply("linear", self._value(A), self._value(weight))

    def sum(self, A: Tensor, dim: int) -> Tensor:
        return self._along("sum", A, dim)

    def mean(self, A: Tensor, dim: int) -> Tensor:
        return self._along("mean", A, dim)

    def max(self, A: Tensor, dim: int) -> Tensor:
        return self._along("max", A, dim)

    def argmax(self, A: Tensor, dim: int) -> Tensor:
        return self._along("argmax", A, dim)

    def softmax(self, A: Tensor, dim: int) -> Tensor:
        return self._along("softmax", A, dim)

    def reduction(self, A: Tensor, dim: int) -> Tensor:
        """The sum. As after every reducer, the dimension stays, with extent 1."""
        return self.sum(A, dim)

    def rms_norm(
        self,
        A: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        dims = [normalized_shape] if isinstance(normalized_shape, int) else normalized_shape
        value = compose.rms_norm(self._builder, self._value(A), as_dims(dims), as_number(eps))
        normed = Tensor(self._builder, value)
        return normed if weight is None else normed * weight

    def reshape(self, A: Tensor, dims: Sequence[int]) -> Tensor:
        return Tensor(self._builder, self._builder.reshape(self._value(A), as_dims(dims)))

    def transpose(self, A: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """A's dimensions in their new order, or else the last two swapped."""
        if order is None:
            return self._apply("transpose", self._value(A))
        return self._apply("transpose", self._value(A), as_dims(order))

    def slice(self, A: Tensor, dim: int, start: int, count: int) -> Tensor:
        return self._along("slice", A, dim, start, count)

    def repeat(self, A: Tensor, dim: int, times: int) -> Tensor:
        """As torch.repeat_interleave."""
        return self._along("repeat", A, dim, times)

    def concat(self, A: Tensor, B: Tensor, dim: int) -> Tensor:
        return self._apply("concat", self._value(A), self._value(B), operator.index(dim))

    def gather(self, A: Tensor, dim: int, indices: Tensor) -> Tensor:
        """Replaces the dimension by those of the indices, which are clamped into range."""
        return self._apply("gather", self._value(A), operator.index(dim), self._value(indices))
