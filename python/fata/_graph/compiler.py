"""Prints, verifies and optimizes a tensor program's text, through fata.h."""

import re
import threading
from ctypes import byref, c_int, c_size_t, c_void_p

from fata._abi import CompileOptions, LineFn, Optimization, Verdict
from fata._library import call, interruptible, library, take_bytes


def emit(text: str, level: str, arch: str = "sm_90", loop: bool = False, ranks: int = 1) -> str:
    """One level of the program: "graph", "mugraph", "dot", "tiles", "plan" or "cuda"."""
    options = CompileOptions(emit=level.encode(), arch=arch.encode(), loop=loop, ranks=ranks)
    memory, size = c_void_p(), c_size_t()
    call("fata_compile", text.encode(), byref(options), byref(memory), byref(size), None)
    return take_bytes(memory, size.value).decode()


def estimate_ns(text: str, arch: str) -> float:
    """The cost model's time for one call."""
    return float(emit(text, "plan", arch).rpartition("estimate_ns=")[2])


def verify(text_a: str, text_b: str) -> tuple[str, str]:
    """The verdict, and the verifier's explanation of it."""
    verdict, detail = c_int(), c_void_p()
    call("fata_verify", text_a.encode(), text_b.encode(), byref(verdict), byref(detail))
    return Verdict(verdict.value).name.lower().replace("_", " "), take_bytes(detail).decode()


def optimize(text: str, device: str, again: bool) -> str:
    """Stores the fastest kernels where later compilations find them, and returns the report."""

    def work(stop: threading.Event) -> str:
        on_line = LineFn(lambda _user, _line: not stop.is_set())
        options = Optimization(device=device.encode(), again=again, on_line=on_line)
        report = c_void_p()
        call("fata_optimize", text.encode(), byref(options), byref(report))
        return take_bytes(report).decode(errors="replace")

    return interruptible(work)


def architecture(ordinal: int) -> str:
    """The architecture of a GPU, as "sm_90", or "cpu" if there is no such GPU."""
    findings = take_bytes(library().fata_doctor()).decode(errors="replace")
    found = re.search(rf"^cuda:{ordinal}: .*\b(sm_\d+)", findings, re.MULTILINE)
    return found[1] if found else "cpu"
