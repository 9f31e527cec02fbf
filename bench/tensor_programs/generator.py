"""Seeded tensor programs of realistic, uneven sizes, each with the eager code that a PyTorch user
would write for it, and the programs that have targets of their own. It needs no PyTorch."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# What an H100 reaches: a copy, cuBLAS on 16-bit types, and cuBLAS on f32.
BYTES_A_US, FLOPS_A_US, F32_FLOPS_A_US = 3.0e6, 8.0e8, 5.0e7
# With a floor between these, eager takes about 5 us to 1 ms.
LEAST_FLOOR_US, MOST_FLOOR_US = 1.0, 150.0

ROWS = (1, 7, 17, 33, 100, 257, 1000, 2048, 3000)
MANY_ROWS = (100, 257, 1000, 2048, 3000, 4097, 8200)
WIDTHS = (768, 1000, 1536, 2560, 4096, 5120, 11008, 1001, 2050, 3420)
HEAD_WIDTHS = (64, 64, 72, 80, 96, 128, 128, 256)
ACTIVATIONS = {
    "relu": "F.relu({})",
    "silu": "F.silu({})",
    "gelu": "F.gelu({})",
    "gelu_tanh": "F.gelu({}, approximate='tanh')",
    "tanh": "torch.tanh({})",
}


class Case(NamedTuple):
    name: str
    text: str
    most_ratio: float = 1.5  # Of Fata's time to the rival's.
    against_copy: bool = False  # The rival is a copy that moves as many bytes, and not eager.


def floor_us(size: float, flops: float, in_f32: bool) -> float:
    return max(size / BYTES_A_US, flops / (F32_FLOPS_A_US if in_f32 else FLOPS_A_US))


class Draft:
    """A program as it is drawn. The scale shrinks its sizes, and changes no choice."""

    def __init__(self, seed: str, scale: float) -> None:
        self.random = random.Random(seed)
        self.scale = scale
        self.type = self.pick(*4 * ["bf16"], *2 * ["f16"], "f32")
        self.lines = ["fata 1"]
        self.tags: list[str] = []
        self.bytes = self.flops = 0

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def variant(self, *names: str) -> str:
        """A choice that shows in the program's name."""
        self.tags.append(self.pick(*names))
        return self.tags[-1]

    def size(self, *choices: int) -> int:
        """Small sizes stay, and a multiple of 8 stays one."""
        n = self.pick(*choices)
        shrunk = max(min(n, 33), round(n * self.scale))
        return shrunk + -shrunk % 8 if n % 8 == 0 else shrunk + (shrunk % 8 == 0)

    def count(self, *choices: int) -> int:
        """Of batches or heads."""
        n = self.pick(*choices)
        return max(min(n, 2), round(n * self.scale))

    def sizes(self, *sizes: int, flops: int = 0) -> None:
        self.tags.append("x".join(map(str, sizes)))
        self.flops += flops

    def input(self, names: str, *dims: int, dtype: str = "", role: str = "input") -> None:
        dtype = dtype or self.type
        for name in names.split():
            self.lines.append(f"{role} {name}: {dtype}{list(dims)}")
            self.bytes += math.prod(dims) * int(dtype[-2:]) // 8

    def weight(self, names: str, *dims: int) -> None:
        self.input(names, *dims, role="weight")

    def write(self, *lines: str) -> None:
        self.lines += lines

    def output(self, expression: str, name: str = "y") -> None:
        self.write(f"output {name} = {self.type}({expression})")

    def eager(self, *statements: str) -> None:
        self.write("# eager: " + "; ".join(statements))

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"


def product_sizes(
    d: Draft, products: int = 1, rows: tuple[int, ...] = ROWS
) -> tuple[int, int, int]:
    m, n, k = d.size(*rows), d.size(*WIDTHS), d.size(*WIDTHS)
    d.sizes(m, n, k, flops=2 * m * n * k * products)
    return m, n, k


