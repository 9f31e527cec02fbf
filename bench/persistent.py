"""Times the kernel of examples/persistent_qwen3.py against `fata bench`, on random weights.

FATA_BUILD=build PYTHONPATH=python python bench/persistent.py [qwen3-8b | config.json ...]

Both decode the same positions, and each figure is the median of five runs after a warm-up.
"""

import argparse
import json
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from fata._library import native_file
from shapes import read_config
from transformers import AutoModelForCausalLM, Qwen3Config

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/persistent_qwen3.py"))
RUNS = 5
# Those that `fata bench` times.
STEPS = {"cuda": 128, "cpu": 32}


def bench_figures(config: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        path.write_text(json.dumps(config))
        command = [native_file("fata"), "bench", f"random:{path}", "--device", options.device]
        command += ["--weights", "stored"]
        command += ["--batch", options.batch, "--context", options.context, "--prompt", 0, "--json"]
        result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True)
    figures: dict[str, Any] = json.loads(result.stdout)
    return figures


def kernel_ms(config: dict[str, Any], options: argparse.Namespace) -> float:
    """Of an iteration, with the whole call's time in Python shared among them."""
    half = min(STEPS[options.device] // 2, options.context)
    first, end = options.context - half, options.context + half
    with torch.device(options.device):
        factory: Any = AutoModelForCausalLM
        model = factory.from_config(Qwen3Config.from_dict(config), dtype=torch.bfloat16)
        step = torch.zeros(1, dtype=torch.int32)
        tokens = torch.randint(config["vocab_size"], (options.batch, end + 1))
    caches = EXAMPLE["new_caches"](model, options.batch, end).normal_()
    kernel = EXAMPLE["build"](model, step, tokens, caches)
    times: list[float] = []
    for _ in range(1 + RUNS):
        step.fill_(first)
        began = time.perf_counter()
        kernel()
        times.append((time.perf_counter() - began) * 1e3 / (end - first))
        assert step.item() == end
    kernel.finalize()
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["qwen3-8b", "qwen3-0.6b"])
    parser.add_argument("--device", choices=list(STEPS), default="cuda")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=512)
    options = parser.parse_args()

    print("| Shape | Device | `fata bench`, ms | PersistentKernel, ms | Ratio |")
    print("|---|---|---|---|---|")
    for shape in options.shapes:
        config = read_config(shape)
        figures = bench_figures(config, options)
        own, ours = figures["ms_per_token"], kernel_ms(config, options)
        print(f"| {shape} | {figures['device']} | {own:.3f} | {ours:.3f} | {ours / own:.3f} |")
        # The next `fata bench` needs the memory.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
