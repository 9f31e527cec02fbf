"""Runs the calls of all threads as one batch.

One worker thread at a time uses the model, and lives only while there is work. Callers hand their
jobs over and wait on a queue, so they notice Ctrl-C at once. Each time that the worker enters the
interpreter it may have to wait for another thread's turn to end, so it does so for each request and
not for each token."""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Generator, Sequence
from ctypes import addressof

from fata import _abi
from fata._library import POLL_SECONDS, FataError, exception_for, quick_library
from fata._llm.engine import Engine
from fata._llm.job import Job
from fata._llm.reply import Reply

# Looking at a loaded model's weights stops all requests. After each look, they run at least this
# many times as long before the next.
RUN_FOR_EACH_LOOK = 4
# Only the main thread gets Ctrl-C, so the others need hardly wake up.
OTHER_THREADS_POLL_SECONDS = 5


class Call:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.is_over = False  # It has failed or been cancelled.
        # A stream's deltas, each job that has ended, or why the call has failed.
        self.results: queue.SimpleQueue[Reply | Job | Exception] = queue.SimpleQueue()


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()  # Guards the next three.
        self._arrivals: list[Call] = []
        self._has_thread = False
        self._is_advancing = False
        # A dropped stream is cancelled by the garbage collector, which must take no lock.
        self._cancelled: collections.deque[Call] = collections.deque()
        # The rest is the worker's. Jobs go by the address of their transcripts.
        self._waiting: list[Call] = []
        self._submitted: dict[int, tuple[Call, Job]] = {}
        self._ended: list[int] = []
        self._on_end = _abi.EndFn(self._ended.append)
        self._next_look = 0.0  # Until then, calls wait unless no request runs.

    def run(self, jobs: Sequence[Job], owner: object) -> Generator[tuple[Job, Reply], None, None]:
        """Yields a stream's deltas, and each other job's reply when it has ended. Closing the
        generator cancels the jobs. The worker keeps `owner` alive, since its finalizer waits for
        the worker and so must not run there."""
        self._engine.check_open()
        call, unfinished = Call(jobs), len(jobs)
        is_main = threading.current_thread() is threading.main_thread()
        try:
            self._hand_over(call, owner)
            while unfinished:
                self._engine.check_open()
                try:
                    result = call.results.get(
                        timeout=POLL_SECONDS if is_main else OTHER_THREADS_POLL_SECONDS
                    )
                except queue.Empty:
                    continue
                if isinstance(result, Exception):
                    raise result
                if isinstance(result, Job):
                    unfinished -= 1
                    yield result, result.finish()
                else:
                    yield jobs[0], result
        finally:
            if unfinished and not call.is_over:
                call.is_over = True
                self._cancelled.append(call)

    def _hand_over(self, call: Call, owner: object) -> None:
        with self._lock:
            self._arrivals.append(call)
            if self._is_advancing and time.monotonic() >= self._next_look:
                quick_library().fata_interrupt(self._engine.model)
            if self._has_thread:
                return
        # The thread itself sets `_has_thread`, since Ctrl-C may keep it from starting.
        threading.Thread(target=self._work, args=(owner,), daemon=True).start()

    def _work(self, _owner: object) -> None:
        with self._lock:
            if self._has_thread:
                return
            self._has_thread = True
        with self._engine.running:
            while self._take_arrivals():
                with self._failing_all():
                    self._engine.check_open()
                    self._admit()
                with self._failing_all():
                    self._advance()
                self._return_ended()

    def _take_arrivals(self) -> bool:
        """Returns whether there is work. If not, the next call starts another worker."""
        while self._cancelled:
            self._cancel(self._cancelled.popleft())
        with self._lock:
            self._waiting += self._arrivals
            self._arrivals.clear()
            self._has_thread = bool(self._waiting or self._submitted)
            return self._has_thread

    def _admit(self) -> None:
        start, is_idle = time.monotonic(), not self._submitted
        if not self._waiting or (start < self._next_look and not is_idle):
            return
        try:
            if not self._engine.follow_weights(is_idle):
                self._next_look = float("inf")
                return
        except Exception as error:
            for call in self._waiting:
                self._fail(call, error)
        now = time.monotonic()
        # A look that has opened or updated the model says nothing of the next one's time.
        self._next_look = now + (0 if is_idle else RUN_FOR_EACH_LOOK * (now - start))
        calls, self._waiting = self._waiting, []
        for call in calls:
            try:
                self._submit(call)
            except Exception as error:
                self._fail(call, error)

    def _submit(self, call: Call) -> None:
        engine, error = self._engine, _abi.Error()
        for job in call.jobs:
            if call.is_over:
                return
            try:
                request = job.prepare(engine.info, engine.tokenizer)
                request.on_end = self._on_end
                if job.streams:
                    request.on_token = job.streaming(call.results.put, lambda: not call.is_over)
                if status := quick_library().fata_submit(engine.model, request, error):
                    raise exception_for(status, error)
            except FataError as refusal:
                raise job.named(refusal) from None
            self._submitted[addressof(job.transcript)] = call, job

    def _advance(self) -> None:
        if not self._submitted:
            return
        with self._lock:
            self._is_advancing = True
        try:
            self._engine.advance()
        finally:
            with self._lock:
                self._is_advancing = False

    def _return_ended(self) -> None:
        ended = [self._submitted.pop(address) for address in self._ended]
        self._ended.clear()
        if not self._submitted:
            self._engine.release_weights()
        for call, job in ended:
            call.results.put(job)

    def _cancel(self, call: Call) -> None:
        for job in call.jobs:
            if addressof(job.transcript) in self._submitted:
                quick_library().fata_cancel(self._engine.model, job.request)

    def _fail(self, call: Call, error: Exception) -> None:
        if not call.is_over:
            call.is_over = True
            call.results.put(error)
        self._cancel(call)

    @contextlib.contextmanager
    def _failing_all(self) -> Generator[None, None, None]:
        """An error of the model itself ends every call."""
        try:
            yield
        except Exception as error:
            calls, self._waiting = self._waiting, []
            for call in {*calls, *(call for call, _ in self._submitted.values())}:
                self._fail(call, error)
