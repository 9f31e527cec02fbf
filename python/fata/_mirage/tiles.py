"""Computes the tiles of all blocks and all iterations at once, as one tensor of the kernel graph.

Each axis of the tiling has an integer label: 0 to 2 for the grid's x, y and z, LOOP for the loop,
and -1, -2, ... for a tile's dimensions, counted from the last. Each dimension of the whole tensor
is a group of labels, outermost first. For example, a matrix whose rows are cut by the loop and
whose columns are cut by grid axis x has the groups

    [(LOOP, ROWS), (0, COLUMNS)]

Cutting therefore only changes labels. A reshape or transpose is recorded once an operator must tell
the labels of a group apart. A label is left out if its extent is 1 or the tiles do not depend on
it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from fata._graph.builder import Argument, Builder, Value

LOOP, INNER, PERIODS = 3, 4, 5  # INNER and PERIODS exist only within one operator.
ROWS, COLUMNS = -2, -1
MOST_DIMS = 6

Group = tuple[int, ...]


@dataclass(frozen=True)
class Tiles:
    value: Value
    groups: Sequence[Group]  # One for each dimension of the value.
    extents: Mapping[int, int]

    @property
    def labels(self) -> Group:
        return flatten(self.groups)


def flatten(groups: Iterable[Group]) -> Group:
    return tuple(itertools.chain.from_iterable(groups))


def only(groups: Iterable[Group], labels: Collection[int]) -> list[Group]:
    return [tuple(label for label in group if label in labels) for group in groups]


def labelled(value: Value, groups: Iterable[Group], extents: Mapping[int, int]) -> Tiles:
    wide = {label: extent for label, extent in extents.items() if extent > 1}
    kept = only(groups, wide)
    return Tiles(value, kept, {label: wide[label] for label in flatten(kept)})


def renamed(x: Tiles, old: int, new: int) -> Tiles:
    groups = [tuple(new if label == old else label for label in group) for group in x.groups]
    return Tiles(x.value, groups, {new if k == old else k: n for k, n in x.extents.items()})


def split(groups: Iterable[Group], kind: Callable[[int], object]) -> list[Group]:
    """Divides the groups until each has labels of one kind."""

    def runs(group: Group) -> list[Group]:
        return [tuple(run) for _, run in itertools.groupby(group, kind)] or [()]

    groups = list(groups)
    divided = [run for group in groups for run in runs(group)]
    return divided if len(divided) <= MOST_DIMS else runs(flatten(groups))


def common_groups(a: Sequence[Group], b: Sequence[Group], most: int = MOST_DIMS) -> list[Group]:
    """Groups into which both tensors can be arranged so that they broadcast. They stay as close to
    `a` as possible, so that the first tensor seldom needs a transpose."""
    in_a, in_b = set(flatten(a)), set(flatten(b))
    groups = list(a)
    for back, group in enumerate(reversed(only(b, in_b - in_a)), 1):
        if back <= len(a) and not groups[-back]:
            groups[-back] = group
        elif group:
            groups.insert(0, group)
    groups = split(groups, lambda label: (label in in_a, label in in_b))
    if len(groups) > most:
        return [tuple(sorted(labels)) for labels in (in_a & in_b, in_a - in_b, in_b - in_a)]
    return groups


def arranged(b: Builder, x: Tiles, groups: Sequence[Group]) -> Value:
    """Transposes and reshapes the tiles to have these groups as their dimensions. The groups must
    hold all labels of `x`; any other label gets the extent 1."""
    groups = only(groups, x.extents)
    target = flatten(groups)

    def sized(parts: Iterable[Group]) -> tuple[int, ...]:
        return tuple(math.prod(x.extents[label] for label in part) for part in parts)

    value = x.value
    if target != x.labels:
        # Labels that stay neighbours move as one dimension.
        shifts = {label: target.index(label) - index for index, label in enumerate(x.labels)}
        runs = split(filter(None, x.groups), shifts.get)
        if len(runs) > MOST_DIMS:
            # One transpose cannot have that many dimensions. Move only the first misplaced label,
            # and arrange the rest from there.
            done = next(index for index, label in enumerate(target) if shifts[label])
            step = [target[: done + 1], tuple(k for k in x.labels[done:] if k != target[done])]
            return arranged(b, Tiles(arranged(b, x, step), step, x.extents), groups)
        order = sorted(range(len(runs)), key=lambda i: target.index(runs[i][0]))
        value = b.apply("transpose", b.reshape(value, sized(runs)), tuple(order))
    return b.reshape(value, sized(groups))


def filled(b: Builder, x: Tiles, groups: Sequence[Group], extents: Mapping[int, int]) -> Value:
    """Like `arranged`, but repeats the tiles along the labels of `extents` that they lack."""
    extents = {**extents, **x.extents}
    groups = only(groups, [label for label, extent in extents.items() if extent > 1])
    runs = split(groups, x.extents.__contains__)
    if all(label in x.extents for label in flatten(groups)):
        return arranged(b, x, groups)
    value = arranged(b, x, runs)
    for dim, run in enumerate(runs):
        if run and run[0] not in x.extents:
            value = b.apply("repeat", value, dim, math.prod(extents[label] for label in run))
    return b.reshape(value, tuple(math.prod(extents[k] for k in group) for group in groups))


def unary(b: Builder, op: str, x: Tiles, *numbers: Argument) -> Tiles:
    return Tiles(b.apply(op, x.value, *numbers), x.groups, x.extents)


def binary(b: Builder, op: str, x: Tiles, y: Tiles) -> Tiles:
    larger, smaller = sorted((x, y), key=lambda tiles: -math.prod(tiles.value.dims))
    groups = common_groups(larger.groups, smaller.groups)
    value = b.apply(op, arranged(b, x, groups), arranged(b, y, groups))
    return Tiles(value, groups, {**x.extents, **y.extents})


def summed(b: Builder, x: Tiles, labels: Collection[int], op: str = "sum") -> Tiles:
    groups = split(x.groups, labels.__contains__)
    value = arranged(b, x, groups)
    for dim, group in enumerate(groups):
        if group and group[0] in labels:
            value = b.apply(op, value, dim)
    return labelled(value, groups, {k: n for k, n in x.extents.items() if k not in labels})


def in_periods(x: Tiles, period: int) -> Tiles:
    """Divides the last dimension into PERIODS and the index within a period."""
    groups = [flatten((PERIODS, k) if k == COLUMNS else (k,) for k in group) for group in x.groups]
    periods = x.extents.get(COLUMNS, 1) // period
    return labelled(x.value, groups, {**x.extents, PERIODS: periods, COLUMNS: period})


def without(x: Tiles, labels: Collection[int]) -> list[Group]:
    """The groups of `x` without these labels. Groups that become empty are dropped."""
    return [group for group in only(x.groups, x.extents.keys() - set(labels)) if group]


def across_loop(
    b: Builder, x: Tiles, iterations: int, op: str, takes: Callable[[Value, Value], Value]
) -> Tiles:
    """For each iteration, the "sum" or "max" over those others for which takes(own, other)."""
    groups = [(LOOP,), flatten(without(x, [LOOP]))]
    extents = {**x.extents, LOOP: iterations}
    value = filled(b, x, groups, extents)
    own, other = (b.reshape(b.apply("iota", iterations), (iterations, *[1] * n)) for n in (2, 1))
    terms = b.apply("select", takes(own, other), value, 0 if op == "sum" else -math.inf)
    return labelled(b.reshape(b.apply(op, terms, 1), value.dims), groups, extents)


def normalized(b: Builder, x: Tiles) -> Tiles:
    groups = [*without(x, [COLUMNS]), (COLUMNS,)]
    return labelled(b.apply("rms_norm", arranged(b, x, groups), 0.0), groups, x.extents)


def joined(b: Builder, x: Tiles, y: Tiles, label: int) -> Tiles:
    groups = common_groups(without(x, [label]), without(y, [label]), MOST_DIMS - 1)
    dim = max(len(groups) + 1 + label, 0)
    groups.insert(dim, (label,))
    extents = {**x.extents, **y.extents, label: 1}
    value = b.apply("concat", filled(b, x, groups, extents), filled(b, y, groups, extents), dim)
    return labelled(value, groups, {**extents, label: value.dims[dim]})


def product(b: Builder, x: Tiles, y: Tiles, sums_loop: bool) -> Tiles:
    """The matmul of the tiles. With `sums_loop`, the loop becomes part of the inner dimension if
    both operands have it."""
    x, y = renamed(x, COLUMNS, INNER), renamed(y, ROWS, INNER)
    inner = (LOOP, INNER) if sums_loop and LOOP in x.extents and LOOP in y.extents else (INNER,)

    def own_cuts(one: Tiles, other: Tiles) -> Group:
        """The cuts that only `one` has. They become more rows or columns, and not a batch."""
        return tuple(k for k in flatten(one.groups[-2:]) if k >= 0 and k not in other.extents)

    rows, columns = (*own_cuts(x, y), ROWS), (*own_cuts(y, x), COLUMNS)
    taken = rows + inner + columns
    batch = common_groups(without(x, taken), without(y, taken), MOST_DIMS - 2)
    left, right = arranged(b, x, [*batch, rows, inner]), arranged(b, y, [*batch, inner, columns])
    extents = {**x.extents, **y.extents}
    return labelled(b.apply("matmul", left, right), [*batch, rows, columns], extents)
