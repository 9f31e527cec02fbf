"""Corners in which a compiler is apt to differ from eager PyTorch with no error."""

import math
import subprocess
import sys

import fata
import pytest
import torch
import torch.nn.functional as F
import transformers
from compile_cases import check, compiled, emulated, fresh_dynamo, on_each_device, tiny  # noqa: F401
from conftest import ROOT
from fata._torch import launch, partition, rules
from gpu_marks import needs_gpu
from tolerance import assert_computes, same
from torch.nn.attention import SDPBackend, sdpa_kernel

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 3.0, math.inf, -math.inf, math.nan]


@pytest.fixture(autouse=True)
def at_any_cost(monkeypatch):
    monkeypatch.setattr(partition, "TOLERATED_RATIO", math.inf)


def assert_identical(function, *args):
    """To eager, with every operator in Fata."""
    explanation = fata.explain(function, *args)
    assert (len(explanation.launches), explanation.left) == (1, [])
    for found, eager in zip(explanation.result, function(*args), strict=True):
        assert found.dtype == eager.dtype and same(found, eager).all(), f"{found} is not {eager}"


@on_each_device
def test_a_negative_pad_crops(device):
    def pads(x):
        counts = (-1, 0), (2, -3), (-2, 1, 1, -1), (-1, -1, -1, 0)
        return [F.pad(x * 2, own, value=7.0) * 1 for own in counts]

    assert_identical(pads, torch.randn(3, 5, device=device))


@on_each_device
def test_the_gradient_of_a_pad(device):
    def loss(x):
        return F.pad(x * 2, (3, 0, 0, 1)).square().sum()

    x = torch.randn(2, 4, device=device, requires_grad=True)
    assert torch.equal(torch.autograd.grad(compiled(loss)(x), x)[0], 8 * x)


def test_a_rule_that_gives_another_shape_is_not_used(monkeypatch):
    monkeypatch.setitem(rules.RULES, "exp", lambda c, x: c.b.apply("concat", x, x, 0))
    explanation = check(lambda x: x.exp() + 1, torch.randn(4))
    assert "exp, since Fata's result would be float32[8]" in str(explanation)


def test_a_buffer_of_another_size_is_never_written(monkeypatch):
    monkeypatch.setattr(launch, "buffer_of", lambda *_: launch.Dense((3,), (1,), fata.float32))
    with pytest.raises(fata.FataError, match=r"writes \['f32\[4\]'\], but .* \['f32\[3\]'\]"):
        compiled(torch.exp)(torch.randn(4))


