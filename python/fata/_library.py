"""Finds libfata, and turns its statuses into exceptions."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

ERROR_BYTES = 1024
LOOK_SECONDS = 0.05
# Where NVIDIA's wheels put NVRTC and cuBLAS: for CUDA 13, then for CUDA 12.
WHEEL_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "nvidia/cublas/lib", "nvidia/nccl/lib")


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


# By fata_status.
ERRORS = {1: InvalidError, 2: UnsupportedError, 3: FileError, 4: NoMemoryError, 5: DeviceError}


def native_folder() -> Path:
    """Holds libfata and the executable: the package's own, or the build that FATA_BUILD names."""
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
    loaded = ctypes.CDLL(str(native_file("libfata.so")))
    loaded.fata_free.restype = None
    return loaded


class Sized(ctypes.Structure):
    """A struct of fata.h whose first field is its size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


def call(name: str, *arguments: object) -> None:
    """Calls a function that returns a status and whose last argument is a fata_error."""
    error = ctypes.create_string_buffer(ERROR_BYTES)
    status = getattr(library(), name)(*arguments, error)
    if status:
        raise ERRORS.get(status, FataError)(error.value.decode(errors="replace"))


def take_bytes(memory: ctypes.c_void_p, size: int = -1) -> bytes:
    """Copies and frees what the library has handed over. Without a size, it ends at a NUL."""
    try:
        return ctypes.string_at(memory, size) if memory else b""
    finally:
        library().fata_free(memory)


def interruptible(work: Callable[[threading.Event], Result]) -> Result:
    """Runs `work` on a thread, so that Ctrl-C is noticed while C code runs. The event is then set,
    and the callbacks of `work` should return false."""
    stop = threading.Event()
    ended = threading.Event()
    # Ctrl-C can come while the thread starts. Who takes this first decides whether work begins.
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
        while not ended.wait(LOOK_SECONDS):
            pass
    finally:
        # C code may still use the caller's buffers.
        stop.set()
        if not claim.acquire(blocking=False):
            ended.wait()
    if errors:
        raise errors[0]
    return results[0]
