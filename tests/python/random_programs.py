"""Seeded random compositions of the operators that the back end takes."""

import random

import torch
import torch.nn.functional as F
from opinfo_cases import REALS, Case


def axis(rng, x):
    return rng.randrange(-x.dim(), x.dim())


def along(function):
    """An operator that takes an axis and one more number below that axis's extent."""

    def draw(rng, x):
        dim = axis(rng, x)
        place = rng.randrange(x.shape[dim])
        return lambda x, y, i: function(x, y, i, dim, place)

    return draw


def plain(function):
    return lambda rng, x: function


def padded(rng, x):
    counts = [rng.randint(-((n - 1) // 2), 2) for n in x.shape[::-1][:2] for _ in range(2)]
    return lambda x, y, i: F.pad(x, counts, value=0.3)


def permuted(rng, x):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda x, y, i: x.permute(order)


def like(x, y):
    """Elements of y in the shape and the type of x."""
    flat = y.flatten().to(x.dtype)
    return flat.expand(-(-x.numel() // y.numel()), -1).flatten()[: x.numel()].view(x.shape)


def strided(x, dim, start):
    return x.transpose(dim, 0)[start::2].transpose(dim, 0)


def attended(x, y, i):
    keys = like(x, y)
    seen = like(x @ keys.mT, i) % 3 != 1
    weights = (x @ keys.mT / 4).masked_fill(~seen, -30).softmax(-1)
    return weights @ keys


# Each is drawn for an x, and then takes it, another real tensor y, and the integers i. Only inputs
# are compared, since near a tie either side would be right.
STEPS = [
    *(plain(lambda x, y, i, f=f: f(x)) for f in (torch.tanh, torch.sin, torch.sigmoid, torch.neg)),
    *(plain(lambda x, y, i, f=f: f(x)) for f in (F.silu, F.gelu, torch.square)),
    plain(lambda x, y, i: (x * x + 1).rsqrt()),
    plain(lambda x, y, i: (x * x + 2).log()),
    plain(lambda x, y, i: (x * x + 1) ** 0.7),
    plain(lambda x, y, i: 0.3 - x * 1.7),
    plain(lambda x, y, i: x + like(x, y)),
    plain(lambda x, y, i: x * y.flatten()[-1]),
    plain(lambda x, y, i: x / (like(x, y).square() + 1)),
    plain(lambda x, y, i: x * (like(x, i) % 3)),
    plain(lambda x, y, i: x * ((i * 2**33 + 5) // 7 % 4 - 1).flatten()[0]),
    plain(lambda x, y, i: torch.where(like(x, i) > 3, x, like(x, y))),
    plain(lambda x, y, i: F.layer_norm(x, x.shape[-1:], eps=0.5)),
    plain(lambda x, y, i: F.rms_norm(x, x.shape[-1:], eps=0.5)),
    plain(lambda x, y, i: x.reshape(-1, x.shape[0])),
    plain(lambda x, y, i: x[None].expand(2, *x.shape).flatten(0, 1)),
    plain(lambda x, y, i: x @ like(x, y).mT / 4),
    plain(lambda x, y, i: x.tril(1)),
    plain(attended),
    padded,
    permuted,
    along(lambda x, y, i, d, n: x.sum(d, True) / 4),
    along(lambda x, y, i, d, n: x - x.mean(d, True) / 2),
    along(lambda x, y, i, d, n: x.softmax(d)),
    along(lambda x, y, i, d, n: x.log_softmax(d)),
    along(lambda x, y, i, d, n: x.narrow(d, n, x.shape[d] - n)),
    along(lambda x, y, i, d, n: strided(x, d, n)),
    along(lambda x, y, i, d, n: torch.cat([x, like(x, y).narrow(d, 0, n + 1)], d)),
    along(lambda x, y, i, d, n: torch.cat(x.split(n + 1, d)[::-1], d)),
    along(lambda x, y, i, d, n: x.index_select(d, i.flatten()[:3] % x.shape[d])),
    along(lambda x, y, i, d, n: x.gather(d, like(x, i).long() % x.shape[d])),
    plain(lambda x, y, i: x[i.flatten()[:4] % x.shape[0] - x.shape[0]]),
    plain(lambda x, y, i: x.cumsum(-1) / 2),  # It stays with PyTorch, and so cuts the launch.
]


def random_case(seed, device):
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    dtype = REALS[seed % 3]

    def drawn():
        shape = [rng.choice([1, 2, 3, 5, 8, 16]) for _ in range(rng.randint(2, 3))]
        x = torch.randn(shape, generator=generator).to(device, dtype)
        return x.mT if rng.random() < 0.3 else x

    tensors = [drawn(), drawn(), torch.randint(8, (2, 3), generator=generator).to(device)]
    values, steps = tensors[:2], []
    for _ in range(rng.randint(3, 8)):
        first = len(values) - 1 if rng.random() < 0.8 else rng.randrange(len(values))
        second = rng.randrange(len(values))
        step = rng.choice(STEPS)(rng, values[first])
        values.append(step(values[first], values[second], tensors[2]))
        steps.append((step, first, second))
    shown = [-1, rng.randrange(len(values))]

    def function(x, y, i, real=None):
        values = [x, y]
        for step, first, second in steps:
            values.append(step(values[first], values[second], i))
        return [values[place] for place in shown]

    return Case(f"seed {seed}", function, tensors, backward=seed % 2 == 1)
