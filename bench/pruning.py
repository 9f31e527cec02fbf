"""Searches the example programs for an H100 with and without pruning, and prints the table of
docs/performance.md. Needs no GPU.

python bench/pruning.py [--build build]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent.parent / "examples"


def optimize(build: Path, program: Path, *flags: str) -> dict[str, Any]:
    """The command's figures, its wall time and its peak memory."""
    command = [str(build / "fata"), "optimize", str(program), "--arch", "sm_90", "--json"]
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        with subprocess.Popen(
            [*command, "--threads", "2", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "XDG_CACHE_HOME": cache},
        ) as run:
            _, status, usage = os.wait4(run.pid, 0)
            if status != 0 or not run.stdout:
                raise subprocess.CalledProcessError(status, command)
            figures: dict[str, Any] = json.load(run.stdout)
    return figures | {"wall": time.perf_counter() - began, "megabytes": usage.ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    build = parser.parse_args().build
    print("| Program | States | Without pruning | Search and verifier, s | All, s | MB |")
    print("|---|---|---|---|---|---|")
    for program in sorted(FOLDER.glob("*.fata")):
        pruned = optimize(build, program)
        full = optimize(build, program, "--no-pruning")
        states = [
            f"{'' if run['stop'] == 'exhausted' else 'over '}{run['states']:,}"
            for run in (pruned, full)
        ]
        print(
            f"| {program.stem} | {' | '.join(states)} | {pruned['search_seconds']:.1f} "
            f"| {pruned['wall']:.1f} | {pruned['megabytes']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
