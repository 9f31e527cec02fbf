"""Times qwen3-8b on ranks, shows where their sums fall, and estimates several GPUs from one.

python bench/ranks.py [--device cuda:0,0] [--build build]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

WHOLE = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
CUT = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
    "vocab_size": 151936,
}
SUMS = 2 * 36 + 1
# Beside the sums: the best token, the step's barrier, and the next step's descriptor.
CROSSINGS = SUMS + 3
LINKS_US = (2, 5)

Task = dict[str, Any]


def step_ms(build: Path, model: str, device: str, *flags: str) -> float:
    command = [str(build / "fata"), "bench", model, "--device", device, "--weights", "stored"]
    command += ["--prompt", "0", "--json", *flags]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return float(figures["ms_per_token"])


def share_of(ranks: int, folder: Path) -> str:
    """A model with the matrices of one rank."""
    path = folder / f"share{ranks}.json"
    path.write_text(json.dumps(WHOLE | {key: size // ranks for key, size in CUT.items()}))
    return f"random:{path}"


def end_of(task: Task) -> float:
    return float(task["ts"] + task["dur"])


def print_sums(trace: Path) -> float:
    """Returns the mean time from a sum's last share to its end."""
    stages: dict[int, list[Task]] = defaultdict(list)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") == "task":
            stages[event["args"]["stage"]].append(event)
    print("| µs from the last share of | First share | Sums begin | Sums end | Next product ends |")
    print("|---|---|---|---|---|")
    tails: list[float] = []
    for product in ("o", "down"):
        rows = []
        for stage, sums in stages.items():
            if sums[0]["name"].endswith(f".{product}.sum"):
                shares = list(map(end_of, stages[stage - 1]))
                times = [min(shares), min(task["ts"] for task in sums), max(map(end_of, sums))]
                times.append(max(map(end_of, stages[stage + 1])))
                rows.append([time - max(shares) for time in times])
        medians = [statistics.median(column) for column in zip(*rows, strict=True)]
        print(f"| {product} | {' | '.join(f'{time:.1f}' for time in medians)} |")
        tails.append(medians[2])
    return statistics.mean(tails)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0,0", help="a GPU for each rank")
    parser.add_argument("--build", type=Path, default=Path("build"))
    options = parser.parse_args()
    build, model, first = options.build, "random:qwen3-8b", options.device.partition(",")[0]

    alone, spread = (step_ms(build, model, device) for device in (first, options.device))
    print(f"{first}: {alone:.3f} ms; {options.device}: {spread:.3f} ms ({spread / alone:.3f}x)\n")
    with tempfile.TemporaryDirectory() as name:
        trace = Path(name) / "trace.json"
        step_ms(build, model, options.device, "--profile", str(trace))
        sum_us = print_sums(trace)
        links = " | ".join(f"Estimate at {link} µs" for link in LINKS_US)
        print(f"\n| GPUs | A share alone, ms | {links} |\n|---|---|---|---|")
        for ranks in (2, 4, 8):
            own = step_ms(build, share_of(ranks, Path(name)), first)
            totals = (own + (SUMS * sum_us + CROSSINGS * link) / 1e3 for link in LINKS_US)
            print(f"| {ranks} | {own:.3f} | {' | '.join(f'{ms:.2f}' for ms in totals)} |")


if __name__ == "__main__":
    main()
