"""Programs whose results depend on the precision of a type, beside eager PyTorch's.

As a script, it runs the named cases on the GPU emulator, whose memory the host can reach."""

import ctypes
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from libfata import Library, Program
from tolerance import assert_as_good_as_eager, widened
from torch.nn import functional as nn

TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "i32": torch.int32,
    "i64": torch.int64,
}
NAN, INF = float("nan"), float("inf")


class Case(NamedTuple):
    text: str
    function: Callable
    # For each input its values, or the deviation to draw them with. The default is 1.
    inputs: tuple = ()
    bitwise: bool = False


def rms(x):
    return nn.rms_norm(x, x.shape[-1:], eps=1e-6)


def attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def attention_case(kind, more="", function=attention, inputs=()):
    return Case(
        f"input q: {kind}[2, 4, 64]\ninput k: {kind}[2, 300, 64]\ninput v: {kind}[2, 300, 64]\n"
        f"s = matmul(q, transpose(k)) / 8\n{more}\noutput y = {kind}(matmul(softmax(s, -1), v))",
        function,
        inputs,
    )


def masked_attention(q, k, v):
    seen = torch.arange(300, device=q.device) < 100 * torch.arange(4, device=q.device)[:, None]
    return torch.where(seen, q @ k.mT / 8, -INF).softmax(-1) @ v


def sink_beside_a_late_mask(s, t, v):
    e = (s < t) * (s - s.amax(-1, keepdim=True)).exp()
    return e / (e.sum(-1, keepdim=True) + (1 - t).exp()) @ v


def padded_row(kind, cache, keys=1025):
    """All scores tie at the mask's value, and the last split has one key."""
    return Case(
        f"input q: {kind}[1, 4, 64]\n{cache} k: {kind}[1, {keys}, 64]\n"
        f"{cache} v: {kind}[1, {keys}, 64]\ninput mask: f32[{keys}]\n"
        f"output y = {kind}(matmul(softmax(matmul(q, transpose(k)) + mask, -1), v))",
        lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1).to(v.dtype) @ v,
        (0, 1, 1, [-1e9] * keys),
    )


def norm_then_linear(deviation, gain):
    """The norm's denominator moves behind the product, whose operand is then x times the gain."""
    return Case(
        "input x: f16[3, 1500]\nweight g: f16[1500]\nweight w: f16[40, 1500]\n"
        "output y = f16(linear(rms_norm(x, 1e-12) * g, w))",
        lambda x, g, w: nn.linear(nn.rms_norm(x, (1500,), g, 1e-12), w),
        (deviation, gain, 0.03),
    )


def by_elements(expression, function, values):
    """Each element has its own relative error, as its quotient by the right value."""
    right = function(torch.tensor(values, dtype=torch.float32).double()).tolist()
    return Case(
        f"input x: f32[{len(values)}]\ninput right: f32[{len(values)}]\n"
        f"output y = {expression} / right",
        lambda x, right: function(x) / right,
        ([float(x) for x in values], right),
    )


def exactly(declarations, expression, function, *inputs):
    lines = [f"input {declaration}" for declaration in declarations]
    return Case("\n".join([*lines, f"output y = {expression}"]), function, inputs, bitwise=True)


LARGE = [1_700_000_000_000, 2**31, -(2**32) - 5, 2**63 - 1]
ANGLES = [1e-30, -0.3, 3.1415, math.pi, -math.pi / 2, 40000.5, 1e12, -1e20, 3e38]
ROUNDED = [1.0001, 70000.0, -1e-8, 0.1]
MASK = "s = select(iota(300) < reshape(iota(4), [4, 1]) * 100, s, -inf)"

