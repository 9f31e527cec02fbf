"""torch.compile(backend="fata") against eager PyTorch."""

import math

import fata
import pytest
import torch
import torch.nn.functional as F
from compile_cases import (  # noqa: F401
    check,
    compiled,
    fresh_dynamo,
    on_each_device,
    tiny,
)
from fata._torch import backend
from gpu_marks import needs_gpu
from tolerance import assert_as_good_as_eager


def assigned(x, y):
    x[1:, 2:5] = y[:2, :3]
    x[:, 1::3] += 1
    x[0] = y[2].flip(0)
    return x


# Each takes two tensors [3, 8], and is one launch.
OPERATORS = {
    "arithmetic": lambda x, y: (2 - x * y + x / (y * y + 1)).sub(y, alpha=3).reciprocal() * 0.01,
    "functions": lambda x, y: x.exp() + x.abs().sqrt().log() + y.sin() * y.cos() - x.tanh(),
    "activations": lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh") + F.silu(x).relu(),
    "compounds": lambda x, y: F.leaky_relu(x) + F.hardswish(y) + torch.lerp(x, y, 0.3),
    "powers": lambda x, y: x**3 + y.abs() ** 1.5 + 2**x + (x * x + 1) ** -0.5,
    "clamps": lambda x, y: x.clamp(-0.5, 0.5) + y.clamp(min=x) + torch.min(x, y).clamp_max(0),
    "nan": lambda x, y: (torch.maximum(x.log(), y), x.log().clamp(-1, 1), x.log().relu()),
    "nan_wins": lambda x, y: (x.log().amax(1), y.log().amin(0), x.log().argmax(1)),
    "logic": lambda x, y: torch.where((x > y) & ~(x >= 1) | (y != y) ^ (x <= -1), x, y * (x < 0)),
    "reducers": lambda x, y: (x.sum(0) + y.amax(0) - x.amin(), x.mean((0, 1)), y.var(1)),
    "argmax": lambda x, y: ((x + y).argmax(1), x.argmax()),
    "softmax": lambda x, y: x.softmax(0) + y.log_softmax(-1),
    "norms": lambda x, y: F.layer_norm(x, (8,), y[0], y[1]) + F.rms_norm(y, (8,), x[2], 1e-5),
    "views": lambda x, y: x.t().reshape(4, 6)[1:, ::2].flatten()[-8:] * y[1].expand(2, 8),
    "joins": lambda x, y: (
        torch.cat([*x.chunk(3, 1)[::-1], y], 1) + torch.stack([x, y], 2).view(3, 16)
    ),
    "pads": lambda x, y: F.pad(x, (1, 2), value=3.0).tril(2) + y.triu()[:, :1],
    "indices": lambda x, y: x[:, y.argmax(1) - 8] + x.gather(1, y.argmax(1).expand(3, 3)),
    "integers": lambda x, y: x * (torch.arange(-9, 7, 2, device=x.device) // 3 % 4),
    "rounding": lambda x, y: (x * 3).floor() + (y * 3).ceil() * (x * 4).round() - (y * 5).trunc(),
    "near_zero": lambda x, y: ((x.abs() * 1e-6).log1p(), (y * 1e-6).expm1(), F.softplus(x - 9)),
    "logsumexp": lambda x, y: x.logsumexp(1) + F.mish(y).logsumexp(1),
    "cumsum": lambda x, y: (x.cumsum(0), torch.cat([x, y] * 20, 1).cumsum(1)),
    "topk": lambda x, y: (*x.topk(3), y.topk(2, 0, largest=False).values, *x.max(1)),
    "scatter": lambda x, y: x.scatter(1, y.argmax(1, True), 2.0).scatter_add(
        1, x.argmin(1, True).expand(3, 2), y
    ),
    "assignment": lambda x, y: assigned(x * 2, y),
    "losses": lambda x, y: (
        F.cross_entropy(x, y.argmax(1), ignore_index=2, label_smoothing=0.1),
        F.smooth_l1_loss(x, y) + F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
    ),
    "batch_norm": lambda x, y: (
        F.batch_norm(x, y[0] * 1, y[1].abs(), y[2], training=True)
        + F.batch_norm(x, y[0], y[1].abs())
    ),
    "pools": lambda x, y: F.max_pool1d(x, 2) + F.avg_pool1d(y, 2),
    "outer": lambda x, y: x[0, :, None] @ y[:1] + 1,
    "column_major": lambda x, y: x.t() * y.t(),
}


@on_each_device
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_is_part_of_one_launch(name, device):
    explanation = check(OPERATORS[name], *torch.randn(2, 3, 8, device=device))
    assert (len(explanation.launches), explanation.left) == (1, [])


@on_each_device
def test_products_are_part_of_one_launch(device):
    def layer(x, w, bias, batched):
        y = F.linear(F.silu(F.linear(x, w, bias)) + x, w)
        return torch.baddbmm(y, x, batched, beta=0.5, alpha=2) + (x @ bias)[..., None]

    shapes = (2, 3, 64), (64, 64), (64,), (2, 64, 64)
    tensors = [torch.randn(s, dtype=torch.bfloat16, device=device) / 4 for s in shapes]
    explanation = check(layer, *tensors)
    assert (len(explanation.launches), explanation.left) == (1, [])


@on_each_device
def test_what_is_unsupported_stays_with_pytorch(device):
    def layer(x, w):
        return ((x * 0.01 + 1).cumprod(1) * 0.1 @ w).relu()

    explanation = check(layer, *torch.randn(2, 256, 256, device=device).bfloat16())
    assert [step.operators for step in explanation.launches] == [
        ("mul", "add"),
        ("mul", "mm", "relu"),
    ]
    assert "cumprod, since Fata has no such" in str(explanation)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x * 2, torch.float64),
        (lambda x: x * 2, torch.uint8),
        (lambda x: x * 2**30 % 7, torch.int32),
        (lambda x: (x * 1e12).long() // 2**40, torch.float64),
        (lambda x: x[:0] * 2, torch.float32),
        (lambda x: x[x > 3] * 1, torch.int64),
        (lambda x: x.view(torch.int32) // 3, torch.float32),
    ],
)
def test_other_types_and_empty_tensors_stay_with_pytorch(function, dtype):
    x = torch.arange(8).to(dtype)
    explanation = fata.explain(function, x)
    assert torch.equal(explanation.result, function(x)) and not explanation.launches


