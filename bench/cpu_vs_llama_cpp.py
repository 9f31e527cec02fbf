"""Compares CPU decoding and prefill with llama.cpp's, on the same GGUF files and threads.

python bench/cpu_vs_llama_cpp.py model-Q4_K_M.gguf model-BF16.gguf --llama-bench PATH

Build llama.cpp on the machine itself: packaged builds may use no AVX.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

TIMED_TOKENS = 32


def json_of(*command: object) -> Any:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def llama_run_ms(options: argparse.Namespace, file: Path, prompt: int, generated: int) -> float:
    """The faster of its kinds of attention."""
    flags = {
        "--model": file,
        "--threads": options.threads,
        "--n-gpu-layers": 0,
        "--n-prompt": prompt,
        "--n-gen": generated,
        # Fata's context is the mean over the timed steps.
        "--n-depth": options.context - generated // 2 if generated else 0,
        "--flash-attn": options.flash_attn,
        "--repetitions": 2,
        "--output": "json",
    }
    tests = json_of(options.llama_bench, *(word for pair in flags.items() for word in pair))
    run_ns: float = min(statistics.median(test["samples_ns"]) for test in tests)
    return run_ns / 1e6


def time_round(options: argparse.Namespace, file: Path) -> list[float]:
    """llama.cpp's and Fata's ms for one token, and then for the prompt."""
    token_ms = llama_run_ms(options, file, 0, TIMED_TOKENS) / TIMED_TOKENS
    flags = [f"--{name}={getattr(options, name)}" for name in ("threads", "context", "prompt")]
    fata = json_of(options.fata, "bench", file, "--device=cpu", *flags, "--json")
    prompt_ms = llama_run_ms(options, file, options.prompt, 0)
    return [token_ms, fata["ms_per_token"], prompt_ms, fata["first_token_ms"]]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument("--fata", default=str(Path(__file__).resolve().parents[1] / "build/fata"))
    parser.add_argument("--llama-bench", default="llama-bench", help="default: from PATH")
    parser.add_argument("--flash-attn", default="0,1", help="llama.cpp's kinds of attention to try")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for flag, program in [("--fata", options.fata), ("--llama-bench", options.llama_bench)]:
        if not shutil.which(program):
            parser.error(f"cannot find {program}; give its path with {flag}")
    if options.context < TIMED_TOKENS or min(options.prompt, options.rounds) < 1:
        parser.error(f"--context must be at least {TIMED_TOKENS}, and --prompt and --rounds 1")
    return options


def main() -> None:
    options = parse_options()
    print(f"Median ms of llama.cpp and of Fata, with {options.threads} threads\n")
    print(f"| File | A token at context {options.context} | A prompt of {options.prompt} |")
    print("|---|---|---|")
    for file in options.files:
        # In turns, so that a change in the machine's load reaches both.
        rounds = []
        for _ in range(options.rounds):
            rounds.append(time_round(options, file))
            print(*(f"{ms:.1f}" for ms in rounds[-1]), file=sys.stderr)
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        cells = [f"{a:,.1f}, {b:,.1f}: {a / b:.2f}x" for a, b in (medians[:2], medians[2:])]
        print(f"| {file.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