CASES = {
    **{
        f"{kind}-mlp": Case(
            f"input x: {kind}[5, 520]\nweight a: {kind}[1100, 520]\nweight b: {kind}[72, 1100]\n"
            f"output y = {kind}(linear(silu(linear(rms_norm(x, 1e-6), a)), b))",
            lambda x, a, b: nn.linear(nn.silu(nn.linear(rms(x), a)), b),
            (1, 0.05, 0.03),
        )
        for kind in ("f32", "f16", "bf16")
    },
    **{f"{kind}-attention": attention_case(kind) for kind in ("f32", "f16", "bf16")},
    **{f"{kind}-masked": attention_case(kind, MASK, masked_attention) for kind in ("f32", "bf16")},
    "f32-padded-row": padded_row("f32", "input", 4097),
    "bf16-padded-row": padded_row("bf16", "input"),
    "f16-padded-row-of-a-cache": padded_row("f16", "state"),
    "f16-large-scores": Case(
        "input q: f16[1, 1, 64]\ninput k: f16[1, 600, 64]\ninput v: f16[1, 600, 64]\n"
        "output y = f16(matmul(softmax(matmul(q, transpose(k)) + 3000, -1), v))",
        lambda q, k, v: (q.to(wider(q)) @ k.mT.to(wider(q)) + 3000).softmax(-1).to(v.dtype) @ v,
        (0.1, 1, 1),
    ),
    "sine": by_elements("sin(x)", torch.sin, ANGLES),
    "cosine": by_elements("cos(x)", torch.cos, ANGLES),
    "small-exponentials": by_elements("log(exp(x))", lambda x: x.exp().log(), [-86, -87, -90]),
    "f16-transposed": Case(
        "input x: f16[9, 1100]\ninput w: f16[1100, 48]\noutput y = matmul(x, w)", torch.matmul
    ),
    "f16-large-operand": norm_then_linear(5000, 30),
    "f16-small-operand": norm_then_linear(1e-3, 1e-2),
    "f32-spelt-product": Case(
        "input x: f32[3, 1, 512]\nweight w: f32[64, 512]\noutput y = sum(x * w, -1)",
        lambda x, w: (x * w).sum(-1, keepdim=True),
    ),
    "f32-beside-an-operand": Case(
        "input a: f32[64, 4, 64]\nweight w: bf16[256, 256]\n"
        "r = reshape(a * a + 1000.0, [64, 256])\n"
        "output y = bf16(linear(r, w) * 0 + (r - 1000.0))",
        lambda a, w: ((a * a + 1000).view(64, 256) - 1000).to(w.dtype),
    ),
    "f32-largest-operand": Case(
        "input x: f32[256, 256]\ninput w: f32[256, 256]\noutput y = matmul(x, w)",
        torch.matmul,
        ([[torch.finfo(torch.float32).max, *[1.0] * 255]] * 256, 0.01),
    ),
    "f32-infinite-operand": Case(
        "input x: bf16[256, 256]\ninput w: f32[256, 256]\noutput y = matmul(f32(x), w)",
        lambda x, w: x.to(w.dtype) @ w,
        ([[INF, *[1.0] * 255]] * 256, 1),
    ),
    "f32-quotient-after-a-product": Case(
        "input x: bf16[256, 256]\ninput w: bf16[256, 256]\ninput s: f32[256]\n"
        "input t: f32[256]\n"
        "output y = f32(linear(x, w)) * s / t",
        lambda x, w, s, t: nn.linear(x, w).to(s.dtype) * s / t,
        (1, 1, [1e-30] * 256, [1e-39] * 256),
    ),
    "divided-scores": Case(
        "input x: f32[8, 300]\ns = select(x > 9, x, -1e9) / 0.7\n"
        "output y = sum(softmax(s, -1) * x, -1)",
        lambda x: ((torch.where(x > 9, x, -1e9) / 0.7).softmax(-1) * x).sum(-1, keepdim=True),
    ),
    "f16-scaled-gradient": Case(
        "input g: f32[256, 128]\ninput w: f16[128, 64]\noutput y = f16(matmul(f16(g * 1e8), w))",
        lambda g, w: (g * 1e8).to(w.dtype) @ w,
        (1e-8, 1),
    ),
    "f16-three-factors": Case(
        "input w: f16[256, 256]\ninput a: f16[128, 1, 256]\ninput b: f16[256]\n"
        "output y = f16(sum(w * a * b, -1))",
        lambda w, a, b: (w * a * b).sum(-1, keepdim=True),
        (1e-3, 300, 300),
    ),
    "turned-late-mask": Case(
        "input s: f32[4, 32]\ninput m: f32[2, 2, 4, 32]\ninput v: f32[32, 8]\n"
        "e = exp(s - max(s, -1)) * (m > 0)\n"
        "output y = matmul(transpose(e / sum(e, -1), [1, 0, 2, 3]), v)",
        lambda s, m, v: torch.where(m > 0, s, -INF).softmax(-1).transpose(0, 1) @ v,
    ),
    "one-key": Case(
        "input s: f32[4, 1]\ninput v: f32[1, 1]\noutput y = matmul(softmax(s, -1) * 0.5, v)",
        lambda s, v: s.softmax(-1) * 0.5 @ v,
    ),
    "sink-beside-a-late-mask": Case(
        "input s: f32[4, 32]\ninput t: f32[4, 1]\ninput v: f32[32, 8]\n"
        "e = (s < t) * exp(s - max(s, -1))\noutput y = matmul(e / (sum(e, -1) + exp(1 - t)), v)",
        sink_beside_a_late_mask,
    ),
    "f32-router": Case(
        "input x: bf16[3, 512]\nweight w: bf16[64, 512]\n"
        "output y = linear(rms_norm(f32(x), 1e-6), f32(w))",
        lambda x, w: nn.linear(rms(x.to(wider(x))), w.to(wider(w))),
    ),
    "f32-by-f16": Case(
        "input x: f32[3, 512]\nweight w: f16[64, 512]\noutput y = linear(x, w)",
        lambda x, w: nn.linear(x, w.to(x.dtype)),
    ),
    "f32-long-column-sum": Case(
        "input x: f32[40000, 8]\noutput y = sum(x * x, 0)", lambda x: (x * x).sum(0, keepdim=True)
    ),
    "rounding": exactly(["x: f32[4]"], "x - f32(f16(x))", lambda x: x - x.half().float(), ROUNDED),
    "rounding-by-promotion": exactly(
        ["x: f32[4]"], "x - bf16(x)", lambda x: x - x.bfloat16(), ROUNDED
    ),
    "rounding-through-a-view": exactly(
        ["x: f32[4]"],
        "f32(reshape(f16(x), [2, 2]))",
        lambda x: x.half().view(2, 2).float(),
        ROUNDED,
    ),
    "rounding-then-compared": exactly(
        ["x: bf16[4]"], "x <= bf16(0.1)", lambda x: (x <= 0.1).bfloat16(), ROUNDED
    ),
    "nan-in-maximum": exactly(
        ["a: f32[3]", "b: f32[3]"],
        "maximum(a, b) + minimum(b, a)",
        lambda a, b: torch.maximum(a, b) + torch.minimum(b, a),
        [NAN, 1, 2],
        [0, NAN, 3],
    ),
    "clamp": exactly(
        ["x: f32[5]", "a: f32[5]", "b: f32[5]"],
        "clamp(x, a, b)",
        torch.clamp,
        [NAN, 1, 1, 0, NAN],
        [0, NAN, 0, 5, 5],
        [2, 2, NAN, 3, 3],
    ),
    "pow-and-abs": exactly(
        ["a: f32[4]", "b: f32[4]"],
        "pow(a, b) + 1 / abs(a)",
        lambda a, b: a**b + 1 / a.abs(),
        [1, -0.0, -2, -1],
        [INF, 0, 3, 0.5],
    ),
    "i64": exactly(
        ["a: i64[4]"],
        "a * 6364136223846793005 + remainder(a, 1000)",
        lambda a: a * 6364136223846793005 + a.fmod(1000),
        LARGE,
    ),
    "i64-to-i32": exactly(["a: i64[4]"], "i64(i32(a))", lambda a: a.int().long(), LARGE),
    "i32-wraps": exactly(
        ["a: i32[2]"], "f32(a + a) * 1.5", lambda a: (a + a).float() * 1.5, [2**31 - 1, -(2**31)]
    ),
    "real-to-i64": exactly(["x: f32[3]"], "i64(x)", lambda x: x.long(), [1e12, -3e18, -2.7]),
    "i64-indices": exactly(
        ["x: f32[4]", "i: i64[2]"],
        "gather(x, 0, i - 4294967296)",
        lambda x, i: x[i - 2**32],
        ROUNDED,
        [2**32 + 3, 2**32],
    ),
}


