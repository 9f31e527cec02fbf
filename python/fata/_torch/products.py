"""The rules of matrix products and attention, and of appending to a cache."""

import math
from typing import Any

from fata._dtypes import DType
from fata._graph.builder import CASTS, VIEWS, Builder, Dims, Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError
from fata._torch import rules
from fata._torch.indices import wrapped
from fata._torch.rules import Call, constant_of, operands_of, rule, source_of, unexpanded
from fata._torch.sizes import is_long
from fata._torch.views import permuted, with_extent

# Attention's partial results need one more axis than its own.
MOST_AXES = 5
# The lowest float32. As a sink it takes all the weight of a row with no keys, and none of another.
LAST_RESORT = -(2 - 2**-23) * 2.0**127


def regrouped(b: Builder, right: Value, rows: Dims) -> Value | None:
    """The right operand of a product whose batch and rows together have the extents `rows`."""
    if len(rows) >= MOST_AXES:
        return None
    batch = math.prod(right.dims[:-2])
    for count in reversed(range(len(rows))):
        if math.prod(rows[:count]) == batch:
            leading = (*rows[:count], *[1] * (len(rows) - 1 - count)) if batch > 1 else ()
            return unexpanded(b.reshape(right, leading + right.dims[-2:]), kept=2)
    return None


def unreshaped(x: Value) -> Value:
    return source_of(x) if x.op == "reshape" and source_of(x).dims[-1:] == x.dims[-1:] else x


def unwidened(x: Value) -> Value:
    """Less a cast that changes no value, as that of a cast to 16 bits would."""
    is_plain = x.op == "f32" and source_of(x).dtype.is_narrow and source_of(x).op not in CASTS
    return source_of(x) if is_plain and source_of(x).op not in VIEWS else x


def is_along_last(x: Value, op: str) -> bool:
    return x.op == op and x.arguments[-1] in (-1, len(x.dims) - 1)


def unshifted(x: Value) -> Value:
    """Less what is subtracted from a whole row, which changes no softmax."""
    difference = unwidened(x)
    shift = difference.arguments[-1] if difference.op == "sub" else None
    is_shift = isinstance(shift, Value) and shift.dims[-1:] == (1,)
    first = difference.arguments[0] if is_shift else None
    return first if isinstance(first, Value) and first.dims == x.dims else x


def match_by_hand(weights: Value) -> tuple[Value, Operand | None] | None:
    """Finds e / sum(e) or e / (sum(e) + exp(sink - m)), where e is exp(scores - m)."""
    e, denominator = operands_of(weights)
    if not isinstance(e, Value) or e.op != "exp" or not isinstance(denominator, Value):
        return None
    terms = operands_of(denominator) if denominator.op == "add" else [denominator]
    others = [
        term
        for term in terms
        if not (isinstance(term, Value) and is_along_last(term, "sum") and source_of(term) is e)
    ]
    exponent = source_of(e)
    if len(others) != len(terms) - 1 or weights.dims != e.dims:
        return None
    if not others:
        return unshifted(exponent), None
    extra = others[0]
    if not isinstance(extra, Value) or extra.op != "exp" or extra.dims[-1:] not in ((), (1,)):
        return None
    scores, sink = unshifted(exponent), source_of(extra)
    if scores is exponent:
        return scores, sink
    same_shift = sink.op == "sub" and sink.arguments[1] is exponent.arguments[1]
    return (scores, operands_of(sink)[0]) if same_shift else None