def product(d: Draft) -> None:
    spelling = d.variant("nt", "nn", "tn", "tt", "left", "left_turned", "sum")
    m, n, k = product_sizes(d)
    d.input("x", *((k, m) if spelling in ("tn", "tt") else (m, k)))
    d.weight("w", *((k, n) if spelling in ("nn", "tn") else (n, k)))
    text, eager = {
        "nt": ("linear(x, w)", "F.linear(x, w)"),
        "nn": ("matmul(x, w)", "x @ w"),
        "tn": ("matmul(transpose(x), w)", "x.T @ w"),
        "tt": ("matmul(transpose(x), transpose(w))", "x.T @ w.T"),
        "left": ("matmul(w, transpose(x))", "w @ x.T"),
        "left_turned": ("transpose(matmul(w, transpose(x)))", "F.linear(x, w)"),
        "sum": (f"sum(reshape(x, [{m}, 1, {k}]) * w, -1)", "F.linear(x, w)"),
    }[spelling]
    d.output(text)
    d.eager(eager)


def batched(d: Draft) -> None:
    spelling = d.variant("nn", "nt", "tn", "shared", "heads")
    b, m = d.count(3, 8, 12, 40), d.size(*ROWS[:7])
    n, k = (d.size(64, 80, 128, 257, 768, 1000) for _ in range(2))
    d.sizes(b, m, n, k, flops=2 * b * m * n * k)
    d.input("x", *{"tn": (b, k, m), "heads": (m, b, k)}.get(spelling, (b, m, k)))
    d.weight("w", *{"nt": (b, n, k), "shared": (n, k)}.get(spelling, (b, k, n)))
    text, eager = {
        "nn": ("matmul(x, w)", "x @ w"),
        "nt": ("matmul(x, transpose(w))", "x @ w.mT"),
        "tn": ("matmul(transpose(x), w)", "x.mT @ w"),
        "shared": ("linear(x, w)", "F.linear(x, w)"),
        "heads": ("matmul(transpose(x, [1, 0, 2]), w)", "x.transpose(0, 1) @ w"),
    }[spelling]
    d.output(text)
    d.eager(eager)


def epilogue(d: Draft) -> None:
    kind, activation = d.variant("bias", "act", "residual", "scaled"), d.pick(*ACTIVATIONS)
    m, n, k = product_sizes(d)
    d.input("x", m, k)
    d.weight("w", n, k)
    d.weight("b", n)
    if kind in ("residual", "scaled"):
        d.input("r", m, n)
    z = d.pick("linear(x, w)", "matmul(x, transpose(w))", "transpose(matmul(w, transpose(x)))")
    text, eager = {
        "bias": (f"{z} + b", "F.linear(x, w, b)"),
        "act": (f"{activation}({z} + b)", ACTIVATIONS[activation].format("F.linear(x, w, b)")),
        "residual": (f"r + (b + {z})", "r + F.linear(x, w, b)"),
        "scaled": (f"{z} * b + r", "F.linear(x, w) * b + r"),
    }[kind]
    d.output(text)
    d.eager(eager)


def normed(d: Draft, kind: str, x: str, width: int) -> tuple[str, str]:
    """The text and the eager code of an "rms" or a "layer" norm over the last axis."""
    d.weight("g b" if kind == "layer" else "g", width)
    if kind == "rms":
        text = d.pick(
            f"rms_norm({x}, 1e-5) * g",
            f"g * ({x} * rsqrt(mean({x} * {x}, -1) + 1e-5))",
            f"{x} * g / sqrt(sum({x} * {x}, -1) / {width} + 1e-5)",
            f"{d.type}(rms_norm(f32({x}), 1e-5)) * g",
        )
        return text, f"F.rms_norm({x}, ({width},), g, 1e-5)"
    d.write(f"mu = mean({x}, -1)", f"c = {x} - mu")
    text = d.pick(
        "rms_norm(c, 1e-5) * g + b",
        "c / sqrt(mean(c * c, -1) + 1e-5) * g + b",
        f"b + g * (c * rsqrt(mean({x} * {x}, -1) - mu * mu + 1e-5))",
    )
    return text, f"F.layer_norm({x}, ({width},), g, b, 1e-5)"


