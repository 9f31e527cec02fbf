"""Restates RoPE as the families do, so that attention computes each column's partner once.

Models swap and negate columns by slices and a concat, for which a kernel would compute both parts
at every column. Here the swap is a gather, and the signs go to the sines, which layers share."""

import array
from typing import Any

from fata._export.terms import Term, Terms, with_units

# Each column's source column, and its sign.
Columns = list[tuple[int, float]]


def counted(x: Any) -> list[int] | None:
    """The values of `iota(n) * a + b`."""
    if x.op == "iota":
        return list(range(x.dims[0]))
    inner = counted(x.source) if x.op in ("add", "mul") and isinstance(x.args[1], int) else None
    return inner and [i + x.args[1] if x.op == "add" else i * x.args[1] for i in inner]


def joined(parts: list[Term], interleaves: bool) -> tuple[Term, Columns] | None:
    (source, first), (other, second) = map(columns_of, parts)
    if source is not other:
        return None
    pairs = zip(first, second, strict=False)
    return source, [each for pair in pairs for each in pair] if interleaves else first + second


def columns_of(x: Term) -> tuple[Term, Columns]:
    """The term whose columns these are, but for their order and signs."""
    last, found = len(x.dims) - 1, None
    if x.op == "neg":
        source, columns = columns_of(x.source)
        return source, [(column, -sign) for column, sign in columns]
    if x.op == "slice" and x.args[1] == last:
        return x.source, [(x.args[2] + i, 1.0) for i in range(x.args[3])]
    if x.op == "gather" and x.args[1] == last and (indices := counted(x.args[2])):
        return x.source, [(i, 1.0) for i in indices]
    if x.op == "concat" and x.args[2] == last:
        found = joined(x.operands, False)
    elif x.op == "reshape" and x.source.op == "concat" and x.source.args[2] == last + 1:
        parts = [with_units(part) for part in x.source.operands]
        is_stack = x.source.dims[-1] == 2 and all(p.dims == x.source.dims[:-1] for p in parts)
        found = joined(parts, True) if is_stack else None
    return found or (x, [(i, 1.0) for i in range(x.dims[-1])])


def partners(t: Terms, columns: list[int]) -> Term | None:
    """The indices of the halves' or the neighbours' swap, if the columns are one of those."""
    count, own = len(columns), t.iota(len(columns))
    if columns == [(i + count // 2) % count for i in range(count)]:
        return t.each("remainder", t.each("add", own, count // 2), count)
    if columns == [i ^ 1 for i in range(count)]:
        return t.each("sub", t.each("add", own, 1), t.each("mul", t.each("remainder", own, 2), 2))
    return None


def turned_product(t: Terms, x: Any, sines: Any) -> Term | None:
    """x * sines, if x is another term's columns, swapped."""
    if not isinstance(x, Term) or not isinstance(sines, Term) or x.op not in ("concat", "reshape"):
        return None
    if not x.dims or sines.dims[-1:] != x.dims[-1:] or x.reads_past:
        return None
    source, columns = columns_of(x)
    indices = partners(t, [column for column, _ in columns]) if source is not x else None
    if indices is None or source.dims[:-1] != x.dims[:-1]:
        return None
    values = array.array("f", (sign for _, sign in columns)).tobytes()
    signed = t.each("mul", sines, t.make("table", (values,), x.dims[-1:]))
    return t.each("mul", t.gather(source, len(x.dims) - 1, indices), signed)


def joined_angles(t: Terms, a: Term, b: Term) -> Term | None:
    """concat(angles, angles), as the position times a table of twice the length."""
    if a is not b or a.op != "mul" or len(a.dims) != 1:
        return None
    position, table = a.args
    if getattr(table, "op", None) != "table" or getattr(position, "dims", None) != (1,):
        return None
    return t.each("mul", position, t.make("table", (table.args[0] * 2,), (2 * a.dims[0],)))
