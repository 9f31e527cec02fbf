"""Checks tensor programs, compiled by default, against float64, and times them against eager.

PYTHONPATH=python python bench/programs.py [--folder DIR] [--random [N]] [--targets] [--device cpu]

A line has the times in microseconds, their ratio, an H100's floor from bytes and flops, the cost
model's estimate, and the relative error beside the allowed one. On a GPU both sides run in CUDA
graphs with L2 cold. The emulator only checks. It exits with 1 unless every case meets its goal.
A program's `# eager:` comments are run as Python.
"""

import argparse
import hashlib
import json
import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fata._library import InvalidError, UnsupportedError, announce_wheels, native_file
from tensor_programs.generator import Case, random_case
from tensor_programs.targets import target_cases

Figures = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
MOST_CPU_RATIO = 3
HEADER = f"{'':6}{'Fata':>9}{'eager':>9}{'ratio':>7}{'floor':>7}{'model':>8}  error/allowed"


def one_line(message: str) -> str:
    return " ".join(message.split())[:300]


def serve(pipe: Connection, options: argparse.Namespace) -> None:
    """The body of the process that runs the trials."""
    import torch
    from tensor_programs.trial import DEVICES, run_trial

    if options.device == "emulator":
        warnings.filterwarnings("ignore", "CUDA initialization")  # Autograd looks for GPUs.
    torch.set_num_threads(options.threads)
    device = DEVICES[options.device]()
    timed = not options.check and options.device != "emulator"
    pipe.send({})
    while True:
        case, known = pipe.recv()
        try:
            pipe.send(run_trial(case, device, options.threads, timed, options.kernels, known))
        except Exception as error:
            # A CUDA error spoils the context, and a refusal does not.
            refused = isinstance(error, InvalidError | UnsupportedError | NotImplementedError)
            failure = one_line(f"{type(error).__name__}: {error}")
            pipe.send({"failure": failure, "spoiled": not refused and options.device != "cpu"})


class Worker:
    """Runs trials in another process, and replaces it when it crashes, hangs or is spoiled."""

    def __init__(self, options: argparse.Namespace, deadline: float) -> None:
        self.options, self.deadline = options, deadline
        # The server imports PyTorch once, and never starts CUDA.
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["torch"])
        self.start()

    def start(self) -> None:
        self.pipe, theirs = self.context.Pipe()
        self.process = self.context.Process(target=serve, args=(theirs, self.options), daemon=True)
        self.process.start()
        theirs.close()
        self.ready = False

    def stop(self) -> None:
        self.process.kill()
        self.process.join(5)

    def receive(self, seconds: float) -> Figures:
        seconds = max(0, min(seconds, self.deadline - time.monotonic()))
        try:
            if self.pipe.poll(seconds):
                return dict(self.pipe.recv())
            failure = f"no result after {seconds:.0f} s"
        except (EOFError, ConnectionError):
            self.process.join(5)
            failure = f"the process ended with {self.process.exitcode}"
        return {"failure": failure, "spoiled": True}

    def run(self, case: Case, known: Figures) -> Figures:
        if not self.ready and (figures := self.receive(120)):
            raise RuntimeError(f"cannot start on {self.options.device}: {figures['failure']}")
        self.ready = True
        began = time.monotonic()
        self.pipe.send((case, known))
        figures = self.receive(self.options.limit)
        figures["wall_s"] = time.monotonic() - began
        if figures.pop("spoiled", False):
            self.stop()
            self.start()
        return figures