def prologue(d: Draft) -> None:
    kind = d.variant("rms", "layer")
    m, n, k = product_sizes(d)
    d.input("x", m, k)
    d.weight("w", n, k)
    text, eager = normed(d, kind, "x", k)
    d.output(f"linear({text}, w)")
    d.eager(f"F.linear({eager}, w)")


def gated(d: Draft) -> None:
    kind, activation = d.variant("apart", "merged", "ffn"), d.pick("silu", "gelu", "gelu_tanh")
    m, n, k = product_sizes(d, 3 if kind == "ffn" else 2)
    d.input("x", m, k)
    if kind == "merged":
        d.weight("w", 2 * n, k)
        d.write("z = linear(x, w)", f"a = slice(z, 1, 0, {n})", f"u = slice(z, 1, {n}, {n})")
        halves = "a, u = F.linear(x, w).chunk(2, -1)"
    else:
        d.weight("gate up", n, k)
        d.write("a = linear(x, gate)", "u = linear(x, up)")
        halves = "a, u = F.linear(x, gate), F.linear(x, up)"
    spelt = "a * sigmoid(a)" if activation == "silu" else f"{activation}(a)"
    text = d.pick(f"{activation}(a) * u", f"u * ({spelt})")
    eager = ACTIVATIONS[activation].format("a") + " * u"
    if kind == "ffn":
        d.weight("down", k, n)
        text, eager = f"linear({d.pick(d.type, '')}({text}), down)", f"F.linear({eager}, down)"
    d.output(text)
    d.eager(halves, eager)


def chain(d: Draft) -> None:
    kind, rank = d.variant("mlp", "lora", "low_rank"), d.size(8, 16, 64, 100)
    m, n, k = product_sizes(d, {"mlp": 2, "lora": 1, "low_rank": 0}[kind])
    d.input("x", m, k)
    if kind != "low_rank":
        d.weight("w", n, k)
    if kind == "mlp":
        d.weight("down", k, n)
        d.weight("b", n)
        d.output("x + linear(gelu(linear(x, w) + b), down)")
        d.eager("x + F.linear(F.gelu(F.linear(x, w, b)), down)")
        return
    d.weight("a", rank, k)
    d.weight("b", n, rank)
    text, eager = "linear(linear(x, a), b)", "F.linear(F.linear(x, a), b)"
    d.output(f"linear(x, w) + {text} * 0.5" if kind == "lora" else text)
    d.eager(f"F.linear(x, w) + {eager} * 0.5" if kind == "lora" else eager)


def product_backward(d: Draft) -> None:
    kind = d.variant("dx", "dw", "all", "relu")
    m, n, k = product_sizes(d, 1 if kind in ("dx", "dw") else 2, ROWS[2:])
    d.input("dy z" if kind == "relu" else "dy", m, n)
    steps, results = [], []
    if kind == "relu":
        d.write(d.pick("dy = select(z > 0, dy, 0.0)", "dy = dy * (z > 0)"))
        steps.append("dy = torch.ops.aten.threshold_backward(dy, z, 0)")
    if kind != "dw":
        d.weight("w", n, k)
        d.output("matmul(dy, w)", "dx")
        results.append("dy @ w")
    if kind != "dx":
        d.input("x", m, k)
        d.output(d.pick("matmul(transpose(dy), x)", "transpose(matmul(transpose(x), dy))"), "dw")
        results.append("dy.T @ x")
    if kind == "all":
        d.output("sum(dy, 0)", "db")
        results.append("dy.sum(0)")
    d.eager(*steps, ", ".join(results))


