"""A tensor program, compiled for one device and launched on addresses."""

import itertools
import math
import sys
import threading
import warnings
from collections.abc import Sequence
from ctypes import byref, c_void_p
from dataclasses import dataclass
from typing import Any

from fata._abi import Error, ProgramOptions
from fata._dtypes import DType
from fata._library import FataError, call, exception_for, library

ALIGNMENT = 16


@dataclass(frozen=True)
class Dense:
    """The layout of a tensor that has no gaps. The strides count elements."""

    dims: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    def span(self) -> int:
        """The number of elements that its allocation holds."""
        return 1 + sum((n - 1) * step for n, step in zip(self.dims, self.strides, strict=True))


def _user_level() -> int:
    """The stack level of the nearest caller outside Fata and PyTorch."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("fata", "torch"):
        level, frame = level + 1, frame.f_back
    return level


class Program:
    """A fata_program. Its owner closes it once its launches have ended. A lock serializes calls."""

    def __init__(self, source: str, device: str, threads: int = 0) -> None:
        """The source is a program's text or its path."""
        self._handle = c_void_p()
        options = ProgramOptions(device=device.encode(), threads=threads)
        call("fata_program_open", source.encode(), byref(options), byref(self._handle))
        # These are made once, since a launch should take only microseconds.
        self._launch = library().fata_program_launch
        self._error = Error()
        self._addresses: Any = (c_void_p * 0)()
        self._lock = threading.Lock()

    def warn(self) -> None:
        """Gives a RuntimeWarning for each kernel that is far above its floor."""
        text = library().fata_program_warnings(self._handle) or b""
        for line in text.decode(errors="replace").splitlines():
            message = f"Fata's {line.removeprefix('warning: ')}"
            warnings.warn(message, RuntimeWarning, stacklevel=_user_level())

    def check_outputs(self, buffers: Sequence[Dense]) -> None:
        """Checks that the buffers have the types and sizes that the program writes. A launch takes
        only addresses, so it would silently overrun a smaller one."""
        describe = library().fata_program_tensor
        tensors = itertools.takewhile(bool, (describe(self._handle, i) for i in itertools.count()))
        written = [
            f"{tensor.type.decode()}[{math.prod(tensor.dims[: tensor.rank])}]"
            for tensor in (pointer.contents for pointer in tensors)
            if tensor.role == b"output"
        ]
        allocated = [f"{buffer.dtype.value}[{buffer.span()}]" for buffer in buffers]
        if written != allocated:
            raise FataError(f"a program writes {written}, but its buffers are {allocated}")

    def launch(self, addresses: Sequence[int], stream: int = 0) -> None:
        """Takes the inputs in the program's order, then the outputs."""
        count = len(addresses)
        with self._lock:
            if len(self._addresses) != count:
                self._addresses = (c_void_p * count)()
            self._addresses[:] = addresses
            status = self._launch(self._handle, self._addresses, count, stream, self._error)
            if status:
                raise exception_for(status, self._error)

    def wait(self, stream: int = 0) -> None:
        with self._lock:
            call("fata_program_wait", self._handle, stream)

    def close(self) -> None:
        with self._lock:
            library().fata_program_close(self._handle)
            self._handle = c_void_p()
