"""Optimizes the example programs on a GPU, times them against PyTorch, and prints the table of
docs/performance.md.

PYTHONPATH=python python bench/operators.py [--build build] [NAME ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fata._graph.program import Program
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_programs import EXAMPLES, Example, attention

FOLDER = Path(__file__).resolve().parent.parent / "examples"
RUNS = 9
# Of bf16 results against float32: twice the error of three roundings.
TOLERANCE = 6e-3

Sets = list[list[torch.Tensor]]


def time_us(call: Callable[..., object], sets: Sets) -> float:
    """One call's share of a CUDA graph over all sets of inputs, so that L2 is cold."""
    call(*sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in sets:
            call(*inputs)
    graph.replay()
    new_event: Any = torch.cuda.Event
    times = []
    for _ in range(RUNS):
        began, ended = new_event(enable_timing=True), new_event(enable_timing=True)
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        times.append(began.elapsed_time(ended))
    return float(statistics.median(times)) * 1e3 / len(sets)


def draw_sets(name: str) -> Sets:
    example = EXAMPLES[name]
    size = sum(t.nbytes for t in example.draw())
    return [example.draw() for _ in range(max(16, min(128, 2**29 // size)))]


def time_rivals(example: Example, sets: Sets) -> dict[str, float]:
    backends = {"eager": SDPBackend.FLASH_ATTENTION}
    if example.attends:
        backends = {"FlashAttention": SDPBackend.FLASH_ATTENTION}
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    times = {}
    for name, backend in backends.items():
        with sdpa_kernel(backend):
            times[name] = time_us(example.function, sets)
    if example.function is not attention:
        times["torch.compile"] = time_us(torch.compile(example.function, dynamic=False), sets)
    return times


def stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def time_fata(name: str, sets: Sets) -> float:
    example = EXAMPLES[name]
    expected = example.function(*(t.float() for t in sets[0]))
    calls = [[*example.for_fata(s), s[0].new_empty(expected.shape)] for s in sets]
    program = Program(str(FOLDER / f"{name}.fata"), "cuda")
    us = time_us(lambda *tensors: program.launch([t.data_ptr() for t in tensors], stream()), calls)
    program.wait(stream())
    program.close()
    error = float((calls[0][-1] - expected).norm() / expected.norm())
    if not error < TOLERANCE:
        raise RuntimeError(f"{name} is off PyTorch's float32 result by {error}")
    return us


def run_fata(build: Path, *words: str) -> dict[str, Any]:
    command = [str(build / "fata"), *words, "--device", "cuda", "--json"]
    figures: dict[str, Any] = json.loads(subprocess.check_output(command))
    return figures


def measure(build: Path, name: str, bytes_a_us: float) -> float:
    """Prints the program's row, and returns its gain over the best rival."""
    example = EXAMPLES[name]
    began = time.perf_counter()
    run_fata(build, "optimize", str(FOLDER / f"{name}.fata"), "--again")
    seconds = time.perf_counter() - began
    sets = draw_sets(name)
    size = sum(t.nbytes for t in sets[0])
    rivals = time_rivals(example, sets)
    best = min(rivals, key=lambda rival: rivals[rival])
    us = time_fata(name, sets)
    print(
        f"| {name} | {size / bytes_a_us:.1f} | {rivals[best]:.1f} ({best}) | {us:.1f} "
        f"| {rivals[best] / us:.2f} | {seconds:.0f} |",
        flush=True,
    )
    return rivals[best] / us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(EXAMPLES))
    arguments = parser.parse_args()
    os.environ["FATA_BUILD"] = str(arguments.build)
    card = run_fata(arguments.build, "bench", "random:qwen3-0.6b", "--prompt", "0")
    print(f"{card['device']}, read {card['read_gb_per_s']:.0f} GB/s, torch {torch.__version__}\n")
    print("| Program | Byte floor | Best rival | Fata | Gain | Optimizing, s |")
    print("|---|---|---|---|---|---|")
    gains = {
        name: measure(arguments.build, name, card["read_gb_per_s"] * 1e3)
        for name in arguments.names
    }
    nine = [gain for name, gain in gains.items() if name != "layer"]
    if nine:
        print(f"\ngeometric mean without the layer: {statistics.geometric_mean(nine):.2f}")


if __name__ == "__main__":
    main()
