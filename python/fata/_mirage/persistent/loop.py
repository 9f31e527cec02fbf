"""A fata_loop over PyTorch's tensors, which keeps `step` and `tokens` up to date."""

import contextlib
import os
import threading
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_void_p
from typing import Any

import torch

from fata._abi import LoopOptions, LoopRequest, StepFn, int32_array
from fata._library import (
    FataError,
    InvalidError,
    call,
    interruptible,
    keeping_current,
    library,
    take_bytes,
)
from fata._mirage.persistent.offline import Requests

# The token that a step reports for a request that has ended.
IDLE = -1


def release(handle: c_void_p, device: torch.device, process: int) -> None:
    # A forked child has neither the loop's threads nor its CUDA context.
    if process == os.getpid():
        with keeping_current(device):
            library().fata_loop_close(handle)
    handle.value = None


class Loop:
    """Any thread may use it; a lock serializes the calls."""

    def __init__(
        self,
        text: str,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        meta_tensors: Sequence[torch.Tensor],
        profile: bool,
        ranks: int,
        rank: int,
    ) -> None:
        """`outputs` has the memory of each output of the program but the first, `next`."""
        self._step, self._tokens = meta_tensors
        self._device = self._tokens.device
        next_tokens = torch.zeros(len(self._tokens), dtype=torch.int32, device=self._device)
        self._tensors = [*inputs, next_tokens, *outputs]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._handle = c_void_p()
        self._process = os.getpid()
        self._lock = threading.Lock()
        # Held while C code runs. A second Ctrl-C makes `run` return before that code has ended, so
        # `close` must wait for this lock too.
        self._running = threading.Lock()
        self._release = weakref.finalize(self, release, self._handle, self._device, self._process)
        self._release.atexit = False  # The driver may be gone by then.
        count = len(self._addresses)
        options = LoopOptions(
            device=str(self._device).encode(), profile=profile, ranks=ranks, rank=rank
        )
        with keeping_current(self._device):
            call(
                "fata_loop_open",
                text.encode(),
                (c_void_p * count)(*self._addresses),
                count,
                byref(options),
                byref(self._handle),
            )

    def _check_usable(self) -> None:
        if not self._handle:
            raise InvalidError("the kernel is finalized")
        if self._process != os.getpid():
            raise FataError("a kernel does not survive a fork; compile it in the child process")
        if self._addresses != [tensor.data_ptr() for tensor in self._tensors]:
            raise InvalidError("an attached tensor has been resized or moved since compile()")

    def _start(self, end: int, vocabulary: int | None) -> tuple[int, list[int]]:
        """Reads and checks `step`, and each request's token at that position."""
        step = int(self._step.item())
        if not 0 <= step <= end:
            raise InvalidError(f"step is {step}, expected 0 to {end}")
        first: list[int] = self._tokens[:, step].tolist() if step < end else []
        for row, token in enumerate(first):
            if vocabulary and not 0 <= token < vocabulary:
                raise InvalidError(
                    f"tokens[{row}, {step}] is {token}, but the embedding has ids 0 to "
                    f"{vocabulary - 1}"
                )
        return step, first

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """A context in which a call reads and checks the caller's tensors."""
        try:
            self._check_usable()
            if self._device.type == "cuda":
                # The loop has a stream of its own.
                torch.cuda.current_stream(self._device).synchronize()
            yield
        except InvalidError:
            # The other ranks are waiting for this one. A run that the library refuses releases
            # them.
            library().fata_loop_run(self._handle, None, None)
            raise

    def _record(self, step: int, produced: "array[int]", writes_tokens: bool) -> None:
        """Updates the caller's `tokens` and `step`. `produced` is [iterations, requests], flat."""
        count = len(produced) // len(self._tokens)
        with torch.inference_mode():
            if writes_tokens and count:
                columns = torch.frombuffer(produced, dtype=torch.int64).view(count, -1).T
                self._tokens[:, step + 1 : step + 1 + count].copy_(columns)
            self._step.fill_(step + count)

    def iterate(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        steps: int,
        end_ids: Sequence[int],
        stop: threading.Event,
        take: Callable[[Sequence[int]], None],
    ) -> None:
        """Runs at most `steps` iterations, and gives each one's tokens to `take`."""

        def on_step(_user: object, chosen: Any) -> bool:
            take(chosen[: len(tokens)])
            return not stop.is_set()

        request = LoopRequest(
            tokens=int32_array(tokens),
            positions=int32_array(positions),
            rows=len(tokens),
            steps=steps,
            end_ids=int32_array(end_ids),
            end_id_count=len(end_ids),
            on_step=StepFn(on_step),
        )
        with self._running:
            call("fata_loop_run", self._handle, byref(request))

    def run_prompts(
        self, lengths: Any, end: int, once: bool, vocabulary: int | None, end_ids: Sequence[int]
    ) -> int:
        """Decodes each request from position 0 until at most `end`, and returns the furthest."""

        def work(stop: threading.Event) -> None:
            while requests.live() and not stop.is_set() and not (once and any(requests.steps)):
                self.iterate(*requests.next_run(1 if once else end), end_ids, stop, requests.take)

        with self._lock:
            with self._refusing():
                requests = Requests(self._tokens, lengths.tolist(), end, end_ids)
                requests.check(self._tokens.shape[1], vocabulary)
            try:
                interruptible(work)
            finally:
                with torch.inference_mode():
                    for row, text in zip(self._tokens, requests.texts, strict=True):
                        row[: len(text)] = torch.tensor(text)
                    self._step.copy_(torch.tensor(requests.steps))
        return max(requests.steps)

    def run(
        self,
        *,
        end: int,
        most_steps: int,
        vocabulary: int | None,
        end_ids: Sequence[int],
        writes_tokens: bool,
    ) -> int:
        """Decodes from `step` until at most `end`. Returns the number of iterations."""
        # Filled while the device runs, so that little is left to do after it.
        produced = array("q")

        def take(chosen: Sequence[int]) -> None:
            # A request that has ended repeats its last token.
            pairs = zip(produced[-len(first) :] or first, chosen, strict=True)
            produced.fromlist([old if new == IDLE else new for old, new in pairs])

        def work(stop: threading.Event) -> None:
            self.iterate(
                first, [step] * len(first), min(end - step, most_steps), end_ids, stop, take
            )

        with self._lock:
            with self._refusing():
                step, first = self._start(end, vocabulary)
            try:
                if step < end:
                    interruptible(work)
            finally:
                # After Ctrl-C too, so that the next call goes on from there.
                self._record(step, produced[:], writes_tokens)
        return len(produced) // len(self._tokens)

    def trace(self) -> bytes:
        """The Chrome trace of the last iteration."""
        trace, table = c_void_p(), c_void_p()
        with self._lock, keeping_current(self._device):
            call("fata_loop_profile", self._handle, byref(trace), byref(table))
        library().fata_free(table)
        return take_bytes(trace)

    def close(self) -> None:
        with self._lock, self._running:
            self._release()
            self._tensors.clear()