@on_each_device
def test_int64_and_bool_inputs_are_exact(device):
    def elapsed(begin, end, counts):
        return torch.where(counts & (end > begin), (end - begin).float(), begin.float())

    begin = torch.tensor([2**62, -(2**40), 2**31, -1, 2**32 - 1, 7, 0], device=device)
    end = begin + torch.tensor([5, 9, -3, 2**33, 1, 0, 2], device=device)
    counts = torch.tensor([1, 0, 1, 1, 1, 1, 0] * 3, device=device).bool()[::3]
    explanation = fata.explain(elapsed, begin, end, counts)
    assert torch.equal(explanation.result, elapsed(begin, end, counts))
    assert (len(explanation.launches), explanation.left) == (1, [])


@on_each_device
def test_new_shapes_and_any_strides_are_right(device):
    def layer(x, w):
        return F.rms_norm(x, x.shape[-1:], eps=1e-5) @ w.t() / x.shape[0]

    def draw(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    function = compiled(layer)
    w = draw(24, 40)
    w[:, 36:] = math.nan
    for x, weight in [
        (draw(4, 32), draw(24, 32)),
        (draw(7, 32), draw(32, 24).t()),
        (draw(32, 5).t(), draw(24, 64)[:, ::2]),
        (draw(4, 37)[:, 1:], w[:, :36]),
        (draw(1, 32).expand(3, 32), draw(1 + 24 * 32)[1:].view(24, 32)),
    ]:
        assert check(layer, x, weight, under=function).launches


def test_further_shapes_run_in_pytorch(monkeypatch):
    monkeypatch.setattr(backend, "MOST_PLANS", 2)
    function = compiled(lambda x: x.exp() + 1, dynamic=True)
    calls = [check(lambda x: x.exp() + 1, torch.randn(n), under=function) for n in (2, 3, 4, 3)]
    assert [(len(c.launches), c.compilations) for c in calls] == [(1, 1), (1, 1), (0, 0), (1, 0)]
    assert "2 other shapes" in str(calls[2])


@on_each_device
def test_inputs_that_change_and_results_that_alias_are_as_in_eager(device):
    def update(x, counter):
        before = x * counter
        x.mul_(2).add_(1)
        counter.add_(1)
        return before, x[1], counter * 2, torch.rand_like(x) * x

    outcomes = []
    for function in (update, compiled(update)):
        torch.manual_seed(1)
        x, counter = torch.randn(3, 4, device=device), torch.tensor(3, device=device)
        outcomes.append((x, counter, *function(x, counter)))
        assert outcomes[-1][3].data_ptr() == x[1].data_ptr()
    torch.testing.assert_close(*outcomes)


@on_each_device
def test_training_gives_the_right_gradients(device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, F.gelu, batch_first=True)
    head = torch.nn.Sequential(torch.nn.RMSNorm(16, 1e-5), torch.nn.SiLU(), torch.nn.Linear(16, 5))
    model = torch.nn.Sequential(layer, head, torch.nn.Flatten(0, 1)).to(device)
    x, labels = torch.randn(2, 6, 16, device=device), torch.randint(5, (12,), device=device)

    def gradients(forward, x):
        return torch.autograd.grad(F.cross_entropy(forward(x), labels), model.parameters())

    function = compiled(model)
    forward = fata.explain(function, x)
    loss = F.cross_entropy(forward.result, labels)
    backward = fata.explain(torch.compiler.disable(loss.backward))
    assert forward.launches and backward.launches
    assert device == "cuda" or {left.operator for left in forward.left + backward.left} <= {"clone"}
    found = [parameter.grad.clone() for parameter in model.parameters()]
    eager = gradients(model, x)
    for three in zip(found, eager, gradients(model.double(), x.double()), strict=True):
        assert_as_good_as_eager(*three)


def test_a_small_model_trains_as_in_eager():
    tokens = torch.randint(256, (2, 40))
    losses = []
    for compiles in (True, False):
        torch.manual_seed(0)
        model = tiny("llama", "cpu", layers=1).float().train()
        forward = compiled(model) if compiles else model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[4] < losses[0] - 1 and losses[:5] == pytest.approx(losses[5:], rel=1e-4)


def test_max_autotune_stores_what_the_optimizer_finds(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def layer(x, w):
        return F.rms_norm(x, (64,), eps=1e-5) @ w

    tensors = torch.randn(2, 64), torch.randn(32, 64).t()
    check(layer, *tensors, under=compiled(layer, mode="max-autotune"))
    assert len(list(tmp_path.glob("fata/tuning/*.json"))) == 1


@pytest.mark.parametrize("options", [{"mode": "fastest"}, {"options": {"fastest": True}}])
def test_an_unknown_option_is_named(options):
    with pytest.raises(Exception, match="fastest"):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


def test_other_keywords_of_torch_compile_are_accepted():
    def named(module, example_inputs):
        return backend.backend(module, example_inputs, name="layer", mode=None)

    function = torch.compile(torch.exp, backend=named)
    assert check(torch.exp, torch.randn(4), under=function).launches


@needs_gpu
def test_launches_follow_the_stream_and_can_be_captured_on_cuda():
    def layer(x, w):
        return F.linear(F.linear(x, w).relu(), w)

    function = compiled(layer)
    x, w = (torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in ((4, 512), (512, 512)))
    expected = function(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        elsewhere = function(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = function(x, w)
    x.mul_(2)
    graph.replay()
    assert torch.equal(elsewhere, expected) and torch.equal(replayed, 2 * expected)