def match_softmax(weights: Value, dtype: DType) -> tuple[Value, Operand | None] | None:
    """The scores that the weights are a softmax of, and the sink that the denominator also has.
    The product is of this type."""
    if weights.op == dtype.value and source_of(weights).dims == weights.dims:
        return match_softmax(unreshaped(source_of(weights)), dtype)
    if weights.op == "div":
        return match_by_hand(weights)
    if weights.op == "slice":
        whole = source_of(weights)
        found = match_softmax(whole, dtype)
        axis, start, count = weights.arguments[1:]
        if not found or found[1] is not None or axis != len(whole.dims) - 1:
            return None
        joined = found[0]
        if not is_along_last(joined, "concat") or count != whole.dims[-1] - 1:
            return None
        scores, sink = source_of(joined, int(start == 1)), source_of(joined, int(start != 1))
        return (scores, unexpanded(sink)) if sink.dims[-1] == 1 else None
    if weights.op == "select" and is_guarded_softmax(weights):
        return source_of(source_of(weights, 2)), LAST_RESORT
    return (unshifted(source_of(weights)), None) if is_along_last(weights, "softmax") else None


def is_guarded_softmax(x: Value) -> bool:
    """As _safe_softmax, which gives 0 for a row with no keys."""
    empty, zero, weights = operands_of(x)
    if not isinstance(empty, Value) or not isinstance(weights, Value) or empty.op != "equal":
        return False
    top, lowest = operands_of(empty)
    return (
        (constant_of(zero), constant_of(lowest)) == (0, -math.inf)
        and isinstance(top, Value)
        and (top.op, weights.op) == ("max", "softmax")
        and top.arguments[0] is weights.arguments[0]
        and is_along_last(weights, "softmax")
    )


def above_last_resort(c: Call, scores: Value) -> Value:
    """A mask may be the lowest float32 too, and must not tie with that sink."""
    if scores.dtype is not DType.float32:
        return scores
    ties = c.b.apply("equal", scores, LAST_RESORT)
    return c.b.apply("select", ties, LAST_RESORT * (1 - 2**-8), scores)


def attend(c: Call, scores: Value, sink: Operand | None, values: Value) -> Value:
    """In the form that the fuser makes one reducer of. Only as that reducer does it stop at a long
    axis's true length, and give a row with no keys to the sink."""
    b = c.b
    scores = unwidened(scores)
    if sink == LAST_RESORT:
        scores = above_last_resort(c, scores)
    # The weights take the scores' type.
    scores, values = c.cast(scores, c.dtype), c.cast(values, c.dtype)
    sink = c.cast(sink, c.dtype) if isinstance(sink, Value) else sink
    if is_long(scores.dims[-1]):
        exists = b.apply("less", b.apply("iota", scores.dims[-1]), c.length())
        scores = b.apply("select", exists, scores, -math.inf)
    top = b.apply("max", scores, -1)
    e = b.apply("exp", b.apply("sub", scores, top))
    total = b.apply("sum", e, -1)
    denominator = total
    if sink is not None:
        denominator = b.apply("add", total, b.apply("exp", b.apply("sub", sink, top)))
    mean = b.apply("matmul", b.apply("div", e, denominator), values)
    c.bounded.update((top, total, mean))
    return mean


def multiply(c: Call, x: Value, y: Value) -> Value:
    """ATen flattens a product's batch. It is restored here, since a reshape would part the product
    from its epilogue."""
    if x.dims[-1] == 1:
        return c.each("mul", x, y)
    if not c.is_real:
        raise UnsupportedError("only reals are multiplied as matrices")
    found = match_softmax(unreshaped(x), c.dtype)
    if found and (values := regrouped(c.b, y, found[0].dims[:-1])):
        return attend(c, *found, values)
    # The operands' type decides the product's precision, and so whether it gets tensor cores.
    x, y = c.cast(x, c.dtype), c.cast(y, c.dtype)
    for dims in reversed(c.later_dims):
        right = regrouped(c.b, y, dims[:-1]) if dims[-1:] == c.dims[-1:] else None
        if right:
            return c.b.apply("matmul", c.b.reshape(x, dims[:-1] + x.dims[-1:]), right)
    return c.b.apply("matmul", x, unexpanded(y, kept=2))


@rule("mm", "bmm")
def matmul(c: Call, x: Value, y: Value) -> Value:
    product = multiply(c, x, y)
    return product if x.dims[-1] == 1 else c.b.reshape(product, c.dims)


