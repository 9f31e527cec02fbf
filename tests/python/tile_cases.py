"""Seeded programs at the corners of the tile level, with their inputs."""

import math
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "bench"))

from tensor_programs import generator, trial  # noqa: E402
from tensor_programs.interpreter import TYPES, Interpreter  # noqa: E402

# Around the sizes of vectors, atoms and tiles.
SMALL = 1, 2, 3, 5, 8, 16, 17, 24
SIZES = *SMALL, 32, 33, 40, 64, 65, 72, 100, 128, 130, 136, 200, 264
LONG = 257, 520, 1000, 1024, 2050
WIDTHS = 2, 8, 16, 20, 32, 40, 64, 64, 72, 128
SPECIALS = math.nan, math.inf, -math.inf


class Given(NamedTuple):
    """An input as the kernels get it."""

    memory: torch.Tensor | int  # A scalar is its value.
    after: torch.Tensor | None = None  # What a state's memory must then hold.


class Draft:
    """Two texts: Fata's, and the oracle's, which has only dense inputs. The seed gives the program,
    and `values` seeds its reals."""

    def __init__(self, seed, values=0):
        self.random = random.Random(seed)
        self.values = torch.Generator().manual_seed(1000 * seed + values)
        self.type = self.pick("bf16", "bf16", "f16", "f32")
        self.mixes = self.chance(0.15)
        self.lines, self.oracle_lines = ["fata 1"], ["fata 1"]
        self.given, self.oracle_inputs = [], []
        self.wanted = ""  # A pattern that the text of its tiles must match.

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def write(self, *lines):
        self.lines += lines
        self.oracle_lines += lines

    def output(self, expression, name="y"):
        self.write(f"output {name} = {self.pick(self.type, self.type, 'f32')}({expression})")

    def normal(self, dims, deviation=1.0, specials=(), kind=None):
        kind = kind or (self.pick("bf16", "f16", "f32") if self.mixes else self.type)
        x = torch.randn(dims, generator=self.values) * deviation
        for special in specials:
            x.view(-1)[self.random.randrange(x.numel())] = special
        return x.to(TYPES[kind])

    def integers(self, dims, low, high, kind="i32"):
        values = [self.random.randint(low, high) for _ in range(math.prod(dims))]
        return torch.tensor(values).view(dims).to(TYPES[kind])

    def specials(self, share=0.2):
        return self.random.choices(SPECIALS, k=self.pick(1, 2)) if self.chance(share) else []

    def scalar(self, name, value):
        self.lines.append(f"scalar {name}: i32[]")
        self.oracle_lines.append(f"{name} = {value}")
        self.given.append(Given(value))

    def tell_oracle(self, name, x):
        self.oracle_lines.append(f"input {name}: {type_text(x)}")
        self.oracle_inputs.append(x)

    def strides_for(self, dims):
        order = list(range(len(dims)))
        if self.chance(0.25):
            self.random.shuffle(order)
        strides, step = [0] * len(dims), 2 if self.chance(0.1) else 1
        for axis in reversed(order):
            strides[axis] = step
            step *= dims[axis]
            step += self.pick(0, 0, -step % 8, -step % 8, -step % 8 + 8, 1)
        return strides

    def strided(self, name, x, memory):
        """x is a view of `memory`. Its largest stride may be given at run time."""
        self.tell_oracle(name, x)
        words = list(map(str, x.stride()))
        if self.chance(0.25):
            axis = x.stride().index(max(x.stride()))
            factor = math.gcd(x.stride(axis), self.pick(1, 8, 64))
            self.scalar(f"{name}_pitch", x.stride(axis) // factor)
            words[axis] = f"{name}_pitch" + f" * {factor}" * (factor > 1)
        self.lines.append(f"input {name}: {type_text(x)} strides({', '.join(words)})")
        self.given.append(Given(memory))

    def input(self, name, x, role="input", dense=False):
        """Its gaps hold NaN."""
        if dense or role == "step" or self.chance(0.6):
            self.tell_oracle(name, x)
            self.lines.append(f"{role} {name}: {type_text(x)}")
            self.given.append(Given(x.contiguous()))
            return
        strides = self.strides_for(x.shape)
        memory = x.new_full([span_of(x.shape, strides)], math.nan if x.is_floating_point() else -77)
        self.strided(name, memory.as_strided(x.shape, strides).copy_(x), memory)

    def matrix(self, name, lead, rows, columns, **options):
        """It may lie turned, be a slice of a wider one, or be gathered."""
        form = self.pick("plain", "plain", "turned", "turned", "slice", "rows", "stack")
        if form == "turned":
            self.input(name, self.normal([*lead, columns, rows], **options))
            self.write(f"{name} = transpose({name})")
        elif form == "slice":
            start, more = self.pick(0, 1, 8, 64), self.pick(0, 3, 8)
            self.input(name, self.normal([*lead, rows, start + columns + more], **options))
            self.write(f"{name} = slice({name}, -1, {start}, {columns})")
        elif form == "rows" or (form == "stack" and lead):
            dims, axis = [*lead, rows, columns], len(lead) if form == "rows" else 0
            count, dims[axis] = dims[axis], self.pick(1, 3, 11)
            self.input(name, self.normal(dims, **options))
            self.input(f"{name}_at", self.integers([count], 0, dims[axis] - 1))
            self.write(f"{name} = gather({name}, {axis}, {name}_at)")
        else:
            self.input(name, self.normal([*lead, rows, columns], **options))


def span_of(dims, strides):
    return 1 + sum((n - 1) * step for n, step in zip(dims, strides, strict=True))


def name_of(dtype):
    return next(name for name, kind in TYPES.items() if kind == dtype)


def type_text(x):
    return name_of(x.dtype) + str(list(x.shape))


def product(d):
    m, n, k = d.pick(*SIZES), d.pick(*SIZES), d.pick(*SIZES, *LONG)
    batch = d.pick([], [], [2], [3], [2, 3]) if m * n * k < 1 << 19 else []
    left, right = ([d.pick(1, count, count) for count in batch] for _ in range(2))
    d.matrix("x", left, m, k, specials=d.specials(0.1))
    d.matrix("w", right, k, n, deviation=k**-0.5, specials=d.specials(0.1))
    x = d.pick("x", "x", "x", "rms_norm(x, 0.01)", "tanh(x)", "(x - mean(x, -1))", "exp(-x * x)")
    d.write(f"z = matmul({x}, {d.pick('w', 'w', 'w', '(w * 0.5 + 0.125)', 'relu(w)')})")
    after = d.pick("", "", "turned", "bias", "gate", "rows", "columns", "side", "chain", "softmax")
    if after == "bias":
        d.input("b", d.normal(d.pick([n], [m, 1], [m, n])))
    elif after == "gate":
        d.matrix("u", right, k, n, deviation=k**-0.5)
    elif after == "chain":
        d.matrix("u", [], n, d.pick(*SIZES), deviation=n**-0.5)
    elif after == "side":
        d.output(d.pick("sum(x, -1)", "sum(w, -2)", "relu(z)", "max(z, -1)"), "side")
    texts = {
        "turned": "transpose(z)",
        "bias": "relu(z + b)",
        "gate": "tanh(z) * matmul(x, u)",
        "rows": d.pick("sum(z * z, -1)", "max(z, -1)", "rms_norm(z, 0.01)"),
        "columns": d.pick("sum(z * z, -2)", "max(z, -2)"),
        "chain": d.pick("matmul(relu(z), u)", "matmul(z, u)"),
        "softmax": "softmax(z, -1)",
    }
    d.output(texts.get(after, "z"))


def experts(d):
    """Each row picks matrices. Some get no row, and some all."""
    rows, picks, count = d.pick(*SIZES), d.pick(1, 2, 3), d.pick(1, 2, 5, 9)
    n, k = d.pick(*SIZES[:-2]), d.pick(*SIZES[:-2])
    d.input("route", d.integers([rows, picks], 0, d.random.randrange(count), d.pick("i32", "i64")))
    d.input("x", d.normal([rows, d.pick(1, picks), 1, k], specials=d.specials(0.1)))
    for name in "wu"[: d.pick(1, 2)]:
        turned = d.chance(0.6)
        d.input(name, d.normal([count, n, k] if turned else [count, k, n], k**-0.5))
        d.write(f"{name}x = {'linear' if turned else 'matmul'}(x, gather({name}, 0, route))")
    d.input("gain", d.normal([rows, picks, 1, 1]))
    z = "tanh(wx) * ux" if name == "u" else "wx"
    d.output(d.pick(z, f"{z} * gain", f"sum({z} * gain, 1)", f"rms_norm({z}, 0.01)"))


def mask_scores(d, queries, keys, lead):
    """Some masks leave a row no key, or only hidden ones."""
    d.write(f"at = iota({keys})", f"row = reshape(iota({queries}), [{queries}, 1])")
    mask = d.pick("causal", "causal", "window", "lengths", "scalar", "given", "later")
    shift = d.pick(0, keys - queries, keys - queries, -1, 70)
    if mask == "scalar":
        d.scalar("length", d.random.randint(0, keys + 1))
    elif mask == "lengths":
        d.input("length", d.integers([*lead[:-1], 1, d.pick(1, queries), 1], 0, keys + 1))
    elif mask == "given":
        d.input("allowed", d.integers([queries, keys], 0, 1))
    causal = f"at <= row + {shift}"
    seen = {
        "causal": causal,
        "window": f"({causal}) * (row + {shift} - at < {d.pick(1, 7, 40, 128)})",
        "given": "allowed",
        "later": f"at >= row + {shift}",
    }.get(mask, "at < length")
    hidden = d.pick("-inf", "-inf", "-inf", "-30000.0" if d.mixes or d.type == "f16" else "-1e9")
    added = f"s + select({seen}, 0.0, -inf)"
    d.write("s = " + d.pick(*2 * [f"select({seen}, s, {hidden})"], added))


def attention(d, widths=WIDTHS):
    queries, keys = d.pick(*SIZES[:-2]), d.pick(*SIZES, *LONG[:2])
    width = d.pick(*widths)
    lead = d.pick([1, 1], [1, 1], [1, 2], [2, 1], [2, 3] if queries < 50 else [1, 1])
    shared = [lead[0], d.pick(1, lead[1])]
    is_masked = d.chance(0.7)
    # A masked position counts as holding no NaN, and may be skipped.
    specials = [] if is_masked else d.specials(0.5)
    holder = d.pick("q", "k", "v")
    d.matrix("q", lead, queries, width, specials=specials * (holder == "q"))
    d.matrix("k", shared, keys, width, specials=specials * (holder == "k"))
    if d.chance(0.15):
        d.write(f"v = slice(k, -1, 0, {d.pick(width, width // 2)})")
    else:
        d.matrix("v", shared, keys, d.pick(width, *widths), specials=specials * (holder == "v"))
    d.write(f"s = matmul(q, transpose(k)) * {d.pick(1, 1, 1, -1, 8) * width**-0.5}")
    extra = d.pick("", "", "", "cap", "bias", "huge")
    if extra == "cap":
        d.write("s = tanh(s / 3) * 3")
    elif extra:
        bias = d.normal(d.pick([keys], [queries, keys]), 5000 if extra == "huge" else 1)
        d.input("bias", bias)
        d.write("s = s + bias")
    if is_masked:
        mask_scores(d, queries, keys, lead)
    d.write("e = exp(s - max(s, -1))")
    d.output(d.pick(*2 * ["matmul(softmax(s, -1), v)"], "matmul(e, v) / sum(e, -1)"))
    if d.chance(0.2):
        d.output(d.pick("max(s, -1) + log(sum(e, -1))", "max(s, -1)"), "side")


def masked_sums(d):
    """Masks bound the loops of other reducers than attention's too."""
    m, n, width = d.pick(*SIZES), d.pick(*SIZES, *LONG[:2]), d.pick(*WIDTHS)
    d.write(f"at = iota({n})", f"row = reshape(iota({m}), [{m}, 1])")
    d.scalar("edge", d.random.randint(-3, n + 3))
    d.input("ends", d.integers([m, 1], -3, n + 3))
    if d.chance(0.5):
        d.matrix("q", [], m, width)
        d.matrix("k", [], width, n, deviation=width**-0.5)
        d.write("s = matmul(q, k)")
    else:
        d.matrix("s", [], m, n)
    d.matrix("v", [], n, d.pick(*WIDTHS), deviation=n**-0.5)

    def test():
        bound = d.pick("row", "row + 9", "2 * row", "70 - row", "edge", "row + edge", "ends", "40")
        return f"({d.pick('at', 'at', 'at', '2 * at')} {d.pick('<', '<=', '>', '>=')} {bound})"

    for name in "ab"[: d.pick(1, 2)]:
        seen = d.pick(test(), test(), f"{test()} * {test()}", f"1 - {test()}")
        kept, hidden = f"select({seen}, s, 0.0)", f"select({seen}, s, -inf)"
        texts = [
            f"matmul({kept}, v)",
            f"matmul(s * ({seen}), v)",
            f"matmul(sigmoid({hidden}), v)",
            f"matmul(exp({hidden} * 0.25), v)",
            f"matmul(select({seen}, 0.0, s), v)",
            f"matmul(softmax({hidden}, -1), v)",
            f"matmul({kept}, v) / (1 + sum(abs({kept}), -1))",
            f"sum({kept}, {d.pick(0, 1)})",
            f"max({hidden}, {d.pick(0, 1)})",
            f"softmax({hidden}, {d.pick(0, 1)})",
            f"log(sum(exp({hidden} - max({hidden}, 1)), 1)) + max({hidden}, 1)",
            f"matmul(transpose({kept}), s)",
        ]
        d.output(d.pick(*texts), name)


def floods(d):
    """Runs of special values fill whole tiles, splits and rows."""
    rows, n = d.pick(*SMALL), d.pick(100, 264, *LONG, 9000)
    x = d.normal([rows, n], d.pick(1, 1, 3000))
    for _ in range(d.pick(1, 2, 4)):
        first = d.pick(0, d.random.randrange(n))
        flooded = x[d.random.randrange(rows), first : d.pick(n, first + 1, first + n // 2)]
        flooded.fill_(d.pick(*SPECIALS, *3 * [-math.inf], -60000, 60000))
    axis = d.pick(0, 1)
    d.input("x", x if axis else x.T)
    d.matrix("v", [], n, d.pick(1, *WIDTHS), specials=d.specials())
    d.write(f"top = max(x, {axis})", "e = exp(x - top)", f"r = {'x' if axis else 'transpose(x)'}")
    if d.chance(0.3):
        d.write(f"output at = argmax(x, {axis})")
    texts = "top", f"sum(e, {axis})", f"top + log(sum(e, {axis}))", f"softmax(x, {axis})"
    d.output(d.pick(*texts, *3 * ["matmul(softmax(r, 1), v)"], "matmul(tanh(r), v)"))


def integers(d):
    """Integers as values and as addresses. The reals are whole, so that ties are exact."""
    m, n, k = d.pick(*SIZES), d.pick(*SIZES), d.pick(*SIZES[:12])
    d.input("a", d.integers([m, d.pick(1, n)], -(1 << 30), 1 << 30, d.pick("i32", "i64")))
    d.input("x", d.normal([m, k]).sign())
    d.input("w", d.normal([n, k]).sign())
    d.write("z = linear(x, w)", "best = argmax(z, 1)")
    texts = [
        "best",
        "argmax(z, 0)",
        "i64(a) * 9 - best",
        "i32(z) + remainder(a, 7)",
        f"i32(iota({n}) == best)",
        "i32(sum(f32(z > 0), 1))",
        "f32(gather(w, 0, best))",
        f"f32(linear(x, gather(w, 0, reshape(best, [{m}]))))",
        f"f32(sum(gather(x, 1, remainder(i32(abs(max(z, 0))), {k})), 0))",
    ]
    for name in "pq"[: d.pick(1, 2)]:
        d.write(f"output {name} = {d.pick(*texts)}")


def overlaps(d):
    """Inputs whose elements share memory, as an expansion's or a sliding window's do."""
    batch, m, n, k = d.pick(1, 3), d.pick(*SIZES), d.pick(*SIZES), d.pick(*SIZES)
    for name, dims, deviation in ("x", [batch, m, k], 1), ("w", [batch, n, k], k**-0.5):
        strides = [d.pick(0, 1, 8, 16, 64, 264) for _ in dims]
        strides[d.pick(1, 2, 2)] = d.pick(1, 1, 1, 0)
        memory = d.normal([span_of(dims, strides)], deviation)
        d.strided(name, memory.as_strided(dims, strides), memory)
    d.output(d.pick(*3 * ["linear(x, w)"], "matmul(softmax(linear(x, w), -1), w)", "x + sum(w, 1)"))


def cache(d, name, rows, table, page, positions):
    """Appends a row to each request's, past which all is stale: NaN or infinite."""
    requests, length = len(table), table.shape[1] * page
    whole = d.normal([requests, length, *rows.shape[1:]], kind=d.type)
    own, at = d.oracle_inputs[:2]
    stale = d.pick(*SPECIALS)
    before, after = torch.full_like(whole, stale), torch.full_like(whole, stale)
    for request, position, row in zip(own, at, rows, strict=True):
        if position >= 0:
            first = at[own == request].min().clamp(min=0)
            whole[request, position] = row
            before[request, :first] = whole[request, :first]
            after[request, : position + 1] = whole[request, : position + 1]
    memories = [torch.empty_like(whole).view(-1, page, *rows.shape[1:]) for _ in range(2)]
    for memory, held in zip(memories, (before, after), strict=True):
        memory[table.flatten().long()] = held.view(memory.shape)
    paging = f" paged(pages, {page})" * (page < positions)
    d.lines.append(f"state {name}: {type_text(whole)}{paging}")
    d.given.append(Given(*memories))
    d.tell_oracle(name, whole)
    d.input(f"new_{name}", rows)
    d.lines.append(f"{name} = append({name}, request, position, new_{name})")
    d.write(f"{name} = gather({name}, 0, request)")


def cached_attention(
    d,
    widths=WIDTHS,
    page_lengths=(4, 8, 9, 16, 64, 96, 128),
    drafts=False,
    latent_share=0.2,
    after=(),
    most_pages=5,
):
    d.mixes = False  # In a step, a product takes the type of its right operand.
    rows, heads, group = d.pick(1, 2, 3), d.pick(1, 2), d.pick(1, 2, 4, 7, 16, 40)
    width, page, pages = d.pick(*widths), d.pick(*page_lengths), min(most_pages, d.pick(1, 2, 3, 5))
    positions, requests = page * pages, rows + 1
    own = torch.tensor(d.random.sample(range(requests), rows)).int()
    at = d.integers([rows], 0, positions - 1)
    if drafts:
        own[:], at = own[0].clone(), d.pick(0, int(at[0])) - torch.arange(rows).int()
    d.input("request", own, "step")
    d.input("position", at, "step")
    table = torch.arange(requests * pages).view(requests, pages).int()
    if pages > 1:
        table = torch.tensor(d.random.sample(range(table.numel()), table.numel())).view_as(table)
        d.lines.append(f"input pages: {type_text(table.int())}")
        # A page that no row reaches has no valid entry.
        entries = torch.full_like(table, 1 << 20).int()
        for request, count in zip(own, at.clamp(min=0) // page + 1, strict=True):
            entries[request, :count] = table[request, :count]
        d.given.append(Given(entries))
    d.input("q", d.normal([rows, heads, group, width]))
    is_latent = d.chance(latent_share)
    for name in "k" if is_latent else "kv":
        cache(d, name, d.normal([rows, heads, width], kind=d.type), table, page, positions)
    d.write(*[f"v = slice(k, -1, 0, {d.pick(width, width // 2)})"] * is_latent)
    d.write(*after)
    d.write(f"now = reshape(position, [{rows}, 1, 1, 1])", f"at = iota({positions})")
    seen = d.pick("at <= now", "at <= now", f"(at <= now) * (now - at < {d.pick(5, 70)})")
    d.write(f"s = matmul(q, transpose(k, [0, 2, 3, 1])) * {width**-0.5}")
    d.output(f"matmul(softmax(select({seen}, s, -inf), -1), transpose(v, [0, 2, 1, 3]))")


def layer(d):
    """The example, at small sizes. Row r is request r, and the oracle selects its new position."""
    d.type, d.mixes = "bf16", False
    rows, page, pages = d.pick(1, 3, 8), d.pick(8, 16, 64), d.pick(2, 3)
    sizes = {"rows": rows, "page": page, "positions": page * pages, "group": d.pick(1, 4)}
    sizes |= {"width": d.pick(24, 64, 100), "hidden": d.pick(19, 72), "kv_heads": d.pick(1, 2)}
    text = (ROOT / "examples/layer.fata").read_text()
    for name, size in (sizes | {"head_dim": d.pick(8, 20, 64)}).items():
        text = re.sub(rf"(?m)^{name} = \d+$", f"{name} = {size}", text)
    d.lines = text.splitlines()
    text = re.sub(r"(?m)^(step|state) (.*?)( paged.*)?$", r"input \2", text)
    text = re.sub(
        r"gather\(append\((\w+), request, position, (.*)\), 0, request\)",
        r"select(reshape(iota(positions), [positions, 1, 1]) == now, "
        r"reshape(\2, [rows, 1, kv_heads, head_dim]), \1)",
        text,
    )
    d.oracle_lines = text.splitlines()
    at = d.integers([rows], 0, page * pages - 1)
    table = torch.tensor(d.random.sample(range(rows * pages), rows * pages)).int()
    fixed = {"position": at, "request": torch.arange(rows).int(), "pages": table.view(rows, -1)}
    for name, role, dtype, dims in Interpreter(text, "cpu").inputs:
        deviation = dims[-1] ** -0.5 if role == "weight" and len(dims) > 1 else 1
        x = memory = fixed[name] if name in fixed else d.normal(dims, deviation, (), name_of(dtype))
        if name in ("keys", "values"):
            is_stale = torch.arange(dims[1]) >= at[:, None]
            held = x.masked_fill(is_stale[..., None, None], math.nan).view(-1, page, *dims[2:])
            memory = held[table.argsort()]
        d.oracle_inputs.append(x)
        d.given.append(Given(memory))


def reduction(d):
    """Its values are few, so that they tie."""
    dims = [d.pick(*SMALL) for _ in range(d.pick(0, 1, 1, 2))]
    dims.insert(d.random.randint(0, len(dims)), d.pick(*SIZES, *LONG, 9000))
    d.input("x", (d.normal(dims, specials=d.specials(0.3)) * 2).round() / 2)
    d.input("g", d.normal([d.pick(1, n) for n in dims]))
    for name in "abc"[: d.pick(1, 2, 3)]:
        a, b = (d.random.randrange(len(dims)) for _ in range(2))
        if d.chance(0.3):
            place = f"argmax({d.pick('x', '-x', 'abs(x)')}, {a})"
            d.write(f"output {name} = {d.pick(place, place, f'i64({place}) * 5000000000 - 1')}")
            continue
        texts = [
            f"sum(x * g, {a})",
            f"max(x + g, {a})",
            f"softmax(x, {a})",
            f"sum(softmax(x, {a}) * g, {a})",
            f"max(x, {a}) + log(sum(exp(x - max(x, {a})), {a}))",
            f"(x - mean(x, {a})) * g",
            f"sum(max(x, {a}) * g, {b})",
            f"mean(pow(x - mean(x, {a}), 2), {b})",
            f"x * rsqrt(mean(mean(x * x, {a}), {b}) + 1)",
            "x + g",
            "g * 3",
        ]
        d.output(d.pick(*texts), name)


def composition(d):
    """Views, products and reductions in any order."""
    dims = [d.pick(2, 3, 6), d.pick(*SIZES[:12]), d.pick(*SIZES[:16])]
    d.input("x0", d.normal(dims))
    shapes = [dims]
    for step in range(1, d.pick(3, 5, 7)):
        source = d.pick(step - 1, step - 1, d.random.randrange(step))
        x, dims, a = f"x{source}", list(shapes[source]), d.random.randrange(3)
        kind = d.pick("turn", "reshape", "slice", "concat", "repeat", "product", "square", "norm")
        if kind == "turn":
            order = d.random.sample(range(3), 3)
            text, dims = f"transpose({x}, {order})", [dims[axis] for axis in order]
        elif kind == "reshape":
            d.random.shuffle(dims)
            text = f"reshape({x}, {dims}) + {d.pick(0.5, f'mean(reshape({x}, {dims}), {a})')}"
        elif kind == "slice":
            start = d.random.randrange(dims[a])
            dims[a] = d.random.randint(1, dims[a] - start)
            text = f"slice({x}, {a}, {start}, {dims[a]})"
        elif kind in ("concat", "repeat"):
            text = f"concat({x}, tanh({x}), {a})" if kind == "concat" else f"repeat({x}, {a}, 2)"
            dims[a] *= 2
        elif kind == "product":
            depth, dims[2] = dims[2], d.pick(*SIZES[:14])
            d.matrix(f"w{step}", [], depth, dims[2], deviation=depth**-0.5)
            text = f"matmul({x}, w{step})"
        elif kind == "square":
            text = f"matmul({x}, transpose({x})) / {dims[2]}"
            dims[2] = dims[1]
        else:
            text = d.pick(f"softmax({x}, {a})", f"rms_norm({x}, 0.1)", f"{x} - max({x}, {a})")
        d.write(f"x{step} = {text}")
        shapes.append(dims)
    d.output(f"x{step}")
    d.output(f"sin(x{d.random.randrange(len(shapes))})", "side")


def realistic(d):
    text = generator.random_case(d.random.randrange(1 << 20), 0.02).text
    d.write(*text.splitlines()[1:])
    interpreter = Interpreter(text, "cpu")
    d.type, d.mixes = name_of(interpreter.coarsest), False
    d.oracle_inputs = trial.draw_inputs(interpreter, 0)
    for x in filter(torch.is_floating_point, d.oracle_inputs):
        x.copy_(x.flatten()[torch.randperm(x.numel(), generator=d.values)].view_as(x))
    d.given = list(map(Given, d.oracle_inputs))


def wide_heads(d):
    """As MLA's, which warps divide."""
    d.pick(attention, cached_attention)(d, widths=(192, 256, 264, 576))


def drafted_cache(d):
    """The rows are one request's neighbouring positions. One below 0 is dropped, and sees none."""
    cached_attention(d, drafts=True)


# ---- Schedules that a draw seldom gives


def narrow_cache(d):
    """Its rows fill only a part of a panel in shared memory."""
    d.type, d.wanted = "bf16", r"by=(cp_async|threads).*\n +scrub"
    cached_attention(d, widths=(8, 20))


def long_cache(d):
    """A tile of its positions is longer than a box of the TMA."""
    d.type, d.wanted = "bf16", r"rows=512 .*\n +scrub"
    cached_attention(d, widths=(16,), page_lengths=(256,))


def latent_cache(d):
    """Two warpgroups read one stream as keys, and then scrub it as values."""
    d.type = "bf16"
    d.wanted = r'(?s)threads=256 loaders.* b=(t\d+) [^\n]*"wgmma.*scrub[^\n]* from=\1 '
    cached_attention(d, widths=(256,), page_lengths=(64,), latent_share=1)


def dense_inputs(d, **shapes):
    d.type, d.mixes = d.pick("bf16", "f16"), False
    for name, dims in shapes.items():
        turned = d.chance(0.3)
        d.input(name, d.normal([*dims[:-2], *dims[-2:][:: -1 if turned else 1]]), dense=True)
        d.write(*[f"{name} = transpose({name})"] * turned)


def lagging_product(d):
    m, n, k = d.pick(72, 136, 264), d.pick(40, 136, 328), d.pick(200, 328, 1000)
    dense_inputs(d, x=[m, k], w=[n, k], u=[n, k])
    d.output(d.pick("linear(x, w)", "linear(x, w) - linear(x, u)"))
    d.wanted = r"await .*pending.* lags"


def long_attention(d, wanted):
    queries, keys, width = d.pick(40, 136, 264), d.pick(200, 328, 520), d.pick(40, 64, 128)
    dense_inputs(d, q=[1, 2, queries, width], k=[1, 1, keys, width], v=[1, 1, keys, width])
    d.write(f"s = linear(q, k) * {width**-0.5}")
    if d.chance(0.8):
        mask_scores(d, queries, keys, [1, 2])
    d.output("matmul(softmax(s, -1), v)")
    d.wanted = wanted


def overlapped_attention(d):
    long_attention(d, r"mma.* lags")


def shared_weights(d):
    long_attention(d, r"= share")


def grouped_experts(d):
    rows, n, k = d.pick(40, 100, 200), d.pick(24, 72), d.pick(64, 136)
    d.input("route", d.integers([rows, 2], 0, 2))
    dense_inputs(d, w=[4, n, k])
    d.input("x", d.normal([rows, 1, 1, k]))
    d.output("linear(x, gather(w, 0, route))")
    d.wanted = r"(?s)block (b\d+) .*block \1 .* mma"


def infinite_weight(d):
    """It meets both parts of an f32, whose signs may differ."""
    d.mixes, d.wanted = True, r"type=f16 by=(tma|cp_async).*\n.*3xtf32"
    d.input("x", d.normal([32, 64], kind="f32"), dense=True)
    d.input("w", d.normal([32, 64], specials=[math.inf], kind="f16"), dense=True)
    d.write("output y = f32(linear(x, w))")


def long_sum(d):
    d.input("x", d.normal([d.pick(1, 3), 40000]).abs())
    d.output("mean(x, 1)")
    d.wanted = r"carry.* wide"


def ragged_cache(d):
    """Its last tile is short, and a request may end in an earlier one."""
    d.type = "bf16"
    d.wanted = r"(?s)loop over.*stream[^\n]* last_rows"
    cached_attention(d, widths=(64,), page_lengths=(200,), most_pages=1)


def computed_cache(d):
    """What is computed from stale rows must stay hidden too."""
    cached_attention(d, after=[d.pick("v = tanh(v)", "v = v * 1.5 + 1", "k = rms_norm(k, 0.01)")])


def batched_terms(d):
    """A weight's gradient. Its terms lie in runs, and the last tile has fewer of those."""
    batch, length, width = d.pick(3, 5), d.pick(8, 24, 40), d.pick(64, 128)
    for name in "xg":
        d.input(name, d.normal([batch, 48, width], kind=d.type), dense=True)
        d.write(f"{name} = reshape(slice({name}, 1, 0, {length}), [{batch * length}, {width}])")
    d.output("matmul(transpose(x), g)")
    d.wanted = r" paged .*\n.* paged "


def draw_case(kind, seed, values=0):
    draft = Draft(seed, values)
    globals()[kind](draft)
    return draft
