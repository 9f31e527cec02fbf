"""Restates a traced attention over the past in the form that reads a paged cache.

The trace has a score for every position, and a mask that the model computed. Here the causal bound
and a sliding window become the selects that bound the loop, and heads that repeat one set of keys
become a group."""

import math
from typing import Any

from fata._export.terms import Operand, Term, Terms, wide
from fata._export.trace import refusal

# A score that a mask lowers by more than this has no weight in float32.
HIDDEN = -1e4
# The factors of the key's position and of the row's, and a number.
Affine = tuple[int, int, int]


def unviewed(x: Any) -> Any:
    """Less what changes neither a value nor its place along the positions."""
    while isinstance(x, Term) and (
        x.op == "constant"
        or (x.op == "reshape" and wide(x.dims) == wide(x.source.dims))
        or (x.op == "repeat" and x.source.dims[x.args[1]] == 1)
    ):
        x = x.source
    return x


def affine(x: Any, positions: int) -> Affine | None:
    x = unviewed(x)
    if not isinstance(x, Term):
        return (0, 0, x) if isinstance(x, int) else None
    if x.op == "position" or (x.op == "iota" and x.dims == (positions,)):
        return int(x.op == "iota"), int(x.op == "position"), 0
    return (
        combined(x.args, -1 if x.op == "sub" else 1, positions) if x.op in ("add", "sub") else None
    )


def combined(pair: tuple[Any, ...], sign: int, positions: int) -> Affine | None:
    a, b = (affine(each, positions) for each in pair)
    return a and b and (a[0] + sign * b[0], a[1] + sign * b[1], a[2] + sign * b[2])


def bounds(x: Any, holds: bool, positions: int) -> list[Affine] | None:
    """Forms that are all at least 0 just where the condition has this truth, or None."""
    x = unviewed(x)
    if not isinstance(x, Term):
        return [] if bool(x) == holds else None
    rest = [unviewed(each) for each in x.args[1:]]
    numbers = not any(isinstance(each, Term) for each in rest)
    if x.op == "select" and numbers and bool(rest[0]) != bool(rest[1]):
        return bounds(x.source, holds == bool(rest[0]), positions)
    if x.op == "equal" and rest == [0]:
        return bounds(x.source, not holds, positions)
    if x.op == ("minimum" if holds else "maximum"):
        a, b = (bounds(each, holds, positions) for each in x.args)
        return None if a is None or b is None else a + b
    if x.op in ("less", "less_equal"):
        gap = combined(x.args[::-1] if holds else x.args, -1, positions)
        return gap and [(gap[0], gap[1], gap[2] - ((x.op == "less") == holds))]
    return None


def is_hidden(x: Any) -> bool:
    x = unviewed(x)
    return not isinstance(x, Term) and x <= HIDDEN


def split_mask(scores: Term) -> tuple[Any, Any, Any] | None:
    """If the last operator is a mask: its operand, its condition, and the truth that shows."""
    if scores.op == "maximum" and is_hidden(scores.args[1]):
        return scores.source, 1, True
    mask = unviewed(scores.args[1]) if scores.op == "add" else scores
    if not isinstance(mask, Term) or mask.op != "select":
        return None
    for holds, shown, hidden in (True, *mask.args[1:]), (False, *mask.args[:0:-1]):
        if is_hidden(hidden) and (mask is scores or unviewed(shown) == 0):
            return shown if mask is scores else scores.source, mask.source, holds
    return None


def unmasked(scores: Term, positions: int) -> tuple[Term, int]:
    """The scores less their causal and sliding masks, and how many positions a row sees."""
    window = positions
    while split := split_mask(scores := unviewed(scores)):
        inner, condition, holds = split
        found = bounds(condition, holds, positions)
        if found is None and not getattr(condition, "by_row", False):
            raise refusal(scores.scope, "attention: its mask does not follow the cache's position")
        if found is None or any(each != (-1, 1, 0) and each[:2] != (1, -1) for each in found):
            break
        scores, window = inner, min([window, *(each[2] + 1 for each in found if each[0] == 1)])
    return scores, window


def unrepeated(x: Term) -> Term:
    """Less the views of x [heads, ...] that repeat each head's matrix."""
    while x.op in ("reshape", "repeat") and x.dims[-2:] == x.source.dims[-2:]:
        if x.op == "repeat" and math.prod(x.source.dims[x.args[1] + 1 : -2]) > 1:
            break
        x = x.source
    return x


def past_of(x: Term) -> Term:
    """The past that x [..., positions, size] is a view of."""
    x = unrepeated(x)
    if x.op != "past":
        raise refusal(x.scope, f"{x.op}: it changes all cached positions before attention")
    return x


class Attention:
    def __init__(self, terms: Terms, scores: Term, values: Term) -> None:
        self._t, self._values = terms, past_of(values)
        self._positions = scores.dims[-1]
        self._scores, self._window = unmasked(scores, self._positions)
        heads, kv_heads = math.prod(scores.dims[:-1]), math.prod(self._values.dims[:-2])
        self._heads = kv_heads, heads // kv_heads

    def _cached(self, past: Term, role: str, order: tuple[int, ...]) -> Term:
        if math.prod(past.dims[:-2]) != self._heads[0]:
            raise refusal(past.scope, "attention: its keys and values differ in their heads")
        entry = self._heads[0], past.dims[-1]
        window = self._window if self._window < self._positions else 0
        args = self._t.reshape(past.source, entry), f"{self._t.scope}.{role}", window
        return self._t.transpose(self._t.make("cached", args, (self._positions, *entry)), order)

    def _grouped(self, x: Operand) -> Any:
        """A part of the scores, as [kv_heads, group, positions]."""
        t = self._t
        if not isinstance(x, Term):
            return x
        if x.reads_past and x.op == "reshape" and x.dims[-1:] == x.source.dims[-1:]:
            return self._grouped(x.source)
        if x.reads_past and x.is_elementwise:
            return t.each(x.op, *(self._grouped(each) for each in x.args))
        heads = math.prod(x.dims[:-1])
        if x.reads_past and x.op == "matmul" and not x.source.reads_past:
            keys = unrepeated(x.args[1])
            queries = t.reshape(x.source, (*self._heads, x.source.dims[-1]))
            return t.matmul(queries, self._cached(past_of(t.swapped(keys)), "keys", (1, 2, 0)))
        if x.reads_past or heads not in (1, math.prod(self._heads)):
            raise refusal(x.scope, f"{x.op}: attention cannot have it in its scores")
        return t.reshape(x, (*(self._heads if heads > 1 else (1, 1)), math.prod(x.dims[-1:])))

    def result(self, sink: Operand | None) -> Term:
        t = self._t
        scores, keys = self._grouped(self._scores), t.iota(self._positions)
        own = t.reshape(t.position(), (1, 1, 1))
        if self._window < self._positions:
            seen = t.each("less", t.each("sub", own, self._window), keys)
            scores = t.each("select", seen, scores, -math.inf)
        scores = t.each("select", t.each("less_equal", keys, own), scores, -math.inf)
        weights = t.reduce("softmax", scores, -1)
        if sink is not None:
            top = t.reduce("max", scores, -1)
            e = t.each("exp", t.each("sub", scores, top))
            sink = t.reshape(sink, (*sink.dims, 1)) if isinstance(sink, Term) else sink
            share = t.each("exp", t.each("sub", self._grouped(sink), top))
            weights = t.each("div", e, t.each("add", t.reduce("sum", e, -1), share))
        return t.matmul(weights, self._cached(self._values, "values", (1, 0, 2)))