class Compiler:
    """Fills the cache with the cases' cubins, side by side, and asks the cost model."""

    def __init__(self, cases: list[Case], folder: Path, arch: str, deadline: float) -> None:
        self.folder, self.arch, self.deadline = folder, arch, deadline
        self.running: list[subprocess.Popen[bytes]] = []
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
        self.jobs = {self.pool.submit(self.compile, case): case for case in cases}

    def emit(self, path: Path, level: str) -> tuple[bytes, str]:
        command = ["nice", str(native_file("fata")), "compile", str(path), "--emit", level]
        with self.lock:
            if time.monotonic() > self.deadline:
                raise TimeoutError("no time was left")
            pipe = subprocess.PIPE
            process = subprocess.Popen([*command, "--arch", self.arch], stdout=pipe, stderr=pipe)
            self.running.append(process)
        try:
            output, report = process.communicate(timeout=90)
        finally:
            process.kill()
        if process.returncode:
            message = report.decode(errors="replace").replace(f"{path}: ", "")
            raise ChildProcessError(f"compile ended with {process.returncode}: {message}")
        return output, report.decode(errors="replace")

    def compile(self, case: Case) -> Figures:
        path, began = self.folder / f"{digest(case, case.name)}.fata", time.monotonic()
        path.write_text(case.text)
        try:
            figures: Figures = {"report": self.emit(path, "cubin")[1]}
            figures["compile_s"] = time.monotonic() - began
            for ns in re.findall(rb"estimate_ns=(\d+)", self.emit(path, "plan")[0]):
                figures["model_us"] = int(ns) / 1e3
        except (OSError, subprocess.TimeoutExpired) as error:
            return {"failure": one_line(str(error))}
        return figures

    def finished(self) -> Iterator[tuple[Case, Figures]]:
        watchdog = threading.Timer(min(self.deadline - time.monotonic(), 1e6), self.stop)
        watchdog.daemon = True
        watchdog.start()
        return ((self.jobs[job], job.result()) for job in as_completed(self.jobs))

    def stop(self) -> None:
        with self.lock:
            self.deadline = 0
            for process in self.running:
                process.kill()


def judge(figures: Figures, most_ratio: float) -> Figures:
    if "failure" in figures:
        return figures | {"verdict": "FAILED"}
    if "fata_us" in figures:
        figures["ratio"] = figures["fata_us"] / figures["eager_us"]
        figures["excess"] = figures["ratio"] / most_ratio
    if not figures["error"] <= figures["allowed"]:
        return figures | {"verdict": "WRONG"}
    return figures | {"verdict": "slow" if figures.get("excess", 0) > 1 else "ok"}


def describe(figures: Figures) -> str:
    line = f"{figures['verdict']:6}"
    if "failure" in figures:
        return f"{line} {figures['name']}: {figures['failure']}"
    if "ratio" in figures:
        line += f"{figures['fata_us']:9.1f}{figures['eager_us']:9.1f}{figures['ratio']:7.2f}"
        for key, width in (("floor_us", 7), ("model_us", 8)):
            line += f"{figures[key]:{width}.1f}" if key in figures else f"{'-':>{width}}"
    else:
        line += f"{figures['wall_s']:6.1f} s"
    line += f"  {figures['error']:.0e}/{figures['allowed']:.0e} {figures['name']}"
    if figures["verdict"] == "WRONG":
        line += " off by " + ", ".join(f"{error:.2e}" for error in figures["output_errors"])
    return line + "".join(f"\n{us:15.1f}  {name[:60]}" for name, us in figures.get("kernels", []))


