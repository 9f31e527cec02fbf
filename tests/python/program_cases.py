"""Small copies of the example programs, and what they compute in PyTorch."""

import re

import torch
from conftest import ROOT
from torch.nn import functional as nn

EXAMPLES = {path.stem: path for path in sorted((ROOT / "examples").glob("*.fata"))}

# Distinct, so that swapped axes show.
SMALL_SIZES = {
    "rows": 3,
    "width": 14,
    "outputs": 11,
    "hidden": 19,
    "rank": 4,
    "heads": 6,
    "kv_heads": 2,
    "group": 5,
    "queries": 7,
    "positions": 18,
    "page": 9,
    "head_dim": 8,
}


def rms(x, gain=None):
    return nn.rms_norm(x, x.shape[-1:], gain, 1e-6)


def attention(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def gated_mlp(x, gate, up):
    return nn.silu(nn.linear(x, gate)) * nn.linear(x, up)


def ffn(x, gate, up, down):
    return nn.linear(gated_mlp(x, gate, up), down)


def rotate(x, angle):
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angle)
    return torch.cat([turned.real, turned.imag], -1)


def layer(position, request, x, _pages, keys, values, gain, wq, wk, wv, wo, frequencies, *rest):
    ffn_gain, *mlp = rest
    mixed = []
    for h, at, own in zip(rms(x, gain), position.long(), request.long(), strict=True):
        q, k, v = (nn.linear(h, w).view(1, -1, keys.shape[-1]) for w in (wq, wk, wv))
        k = torch.cat([keys[own, :at], rotate(k, at * frequencies)])
        v = torch.cat([values[own, :at], v])
        heads = (t.transpose(0, 1) for t in (rotate(q, at * frequencies), k, v))
        mixed.append(attention(*heads).flatten())
    x = x + nn.linear(torch.stack(mixed), wo)
    return x + ffn(rms(x, ffn_gain), *mlp)


FUNCTIONS = {
    "rmsnorm_linear": lambda x, g, w: nn.linear(rms(x, g), w),
    "gated_mlp": gated_mlp,
    "ffn": ffn,
    "lora": lambda x, w, a, b: nn.linear(x, w) + nn.linear(nn.linear(x, a), b),
    "gqa": attention,
    "gqa_speculative": attention,
    "mha": attention,
    "qknorm_attention": lambda q, k, v: attention(rms(q), rms(k), v),
    "ntrans": lambda h, x, a: nn.normalize(x + a * (nn.normalize(h) - x)),
    "layer": layer,
}


def shrunken(name, **sizes):
    text = EXAMPLES[name].read_text()
    for size, value in (SMALL_SIZES | sizes).items():
        text = re.sub(rf"^{size} = \d+$", f"{size} = {value}", text, flags=re.MULTILINE)
    return text


COLUMNS_LAST = """fata 1
input x: bf16[11, 1100]
weight gate: bf16[1100, 136]
weight up: bf16[1100, 136]
weight down: f16[136, 344]
h = rms_norm(x, 1e-6)
output y = matmul(silu(matmul(h, gate)) * matmul(h, up), down)
"""


def positions_first(batch=2, positions=333, heads=3, queries=2, head_dim=64):
    """Attention with a bias, over keys and values that are [batch, positions, heads, head_dim]."""
    return f"""fata 1
input q: bf16[{batch}, {heads}, {queries}, {head_dim}]
input k: bf16[{batch}, {positions}, {heads}, {head_dim}]
input v: bf16[{batch}, {positions}, {heads}, {head_dim}]
input bias: f32[{heads}, {queries}, {positions}]
scores = matmul(q, transpose(k, [0, 2, 3, 1])) * rsqrt({head_dim}) + bias
output y = bf16(matmul(softmax(scores, -1), transpose(v, [0, 2, 1, 3])))
"""
