"""The example programs as a PyTorch user would write them, with inputs of the same shapes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


def rms(x: Tensor, gain: Tensor | None = None) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], gain, 1e-6)


def rmsnorm_linear(x: Tensor, gain: Tensor, w: Tensor) -> Tensor:
    return functional.linear(rms(x, gain), w)


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def ffn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return functional.linear(gated_mlp(x, gate, up), down)


def lora(x: Tensor, w: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return functional.linear(x, w) + functional.linear(functional.linear(x, a), b)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def qknorm_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(rms(q), rms(k), v)


def ntrans(h: Tensor, x: Tensor, alpha: Tensor) -> Tensor:
    return functional.normalize(x + alpha * (functional.normalize(h) - x))


ROWS, WIDTH, HIDDEN, KV_HEADS, HEADS, HEAD_DIM, POSITIONS, PAGE = 8, 2048, 8192, 8, 32, 64, 1024, 64


def layer(x: Tensor, keys: Tensor, values: Tensor, *weights: Tensor) -> Tensor:
    """Every row is at the last position. The caches are [rows, heads, positions, width]."""
    attention_gain, wq, wk, wv, wo, frequencies, ffn_gain, gate, up, down = weights
    h = rms(x, attention_gain)
    q, k, v = (functional.linear(h, w).view(ROWS, -1, 1, HEAD_DIM) for w in (wq, wk, wv))
    angle = (POSITIONS - 1) * frequencies.repeat(2)
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    half = HEAD_DIM // 2
    q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
    keys[:, :, -1:], values[:, :, -1:] = k, v
    x = x + functional.linear(attention(q, keys, values).reshape(ROWS, -1), wo)
    return x + ffn(rms(x, ffn_gain), gate, up, down)


def draw_layer() -> list[Tensor]:
    def matrix(rows: int, columns: int) -> Tensor:
        return randn(rows, columns) / math.sqrt(columns)

    caches = [randn(ROWS, KV_HEADS, POSITIONS, HEAD_DIM) for _ in range(2)]
    qkv = [matrix(heads * HEAD_DIM, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    frequencies = torch.rand(HEAD_DIM // 2, device="cuda")
    attending = [randn(WIDTH), *qkv, matrix(WIDTH, HEADS * HEAD_DIM), frequencies]
    feeding = [randn(WIDTH), matrix(HIDDEN, WIDTH), matrix(HIDDEN, WIDTH), matrix(WIDTH, HIDDEN)]
    return [randn(ROWS, WIDTH), *caches, *attending, *feeding]


def page_layer(inputs: list[Tensor]) -> list[Tensor]:
    """Adds the step's inputs and the page table, and lays the caches out in pages."""
    x, keys, values, *weights = inputs
    request = torch.arange(ROWS, dtype=torch.int32, device="cuda")
    table = torch.arange(ROWS * POSITIONS // PAGE, dtype=torch.int32, device="cuda")
    pages = [
        cache.view(ROWS, KV_HEADS, -1, PAGE, HEAD_DIM).transpose(1, 2).contiguous()
        for cache in (keys, values)
    ]
    return [torch.full_like(request, POSITIONS - 1), request, x, table, *pages, *weights]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def shaped(*shapes: tuple[int, ...]) -> Callable[[], list[Tensor]]:
    return lambda: [randn(*shape) for shape in shapes]


class Example(NamedTuple):
    function: Callable[..., Tensor]
    draw: Callable[[], list[Tensor]]
    attends: bool = False
    for_fata: Callable[[list[Tensor]], list[Tensor]] = list


SQUARE = (4096, 4096)
DRAFTS = shaped((1, 16, 32, 64), (1, 2, 4096, 64), (1, 2, 4096, 64))
EXAMPLES = {
    "rmsnorm_linear": Example(rmsnorm_linear, shaped((8, 4096), (4096,), (6144, 4096))),
    "gated_mlp": Example(gated_mlp, shaped((8, 4096), SQUARE, SQUARE)),
    "ffn": Example(ffn, shaped((8, 2048), (8192, 2048), (8192, 2048), (2048, 8192))),
    "lora": Example(lora, shaped((8, 4096), SQUARE, (16, 4096), (4096, 16))),
    "gqa": Example(attention, shaped((1, 16, 1, 128), *2 * [(1, 2, 8192, 128)]), True),
    "gqa_speculative": Example(attention, DRAFTS, True),
    "mha": Example(attention, shaped((1, 32, 16, 64), *2 * [(1, 32, 4096, 64)]), True),
    "qknorm_attention": Example(qknorm_attention, DRAFTS, True),
    "ntrans": Example(ntrans, shaped((8, 4096), (8, 4096), (4096,))),
    "layer": Example(layer, draw_layer, True, page_layer),
}
