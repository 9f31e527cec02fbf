"""Dense layouts. An order lists a tensor's dimensions as they lie in memory, outermost first."""

from collections.abc import Sequence

Order = tuple[int, ...]


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def inverse(order: Sequence[int]) -> Order:
    return tuple(order.index(dim) for dim in range(len(order)))


def strides_of(dims: Sequence[int], order: Order) -> tuple[int, ...]:
    strides = [0] * len(dims)
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        step *= dims[dim]
    return tuple(strides)


def order_of(dims: Sequence[int], strides: Sequence[float]) -> Order | None:
    """The order that these strides (in elements) describe, or None if they leave gaps or overlap.
    A dimension of extent 1 is never moved, so that each layout has just one order."""
    wide = [dim for dim, extent in enumerate(dims) if extent > 1]
    by_stride = iter(sorted(wide, key=lambda dim: -strides[dim]))
    order = tuple(next(by_stride) if extent > 1 else dim for dim, extent in enumerate(dims))
    dense = strides_of(dims, order)
    return order if all(strides[dim] == dense[dim] for dim in wide) else None
