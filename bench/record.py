"""Measures the headline table, prints it and draws its chart.

python bench/record.py [SHAPE ...] [--json FILE] [--chart FILE] [--only fata]
python bench/record.py --from FILE [--chart FILE]

Fata is timed beside the floor, --no-megakernel, a PyTorch step in a CUDA graph and transformers'
`generate`, each with its energy. All compile at once, and are then measured one at a time. A
measurement that fails leaves a gap, and if that is a time, the exit status is 1.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chart
from figures import CONTEXT, READY, RIVALS, Figures, Row, load, number, save, tables
from gpu import Case, bench
from shapes import read_config

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parent
SHAPES = ["qwen3-8b", "llama-3.2-1b", "qwen3-0.6b", "qwen3-30b-a3b"]
ALSO_PACKED = {"qwen3-8b"}
MODES = {"fata": (), "no_megakernel": ("--no-megakernel",)}
# Of a step, and of the prefill before energy is measured.
KERNEL_ROWS = (1, 512)
COMPILE_SECONDS, MEASURE_SECONDS = 180, 60
BEGAN = time.perf_counter()


def say(message: str) -> None:
    print(f"{time.perf_counter() - BEGAN:4.0f} s  {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def gap_on_failure(what: str) -> Iterator[None]:
    """A child's own message has gone to stderr by then."""
    try:
        yield
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        say(f"{what} failed: {error}")