def summarize(results: list[Figures], total: int, worst: int, seconds: float) -> None:
    def badness(figures: Figures) -> tuple[bool, float]:
        return figures["verdict"].isupper(), figures.get("excess", 0)

    ranked = [x for x in sorted(results, key=badness, reverse=True) if badness(x) > (False, 0)]
    if ranked[:worst]:
        print("\nThe worst first:", *map(describe, ranked[:worst]), sep="\n")
    counts = Counter(figures["verdict"] for figures in results)
    counts["not run"] = total - len(results)
    print(
        f"\n{', '.join(f'{n} {verdict}' for verdict, n in counts.items() if n)}, in {seconds:.0f} s"
    )
    print(f"opening the programs took {sum(x.get('open_s', 0) for x in results):.0f} s of that")
    if ratios := [x["ratio"] for x in results if "ratio" in x]:
        print(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")
    if misses := [
        x["model_us"] / x["fata_us"] for x in results if {"model_us", "fata_us"} <= set(x)
    ]:
        near = sum(1 / 1.5 <= miss <= 1.5 for miss in misses)
        print(f"the cost model is within 1.5 times on {near} of {len(misses)}")


def digest(case: Case, salt: str) -> str:
    return hashlib.sha256(f"{salt} {case.text}".encode()).hexdigest()[:16]


def measure(cases: list[Case], options: argparse.Namespace, folder: Path) -> list[Figures]:
    deadline = time.monotonic() + options.seconds
    earlier = [x for path in options.reuse for x in json.loads(path.read_text())]
    known = {figures["digest"]: figures for figures in earlier if "eager_us" in figures}
    compiler = Compiler(cases * (options.device == "cuda"), folder, options.arch, deadline)
    ready = compiler.finished() if compiler.jobs else ((case, Figures()) for case in cases)
    results: list[Figures] = []
    worker = Worker(options, deadline)
    try:
        for case, figures in ready:
            if time.monotonic() > deadline:
                break
            figures |= {"name": case.name, "digest": digest(case, options.device)}
            if "failure" not in figures:
                figures |= worker.run(case, known.get(figures["digest"], {}))
            if "failure" in figures and time.monotonic() > deadline:
                break
            most_ratio = MOST_CPU_RATIO if options.device == "cpu" else case.most_ratio
            results.append(judge(figures, most_ratio))
            print(describe(results[-1]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results))
    except RuntimeError as error:
        print(error)
    finally:
        compiler.stop()
        worker.stop()
        compiler.pool.shutdown()
    return results


def choose_cases(options: argparse.Namespace) -> list[Case]:
    paths = [path for folder in options.folder for path in sorted(folder.glob("*.fata"))]
    cases = [Case(path.stem, path.read_text()) for path in paths]
    cases += target_cases(options.scale) if options.targets else []
    count = (
        100 * (not options.folder and not options.targets)
        if options.random is None
        else options.random
    )
    cases += [random_case(options.seed + i, options.scale) for i in range(count)]
    return [case for case in cases if re.search(options.only, case.name)]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, action="append", default=[], help="of .fata files; may repeat")
    add("--random", type=int, nargs="?", const=100, metavar="N", help="so many seeded programs")
    add("--seed", type=int, default=0, help="of the first; the others follow it")
    add("--targets", action="store_true", help="programs against a copy, cuBLAS and SDPA")
    add("--scale", type=float, default=1, help="shrinks the generated programs' sizes")
    add("--only", default="", metavar="REGEX", help="keeps the cases whose names match")
    add("--dump", type=Path, metavar="DIR", help="writes the programs there, and runs nothing")
    add("--device", choices=["cuda", "cpu", "emulator"], default="cuda")
    add("--arch", default="sm_90", help="of the GPU, for compiling ahead")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="on both sides")
    add("--check", action="store_true", help="times nothing")
    add("--kernels", action="store_true", help="lists each of Fata's launches on a GPU")
    add("--json", type=Path, metavar="FILE", help="gets all figures")
    add(
        "--reuse", type=Path, action="append", default=[], help="eager's figures from a --json file"
    )
    add("--cache", type=Path, metavar="DIR", help="Fata's cache; the default is an empty one")
    add("--seconds", type=float, default=math.inf, help="the limit for the whole run")
    add("--limit", type=float, help="in seconds for one case: 15 on a GPU, or else 120")
    add("--worst", type=int, default=20, help="how many cases the summary repeats")
    options = parser.parse_args()
    options.limit = options.limit or (15 if options.device == "cuda" else 120)
    return options


def set_environment(device: str, cache: Path) -> None:
    """The cache has no stored tunings. NVRTC may lie in the user's."""
    build = Path(os.environ.setdefault("FATA_BUILD", str(ROOT / "build"))).resolve()
    own_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("FATA_CUDA_LIB", str(own_cache / "fata/cuda/lib"))
    os.environ["XDG_CACHE_HOME"] = str(cache.resolve())
    if device == "emulator":
        os.environ |= dict.fromkeys(["LD_LIBRARY_PATH", "FATA_CUDA_LIB"], str(build / "emulator"))
    announce_wheels()


def main() -> None:
    options, began = parse_options(), time.monotonic()
    cases = choose_cases(options)
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
        for case in cases:
            (options.dump / f"{case.name}.fata").write_text(case.text)
        return
    if not options.check and options.device != "emulator":
        print(HEADER, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        set_environment(options.device, options.cache or Path(folder))
        results = measure(cases, options, Path(folder))
    summarize(results, len(cases), options.worst, time.monotonic() - began)
    sys.exit(not cases or [x["verdict"] for x in results] != ["ok"] * len(cases))


if __name__ == "__main__":
    main()
