"""The rules of attention, forward and backward.

The compiler's canonical form finds a plain softmax in any spelling. What is matched here is what it
lacks: a sink, a row with no keys, and keys whose number varies."""

import math
from typing import Any

from fata._dtypes import DType
from fata._graph.builder import CASTS, VIEWS, Dims, Value
from fata._graph.compose import Operand
from fata._library import UnsupportedError
from fata._torch import rules, views
from fata._torch.rules import Call, constant_of, operands_of, rule, source_of, unexpanded
from fata._torch.sizes import is_long

# The lowest float32. As a sink it takes all the weight of a row with no keys, and none of another.
LAST_RESORT = -(2 - 2**-23) * 2.0**127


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


def weighted_mean(c: Call, weights: Value, values: Value) -> Value | None:
    """The product, if the weights are a softmax. ATen has flattened its batch."""
    found = match_softmax(unreshaped(weights), c.dtype)
    if not found:
        return None
    scores, sink = found
    if scores.dims[-2:] == weights.dims[-2:]:
        return attend(c, scores, sink, c.b.reshape(values, scores.dims[:-2] + values.dims[-2:]))
    if isinstance(sink, Value):
        sink = c.b.reshape(c.expanded(sink, (*scores.dims[:-1], 1)), (*weights.dims[:-1], 1))
    return attend(c, c.b.reshape(unwidened(scores), weights.dims), sink, values)


def for_each_head(c: Call, x: Value, q: Value) -> Value:
    """Keys or values, repeated for the heads that share them."""
    shares = len(q.dims) > 2 and x.dims[-3] != q.dims[-3]
    return c.b.apply("repeat", x, len(x.dims) - 3, q.dims[-3] // x.dims[-3]) if shares else x


def scale_of(q: Value, scale: Operand | None) -> Operand:
    return q.dims[-1] ** -0.5 if scale is None else scale


def scores_of(
    c: Call, q: Value, k: Value, bias: Value | None, is_causal: bool, scale: Operand | None
) -> Value:
    b = c.b
    scaled = c.each("mul", b.apply("linear", q, for_each_head(c, k, q)), scale_of(q, scale))
    scores = scaled if bias is None else c.tensor(rules.add(c, scaled, bias))
    if not is_causal:
        return scores
    rows = b.reshape(b.apply("iota", q.dims[-2]), (q.dims[-2], 1))
    seen = b.apply("less_equal", b.apply("iota", k.dims[-2]), rows)
    return b.apply("select", seen, scores, -math.inf)


def log_sum_exp(c: Call, scores: Value, dims: Dims) -> Value | None:
    """As PyTorch's kernels keep it: 0 for a row with no keys, and padded with infinity."""
    b, rows = c.b, scores.dims[:-1]
    if is_long(scores.dims[-1]) or dims[: len(rows) - 1] != rows[:-1] or 0 in dims:
        return None
    top = b.apply("max", scores, -1)
    total = b.apply("sum", b.apply("exp", b.apply("sub", scores, top)), -1)
    top = b.apply("f32", top)
    value = b.apply("add", top, b.apply("log", b.apply("f32", total)))
    value = b.reshape(b.apply("select", b.apply("equal", top, -math.inf), 0.0, value), rows)
    if padding := dims[len(rows) - 1] - rows[-1]:
        filling = c.expanded(c.tensor(math.inf), (*rows[:-1], padding))
        value = b.apply("concat", value, filling, len(rows) - 1)
    return b.reshape(value, dims)


def fused_attention(
    c: Call,
    heads: tuple[Value, Value, Value],
    bias: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: Operand | None,
) -> list[Value | None]:
    q, k, v = (c.cast(x, c.dtype) for x in heads)
    if dropout_p:
        raise UnsupportedError("it has dropout")
    scores = scores_of(c, q, k, bias, is_causal, scale)
    mean = attend(c, scores, None if bias is None else LAST_RESORT, for_each_head(c, v, q))
    return [mean, log_sum_exp(c, scores, c.used[1]) if 1 in c.used else None]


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


def gradients(
    c: Call,
    given: tuple[Value, ...],
    bias: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: Operand | None,
) -> list[Value | None]:
    """Of the queries, keys, values and scores, from the output's gradient, the first three, the
    output and its log-sum-exp. The weights are computed again."""
    b = c.b
    if dropout_p:
        raise UnsupportedError("it has dropout")
    grad, q, k, v, out = (c.cast(x, c.dtype) for x in given[:5])
    rows = q.dims[:-1]
    padded = b.reshape(given[5], (*rows[:-1], math.prod(given[5].dims[len(rows) - 1 :]), 1))
    shift = views.sliced(b, padded, -2, 0, rows[-1])
    weights = b.apply("exp", b.apply("sub", scores_of(c, q, k, bias, is_causal, scale), shift))
    mean = b.apply("sum", b.apply("mul", b.apply("f32", grad), b.apply("f32", out)), -1)
    excess = b.apply("sub", b.apply("linear", grad, for_each_head(c, v, q)), mean)
    of_scores = c.cast(b.apply("mul", weights, excess), c.dtype)

    def over_queries(x: Value, y: Value) -> Value:
        """Sums over the rows of all heads that share keys."""
        count = math.prod(rows) // math.prod(k.dims[:-2])
        x, y = (b.reshape(z, (*k.dims[:-2], count, z.dims[-1])) for z in (x, y))
        return b.apply("matmul", b.apply("transpose", x), y)

    return [
        c.each("mul", b.apply("matmul", of_scores, for_each_head(c, k, q)), scale_of(q, scale)),
        c.each("mul", over_queries(of_scores, q), scale_of(q, scale)),
        over_queries(c.cast(weights, c.dtype), grad),
        of_scores,
    ]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def cpu_backward(
    c: Call, *given: Any, attn_mask: Value | None = None, scale: Operand | None = None
) -> Any:
    return gradients(c, given[:6], attn_mask, given[6], given[7], scale)[:3]


@rule("_scaled_dot_product_flash_attention_backward")
def flash_backward(c: Call, *given: Any, scale: Operand | None = None) -> Any:
    return gradients(c, given[:6], None, given[10], given[11], scale)[:3]


@rule("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(c: Call, *given: Any, scale: Operand | None = None) -> Any:
    return gradients(c, given[:6], given[8], given[13], given[14], scale)[:3]


@rule("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(c: Call, *given: Any, scale: Operand | None = None) -> Any:
    is_causal = given[11] if len(given) > 11 else False
    return gradients(c, (*given[:4], *given[5:7]), given[4], given[9], is_causal, scale)