def wider(x):
    return torch.promote_types(x.dtype, torch.float32)


def make_input(layout, given):
    values = torch.tensor(given) if isinstance(given, list) else torch.randn(layout.dims) * given
    return values.to(TYPES[layout.type])


def check(library, case, device, place):
    """`place` gives a copy of a tensor on the device."""
    torch.manual_seed(0)
    with Program(library, f"fata 1\n{case.text}\n", device.encode()) as program:
        *layouts, result = program.layouts
        inputs = list(map(make_input, layouts, case.inputs or [1] * len(layouts)))
        tensors = [*map(place, inputs), place(torch.ones(result.dims, dtype=TYPES[result.type]))]
        program.launch([tensor.data_ptr() for tensor in tensors])
    found, eager = tensors[-1].cpu(), case.function(*inputs)
    if case.bitwise:
        torch.testing.assert_close(found, eager, rtol=0, atol=0, equal_nan=True)
    else:
        assert_as_good_as_eager(found, eager, case.function(*map(widened, inputs)))


def on_emulator(tensor):
    address = ctypes.c_void_p()
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(tensor.nbytes)) == 0
    memory = (ctypes.c_char * tensor.nbytes).from_address(address.value)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, file=sys.stderr)
        check(Library(Path(os.environ["FATA_BUILD"])), CASES[name], "cuda", on_emulator)