def write_scores(d: Draft, width: int) -> None:
    d.write(
        d.pick(
            f"s = matmul(q, transpose(k)) * rsqrt({width})",
            f"s = matmul(q, transpose(k)) / sqrt({width})",
            f"s = matmul(q * rsqrt({width}), transpose(k))",
            f"s = linear(q, k * rsqrt({width}))",
        )
    )


def write_mask(d: Draft, mask: str, queries: int, keys: int) -> None:
    """Names `seen`. The last query is at the last position."""
    d.write(f"at = iota({keys})")
    if mask == "lengths":
        d.write("seen = at <= last")
        return
    d.write(
        f"row = reshape(iota({queries}), [{queries}, 1])"
        + f" + {keys - queries}" * (keys > queries)
    )
    causal = d.pick("at <= row", "row >= at", "row - at >= 0", "at < row + 1")
    window = d.size(128, 200, 512)
    d.write(
        f"seen = ({causal}) * (row - at < {window})" if mask == "window" else f"seen = {causal}"
    )


def write_softmax(d: Draft, masked: bool, may_divide_late: bool) -> str:
    """Returns the text of softmax(s) v. Without a late division, `p` names the weights."""
    masking = d.variant("select", "select", "sum", "product") if masked else ""
    division = d.variant("softmax", "early", *["late"] * may_divide_late)
    if masking == "select":
        d.write("s = select(seen, s, -inf)")
    elif masking == "sum":
        d.write(d.pick("s = s + select(seen, 0.0, -inf)", "s = s + (seen - 1) * 30000.0"))
    if division == "softmax" and masking != "product":
        d.write("p = softmax(s, -1)")
        return "matmul(p, v)"
    d.write("e = exp(s - max(s, -1))" + " * seen" * (masking == "product"))
    if division == "late":
        return "matmul(e, v) / sum(e, -1)"
    d.write(d.pick("p = e / sum(e, -1)", "p = e * (1 / sum(e, -1))"))
    return "matmul(p, v)"


def attention(d: Draft, batch: int, queries: int, keys: int, mask: str) -> None:
    sharing = d.variant("mha", "mha", "repeat", "reshape")
    extra = d.variant("", "", "", "", "cap", "bias")
    positions_first = bool(d.variant("", "", "bshd"))
    group = 1 if sharing == "mha" else d.count(2, 4, 7, 8)
    kv_heads = d.count(8, 12, 20, 32) if sharing == "mha" else d.count(1, 2, 4, 8)
    heads, width = group * kv_heads, d.pick(*HEAD_WIDTHS)
    scores = batch * heads * queries * keys
    d.sizes(batch, heads, queries, keys, width, flops=4 * scores * width)
    d.bytes += 4 * scores * (extra == "cap")  # Eager stores them.
    for names, own_heads, length in (("q", heads, queries), ("k v", kv_heads, keys)):
        middle = (length, own_heads) if positions_first else (own_heads, length)
        d.input(names, batch, *middle, width)
    steps = []
    if positions_first:
        d.write(*(f"{x} = transpose({x}, [0, 2, 1, 3])" for x in "qkv"))
        steps.append("q, k, v = (x.transpose(1, 2) for x in (q, k, v))")
    lead = [kv_heads, group] if sharing == "reshape" else [heads]
    if sharing == "repeat":
        d.write(*(f"{x} = repeat({x}, 1, {group})" for x in "kv"))
    elif sharing == "reshape":
        d.write(f"q = reshape(q, {[batch, *lead, queries, width]})")
        d.write(*(f"{x} = reshape({x}, {[batch, kv_heads, 1, keys, width]})" for x in "kv"))
    write_scores(d, width)
    if extra == "cap":
        d.write("s = tanh(s / 30) * 30")
    elif extra == "bias":
        d.input("bias", 1, heads, queries, keys)
        d.write(f"s = s + reshape(bias, {[*lead, queries, keys]})")
    if mask == "lengths":
        d.input("last", batch, *[1] * (len(lead) + 2), dtype="i32")
        steps.append(f"seen = at <= last.view({batch}, 1, 1, 1)")
    if mask:
        write_mask(d, mask, queries, keys)
    y = write_softmax(d, bool(mask), True)
    if sharing == "reshape":
        y = f"reshape({y}, {[batch, heads, queries, width]})"
    d.output(f"transpose({y}, [0, 2, 1, 3])" if positions_first else y)

    back = ".transpose(1, 2).contiguous()" * positions_first
    repeated = [f"k, v = (x.repeat_interleave({group}, 1) for x in (k, v))"] * (group > 1)
    if extra == "cap":
        steps += [*repeated, f"s = torch.tanh(q @ k.mT * {width**-0.5 / 30}) * 30"]
        steps += ["s = torch.where(seen, s, -inf)"] * bool(mask)
        d.eager(*steps, f"(s.softmax(-1) @ v){back}")
        return
    if extra == "bias":
        option = ", torch.where(seen, bias, -inf)" if mask else ", bias"
    else:
        option = (
            ", is_causal=True" if mask == "causal" and queries == keys else ", seen" * bool(mask)
        )
    d.eager(*steps, f"sdpa(q, k, v{option}{', enable_gqa=True' * (group > 1)}){back}")
    # With these, SDPA may have no fused kernel for grouped heads.
    if group > 1 and (d.type == "f32" or option not in ("", ", is_causal=True")):
        d.eager(*steps, *repeated, f"sdpa(q, k, v{option}){back}")