def test_an_operator_that_belies_its_fake_is_named():
    @torch.library.custom_op("fata_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x[: len(x) // 2].clone()

    halve.register_fake(torch.empty_like)
    with pytest.raises(fata.InvalidError, match=r"halve gives the shape \[4\], but .* \[8\]"):
        compiled(lambda x: halve(x).exp())(torch.randn(8))


@on_each_device
def test_explicit_casts_round(device):
    def casts(x, counts):
        return (
            x.half().float() * 1,
            (x - x.bfloat16().float()).bfloat16(),
            x - x.half(),
            (x * 3).bfloat16().t().float() * 1,
            x.bfloat16().half() * 1,
            x.half().sum(0, dtype=torch.float32),
            counts.bfloat16().float() * 1,
            torch.full_like(x, 0.1, dtype=torch.bfloat16) + x,
        )

    x = torch.tensor([[1.0001, 70000.0, 1.001], [-0.3, 0.0, 3e-8]], device=device)
    assert_identical(casts, x, torch.tensor([257, 2**40 + 1], device=device))


@on_each_device
def test_comparisons_are_made_in_the_tensors_type(device):
    def tests(x, limit, counts):
        conditions = x <= 0.1, x == 0.1, x > limit, x * 3 == 0.3, x == counts, x.clamp(0.3) <= 0.3
        return [condition * 1.0 for condition in conditions] + [(x * 1.001 + 512).argmax()]

    for dtype in (torch.bfloat16, torch.float16):
        x = torch.tensor([0.0999, 0.1, 0.1001, -4096], dtype=dtype, device=device)
        counts = torch.full((4,), -4097, device=device)
        assert_identical(tests, x, torch.tensor(0.1, device=device), counts)


@on_each_device
def test_a_largest_sum_equals_one_of_the_sums(device):
    def marks(x):
        sums = x.abs().sum(1, True)
        return (sums == sums.amax(0, True)) * 1.0

    marked, norm = compiled(marks), compiled(lambda x: x.abs().sum(1, True).amax(0, True))
    for _ in range(20):
        x = torch.randn(5, 5, device=device, requires_grad=True)
        assert torch.equal(marked(x), marks(x))
        assert torch.equal(torch.autograd.grad(norm(x), x)[0], marks(x) * x.sign())


@on_each_device
def test_integers_are_exact_and_wrap_at_their_width(device):
    def arithmetic(a, b):
        results = a + a, a * a, -a, a.abs(), a * b[0], a + b, b.int(), b * 1000003, b**3, b // 7
        counts = torch.arange(2**31 - 2, 2**31 + 2, device=a.device)
        return [(y % 1000 + y // 2**30 % 1000) * 1.0 for y in (*results, counts * counts)]

    a = torch.tensor([2**31 - 1, -(2**31), 46341, -7], dtype=torch.int32, device=device)
    b = torch.tensor([1_700_000_000_000, 2**31, 2**63 - 1, -(2**32) - 5], device=device)
    assert_identical(arithmetic, a, b)


@on_each_device
def test_a_number_is_stored_as_its_tensors_type_holds_it(device):
    def fills(x):
        mask = x > 1
        filled = (
            torch.full_like(mask, 5),
            mask.masked_fill(~mask, -2),
            F.pad(mask, (1, -1), value=0.5),
            torch.full_like(x, 2.7, dtype=torch.int64),
            x.bool(),
        )
        return [x * y for y in filled]

    assert_identical(fills, torch.tensor([0.5, 2.0], device=device))


@on_each_device
def test_zeros_infinities_and_nan(device):
    def corners(x, y):
        chosen = torch.maximum(x, y), torch.minimum(x, y), x.clamp(y, y + 1), x.clamp(min=0)
        masked = x + torch.where(y > 0, 0, -math.inf)
        return *chosen, masked, 1 / x.abs(), 1 / (x + 0), 1 / (0 - x), 1**x, x**0, x.sign()

    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL, device=device)] * 2)
    assert_identical(corners, *pairs.T)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spelled_out_functions_at_their_corners(dtype, device):
    def exact(x):
        flags = torch.zeros_like(x, dtype=torch.bool)
        flags[1:] = x[1:]
        ends = x.sort(stable=True), x.sort(descending=True, stable=True), x.max(0), x.min(0)
        rounded = x.floor(), x.ceil(), x.round(), x.trunc()
        places = [end.indices * 1.0 for end in ends]
        return *(1 / y for y in rounded), x.isnan() * 1.0, flags * 1.0, *places

    def close(x):
        return x.log1p(), x.expm1(), F.softplus(x), x.xlogy(x.flip(0)), x.cumsum(0), x.logsumexp(0)

    sizes = [0.0, 1e-20, 0.25, 0.49999997, 0.5, 1, 1.5, 2.5, 80, 8388607.5, 3e9, math.inf]
    x = torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype, device=device)
    for function, tolerance in ((exact, 0), (close, 4 * torch.finfo(dtype).eps)):
        explanation = fata.explain(function, x)
        assert not explanation.left
        torch.testing.assert_close(
            explanation.result, function(x), rtol=tolerance, atol=0, equal_nan=True
        )


@on_each_device
def test_powers(device):
    def powers(x, y):
        return x**y, x**2.5, x**-3, x**41, 10000**y, (-2) ** y, 0**y

    values = torch.tensor([*SPECIAL, 7.3, -0.2, 2.0**40, -17.0], device=device)
    for dtype in (torch.float32, torch.bfloat16):
        x, y = torch.cartesian_prod(values, values).to(dtype).T
        assert_computes(fata.explain(powers, x, y).result, powers, x, y, each=True)


@on_each_device
def test_a_row_with_no_keys(device):
    def attentions(q, k, v, seen):
        scores = (q @ k.mT).masked_fill(~seen, -math.inf)
        with_sink = F.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ v
        return scores.softmax(-1) @ v, with_sink, torch.ops.aten._safe_softmax(scores, -1) @ v

    q, k, v = torch.randn(3, 1, 2, 8, 16, dtype=torch.bfloat16, device=device)
    seen = torch.ones(8, 8, dtype=torch.bool, device=device).tril(-1)
    plain, with_sink, safe = check(attentions, q, k, v, seen).result
    # For cuDNN's kernel, PyTorch itself masks by a finite number, and so gives such a row a mean.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        fused = fata.explain(F.scaled_dot_product_attention, q, k, v, seen)
    assert fused.launches and plain[:, :, 0].isnan().all()
    assert not any(y[:, :, 0].any() for y in (with_sink, safe, fused.result))


@on_each_device
def test_a_row_that_the_lowest_number_masks_is_the_mean(device):
    def attentions(q, k, v, mask):
        by_hand = (q @ k.mT + mask).softmax(-1) @ v
        return by_hand, F.scaled_dot_product_attention(q, k, v, mask)

    for dtype in (torch.float32, torch.bfloat16):
        # The last split has one key.
        q, k, v = torch.randn(3, 1, 2, 257, 16, dtype=dtype, device=device)
        mask = torch.full((2, 257), torch.finfo(dtype).min, dtype=dtype, device=device)
        results = fata.explain(attentions, q[:, :, :2], k, v + 1, mask).result
        for y in results:
            assert_computes(y, lambda x: x.mean(2, True).expand(1, 2, 2, 16), v + 1)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_products_have_their_types_precision(dtype, device):
    def products(x, w):
        normed = F.rms_norm(x, (512,), eps=1e-5)
        router = F.linear(normed.float(), w.float())
        return F.linear(x, w), x @ w.T.contiguous(), (x[:, None] * w).sum(-1), w @ x[0], router

    x, w = (torch.randn(rows, 512, device=device).to(dtype) for rows in (4, 64))
    assert check(products, x, w).launches


