"""Finds and calls libfata, and turns its statuses into exceptions."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fata import _abi

Result = TypeVar("Result")

# How often a thread that waits for C code wakes up, so that it notices Ctrl-C.
POLL_SECONDS = 0.05
# Where NVIDIA's wheels put NVRTC and NCCL: for CUDA 13, then for CUDA 12.
WHEEL_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "nvidia/nccl/lib")


class FataError(RuntimeError):
    """A call into Fata failed. The message names the cause."""


class InvalidError(FataError, ValueError):
    """A file or an argument is wrong."""


class UnsupportedError(FataError, NotImplementedError):
    """The input is valid, but Fata does not handle it."""


class DeviceError(FataError):
    """The GPU, its driver or NVRTC is missing or failed."""


class FileError(FataError, OSError):
    """A file or the network failed."""


class NoMemoryError(FataError, MemoryError):
    """Host or device memory is too small."""


ERRORS: dict[int, type[FataError]] = {
    _abi.Status.INVALID: InvalidError,
    _abi.Status.UNSUPPORTED: UnsupportedError,
    _abi.Status.IO: FileError,
    _abi.Status.NO_MEMORY: NoMemoryError,
    _abi.Status.DEVICE: DeviceError,
}


def native_folder() -> Path:
    """The folder of libfata and the executable: FATA_BUILD if set, or else the package's own."""
    return Path(os.environ.get("FATA_BUILD") or Path(__file__).parent / "native").resolve()


def native_file(name: str) -> Path:
    path = native_folder() / name
    if not path.is_file():
        raise FileError(f"{path} is missing; install Fata with pip, or set FATA_BUILD to a build")
    return path


def announce_wheels() -> None:
    """Tells the C code where this Python has NVIDIA's wheels, without importing any."""
    # A relative entry would move with the working directory.
    roots = [Path(entry) for entry in sys.path if os.path.isabs(entry)]
    folders = (root / folder for folder in WHEEL_FOLDERS for root in roots)
    os.environ["FATA_CUDA_WHEELS"] = ":".join(map(str, filter(os.path.isdir, folders)))


@functools.cache
def library() -> ctypes.CDLL:
    announce_wheels()
    return _abi.load(native_file("libfata.so"))


@functools.cache
def quick_library() -> ctypes.CDLL:
    """For calls that return at once. They keep the GIL, which could take milliseconds to regain."""
    return _abi.load(Path(library()._name), ctypes.PyDLL)


def exception_for(status: int, error: _abi.Error) -> FataError:
    return ERRORS.get(status, FataError)(error.message.decode(errors="replace"))


def call(name: str, *arguments: object) -> None:
    """Calls a function of _abi.FALLIBLE, and raises its error if it fails."""
    error = _abi.Error()
    if status := getattr(library(), name)(*arguments, error):
        raise exception_for(status, error)


def keeping_current(device: Any) -> contextlib.AbstractContextManager[object]:
    """Restores PyTorch's current GPU after calls on `device`, a torch.device. The library leaves
    the GPU that it has used as the thread's current one."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    import torch

    return torch.cuda.device(device)


def take_bytes(memory: ctypes.c_void_p | int, size: int = -1) -> bytes:
    """Copies and frees what the library has handed over. Without a size, it ends at a NUL."""
    try:
        return ctypes.string_at(memory, size) if memory else b""
    finally:
        library().fata_free(memory)


def interruptible(work: Callable[[threading.Event], Result]) -> Result:
    """Runs `work` on another thread, so that Ctrl-C is noticed while C code runs. Ctrl-C sets the
    event that `work` receives, and its callbacks should then return false to cancel the C call."""
    stop = threading.Event()
    ended = threading.Event()
    # Ctrl-C can arrive while the thread starts. If the thread takes this lock first, the work runs
    # and is waited for. If the caller does, the work never begins.
    claim = threading.Lock()
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        if not claim.acquire(blocking=False):
            return
        try:
            results.append(work(stop))
        except BaseException as error:
            errors.append(error)
        ended.set()

    try:
        threading.Thread(target=run, daemon=True).start()
        while not ended.wait(POLL_SECONDS):
            pass
    finally:
        # Wait for the work, since C code may still be using the caller's buffers.
        stop.set()
        if not claim.acquire(blocking=False):
            ended.wait()
    if errors:
        raise errors[0]
    return results[0]
