"""Records the layers of a PersistentKernel as one decode step, in graph operators.

The arguments have been checked by then. The formulas are those of src/model, so that the fuser
gives a PersistentKernel the same stages as a model from a checkpoint."""

import math
from typing import Any

from fata._dtypes import DType
from fata._graph.builder import Builder, Dims, Expression, Value, ops, printable
from fata._mirage.persistent.activations import (
    Activation,
    PartialArgmax,
    Plain,
    Product,
    Products,
    interleaved,
)
from fata._mirage.persistent.tensors import Buffer

EPSILON = 1e-6
# The inputs that the loop fills in for each step, with one integer for each row.
STEP_FIELDS = ("token", "position", "request")

Pair = tuple[Buffer, Buffer]


class Step:
    def __init__(self, rows: int, adds_residuals: bool) -> None:
        self.rows = rows
        # Only one rank adds residuals, or an allreduce would count them once for each rank.
        self._adds_residuals = adds_residuals
        self._b = Builder(verbatim=True)
        self._token, self._position, self._request = (
            self._b.add_input((rows,), DType.int32, name=name, role="step") for name in STEP_FIELDS
        )
        self.inputs: list[Any] = []  # The caller's tensor behind each further input.
        self.vocabulary: int | None = None
        self.lengths: list[int] = []  # The positions of each cache and RoPE table.
        self.next_tokens: Value | None = None  # The result of the latest argmax.
        self._outputs: dict[Buffer, Activation] = {}
        self._logits: dict[Value, Buffer] = {}  # The operand of each argmax.
        self._attention_count = 0

    def _declare(self, tensor: Buffer, role: str) -> Value:
        value = self._b.add_input(tensor.dims, tensor.dtype, name=tensor.name, role=role)
        self.inputs.append(tensor._memory)
        return value

    def read(self, tensor: Buffer) -> Value:
        if tensor._written:
            return tensor._written.whole(self._b)
        if tensor._parts:
            values = [self.read(part) for part in tensor._parts]
            return self._b.let(tensor.name, interleaved(values, tensor._groups, tensor.dims))
        if not tensor._declared:
            tensor._declared = self._declare(tensor, "weight")
        return tensor._declared

    def rows_of(self, tensor: Buffer) -> Value:
        """Reads an activation. In the offline mode it may have rows that no request uses."""
        value = self.read(tensor)
        is_whole = value.dims[0] == self.rows
        return value if is_whole else self._b.let(tensor.name, ops.slice(value, 0, 0, self.rows))

    def _activation(self, tensor: Buffer) -> Activation:
        return tensor._written or Plain(tensor.name, tensor.dims[1], self.rows_of(tensor))

    def _keep(self, output: Buffer, activation: Activation) -> None:
        output._written = activation
        if output._memory is not None:
            self._outputs[output] = activation

    def _cast(self, output: Buffer, scope: str, expression: Expression) -> Value:
        """Later layers read the cast value too. If they read the uncast one, storing an attached
        output would take a kernel of its own."""
        dtype = DType.int32 if output.dtype.is_integer else output.dtype  # Integers are indices.
        return self._b.let(scope, ops[dtype.value](expression))

    def write(self, output: Buffer, scope: str, expression: Expression) -> None:
        self._keep(output, Plain(scope, output.dims[1], self._cast(output, scope, expression)))

    def embed(self, weight: Buffer, output: Buffer) -> None:
        self.vocabulary = min(weight.dims[0], self.vocabulary or weight.dims[0])
        self.write(output, "embed", ops.gather(self.read(weight), 0, self._token))

    def normed(self, x: Value, gain: Buffer) -> Value:
        return self._b.let(gain.name, ops.mul(ops.rms_norm(x, EPSILON), self.read(gain)))

    def _product(self, x: Value, weight: Buffer, output: Buffer) -> Activation:
        if weight._parts:
            parts = [self._product(x, part, output) for part in weight._parts]
            return Products(weight.name, weight.dims[0], parts, weight._groups)
        # Only a product that the caller sees is cast, since a cast may round.
        cast = None if output._memory is None else output.dtype.value
        return Product(weight.name, weight.dims[0], x, self.read(weight), cast)

    def linear(self, x: Value, weight: Buffer, output: Buffer) -> None:
        self._keep(output, self._product(x, weight, output))

    def linear_with_residual(
        self, x: Value, weight: Buffer, residual: Buffer, output: Buffer
    ) -> None:
        product = self._product(x, weight, output).whole(self._b)
        total = ops.add(self.rows_of(residual), product) if self._adds_residuals else product
        self.write(output, weight.name, total)

    def allreduce(self, x: Buffer, output: Buffer) -> None:
        # Two allreduces of one value stay two, since the other ranks' operands may differ.
        total = self._b.let_apart("allreduce", ops.allreduce(self.rows_of(x)))
        self.write(output, "allreduce", total)

    def gated(self, gate_up: Buffer, groups: int = 1) -> Value:
        gate, up = self._activation(gate_up).split(self._b, [gate_up.dims[1] // 2] * 2, groups)
        return self._b.let(gate_up.name, ops.mul(ops.silu(gate), up))

    def _rotated(self, scope: str, x: Value, row_dims: Dims, tables: Pair) -> Value:
        """Rotate-half RoPE. `row_dims` shapes the tables' rows to broadcast over the heads."""
        let, width = self._b.let, row_dims[-1]
        cos_rows, sin_rows = (ops.gather(self.read(table), 0, self._position) for table in tables)
        signs = ops.select(ops.less(ops.iota(width), width // 2), -1.0, 1.0)
        cos, sin = let("rope", cos_rows), let("rope", ops.mul(sin_rows, signs))
        partner = let("rope", ops.remainder(ops.add(ops.iota(width), width // 2), width))
        kept = ops.mul(x, ops.reshape(cos, row_dims))
        swapped = ops.mul(ops.gather(x, -1, partner), ops.reshape(sin, row_dims))
        return let(scope, ops.add(kept, swapped))

    def _cached(self, scope: str, cache: Buffer, fresh: Value) -> Value:
        """Appends this step's keys or values, and returns the cache of each row's request."""
        cache._is_cache = True
        appended = ops.append(self._declare(cache, "state"), self._request, self._position, fresh)
        return self._b.let(scope, ops.gather(appended, 0, self._request))

    def attention(
        self, qkv: Buffer, caches: Pair, norms: Pair | None, tables: Pair | None, output: Buffer
    ) -> None:
        scope, let, rows = f"attention.{self._attention_count}", self._b.let, self.rows
        self._attention_count += 1
        _, positions, kv_heads, head_dim = caches[0].dims
        self.lengths += [positions, *(table.dims[0] for table in tables or ())]
        q_width, kv_width = output.dims[1], kv_heads * head_dim
        q, k, v = self._activation(qkv).split(self._b, [q_width, kv_width, kv_width], kv_heads)
        q = let(scope, ops.reshape(q, (rows, kv_heads, q_width // kv_width, head_dim)))
        k, v = (let(scope, ops.reshape(x, (rows, kv_heads, head_dim))) for x in (k, v))
        if norms:
            q, k = self.normed(q, norms[0]), self.normed(k, norms[1])
        if tables:
            q = self._rotated(scope, q, (rows, 1, 1, head_dim), tables)
            k = self._rotated(scope, k, (rows, 1, head_dim), tables)
        keys = ops.transpose(self._cached(scope, caches[0], k), (0, 2, 3, 1))
        values = ops.transpose(self._cached(scope, caches[1], v), (0, 2, 1, 3))
        scores = ops.mul(ops.matmul(q, keys), head_dim**-0.5)
        # The fuser turns this mask into the loop's bound only if it comes last before the softmax.
        seen = ops.less_equal(ops.iota(positions), ops.reshape(self._position, (rows, 1, 1, 1)))
        mixed = let(scope, ops.matmul(ops.softmax(ops.select(seen, scores, -math.inf), -1), values))
        self.write(output, scope, ops.reshape(mixed, (rows, q_width)))

    def best(self, logits: Buffer) -> Value:
        """The argmax of each row. Logits past the embedding table are padding, and are left out."""
        activation, width = self._activation(logits), logits.dims[1]
        if self.vocabulary and self.vocabulary < width:
            scores, _ = activation.split(self._b, [self.vocabulary, width - self.vocabulary])
        else:
            scores = activation.whole(self._b)
        dtype = logits.dtype
        if logits._memory is None:
            scores, dtype = self._b.let(activation.scope, ops.f32(scores)), DType.float32
        self._logits[scores] = Buffer(self, logits.name, scores.dims, dtype)
        return self._b.let("argmax", ops.argmax(scores, -1))

    def choose(self, best: Value, output: Buffer) -> None:
        self.next_tokens = best
        self._keep(output, Plain("argmax", 1, best))

    def partial_argmax(self, logits: Buffer, values: Buffer, indices: Buffer) -> None:
        scope, best, splits = "argmax.chunks", self.best(logits), values.dims[1]
        size = -(-logits.dims[1] // splits)
        # Indices past the end are clamped, so a short last split repeats an element.
        columns = ops.reshape(ops.iota(splits * size), (splits, size))
        cut = self._b.let(scope, ops.gather(self.rows_of(logits), 1, columns))
        for output, reducer in (values, ops.max), (indices, ops.argmax):
            value = self._cast(output, scope, ops.reshape(reducer(cut, -1), (self.rows, splits)))
            self._keep(output, PartialArgmax(scope, splits, value, best))

    def finish(self) -> tuple[str, list[Buffer]]:
        """Returns the program's text, and its outputs after `next`. The caller must allocate those
        that are not attached. More layers may be added afterwards."""
        outputs = []
        for tensor, activation in self._outputs.items():
            value = activation.whole(self._b)
            if tensor.dtype is DType.int64:
                value = self._b.let("argmax.int64", ops.i64(value))
            outputs.append((tensor, value))
        # The logits are always an output. Otherwise the verifier would have to evaluate the whole
        # head to check the argmax.
        shown = {value for _, value in outputs}
        outputs += [(tensor, value) for value, tensor in self._logits.items() if value not in shown]
        self._b.outputs.clear()
        self._b.add_output(self.next_tokens or self._token, name="next")
        taken = {*STEP_FIELDS, "next"}
        for tensor, value in outputs:
            name = printable(tensor.name)
            while name in taken:
                name += "'"
            taken.add(name)
            self._b.add_output(value, name=name)
        return self._b.text(), [tensor for tensor, _ in outputs]
