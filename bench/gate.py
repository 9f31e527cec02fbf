"""The speed gate: checks and times a fixed set of kernels on a GPU, against stored figures.

PYTHONPATH=python python bench/gate.py [--build build] [--seed N] [--update]

A figure is the share of the same run's read bandwidth that a case's bytes reach, so it carries over
between cards of one kind. It exits with 1 if a result is wrong or a share has dropped.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import fata
from gate_cases import MODELS, PROGRAMS, ModelCase, fresh_models
from gpu import Case, bench

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "bench/gate.json"
FORMAT = 1
# Cards of one kind differ by up to 2% in their shares, and runs by 1%.
ALLOWED_DROP = 0.03
# Of a logit against the CPU's, in deviations of the logits. A wrong kernel's error is about 1.
ALLOWED_ERROR = 0.03
CHECKED_VOCABULARY = 4099
TIMEOUT_S = 120


def model_name(folder: Path, config: dict[str, Any]) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=folder, delete=False) as file:
        json.dump(config, file)
    return file.name


def compile_kernel(build: Path, name: str, *flags: str) -> None:
    command = [str(build / "fata"), "compile", name, "--emit", "cubin", *flags]
    subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT_S)


def logit_error(name: str, case: ModelCase, device: str) -> float:
    """The median over rows and steps, since a near tie in a router may fall either way."""
    length = 100 if case.batch == 1 else 1
    prompts = [[(7 * i + 11 * row) % 256 for i in range(length)] for row in range(case.batch)]
    steps = []
    for where in ("cpu", device):
        with fata.LLM(name, device=where, weights=case.weights, threads=2, kv_tokens=2048) as llm:
            # The bias makes both take the same tokens, and changes no log-probability.
            replies = llm.generate(prompts, max_tokens=5, logprobs=20, logit_bias={1: 100})
        steps.append([step.top for reply in replies for step in reply.logprobs])
    errors: list[float] = []
    for expected, found in zip(*steps, strict=True):
        token, logprob = next(iter(expected.items()))
        # The best of so many logits lies about 3.5 deviations above their mean.
        deviation = (logprob + math.log(CHECKED_VOCABULARY)) / 3.5
        errors.append(abs(found.get(token, math.inf) - logprob) / deviation)
    return statistics.median(errors)


def prepare(build: Path, folder: Path, names: dict[ModelCase, str]) -> list[str]:
    """Compiles all kernels side by side, and meanwhile checks two layers of each model against the
    CPU. Returns the faults."""
    with ProcessPoolExecutor() as pool:
        checks = {}
        for case in names:
            short = case.config(num_hidden_layers=2, vocab_size=CHECKED_VOCABULARY)
            checks[case] = pool.submit(
                logit_error, f"random:{model_name(folder, short)}", case, "cuda"
            )
        compiles = [
            pool.submit(
                compile_kernel,
                build,
                f"random:{name}",
                "--weights",
                case.weights,
                "--rows",
                *rows.split(),
            )
            for case, name in names.items()
            for rows in [
                str(1 << (case.batch - 1).bit_length()),
                *([f"{case.prompt} --prefill"] if case.prompt else []),
            ]
        ]
        compiles += [
            pool.submit(compile_kernel, build, str(ROOT / f"examples/{name}.fata"))
            for name in PROGRAMS
        ]
        for job in compiles:
            job.result()
        return [
            f"{case.name} is off the CPU's logits by {job.result():.2g}"
            for case, job in checks.items()
            if not job.result() <= ALLOWED_ERROR
        ]


def time_model(build: Path, case: ModelCase, name: str) -> dict[str, Any]:
    flags = "--batch", str(case.batch), "--context", str(case.context)
    return bench(
        build, Case(name, flags=flags, weights=case.weights), case.prompt, timeout=TIMEOUT_S
    )


def times_of(case: ModelCase, figures: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """By name: the time in ms, and the bytes."""
    times = {case.name: (figures["ms_per_token"], figures["bytes_per_token"])}
    if case.prompt:
        name = f"{case.shape} {case.weights} first token after {case.prompt}"
        times[name] = figures["first_token_ms"], figures["weight_bytes"]
    return times


def time_program(name: str) -> tuple[float, float]:
    """Also checks it against PyTorch, which must not start CUDA before the checks have forked."""
    from operators import draw_sets, time_fata

    sets = draw_sets(name)
    return time_fata(name, sets) / 1e3, sum(tensor.nbytes for tensor in sets[0])


def judge(shares: dict[str, float], stored: dict[str, float]) -> list[str]:
    return [
        f"{name} reaches {share:.1%}, and reached {stored[name]:.1%}"
        if name in stored
        else f"{name} has no stored share on this card; store one with --update"
        for name, share in shares.items()
        if not share >= stored.get(name, math.inf) * (1 - ALLOWED_DROP)
    ]


def run(build: Path, folder: Path, seed: int, update: bool) -> list[str]:
    fresh = fresh_models(seed, 3)
    names = {
        case: model_name(folder, case.config()) if case.changes else case.shape
        for case in [*MODELS, *fresh]
    }
    faults = prepare(build, folder, names)
    figures = {case: time_model(build, case, name) for case, name in names.items()}
    card = figures[MODELS[0]]["device"]
    read_gb_per_s = statistics.median(own["read_gb_per_s"] for own in figures.values())
    times = {name: own for case in MODELS for name, own in times_of(case, figures[case]).items()}
    times |= {name: time_program(name) for name in PROGRAMS}
    shares = {name: size / ms / 1e6 / read_gb_per_s for name, (ms, size) in times.items()}

    cards = json.loads(STORED.read_text())["cards"]
    stored = cards.get(card, {})
    print(f"{card}, read {read_gb_per_s:.0f} GB/s\n")
    print("| Case | ms | Share | Stored |\n|---|---|---|---|")
    for name, share in shares.items():
        print(f"| {name} | {times[name][0]:.4g} | {share:.1%} | {stored.get(name, math.nan):.1%} |")
    print(f"\nFresh shapes of --seed {seed}, the worst first:")
    for case in sorted(fresh, key=lambda case: figures[case]["bandwidth_share"]):
        found = figures[case]
        print(f"{found['bandwidth_share']:.1%}, {found['ms_per_token']:.3f} ms: {case.name}")
    if update and not faults:
        cards[card] = {name: round(share, 4) for name, share in shares.items()}
        STORED.write_text(json.dumps({"format": FORMAT, "cards": cards}, indent=2) + "\n")
        return []
    return faults + judge(shares, stored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10_000), help="of the fresh shapes"
    )
    parser.add_argument("--update", action="store_true", help="store this card's shares")
    options = parser.parse_args()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache, so that no stored tuning takes part. NVRTC may lie in the user's.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ.setdefault("FATA_CUDA_LIB", str(cache / "fata/cuda/lib"))
        os.environ |= {"FATA_BUILD": str(options.build.resolve()), "XDG_CACHE_HOME": folder}
        faults = run(options.build, Path(folder), options.seed, options.update)
    print("", *faults, f"{len(faults)} faults, in {time.perf_counter() - began:.0f} s", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