def prefill(d: Draft) -> None:
    mask = d.variant("causal", "causal", "causal", "window", "", "cross")
    queries = d.size(100, 257, 577, 1000, 1536, 2048, 3000)
    keys = d.size(77, 1000, 1500, 4096) if mask == "cross" else queries
    attention(d, d.count(1, 1, 2, 3), queries, keys, "" if mask == "cross" else mask)


def decode(d: Draft) -> None:
    mask = d.variant("", "", "lengths", "causal")
    queries = d.pick(4, 7, 17) if mask == "causal" else 1
    attention(d, d.count(1, 3, 8, 17), queries, d.size(1000, 2048, 3000, 4097, 8192), mask)


def attention_backward(d: Draft) -> None:
    mask = d.variant("causal", "")
    batch, heads, width = d.count(1, 2, 3), d.count(8, 12, 20), d.pick(*HEAD_WIDTHS[:-1])
    length = d.size(100, 257, 577, 1000, 2048)
    d.sizes(batch, heads, length, width, flops=14 * batch * heads * length**2 * width)
    d.input("q k v dy", batch, heads, length, width)
    write_scores(d, width)
    if mask:
        write_mask(d, mask, length, length)
    y = write_softmax(d, bool(mask), False)
    d.write("dp = matmul(dy, transpose(v))")
    d.write(f"ds = p * (dp - sum({d.pick('dp * p', f'dy * {y}')}, -1)) * rsqrt({width})")
    d.output("matmul(ds, k)", "dq")
    d.output("matmul(transpose(ds), q)", "dk")
    d.output("matmul(transpose(p), dy)", "dv")
    d.eager(f"gradients(lambda *x: sdpa(*x, is_causal={bool(mask)}), dy, q, k, v)")


def matrix_sizes(d: Draft, widths: tuple[int, ...] = WIDTHS) -> tuple[int, int]:
    m, n = d.size(*MANY_ROWS), d.size(*widths)
    d.sizes(m, n)
    return m, n


def norm(d: Draft) -> None:
    kind, residual = d.variant("rms", "layer"), d.variant("", "residual")
    m, n = matrix_sizes(d)
    d.input("x r" if residual else "x", m, n)
    if residual:
        d.output("x + r", "h")
    text, eager = normed(d, kind, "h" if residual else "x", n)
    d.output(text)
    d.eager(*(["h = x + r", f"h, {eager}"] if residual else [eager]))


