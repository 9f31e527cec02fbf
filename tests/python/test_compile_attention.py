"""Attention and whole decoders under torch.compile(backend="fata")."""

import copy
import math

import fata
import pytest
import torch
import torch.nn.functional as F
import transformers
from compile_cases import (  # noqa: F401
    ATTENTIONS,
    attention_inputs,
    check,
    compiled,
    emulated,
    fresh_dynamo,
    on_each_device,
    scores_of,
    soft_capped,
    tiny,
)
from tolerance import assert_as_good_as_eager


@on_each_device
@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("attention", ATTENTIONS, ids=lambda function: function.__name__)
def test_attention_is_one_launch_at_any_length(attention, rows, device):
    function = compiled(attention)
    for compilations, length in [(1, 70), (0, 71), (0, 33), (0, 640)]:
        inputs = attention_inputs(rows, length, device)
        for cache in inputs[1:3]:
            torch._dynamo.maybe_mark_dynamic(cache, 2)
        explanation = check(attention, *inputs, under=function)
        assert (len(explanation.launches), explanation.left) == (1, [])
        assert explanation.compilations == compilations


@on_each_device
@pytest.mark.parametrize("dynamic", [None, True])
def test_the_used_part_of_a_cache_is_read_where_it_lies(dynamic, device):
    def attention(q, k, v, mask, scale=0.2):
        return (q @ k.mT * scale).masked_fill(mask, -math.inf).softmax(-1) @ v

    function = compiled(attention, dynamic=dynamic)
    q = torch.randn(2, 3, 1, 32, dtype=torch.float16, device=device)
    caches = torch.full((2, 2, 200, 3, 32), math.nan, dtype=q.dtype, device=device)
    calls = []
    for length in (9, 10, 77, 131):
        caches[:, :, :length].normal_()
        mask = torch.rand(2, 1, 1, length, device=device) < 0.2
        calls.append(
            check(attention, q, *caches[:, :, :length].transpose(2, 3), mask, under=function)
        )
    assert [len(call.launches) for call in calls] == [1] * 4
    assert [call.compilations for call in calls[2:]] == [0, 0]


@pytest.mark.parametrize(
    "rest",
    [
        lambda weights, v: (weights @ v, weights),
        lambda weights, v: weights @ v + weights.square().sum(-1, keepdim=True),
        lambda weights, v: weights @ (v - v.mean(2, keepdim=True)),
        lambda weights, v: weights @ v + v[:, :, -1:],
        lambda weights, v: weights @ v.flip(2) * v.shape[2],
        lambda weights, v: weights[..., 1:] @ v[:, :, 1:],
    ],
)
def test_other_uses_of_the_length_are_right(rest):
    def attention(q, k, v):
        return rest(scores_of(q, k).softmax(-1), v)

    function = compiled(attention)
    for length in (5, 9, 20):
        check(attention, *attention_inputs(2, length, "cpu", heads=(2, 2))[:3], under=function)


@on_each_device
def test_fused_attention_takes_its_masks(device):
    def attention(q, k, v, mask):
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
        return causal + F.scaled_dot_product_attention(q, v, k, mask)

    mask = torch.rand(5, 19, device=device) < 0.7
    explanation = check(attention, *attention_inputs(5, 19, device, heads=(2, 2))[:3], mask)
    assert (len(explanation.launches), explanation.left) == (1, [])


def with_gradients(function, grad, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("masked", [False, True])
def test_long_attention_runs_forward_and_backward(masked, dtype, device):
    mask = torch.rand(300, 300, device=device) < 0.7 if masked else None
    if masked:
        mask[7] = False

    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=True)

    inputs = attention_inputs(300, 300, device, width=32, dtype=dtype)[:3]
    grad = torch.randn_like(inputs[0])
    run = torch.compiler.disable(with_gradients, recursive=False)
    found = fata.explain(run, compiled(attention), grad, *inputs)
    assert device == "cuda" or (len(found.launches), found.left) == (2, [])
    exact = with_gradients(attention, grad, *(x.double() for x in inputs))
    for three in zip(found.result, with_gradients(attention, grad, *inputs), exact, strict=True):
        assert_as_good_as_eager(*three)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_operators_of_a_gpus_attention_run_forward_and_backward(kernel):
    """Tracing needs no kernel of PyTorch's, so this runs on the CPU."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    more = () if kernel == "flash" else (None, True)

    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = attention_inputs(37, 37, "cpu", heads=(2, 2), width=32)[:3]
    grad = torch.randn_like(inputs[0])
    function = compiled(lambda *x: operator(*x, *more, 0.0, True)[0])
    exact = with_gradients(attention, grad, *(x.double() for x in inputs))
    found, eager = (with_gradients(f, grad, *inputs) for f in (function, attention))
    for three in zip(found, eager, exact, strict=True):
        assert_as_good_as_eager(*three)


@on_each_device
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_a_cache_is_updated_in_place(rows, device):
    def step(q, k, v, fresh, places):
        k[:, :, places] = fresh * 2
        v.index_copy_(2, places % v.shape[2], fresh)
        return soft_capped(q, k, v, None)

    q, k, v, _ = attention_inputs(rows, 40, device)
    fresh, places = torch.randn_like(k[:, :, :rows]), torch.arange(-rows, 0, device=device)
    mine = k.clone(), v.clone()
    explanation = fata.explain(step, q, *mine, fresh, places)
    exact = step(q.double(), k.double(), v.double(), fresh.double(), places)
    assert_as_good_as_eager(explanation.result, step(q, k, v, fresh, places), exact)
    assert torch.equal(mine[0], k) and torch.equal(mine[1], v)
    assert "copy_" not in str(explanation) and bool(explanation.left) == (rows == 20)


@on_each_device
@pytest.mark.parametrize(("family", "batch"), [("llama", 1), ("qwen3", 2)])
@torch.no_grad()
def test_a_transformers_model_decodes_in_one_launch(family, batch, device):
    model = tiny(family, device)
    tokens = torch.randint(256, (batch, 9), device=device)
    runs = []
    for own, compiles in ((model, True), (model, False), (copy.deepcopy(model).double(), False)):
        cache = transformers.StaticCache(config=model.config, max_cache_len=50)
        own(tokens[:, :5], past_key_values=cache)
        step = compiled(own, fullgraph=True) if compiles else torch.compiler.disable(own)
        runs.append(
            [
                fata.explain(step, token.clone(), past_key_values=cache)
                for token in tokens[:, 5:].split(1, dim=1)
            ]
        )
        assert cache.get_seq_length() == 9
    assert [(len(step.launches), step.compilations) for step in runs[0]] == [(1, 1)] + [(1, 0)] * 3
    assert {left.operator for left in runs[0][0].left} == {"copy_"}
    assert_as_good_as_eager(*(torch.cat([step.result.logits for step in run]) for run in runs))


@on_each_device
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate_takes_a_compiled_model(cache, device):
    model = tiny("llama", device).float()
    prompts = torch.randint(1, 256, (2, 6), device=device)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6], device=device)

    def generate():
        options = {"cache_implementation": cache, "disable_compile": True, "pad_token_id": 0}
        return model.generate(prompts, attention_mask=mask, max_new_tokens=5, **options)

    expected = generate()
    model.forward = compiled(model.forward)
    explanation = fata.explain(torch.compiler.disable(generate, recursive=False))
    assert explanation.launches and torch.equal(explanation.result, expected)


def test_launches_are_right_on_the_emulated_gpu(emulated):  # noqa: F811
    emulated("attention:sink:1", "attention:windowed:32", "decoder:qwen3:2")
