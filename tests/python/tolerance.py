"""How far a result may be from the float64 one: a few times as far as eager PyTorch's is.

Kernels round elsewhere than eager does, so the two are never compared with each other."""

import torch

FACTORS = {torch.float16: 2, torch.bfloat16: 2, torch.float32: 10, torch.float64: 10}


def widened(x):
    """An argument of the float64 run."""
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def rounding(exact, dtype):
    """The most that storing each element in the type changes it."""
    info = torch.finfo(dtype)
    return exact.abs().clamp(min=info.smallest_normal) * info.eps / 2


def same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def assert_as_good_as_eager(found, eager, exact, each=False, nearby=()):
    """The largest error is held to eager's largest, or with `each` every element's to its own.
    Where eager happens to be exact, the type's rounding stands for its error. `nearby` has more
    pairs of eager's and float64's results, on inputs next to these, whose errors count too."""
    assert (found.shape, found.dtype) == (eager.shape, eager.dtype), (
        f"{found.dtype}{list(found.shape)}, expected {eager.dtype}{list(eager.shape)}"
    )
    dtype = eager.dtype
    if not dtype.is_floating_point:
        assert torch.equal(found, eager), f"{found}, expected {eager}"
        return
    found, eager, exact = (x.detach().cpu().double().flatten() for x in (found, eager, exact))
    # Float64 can be undefined where eager is not, as at the edge of a domain.
    target = torch.where(exact.isfinite(), exact, eager)
    unit = torch.maximum((eager - target).abs().nan_to_num(0, 0), rounding(target, dtype))
    for theirs, right in nearby:
        error = (theirs.double() - right).detach().cpu().flatten().abs()
        unit = torch.maximum(unit, error.nan_to_num(0, 0))
    unit = torch.where(target.to(dtype).isfinite(), unit, 0)
    allowed = FACTORS[dtype] * (unit if each or not unit.numel() else unit.max().expand_as(unit))
    right = same(found, eager) | same(found, exact.to(dtype)) | ((found - target).abs() <= allowed)
    if not right.all():
        at = int(torch.where(right, -1, (found - target).abs().nan_to_num(torch.inf)).argmax())
        raise AssertionError(
            f"{int((~right).sum())} of {len(right)} elements of {dtype} are off; element {at} is "
            f"{found[at]:.9g}, eager's {eager[at]:.9g}, float64's {exact[at]:.9g}, and "
            f"{allowed[at]:.3g} is allowed"
        )


def assert_computes(found, function, *args, each=False):
    """`found` is what Fata made of function(*args): a tensor, or a nest of them."""
    results = found, function(*args), function(*map(widened, args))
    for three in zip(*map(torch.utils._pytree.tree_leaves, results), strict=True):
        assert_as_good_as_eager(*three, each=each)