@rule("mv", "dot")
def matrix_vector(c: Call, x: Value, y: Value) -> Value:
    x, y = c.cast(x, c.dtype), c.cast(y, c.dtype)
    rows = c.b.reshape(x, (math.prod(x.dims[:-1]), x.dims[-1]))
    return c.b.reshape(c.b.apply("linear", c.b.reshape(y, (1, *y.dims)), rows), c.dims)


@rule("addmm", "baddbmm")
def add_product(
    c: Call, bias: Value, x: Value, y: Value, beta: Operand = 1, alpha: Operand = 1
) -> Operand:
    product = multiply(c, x, y)
    if x.dims[-1] == 1:
        product = c.expanded(product, c.dims)
    bias = unexpanded(bias)
    if math.prod(bias.dims[:-1]) > 1:
        bias = c.b.reshape(c.expanded(bias, c.dims), product.dims)
    else:
        bias = c.b.reshape(bias, bias.dims[-1:])
    scaled = rules.mul(c, product, alpha)
    total = scaled if constant_of(beta) == 0 else rules.add(c, scaled, bias, beta)
    return c.b.reshape(c.tensor(total), c.dims)


def fused_attention(
    c: Call,
    heads: tuple[Value, Value, Value],
    bias: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: Operand | None,
) -> list[Value | None]:
    b = c.b
    q, k, v = (c.cast(x, c.dtype) for x in heads)
    if dropout_p:
        raise UnsupportedError("it has dropout")
    if len(q.dims) > 2 and k.dims[-3] != q.dims[-3]:
        k, v = (b.apply("repeat", x, len(x.dims) - 3, q.dims[-3] // x.dims[-3]) for x in (k, v))
    scaled = c.each("mul", b.apply("linear", q, k), q.dims[-1] ** -0.5 if scale is None else scale)
    scores = scaled if bias is None else c.tensor(rules.add(c, scaled, bias))
    if is_causal:
        seen = b.apply("less_equal", b.apply("iota", k.dims[-2]), c.iota(-2))
        scores = b.apply("select", seen, scores, -math.inf)
    return [attend(c, scores, None if bias is None else LAST_RESORT, v)]


@rule("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def flash_attention(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    attn_mask: Value | None = None,
    scale: Operand | None = None,
) -> Any:
    return fused_attention(c, (q, k, v), attn_mask, dropout_p, is_causal, scale)


@rule("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    attn_bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: Operand | None = None,
) -> Any:
    return fused_attention(c, (q, k, v), attn_bias, dropout_p, is_causal, scale)


def appended(c: Call, name: str, arguments: Any) -> tuple[int, Value, Value]:
    """The axis, the places and the new values of an index_copy or an index_put."""
    if name == "index_copy":
        axis, places, fresh = arguments
        c.require(places, 0, c.dims[axis])
        return axis % len(c.dims), places, fresh
    (*skipped, places), fresh, *accumulates = arguments
    if any(skipped) or any(accumulates) or places is None or len(places.dims) != 1:
        raise UnsupportedError("it does not replace whole positions along one axis")
    axis = len(skipped)
    fresh = c.expanded(fresh, with_extent(c.dims, axis, places.dims[0]))
    return axis, wrapped(c, places, c.dims[axis]), fresh


def append(b: Builder, state: Value, order: Dims, places: Value, fresh: Value) -> Value:
    """The state has PyTorch's axes in `order`, and the result has them as PyTorch does."""
    fresh = permuted(b, fresh, order)
    batch, count = fresh.dims[:2]
    rows = b.apply("iota", batch * count)
    positions = b.apply("gather", b.reshape(places, (count,)), 0, b.apply("remainder", rows, count))
    values = b.reshape(fresh, (batch * count, *fresh.dims[2:]))
    version = b.apply("append", state, b.apply("quotient", rows, count), positions, values)
    return b.apply("transpose", version, tuple(order.index(axis) for axis in range(len(order))))
