"""Writes terms as a manifest (docs/manifest.md), with an axis of rows where they need one."""

import array
import collections
import re
import textwrap
from typing import Any

import numpy

from fata._export.terms import REDUCERS, Term, matrix_of
from fata._export.trace import Stored, refusal
from fata._graph.builder import Dims, quote, spell_call

# As a family's: without it, a random model would route all tokens to the same experts.
ROUTED_EMBEDDING = "deviation(4)"


def in_order(logits: Term) -> list[Term]:
    """The terms that the logits need, in order. A reshape comes right after its operand."""
    seen, pending = {logits}, [logits]
    while pending:
        fresh = set(pending.pop().operands) - seen
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda x: ((x.source if x.op == "reshape" else x).number, x.number))


def spell_dims(dims: Dims, *first: str) -> str:
    return f"[{', '.join([*first, *map(str, dims)])}]"


def spell_table(values: bytes) -> str:
    words = ", ".join(str(numpy.float32(each)) for each in array.array("f", values))
    return "table(\n" + textwrap.indent(re.sub(r"(.{1,92})(?: |$)", "\\1\n", words), "    ") + ")"


def is_swap(x: Term) -> bool:
    rank = len(x.dims)
    return x.op == "transpose" and x.args[1] == (*range(rank - 2), rank - 1, rank - 2)


def is_residual(x: Term) -> bool:
    return x.op == "add" and sum(each.by_row for each in x.operands) == 2


class Uses:
    """What each weight is for, which follows from the operators that read it."""

    def __init__(self, terms: list[Term]) -> None:
        self.users: dict[Term, list[Term]] = collections.defaultdict(list)
        for term in terms:
            for operand in dict.fromkeys(term.operands):
                self.users[operand].append(term)
        products = [x for x in terms if x.op == "matmul" and matrix_of(x.args[1])]
        self.head = products[-1] if products and products[-1].dims == terms[-1].dims else None
        self.has_experts = any(x.args[1].by_row for x in products)

    def _ends(self, view: Term) -> list[tuple[Term, Term]]:
        """Each operator that computes with the weight, and the view of it that it takes."""
        return [
            end
            for user in self.users[view]
            for end in (self._ends(user) if matrix_of(user) else [(user, view)])
        ]

    def _routes(self, product: Term) -> bool:
        """Whether the product's result is ranked before another product takes it."""
        pending, seen = [product], {product}
        while pending:
            fresh = set(self.users[pending.pop()]) - seen
            if any(user.op == "argmax" for user in fresh):
                return True
            seen |= fresh
            pending += [x for x in fresh if x.op != "matmul" and not is_residual(x)]
        return False

    def ending(self, weight: Term) -> str:
        stored: Stored = weight.args[0]
        ends, rank = self._ends(weight), len(weight.dims)
        multiplies = [user.op == "matmul" and user.args[1] is view for user, view in ends]
        turned = {is_swap(view) for _, view in ends}
        if rank == 3 and all(multiplies) and turned == {True}:
            stack = stored.stack and spell_call("stack", map(quote, stored.stack))
            return f"linear {stack}" if stack else "linear"
        if stored.stack:
            raise refusal(weight.scope, f"stack: {stored.name} is not used as experts' matrices")
        if rank != 2 or not stored.name.endswith(".weight"):
            return "gain" if all(user.op == "mul" for user, _ in ends) else ""
        if any(user.op == "gather" and user.args[2].op == "token" for user, _ in ends):
            is_tied = any(user is self.head for user, _ in ends)
            return (
                f"embedding {ROUTED_EMBEDDING}" if self.has_experts and not is_tied else "embedding"
            )
        if not all(multiplies) or len(turned) > 1:
            return ""
        if turned == {False}:
            return "linear transposed"
        if ends[0][0] is self.head:
            return "head"
        return "router" if self._routes(ends[0][0]) else "linear"


class Writer:
    def __init__(self, logits: Term, dtype: str) -> None:
        self._dtype = dtype
        self._terms = in_order(logits)
        self._uses = Uses(self._terms)
        self._words: dict[Term, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._scope: str | None = None
        self.weights: dict[str, Dims] = {}
        self.lines = [f"step {field}: i32[rows]" for field in ("token", "position", "request")]
        for term in self._terms:
            self._words[term] = self._word(term)
        self.lines.append(f"output logits = {self._words[logits]}")
        if not any(term.op == "cached" for term in self._terms):
            raise refusal("", "attention: it has none that uses transformers' cache")

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return quote(stem if self._counts[stem] == 1 else f"{stem}.{self._counts[stem]}")

    def _assign(self, term: Term, expression: str) -> str:
        if term.scope != self._scope and term.op != "reshape":
            self._scope = term.scope
            self.lines += ["", f"scope {quote(term.scope or 'model')}"]
        self._counts["%"] += 1
        self.lines.append(f"%{self._counts['%']} = {expression}")
        return f"%{self._counts['%']}"

    def _declare(self, name: str, dims: Dims, ending: str) -> str:
        if quote(name) != f'"{name}"':
            raise refusal("", f"the name {name!r} is not plain ASCII")
        self.lines.append(f"weight {quote(name)}: {self._dtype}{spell_dims(dims)} {ending}".strip())
        return quote(name)

    def _cache(self, term: Term) -> str:
        """Layers that share keys have a state each, which Fata gives the same memory."""
        fresh, role, window = term.args
        name, dims = self._name(role), spell_dims(term.dims, "slots")
        kind = f"window({window})" if window else "paged"
        self.lines.append(f"state {name}: {self._dtype}{dims} {kind}")
        appended = self._assign(term, f"append({name}, request, position, {self._words[fresh]})")
        return f"gather({appended}, 0, request)"

    def _product(self, term: Term) -> str:
        x, right = term.args
        if not is_swap(right):
            return spell_call("matmul", [self._words[x], self._words[right]])
        matrix, word = right.source, self._words[right.source]
        is_tied = matrix.op == "weight" and "embedding" in self._uses.ending(matrix)
        if term is self._uses.head and is_tied and matrix.args[0].head_name:
            word = self._declare(matrix.args[0].head_name, matrix.dims, f"head tied({word})")
        return spell_call("linear", [self._words[x], word])

    def _expression(self, term: Term) -> str:
        op, shift = term.op, int(term.by_row)
        args: list[Any] = [self._words[x] if isinstance(x, Term) else x for x in term.args]
        if op == "matmul":
            return self._product(term)
        if op in ("reshape", "ranked"):
            return spell_call("reshape", [args[0], spell_dims(term.dims, *["rows"] * shift)])
        if op == "transpose":
            args[1] = spell_dims(tuple(axis + shift for axis in args[1]), *["0"] * shift)
        elif op == "concat":
            args[2] += shift
        elif op in REDUCERS | {"softmax", "slice", "repeat", "gather"}:
            args[1] += term.source.by_row
        return spell_call(op, map(str, args))

    def _word(self, term: Term) -> str:
        if term.op in ("token", "position"):
            return term.op
        if term.op == "weight":
            self.weights[term.args[0].name] = term.dims
            return self._declare(term.args[0].name, term.dims, self._uses.ending(term))
        if term.op == "table":
            name = self._name(f"{term.scope}.table")
            self.lines.append(
                f"weight {name}: f32{spell_dims(term.dims)} {spell_table(term.args[0])}"
            )
            return name
        if term.op == "cached":
            return self._cache(term)
        # Each product gathers its own matrices: the fuser would write shared ones to memory.
        if term.op in ("constant", "iota") or matrix_of(term):
            return self._expression(term)
        return self._assign(term, self._expression(term))