@contextlib.contextmanager
def time_limit(child: subprocess.Popen[str], seconds: float) -> Iterator[None]:
    def end() -> None:
        say(f"ending {child.args!r} after {seconds} s")
        child.kill()

    timer = threading.Timer(seconds, end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def set_environment(build: Path) -> None:
    os.environ["FATA_BUILD"] = str(build)
    paths = [str(ROOT / "python"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # NVML's order.
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    # A pool of compilers takes longer to start than a layer's few kernels take.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


class Recorder:
    def __init__(self, options: argparse.Namespace, children: contextlib.ExitStack) -> None:
        self.options, self.children = options, children
        self.figures = Figures([])
        for shape in dict.fromkeys(options.shapes or SHAPES):
            formats = ["stored", "packed"] if shape in ALSO_PACKED else ["stored"]
            self.figures.rows += [Row(shape, weights) for weights in formats]
        self.on_gpu = options.device == "cuda"
        self.complete = True

    def start(self, command: list[str]) -> subprocess.Popen[str]:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.children.enter_context(child)
        self.children.callback(child.kill)
        return child

    def script(self, name: str, row: Row) -> list[str]:
        return [sys.executable, str(FOLDER / name), row.shape, "--device", self.options.device]

    def note(self, row: Row, system: str) -> None:
        """Saves too, so that a run that is cut short keeps what it has."""
        if system in row.ms:
            energy = f", {number(row.joules[system])} J" if system in row.joules else ""
            say(f"{row.shape} {row.weights}, {system}: {row.ms[system]:.3f} ms{energy}")
        else:
            say(f"{row.shape} {row.weights}, {system}: not measured")
            self.complete = False
        if self.options.json:
            save(self.figures, self.options.json)

    def compile_kernels(self) -> None:
        """Fills Fata's cache for an H100 or H200. Another card compiles when it is measured."""
        program = str(self.options.build / "fata")
        commands = [
            [program, "compile", f"random:{row.shape}", "--weights", row.weights]
            + ["--rows", str(rows), "--emit", "cubin"]
            for row in self.figures.rows
            for rows in KERNEL_ROWS
        ]

        def run(command: list[str]) -> None:
            with gap_on_failure("compiling ahead"):
                result = subprocess.run(command, capture_output=True, timeout=COMPILE_SECONDS)
                if result.returncode:
                    raise OSError(result.stderr.decode(errors="replace").strip())

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(run, commands))

    def measure_rivals(self, row: Row, child: subprocess.Popen[str]) -> None:
        assert child.stdin and child.stdout
        with gap_on_failure(f"{row.shape} in PyTorch"), time_limit(child, 2 * MEASURE_SECONDS):
            # Unbuffered, or closing would fail once more if the child has ended.
            os.write(child.stdin.fileno(), b"\n")
            for line in child.stdout:
                if line.startswith("{"):
                    result = json.loads(line)
                    system = result["system"]
                    self.figures.versions[system] = result["version"]
                    row.ms[system] = result["ms"]
                    if result["joules"] is not None:
                        row.joules[system] = result["joules"]
                    self.note(row, system)
            # Its memory is free only once it has ended.
            if child.wait():
                raise subprocess.CalledProcessError(child.returncode, child.args)
        for system in RIVALS:
            if system not in row.ms:
                self.note(row, system)

    def time_fata(self, row: Row, system: str) -> None:
        case = Case(
            row.shape, flags=("--context", str(CONTEXT), *MODES[system]), weights=row.weights
        )
        result = bench(self.options.build, case, 0, self.options.device, MEASURE_SECONDS)
        row.ms[system] = result["ms_per_token"]
        self.figures.card = result["device"].split(",")[0]
        if system == "fata":
            row.bytes_per_token = result["bytes_per_token"]
            row.read_gb_per_s = result["read_gb_per_s"]
            row.bandwidth_share = result["bandwidth_share"]
            reads = [each.read_gb_per_s for each in self.figures.rows if each.read_gb_per_s]
            self.figures.read_gb_per_s = statistics.median(reads)

    def meter_fata(self, row: Row, system: str) -> None:
        command = [*self.script("fata_energy.py", row), "--weights", row.weights, *MODES[system]]
        joules = json.loads(subprocess.check_output(command, timeout=MEASURE_SECONDS))
        if joules is not None:
            row.joules[system] = joules

    def run(self) -> None:
        rows = self.figures.rows
        rivals = [
            (row, self.start(self.script("rivals.py", row)))
            for row in rows
            if row.weights == "stored" and not self.options.only
        ]
        say("compiling")
        if self.on_gpu:
            self.compile_kernels()
            say("Fata has compiled")
        for row, child in rivals:
            assert child.stdout
            with time_limit(child, COMPILE_SECONDS):
                if any(line.strip() == READY for line in child.stdout):
                    say(f"{row.shape} is ready in PyTorch")
        # They go first, so that no waiting process holds memory while Fata runs.
        for row, child in rivals:
            self.measure_rivals(row, child)
        for row in rows:
            for system in MODES:
                with gap_on_failure(f"{row.shape} in Fata"):
                    self.time_fata(row, system)
                    if self.on_gpu:
                        self.meter_fata(row, system)
                self.note(row, system)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help="or a config.json (default: the table's)")
    add("--build", type=Path, default=os.environ.get("FATA_BUILD") or ROOT / "build")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--only", choices=["fata"], help="skip PyTorch and transformers")
    add("--json", type=Path, metavar="FILE", help="where to save the figures")
    add("--chart", type=Path, metavar="FILE", default=ROOT / "docs/speed.svg")
    add("--from", type=Path, metavar="FILE", dest="saved", help="redraw saved figures")
    options = parser.parse_args()
    if options.saved and (options.shapes or options.only or options.json):
        parser.error("--from measures nothing, so it takes only --chart")
    return options


def check_inputs(options: argparse.Namespace) -> None:
    """Ahead of minutes of measuring."""
    for shape in options.shapes:
        read_config(shape)
    if not (options.build / "fata").is_file():
        raise ValueError(f"{options.build} has no fata; build it, or give --build")
    for path in filter(None, [options.json, options.chart]):
        path.parent.mkdir(parents=True, exist_ok=True)


def main() -> None:
    options = parse_options()
    complete = True
    try:
        if options.saved:
            figures = load(options.saved)
        else:
            check_inputs(options)
            set_environment(options.build)
            with contextlib.ExitStack() as children:
                recorder = Recorder(options, children)
                recorder.run()
            figures, complete = recorder.figures, recorder.complete
        print(tables(figures), flush=True)
        # A run that measured nothing must not replace a good chart.
        if any(row.ms for row in figures.rows):
            options.chart.write_text(chart.draw(figures), encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"record.py: {error}")
    sys.exit(0 if complete else 1)


if __name__ == "__main__":
    main()