def norm_of_axes(d: Draft) -> None:
    kind = d.variant("group", "layer", "heads", "batch")
    b, groups, each = d.count(2, 7, 16), d.count(8, 32), d.count(4, 10, 20)
    c, side = groups * each, d.pick(14, 28, 33, 64)
    h, w = d.count(side), side
    if kind == "heads":
        rows, width = d.size(*MANY_ROWS), d.pick(*HEAD_WIDTHS)
        d.sizes(rows, groups, width)
        d.input("x", rows, groups, width)
        text, eager = normed(d, "rms", "x", width)
        d.output(text)
        d.eager(eager)
        return
    d.sizes(b, c, h, w)
    d.input("x", b, c, h, w)
    d.input("g b", *((c, h, w) if kind == "layer" else (c, 1, 1)))
    if kind == "group":
        d.write(f"z = reshape(x, {[b, groups, each * h * w]})")
        d.output(f"reshape(rms_norm(z - mean(z, -1), 1e-5), {[b, c, h, w]}) * g + b")
        d.eager(f"F.group_norm(x, {groups}, g.flatten(), b.flatten(), 1e-5)")
        return
    mean = f"mean(mean(mean({{}}, 3), 2), {int(kind == 'layer')})"
    d.write(f"c = x - {mean.format('x')}")
    d.output(f"c * rsqrt({mean.format('c * c')} + 1e-5) * g + b")
    if kind == "layer":
        d.eager("F.layer_norm(x, g.shape, g, b, 1e-5)")
    else:
        d.eager("F.batch_norm(x, None, None, g.flatten(), b.flatten(), True)")


def norm_backward(d: Draft) -> None:
    layer = d.variant("rms", "layer") == "layer"
    m, n = matrix_sizes(d)
    d.input("x dy", m, n)
    d.weight("g", n)
    d.write("c = x - mean(x, -1)" if layer else "c = x", "r = rsqrt(mean(c * c, -1) + 1e-5)")
    d.write("h = c * r", "t = dy * g")
    centred = "t - mean(t, -1)" if layer else "t"
    spellings = (
        f"({centred} - h * mean(t * h, -1)) * r",
        f"r * ({centred}) - c * (r * r * r * sum(t * c, -1) / {n})",
    )
    d.output(d.pick(*spellings), "dx")
    d.output("sum(dy * h, 0)", "dg")
    if layer:
        d.output("sum(dy, 0)", "db")
        # The bias's value changes no gradient.
        d.eager(f"gradients(lambda x, g, b: F.layer_norm(x, ({n},), g, b, 1e-5), dy, x, g, g)")
    else:
        d.eager(f"gradients(lambda x, g: F.rms_norm(x, ({n},), g, 1e-5), dy, x, g)")


def along_axis(d: Draft, names: str) -> int:
    """Declares inputs, and returns the axis to reduce."""
    where = d.variant("rows", "columns", "middle")
    dims = [d.size(*MANY_ROWS), d.size(*WIDTHS)]
    if where == "middle":
        dims = [d.count(3, 8, 33), d.size(17, 100, 257, 1000), d.size(64, 100, 768, 1001)]
    d.sizes(*dims)
    d.input(names, *dims)
    return {"rows": -1, "columns": 0, "middle": 1}[where]


def reduction(d: Draft) -> None:
    kind = d.variant("sum", "mean", "max", "argmax", "dot", "l2", "variance", "logsumexp")
    a = along_axis(d, "x z" if kind == "dot" else "x")
    text, eager = {
        "sum": (f"sum(x, {a})", f"x.sum({a})"),
        "mean": (f"mean(x, {a})", f"x.mean({a})"),
        "max": (f"max(x, {a})", f"x.amax({a})"),
        "argmax": (f"argmax(x, {a})", f"x.argmax({a})"),
        "dot": (f"sum(x * z, {a})", f"(x * z).sum({a})"),
        "l2": (f"sqrt(sum(x * x, {a}))", f"x.norm(dim={a})"),
        "variance": (f"mean(pow(x - mean(x, {a}), 2), {a})", f"x.var({a}, correction=0)"),
        "logsumexp": (f"max(x, {a}) + log(sum(exp(x - max(x, {a})), {a}))", f"x.logsumexp({a})"),
    }[kind]
    d.write(f"output y = {'' if kind == 'argmax' else d.type}({text})")
    d.eager(eager)