def updated(cache, i):
    cache[:, i] = 1.0
    return cache * 1


# Each takes a tensor [2, 4, 4] and two indices, from the lowest that it accepts up to 3.
INDEXINGS = {
    "gather": (lambda x, i: x.gather(1, i.expand(2, 4, 2)) * 1, 0),
    "index_select": (lambda x, i: x.index_select(2, i) * 1, 0),
    "embedding": (lambda x, i: F.embedding(i, x[0]) * 1, 0),
    "index": (lambda x, i: x[:, i, i.flip(0)] * 1, -4),
    "index_copy": (lambda x, i: x.index_copy_(1, i, torch.ones(2, 2, 4)) * 1, 0),
    "index_put": (updated, -4),
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_an_index_out_of_range_raises(name):
    indexing, lowest = INDEXINGS[name]
    function = compiled(indexing)
    memory = torch.randn(3, 2, 4, 4)
    neighbours = memory[::2].clone()
    for wrong in (4, lowest - 1, -100, 2**32 + 1, -(2**63)):
        for error in (IndexError, RuntimeError):
            with pytest.raises(error, match=f"out of range: {name} takes {lowest} to 3"):
                function(memory[1], torch.tensor([1, wrong]))
    assert torch.equal(memory[::2], neighbours)
    indices = torch.tensor([lowest, 3])
    assert torch.equal(function(memory[1].clone(), indices), indexing(memory[1], indices))


@on_each_device
def test_indices_that_cannot_be_out_of_range_are_not_checked(device):
    def lookups(x, i):
        every = torch.arange(4, device=x.device)
        return x[every, i.clamp(0, 3)] + x[3 - every, x.argmax(1)]

    (part,) = check(lookups, torch.randn(4, 4, device=device), torch.arange(4).to(device)).launches
    assert part.program.count("output ") == 1


def test_one_wrong_index_among_many_raises():
    function = compiled(lambda x, i, j: x[i].sum() + x[j].sum())
    x, many, few = torch.ones(5), torch.zeros(3 * 2**14, dtype=torch.int32), torch.arange(3)
    assert function(x, many, few) == len(many) + 3
    with pytest.raises(IndexError):
        function(x, many, few + 3)
    many[-1] = 5
    with pytest.raises(IndexError):
        function(x, many, few)


def test_attention_stays_within_a_cache_that_is_overrun():
    def step(q, k, v, place):
        k.index_copy_(2, place, q)
        v.index_copy_(2, place, q)
        seen = torch.arange(64) <= place
        return F.scaled_dot_product_attention(q, k, v, seen[None])

    function = compiled(step)
    q, k, v = (torch.randn(1, 2, n, 32, dtype=torch.bfloat16) for n in (1, 64, 64))
    before = k.clone()
    for place in (64, 10**6, 2**32, -3):
        with pytest.raises(IndexError, match="index_copy takes 0 to 63"):
            function(q, k, v, torch.tensor([place]))
    assert torch.equal(k, before)


@torch.no_grad()
def test_a_full_static_cache_raises():
    model = tiny("llama", "cpu")
    cache = transformers.StaticCache(config=model.config, max_cache_len=5)
    model(torch.randint(256, (1, 4)), past_key_values=cache)
    step = compiled(model, fullgraph=True)
    step(torch.tensor([[1]]), past_key_values=cache)
    with pytest.raises(IndexError, match="index_copy takes 0 to 4"):
        step(torch.tensor([[1]]), past_key_values=cache)


@needs_gpu
def test_an_index_out_of_range_fails_the_next_wait_on_cuda():
    """In a process of its own, since PyTorch's asserts spoil the context."""
    script = f"""
import sys; sys.path.insert(0, {str(ROOT / "python")!r})
import fata, torch
from fata._torch.backend import backend
function = torch.compile(lambda x, i: x[i].exp() + 1, backend=backend)
x, i = torch.ones(4, 8, device="cuda"), torch.tensor([3], device="cuda")
assert fata.explain(function, x, i).launches
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    function(x, i)
graph.replay()
i.add_(1)
torch.cuda.synchronize()
print("right so far", flush=True)
graph.replay()
torch.cuda.synchronize()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=False
    )
    assert "right so far" in result.stdout and "device-side assert" in result.stderr
    assert "index takes -4 to 3" in result.stdout + result.stderr


def test_a_negated_view_is_read_as_pytorch_reads_it():
    check(lambda z: z.conj().imag.exp(), torch.randn(4, dtype=torch.complex64))


def test_the_corners_are_right_on_the_emulated_gpu(emulated):  # noqa: F811
    tests = "explicit_casts_round", "zeros_infinities_and_nan", "a_row_with_no_keys"
    emulated(":".join(["semantics", *tests, "attention_stays_within_a_cache_that_is_overrun"]))
