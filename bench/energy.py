"""The energy of a token, from the counter that NVML keeps for the whole card."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

SETTLE_SECONDS, WINDOW_SECONDS, POLL_SECONDS = 0.2, 1.45, 0.004
# The counter moves about every 100 ms.
PATIENCE_SECONDS = 2.0

# Decodes some tokens, waits for the device, and returns their number.
Decode = Callable[[], int]


class Counter:
    """Of the card that CUDA calls 0, if CUDA_DEVICE_ORDER is PCI_BUS_ID. Failures are OSErrors."""

    def __init__(self) -> None:
        self.nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self.nvml.nvmlErrorString.restype = ctypes.c_char_p
        self.card = ctypes.c_void_p()
        self.call("nvmlInit_v2")
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip() or "0"
        if first.isdigit():
            self.call("nvmlDeviceGetHandleByIndex_v2", int(first), ctypes.byref(self.card))
        else:
            self.call("nvmlDeviceGetHandleByUUID", first.encode(), ctypes.byref(self.card))
        self.joules()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.nvml, name)(*arguments):
            raise OSError(f"{name}: {self.nvml.nvmlErrorString(status).decode()}")

    def joules(self) -> float:
        millijoules = ctypes.c_ulonglong()
        self.call("nvmlDeviceGetTotalEnergyConsumption", self.card, ctypes.byref(millijoules))
        return millijoules.value / 1e3


def next_update(counter: Counter) -> tuple[float, float]:
    """Waits for the counter to move. Returns the time and its value."""
    before, deadline = counter.joules(), time.perf_counter() + PATIENCE_SECONDS
    while (joules := counter.joules()) == before:
        if time.perf_counter() > deadline:
            raise OSError("NVML's energy counter stands still")
        time.sleep(POLL_SECONDS)
    return time.perf_counter(), joules


def mean_watts(counter: Counter) -> float:
    """Between two updates, since a window that cut one would be off by up to 7%."""
    time.sleep(SETTLE_SECONDS)
    began, first = next_update(counter)
    time.sleep(WINDOW_SECONDS)
    ended, last = next_update(counter)
    return (last - first) / (ended - began)


def joules_a_token(decode: Decode) -> float | None:
    """The card's power while `decode` runs again and again, over the rate of its tokens."""
    try:
        counter = Counter()
        with ThreadPoolExecutor(1) as pool:
            watts = pool.submit(mean_watts, counter)
            began = time.perf_counter()
            tokens = decode()
            while not watts.done():
                tokens += decode()
            return watts.result() * (time.perf_counter() - began) / tokens
    except OSError as error:
        print(f"no energy: {error}", file=sys.stderr, flush=True)
        return None
