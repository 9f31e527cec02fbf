"""The programs that are held to a share of a copy's bandwidth, of cuBLAS or of SDPA."""

from tensor_programs.generator import Case, Draft

STREAMS = {
    "relu": ("x", "relu(x)"),
    "chain": ("x z", "silu(x) * z + 0.5 * x"),
    "row_sum": ("x", "sum(x, 1)"),
    "row_max": ("x", "max(x, 1)"),
    "column_sum": ("x", "sum(x, 0)"),
    "column_max": ("x", "max(x, 0)"),
}


def draft(dtype: str, scale: float) -> Draft:
    d = Draft("", scale)
    d.type = dtype
    return d


def stream(name: str, scale: float) -> Case:
    d = draft("bf16", scale)
    inputs, text = STREAMS[name]
    d.input(inputs, d.size(8192), d.size(8192))
    d.output(text)
    return Case(f"copy-{name}", d.text(), 1 / 0.85, against_copy=True)


def square_product(dtype: str, n: int, scale: float) -> Case:
    d = draft(dtype, scale)
    d.input("x", d.size(n), d.size(n))
    d.weight("w", d.size(n), d.size(n))
    d.output("linear(x, w)" if dtype == "bf16" else "matmul(x, w)")
    return Case(f"cublas-{dtype}-{n}", d.text(), 1 / 0.9)


def causal_attention(batch: int, length: int, scale: float) -> Case:
    d = draft("bf16", scale)
    n = d.size(length)
    d.input("q k v", d.count(batch), d.count(16), n, 128)
    d.write(f"seen = iota({n}) <= reshape(iota({n}), [{n}, 1])")
    d.output("matmul(softmax(select(seen, matmul(q, transpose(k)) * rsqrt(128), -inf), -1), v)")
    for backend in ("FLASH_ATTENTION", "CUDNN_ATTENTION"):
        d.eager(f"with sdpa_kernel(SDPBackend.{backend}): y = sdpa(q, k, v, is_causal=True)", "y")
    return Case(f"sdpa-causal-{length}", d.text(), 1 / 0.8)


def target_cases(scale: float = 1) -> list[Case]:
    sizes = (1024, 2048, 4096, 8192)
    return [
        *(stream(name, scale) for name in STREAMS),
        *(square_product(dtype, n, scale) for dtype in ("bf16", "f16") for n in sizes),
        causal_attention(2, 2048, scale),
        causal_attention(1, 8192, scale),
    ]
