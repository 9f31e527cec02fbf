"""What the tests of the torch.compile back end share."""

import math
import sys
from pathlib import Path

import fata
import pytest
import torch
import transformers
from fata._torch.backend import backend
from gpu_marks import needs_gpu
from tolerance import assert_computes

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.fixture
def emulated(build_dir, emulate):
    """Runs cases of emulated_compile.py."""

    def run(*cases):
        settings = {
            "FATA_BUILD": str(build_dir),
            "FATA_CUDA_LIB": str(build_dir / "emulator"),
            "FATA_EMULATOR_SEED": "1",
            "PYTHONPATH": str(Path(fata.__file__).parents[1]),
            # PyTorch must not load the emulator in the place of its own libraries.
            "LD_LIBRARY_PATH": "",
        }
        script = Path(__file__).with_name("emulated_compile.py")
        result = emulate(sys.executable, script, *cases, **settings)
        assert result.returncode == 0, result.stderr

    return run


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


def check(function, *args, under=None):
    """Returns the explanation. `under` is the function as it is compiled already."""
    explanation = fata.explain(under or function, *args)
    assert_computes(explanation.result, function, *args)
    return explanation


def grouped(q, k):
    return k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)


def scores_of(q, k):
    return q @ grouped(q, k).transpose(-1, -2) / math.sqrt(q.shape[-1])


def distances(q, k):
    """From each query, which are the last positions, back to each key."""
    rows, length = q.shape[2], k.shape[2]
    mine = torch.arange(length - rows, length, device=q.device)
    return mine[:, None] - torch.arange(length, device=q.device)


def soft_capped(q, k, v, per_head):
    scores = 3 * torch.tanh(scores_of(q, k) / 3)
    scores = scores.masked_fill(distances(q, k) < 0, -math.inf)
    return scores.softmax(-1) @ grouped(q, v)


def alibi(q, k, v, per_head):
    back = distances(q, k)
    scores = scores_of(q, k) - per_head.abs()[:, None, None] * back / 16
    weights = torch.where(back >= 0, scores, -math.inf).softmax(-1, dtype=widened_type(q))
    return weights.to(q.dtype) @ grouped(q, v)


def widened_type(x):
    return torch.promote_types(x.dtype, torch.float32)


def windowed(q, k, v, per_head):
    back = distances(q, k)
    seen = (back >= 0) & (back < 48)
    return scores_of(q, k).masked_fill(~seen, -math.inf).softmax(-1) @ grouped(q, v)


def sink(q, k, v, per_head):
    scores = scores_of(q, k)
    sinks = per_head.reshape(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    joined = torch.cat([scores, sinks], dim=-1)
    joined = joined - joined.max(dim=-1, keepdim=True).values
    return joined.softmax(-1)[..., :-1] @ grouped(q, v)


def sink_by_hand(q, k, v, per_head):
    folded = q.unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("bhgqd,bhkd->bhgqk", folded, k) * q.shape[-1] ** -0.5
    sinks = per_head.reshape(k.shape[1], -1, 1, 1)
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    e = (scores - top).exp()
    weights = e / (e.sum(-1, keepdim=True) + (sinks - top).exp())
    return torch.einsum("bhgqk,bhkd->bhgqd", weights, v).flatten(1, 2)


def fused(q, k, v, per_head):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def triangular(q, k, v, per_head):
    rows, length = q.shape[2], k.shape[2]
    seen = torch.ones(rows, length, dtype=torch.bool, device=q.device).tril(length - rows)
    return scores_of(q, k).masked_fill(~seen, -math.inf).softmax(-1) @ grouped(q, v)


ATTENTIONS = [soft_capped, alibi, windowed, sink, sink_by_hand, fused, triangular]


def attention_inputs(rows, length, device, heads=(4, 2), width=64, dtype=torch.bfloat16):
    shapes = [(1, heads[0], rows, width), *[(1, heads[1], length, width)] * 2, (heads[0],)]
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def tiny(family, device, layers=2):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        initializer_range=0.1,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to(device).eval()
