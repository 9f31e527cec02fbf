"""Launches a .fata program on PyTorch's tensors, through libfata's C interface."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch

ERROR_BYTES = 1024


class Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("device", ctypes.c_char_p),
        ("threads", ctypes.c_int32),
        ("no_tuning", ctypes.c_bool),
    )


class Program:
    def __init__(self, build: Path, path: Path) -> None:
        self.library = ctypes.CDLL(str(build / "libfata.so"))
        self.handle = ctypes.c_void_p()
        options = Options(ctypes.sizeof(Options), b"cuda")
        self.call("open", bytes(path), ctypes.byref(options), ctypes.byref(self.handle))

    def call(self, verb: str, *arguments: object) -> None:
        error = ctypes.create_string_buffer(ERROR_BYTES)
        if getattr(self.library, f"fata_program_{verb}")(*arguments, error) != 0:
            raise RuntimeError(error.value.decode())

    def launch(self, tensors: Sequence[torch.Tensor]) -> None:
        """Takes the inputs in the program's order, then the outputs."""
        addresses = (ctypes.c_void_p * len(tensors))(*(t.data_ptr() for t in tensors))
        self.call("launch", self.handle, addresses, ctypes.c_size_t(len(tensors)), self.stream())

    def wait(self) -> None:
        self.call("wait", self.handle, self.stream())

    def close(self) -> None:
        self.library.fata_program_close(self.handle)

    @staticmethod
    def stream() -> ctypes.c_void_p:
        return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
