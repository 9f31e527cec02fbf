"""Measures the GPU figures of docs/performance.md, and prints them as its tables.

python bench/gpu.py [--build build]
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple


class Case(NamedTuple):
    shape: str
    note: str = ""
    flags: tuple[str, ...] = ()
    target: str = ""
    program: str = "fata"


SHAPES = ["qwen3-8b", "llama-3.2-1b", "qwen3-0.6b"]
CASES = [
    *(Case(shape) for shape in SHAPES),
    *(Case(shape, "`--no-megakernel`", ("--no-megakernel",)) for shape in SHAPES),
    Case("qwen3-8b", "`cp.async` ring, 99 KB", target="ring=cp.async,shared_kb=99"),
    Case("llama-3.2-1b", "the variant", program="fata_variant"),
    Case("qwen3-8b", "`--batch 8`", ("--batch", "8")),
    Case("qwen3-8b", "`--batch 16`", ("--batch", "16")),
    Case("qwen3-8b", "`--context 8192`", ("--context", "8192")),
]


def used_gpu_bytes() -> int:
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-i", "0"]
    return int(subprocess.run(command, capture_output=True, check=True).stdout) << 20


def bench(build: Path, case: Case, prompt: int = 0) -> dict[str, Any]:
    command = [str(build / case.program), "bench", f"random:{case.shape}", "--device", "cuda"]
    command += ["--prompt", str(prompt), "--json", *case.flags]
    environment = {**os.environ, "FATA_CUDA_TARGET": case.target}
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment)
    figures: dict[str, Any] = json.loads(result.stdout)
    return figures


def compile_seconds(build: Path, cache: str) -> float:
    command = [str(build / "fata"), "compile", "random:qwen3-8b", "--emit", "cubin"]
    environment = {**os.environ, "XDG_CACHE_HOME": cache}
    began = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True, env=environment)
    return time.perf_counter() - began


def peak_bytes(build: Path, kv_tokens: int) -> int:
    """Of a run that uses the buckets of 16 rows and of one; the driver's context counts too."""
    before = peak = used_gpu_bytes()
    command = [str(build / "fata"), "run", "random:qwen3-8b", "--device", "cuda", "--raw"]
    command += ["-p", "A prompt of some length.", "-n", "400", "--kv-tokens", str(kv_tokens)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            peak = max(peak, used_gpu_bytes())
    if run.returncode != 0:
        raise subprocess.CalledProcessError(run.returncode, command)
    return peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    build = parser.parse_args().build

    print("| Shape | Setting | ms a step | Share of the read | Read, GB/s |\n|---|---|---|---|---|")
    for case in CASES:
        figures = bench(build, case)
        print(
            f"| {case.shape} | {case.note} | {figures['ms_per_token']:.3f} "
            f"| {figures['bandwidth_share']:.1%} | {figures['read_gb_per_s']:.0f} |",
            flush=True,
        )

    kv_tokens = 8192
    figures = bench(build, Case("qwen3-8b", flags=("--kv-tokens", str(kv_tokens))), prompt=512)
    beside = peak_bytes(build, kv_tokens) - figures["weight_bytes"] - figures["kv_bytes"]
    with tempfile.TemporaryDirectory() as cache:
        cold = compile_seconds(build, cache)
        cached = statistics.median(compile_seconds(build, cache) for _ in range(5))
    print(f"\nqwen3-8b on {figures['device']}")
    print(f"first token after 512: {figures['first_token_ms']:.0f} ms")
    print(f"memory beside weights and KV: {beside / 1e9:.2f} GB")
    print(f"config to cubin: {cold:.1f} s, and {cached:.2f} s from the cache")


if __name__ == "__main__":
    main()
