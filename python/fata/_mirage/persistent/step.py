"""The layers of a PersistentKernel as graph operators, on arguments that have been checked.

The formulas are those of src/model, so that the fuser gives both the same stages."""

import math

from fata._dtypes import DType
from fata._mirage.persistent.tensors import Buffer
from fata._mirage.persistent.text import Text
from fata._mirage.persistent.values import (
    Activation,
    Plain,
    Product,
    Products,
    Ranking,
    interleaved,
)
from fata._text import spell_dtype

EPSILON = 1e-6

Pair = tuple[Buffer, Buffer]


class Step:
    def __init__(self, rows: int, adds_residuals: bool) -> None:
        self.rows = rows
        self._adds_residuals = adds_residuals  # Only one rank may, before an allreduce.
        self.text = Text(rows)
        self.vocabulary: int | None = None
        self.lengths: list[int] = []  # Of the caches and the RoPE tables.
        self.next_tokens: str | None = None  # From the latest argmax.
        self._outputs: dict[Buffer, Activation] = {}
        self._ranked: dict[str, Buffer] = {}  # By the value of what an argmax reads.
        self._attention_count = 0

    def read(self, tensor: Buffer) -> str:
        if tensor._written:
            return tensor._written.whole(self.text)
        if tensor._parts:
            values = [self.read(part) for part in tensor._parts]
            sizes = [math.prod(part.dims) for part in tensor._parts]
            return self.text.let(
                tensor.name, interleaved(values, sizes, tensor._groups, tensor.dims)
            )
        if not tensor._declared:
            tensor._declared = self.text.declare(
                "weight", tensor.name, tensor.dtype, tensor._memory
            )
        return tensor._declared

    def _activation(self, tensor: Buffer) -> Activation:
        return tensor._written or Plain(tensor.name, tensor.dims[1], self.read(tensor))

    def _keep(self, output: Buffer, activation: Activation) -> None:
        output._written = activation
        if output._memory is not None:
            self._outputs[output] = activation

    def _cast(self, output: Buffer, scope: str, expression: str) -> str:
        """Readers take the cast too, or a stored copy would need a kernel of its own."""
        return self.text.let(scope, f"{spell_dtype(output.dtype)}({expression})")

    def write(self, output: Buffer, scope: str, expression: str) -> None:
        self._keep(output, Plain(scope, output.dims[1], self._cast(output, scope, expression)))

    def embed(self, weight: Buffer, output: Buffer) -> None:
        self.vocabulary = min(weight.dims[0], self.vocabulary or weight.dims[0])
        self.write(output, "embed", f"gather({self.read(weight)}, 0, token)")

    def normed(self, x: str, gain: Buffer) -> str:
        return self.text.let(gain.name, f"rms_norm({x}, {EPSILON}) * {self.read(gain)}")

    def _product(self, x: str, weight: Buffer, output: Buffer) -> Activation:
        if weight._parts:
            parts = [self._product(x, part, output) for part in weight._parts]
            return Products(weight.name, weight.dims[0], parts, weight._groups)
        # Only a product that the caller sees is cast, since a cast may round.
        cast = "" if output._memory is None else output.dtype.value
        return Product(weight.name, weight.dims[0], x, self.read(weight), cast)

    def linear(self, x: str, weight: Buffer, output: Buffer) -> None:
        self._keep(output, self._product(x, weight, output))

    def linear_with_residual(
        self, x: str, weight: Buffer, residual: Buffer, output: Buffer
    ) -> None:
        product = self._product(x, weight, output).whole(self.text)
        total = f"{self.read(residual)} + {product}" if self._adds_residuals else product
        self.write(output, weight.name, total)

    def gated(self, gate_up: Buffer) -> str:
        gate, up = self._activation(gate_up).split(self.text, [gate_up.dims[1] // 2] * 2)
        return self.text.let(gate_up.name, f"silu({gate}) * {up}")

    def _rotated(self, scope: str, x: str, spread: list[int], tables: Pair) -> str:
        """`spread` is a row of the tables, shaped to broadcast over the heads of `x`."""
        let, width = self.text.let, spread[-1]
        cos, sin = (f"gather({self.read(table)}, 0, position)" for table in tables)
        cos = let("rope", cos)
        sin = let("rope", f"{sin} * select(iota({width}) < {width // 2}, -1.0, 1.0)")
        partner = let("rope", f"remainder(iota({width}) + {width // 2}, {width})")
        kept = f"{x} * reshape({cos}, {spread})"
        return let(scope, f"{kept} + gather({x}, -1, {partner}) * reshape({sin}, {spread})")

    def _cached(self, scope: str, cache: Buffer, fresh: str) -> str:
        cache._is_cache = True
        state = self.text.declare("state", cache.name, cache.dtype, cache._memory)
        appended = f"append({state}, request, position, {fresh})"
        return self.text.let(scope, f"gather({appended}, 0, request)")

    def attention(
        self, qkv: Buffer, caches: Pair, norms: Pair | None, tables: Pair | None, output: Buffer
    ) -> None:
        scope, let, rows = f"attention.{self._attention_count}", self.text.let, self.rows
        self._attention_count += 1
        _, positions, kv_heads, head_dim = caches[0].dims
        self.lengths += [positions, *(table.dims[0] for table in tables or ())]
        q_width, kv_width = output.dims[1], kv_heads * head_dim
        q, k, v = self._activation(qkv).split(self.text, [q_width, kv_width, kv_width], kv_heads)
        q = let(scope, f"reshape({q}, {[rows, kv_heads, q_width // kv_width, head_dim]})")
        k, v = (let(scope, f"reshape({x}, {[rows, kv_heads, head_dim]})") for x in (k, v))
        if norms:
            q, k = self.normed(q, norms[0]), self.normed(k, norms[1])
        if tables:
            q = self._rotated(scope, q, [rows, 1, 1, head_dim], tables)
            k = self._rotated(scope, k, [rows, 1, head_dim], tables)
        keys = f"transpose({self._cached(scope, caches[0], k)}, [0, 2, 3, 1])"
        values = f"transpose({self._cached(scope, caches[1], v)}, [0, 2, 1, 3])"
        scores = f"matmul({q}, {keys}) * {head_dim**-0.5}"
        # The fuser turns this mask into the loop's bound only if it comes last before the softmax.
        seen = f"iota({positions}) <= reshape(position, [{rows}, 1, 1, 1])"
        mixed = let(scope, f"matmul(softmax(select({seen}, {scores}, -inf), -1), {values})")
        self.write(output, scope, f"reshape({mixed}, {list(output.dims)})")

    def best(self, logits: Buffer) -> str:
        """A head's padding has no embedding, so it never wins."""
        activation, width = self._activation(logits), logits.dims[1]
        if self.vocabulary and self.vocabulary < width:
            scores, _ = activation.split(self.text, [self.vocabulary, width - self.vocabulary])
            width = self.vocabulary
        else:
            scores = activation.whole(self.text)
        dtype = logits.dtype
        if logits._memory is None:
            scores, dtype = self.text.let(activation.scope, f"f32({scores})"), DType.float32
        self._ranked[scores] = Buffer(self, logits.name, (self.rows, width), dtype)
        return self.text.let("argmax", f"argmax({scores}, -1)")

    def choose(self, best: str, output: Buffer) -> None:
        self.next_tokens = best
        self._keep(output, Plain("argmax", 1, best))

    def rank_chunks(self, logits: Buffer, values: Buffer, indices: Buffer) -> None:
        best, chunks = self.best(logits), values.dims[1]
        size = -(-logits.dims[1] // chunks)
        # Indices past the end are clamped, so a short last chunk repeats an element.
        columns = f"reshape(iota({chunks * size}), [{chunks}, {size}])"
        cut = self.text.let("argmax.chunks", f"gather({self.read(logits)}, 1, {columns})")
        for output, reducer in (values, "max"), (indices, "argmax"):
            expression = f"reshape({reducer}({cut}, -1), {list(output.dims)})"
            value = self._cast(output, "argmax.chunks", expression)
            self._keep(output, Ranking("argmax.chunks", chunks, value, best))

    def finish(self) -> tuple[str, list[Buffer]]:
        """The program, and its outputs after `next`. Those with no memory need some."""
        outputs = []
        for tensor, activation in self._outputs.items():
            value = activation.whole(self.text)
            if tensor.dtype is DType.int64:
                value = self.text.let("argmax.int64", f"i64({value})")
            outputs.append((tensor, value))
        # Unless the logits are stored, the verifier needs the whole head to check an argmax.
        shown = {value for _, value in outputs}
        outputs += [(tensor, value) for value, tensor in self._ranked.items() if value not in shown]
        named = [(tensor.name, value) for tensor, value in outputs]
        return self.text.finish(self.next_tokens or "token", named), [t for t, _ in outputs]
