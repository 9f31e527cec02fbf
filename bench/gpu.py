"""Measures the GPU figures of docs/performance.md beyond record.py's, as its tables.

python bench/gpu.py [--build build] [--formats]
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
    weights: str = "stored"


CASES = [
    Case("qwen3-8b", "`cp.async` ring, 99 KB", target="ring=cp.async,shared_kb=99"),
    Case("llama-3.2-1b", "the variant", program="fata_variant"),
    Case("qwen3-8b", "`--batch 8`", ("--batch", "8")),
    Case("qwen3-8b", "`--batch 16`", ("--batch", "16")),
    Case("qwen3-8b", "`--context 32768`", ("--context", "32768")),
    Case("qwen3-8b", "`--top-p 0.9`", ("--temperature", "1", "--top-p", "0.9")),
    Case("mistral-7b"),
    Case("gemma-3-1b"),
    Case("qwen3-8b", "`--lora random:16`", ("--lora", "random:16")),
]
FORMAT_CASES = [
    *(
        Case("qwen3-8b", weights=name)
        for name in ["stored", "auto", "packed", "fp8", "int8", "int4"]
    ),
    *(Case("llama-3.2-1b", weights=name) for name in ["stored", "auto"]),
    *(Case("qwen3-0.6b", weights=name) for name in ["stored", "auto"]),
    Case("llama-3.1-70b", weights="int4"),
    *(Case("qwen3-30b-a3b", weights=name) for name in ["stored", "int4"]),
]


def used_gpu_bytes() -> int:
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-i", "0"]
    return int(subprocess.run(command, capture_output=True, check=True).stdout) << 20


def bench(
    build: Path, case: Case, prompt: int = 0, device: str = "cuda", timeout: float | None = None
) -> dict[str, Any]:
    command = [str(build / case.program), "bench", f"random:{case.shape}", "--device", device]
    command += ["--prompt", str(prompt), "--json", "--weights", case.weights, *case.flags]
    environment = {**os.environ, "FATA_CUDA_TARGET": case.target}
    result = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env=environment, timeout=timeout
    )
    figures: dict[str, Any] = json.loads(result.stdout)
    return figures


def compile_seconds(build: Path, cache: str) -> float:
    command = [str(build / "fata"), "compile", "random:qwen3-8b", "--emit", "cubin"]
    environment = {**os.environ, "XDG_CACHE_HOME": cache}
    began = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True, env=environment)
    return time.perf_counter() - began


def peak_bytes(build: Path, kv_tokens: int) -> int:
    """Of a run that uses prefill, 16 rows and one; the driver's context counts too."""
    before = peak = used_gpu_bytes()
    command = [str(build / "fata"), "run", "random:qwen3-8b", "--device", "cuda", "--raw"]
    command += ["-p", "A prompt. " * 53, "-n", "100", "--kv-tokens", str(kv_tokens)]
    command += ["--weights", "stored"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            peak = max(peak, used_gpu_bytes())
    if run.returncode != 0:
        raise subprocess.CalledProcessError(run.returncode, command)
    return peak - before


def print_formats(build: Path) -> None:
    print(
        "| Shape | `--weights` | ms a step | GB a step | Share of the read | First token, ms ",
        end="",
    )
    print("| Weights, GB | Read, GB/s |\n|---|---|---|---|---|---|---|---|")
    for case in FORMAT_CASES:
        figures = bench(build, case, 512)
        print(
            f"| {case.shape} | `{case.weights}` | {figures['ms_per_token']:.3f} "
            f"| {figures['bytes_per_token'] / 1e9:.2f} | {figures['bandwidth_share']:.1%} "
            f"| {figures['first_token_ms']:.1f} | {figures['weight_bytes'] / 1e9:.1f} "
            f"| {figures['read_gb_per_s']:.0f} |",
            flush=True,
        )


def print_decoding(build: Path) -> None:
    print("| Shape | Setting | ms a step | Share of the read | Read, GB/s |\n|---|---|---|---|---|")
    for case in CASES:
        figures = bench(build, case)
        print(
            f"| {case.shape} | {case.note} | {figures['ms_per_token']:.3f} "
            f"| {figures['bandwidth_share']:.1%} | {figures['read_gb_per_s']:.0f} |",
            flush=True,
        )

    kv_tokens = 8448
    short_run = Case("qwen3-8b", flags=("--context", "1", "--kv-tokens", str(kv_tokens)))
    first_ms = {}
    for prompt in (512, 8192):
        figures = bench(build, short_run, prompt)
        first_ms[prompt] = figures["first_token_ms"]
    beside = peak_bytes(build, kv_tokens) - figures["weight_bytes"] - figures["kv_bytes"]
    with tempfile.TemporaryDirectory() as cache:
        cold = compile_seconds(build, cache)
        cached = statistics.median(compile_seconds(build, cache) for _ in range(5))
    print(f"\nqwen3-8b on {figures['device']}")
    for prompt, ms in first_ms.items():
        print(f"first token after {prompt}: {ms:.1f} ms")
    print(f"memory beside weights and KV: {beside / 1e9:.2f} GB")
    print(f"config to cubin: {cold:.1f} s, and {cached:.2f} s from the cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--formats", action="store_true", help="time the weight formats instead")
    options = parser.parse_args()
    (print_formats if options.formats else print_decoding)(options.build)


if __name__ == "__main__":
    main()