def total(d: Draft) -> None:
    """No terms cancel, since the relative error of one number near zero says nothing."""
    kind, flat = d.variant("mse", "l2", "absmax"), d.variant("", "flat")
    m, n = matrix_sizes(d)
    d.input("x z" if kind == "mse" else "x", m, n)
    op, term, eager = {
        "mse": ("mean", "(x - z) * (x - z)", "F.mse_loss(x, z)"),
        "l2": ("sum", "f32(x) * x", "x.norm()"),
        "absmax": ("max", "abs(x)", "x.abs().max()"),
    }[kind]
    text = f"{op}(reshape({term}, [{m * n}]), 0)" if flat else f"{op}({op}({term}, 1), 0)"
    d.output(f"sqrt({text})" if kind == "l2" else text)
    d.eager(eager)


def softmax(d: Draft) -> None:
    kind = d.variant("plain", "spelt", "log", "backward")
    a = along_axis(d, "x dy" if kind == "backward" else "x")
    if kind in ("spelt", "log"):
        d.write(f"c = x - max(x, {a})")
    text, eager = {
        "plain": (f"softmax(x, {a})", f"x.softmax({a})"),
        "spelt": (f"exp(c) * (1 / sum(exp(c), {a}))", f"x.softmax({a})"),
        "log": (f"c - log(sum(exp(c), {a}))", f"x.log_softmax({a})"),
        "backward": (
            f"softmax(x, {a}) * (dy - sum(dy * softmax(x, {a}), {a}))",
            f"gradients(lambda x: x.softmax({a}), dy, x)[0]",
        ),
    }[kind]
    d.output(text)
    d.eager(eager)


def cross_entropy(d: Draft) -> None:
    kind = d.variant("loss", "mean", "backward")
    m, n = d.size(*ROWS[2:]), d.size(1000, 11008, 32000, 50257, 128256)
    d.sizes(m, n)
    d.input("z", m, n)
    d.input("t", m, 1, dtype="i64")
    d.write(f"hit = iota({n}) == t")
    if kind == "backward":
        d.output(d.pick("softmax(z, -1) - hit", "softmax(z, -1) - select(hit, 1.0, 0.0)"))
        d.eager("gradients(lambda z: F.cross_entropy(z, t[:, 0], reduction='sum'), None, z)[0]")
        return
    d.write("top = max(z, -1)", f"own = sum({d.pick('select(hit, z, 0.0)', 'z * hit')}, -1)")
    loss = "top + log(sum(exp(z - top), -1)) - own"
    d.output(f"mean({loss}, 0)" if kind == "mean" else loss)
    d.eager(f"F.cross_entropy(z, t[:, 0], reduction='{'mean' if kind == 'mean' else 'none'}')")


def elementwise(d: Draft) -> None:
    m, n = matrix_sizes(d)
    d.input("x", m, n)
    text = eager = "x"
    for name in "abcde"[: d.pick(1, 2, 3, 5)]:
        step = d.pick("activation", "number", "full", "row", "column")
        if step == "activation":
            activation = d.pick(*ACTIVATIONS)
            text, eager = f"{activation}({text})", ACTIVATIONS[activation].format(eager)
            continue
        if step != "number":
            d.input(name, *{"full": (m, n), "row": (n,), "column": (m, 1)}[step])
        operation = f"{d.pick('+', '*', '-')} {0.75 if step == 'number' else name}"
        text, eager = f"({text} {operation})", f"({eager} {operation})"
    d.output(text)
    d.eager(eager)


def movement(d: Draft) -> None:
    kind = d.variant("transpose", "add_turned", "heads", "slices", "concat", "embedding", "columns")
    m, n = d.size(*MANY_ROWS), d.size(*WIDTHS)
    heads, half, taken = d.count(8, 12, 32), n // 2, d.size(*MANY_ROWS)
    dims = (m, heads, d.pick(*HEAD_WIDTHS)) if kind == "heads" else (m, n)
    d.sizes(*dims)
    d.input("x", *dims)
    if kind in ("add_turned", "concat"):
        d.input("z", *((n, m) if kind == "add_turned" else (m, d.size(*WIDTHS))))
    elif kind in ("embedding", "columns"):
        d.input("i", taken, dtype=d.pick("i32", "i64"))
    text, eager = {
        "transpose": ("transpose(x)", "x.T.contiguous()"),
        "add_turned": ("x + transpose(z)", "x + z.T"),
        "heads": ("transpose(x, [1, 0, 2])", "x.transpose(0, 1).contiguous()"),
        "slices": (
            f"silu(slice(x, 1, 0, {half})) * slice(x, 1, {half}, {half})",
            f"F.silu(x[:, :{half}]) * x[:, {half}:{2 * half}]",
        ),
        "concat": ("concat(x, z, 1)", "torch.cat([x, z], 1)"),
        "embedding": ("gather(x, 0, i)", "F.embedding(i, x)"),
        "columns": ("gather(x, 1, i)", "x.index_select(1, i)"),
    }[kind]
    d.output(text)
    d.eager(eager)


def rope(d: Draft) -> None:
    kind = d.variant("rotated", "halves", "pairs")
    m, heads, half = d.size(*MANY_ROWS), d.count(8, 12, 32), d.pick(*HEAD_WIDTHS) // 2
    d.sizes(m, heads, 2 * half)
    d.input("x", m, heads, 2 * half)
    d.input("c s", m, 1, *{"rotated": [2 * half], "halves": [half], "pairs": [half, 1]}[kind])
    if kind == "pairs":
        d.write(f"x = reshape(x, {[m, heads, half, 2]})")
    count = 1 if kind == "pairs" else half
    d.write(f"a = slice(x, -1, 0, {count})", f"b = slice(x, -1, {count}, {count})")
    split = f"a, b = x{f'.unflatten(-1, ({half}, 2))' * (kind == 'pairs')}.chunk(2, -1)"
    if kind == "rotated":
        d.output("x * c + concat(-b, a, -1) * s")
        d.eager(split, "x * c + torch.cat([-b, a], -1) * s")
    else:
        d.output("concat(a * c - b * s, b * c + a * s, -1)")
        d.eager(split, "torch.cat([a * c - b * s, b * c + a * s], -1)")


# Seeds take these in turn.
KINDS: list[Callable[[Draft], None]] = [
    *(product, prefill, norm, reduction, elementwise),
    *(epilogue, decode, norm_backward, softmax, movement),
    *(gated, attention_backward, norm_of_axes, cross_entropy, product_backward),
    *(batched, prefill, prologue, reduction, rope),
    *(product, decode, chain, total, prefill),
]


def random_case(seed: int, scale: float = 1) -> Case:
    """A seed gives the same program at every scale, but for its sizes."""
    kind = KINDS[seed % len(KINDS)]

    def draw(attempt: int, scale: float) -> Draft:
        draft = Draft(f"{seed} {attempt}", scale)
        kind(draft)
        return draft

    def is_realistic(attempt: int) -> bool:
        d = draw(attempt, 1)
        return LEAST_FLOOR_US <= floor_us(d.bytes, d.flops, d.type == "f32") <= MOST_FLOOR_US

    draft = draw(next(filter(is_realistic, itertools.count())), scale)
    words = [str(seed), kind.__name__, draft.type, *filter(None, draft.tags)]
    return Case("-".join(words), draft.text())
