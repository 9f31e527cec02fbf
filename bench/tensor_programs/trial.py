"""Checks one program against float64, and times it and PyTorch eager."""

import contextlib
import ctypes
import functools
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from fata._graph.program import Program
from fata._library import library
from torch import Tensor

from tensor_programs.generator import Case, floor_us
from tensor_programs.interpreter import COMPARISONS, TYPES, Function, Interpreter, Node

# The rule of precision_allowed_error: a factor, and the least error that eager is taken to have.
ALLOWED = {torch.bfloat16: (2, 2**-9), torch.float16: (2, 2**-12), torch.float32: (10, 2**-24)}
# Beyond this error, eager has overflowed or broken a tie otherwise, and is no yardstick.
MOST_EAGER_ERROR = 0.03
SLOW_US = 20_000
RUNS = 5


class Work:
    """Counts the bytes and the products' flops that a program needs, as the oracle runs."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.sizes = [x.dtype.itemsize for x in interpreter.inputs]
        self.elements = [math.prod(x.dims) for x in interpreter.inputs]
        self.flops = 0
        self.unmasked = 1.0

    def watch(self, node: Node, args: list[Any], value: Tensor) -> None:
        if node.op == "matmul":
            self.flops += 2 * value.numel() * args[0].shape[-1]
        elif node.op == "sum_of_product" and value.numel() > 1:
            self.flops += 2 * value.numel() * max(x.shape[-1] for x in args[:2]) * (args[2] == -1)
        elif node.op == "gather" and node.args[0].op == "input":
            index = node.args[0].args[0]
            self.elements[index] = min(self.elements[index], value.numel())
        elif node.op in (*COMPARISONS[:4], "mul") and value.dtype == torch.bool:
            of_reals = any(isinstance(x, Tensor) and x.is_floating_point() for x in args)
            self.unmasked = min(self.unmasked, 1 if of_reals else float(value.float().mean()))

    def read_bytes(self) -> int:
        return sum(count * size for count, size in zip(self.elements, self.sizes, strict=True))


class Problem(NamedTuple):
    inputs: list[Tensor]
    exact: Sequence[Tensor]
    work: Work
    attempt: int
    eager_errors: list[float]


def relative_error(found: Tensor, exact: Tensor) -> float:
    """Of the norm. A NaN or a wrong integer makes it infinite."""
    found, exact = found.flatten(), exact.flatten()
    if not exact.is_floating_point():
        return 0.0 if torch.equal(found.long(), exact.long()) else math.inf
    difference = torch.where(found == exact, 0, found - exact)
    error = float(difference.norm() / exact.nan_to_num(0, 0, 0).norm().clamp(min=1e-300))
    return math.inf if math.isnan(error) else error


def draw_inputs(interpreter: Interpreter, attempt: int) -> list[Tensor]:
    """A matrix of weights keeps its product near 1. Each further attempt halves the values."""
    torch.manual_seed(attempt)
    inputs = []
    for index, (_, role, dtype, dims) in enumerate(interpreter.inputs):
        x = torch.empty(dims, dtype=dtype, device=interpreter.device)
        deviation = dims[-1] ** -0.5 if role == "weight" and len(dims) > 1 else 1
        if dtype.is_floating_point:
            inputs.append(x.normal_(0, deviation / 2**attempt))
        else:
            inputs.append(x.random_(interpreter.bound_of(index)))
    return inputs


def eager_errors(
    interpreter: Interpreter, spelling: Function, inputs: list[Tensor], exact: Sequence[Tensor]
) -> list[float]:
    """Some of eager's fused operators sum in 16 bits. They allow no more than the plain ones."""
    errors = list(map(relative_error, spelling(*inputs), exact))
    if len(errors) != len(exact):
        raise ValueError(f"eager gives {len(errors)} of {len(exact)} outputs")
    if max(errors) > MOST_EAGER_ERROR / 4 and interpreter.eager_codes:
        plain = interpreter.function(interpreter.outputs)(*inputs)
        errors = list(map(min, errors, map(relative_error, plain, exact)))
    return errors


def pose(interpreter: Interpreter, spellings: list[Function], known: dict[str, Any]) -> Problem:
    """Draws inputs on which eager's first spelling is near float64."""
    for attempt in range(known.get("attempt", 0), 4):
        inputs, work = draw_inputs(interpreter, attempt), Work(interpreter)
        exact = interpreter.function(interpreter.outputs, True, work.watch)(*inputs)
        errors = known.get("eager_errors") or eager_errors(interpreter, spellings[0], inputs, exact)
        if max(errors) < MOST_EAGER_ERROR:
            return Problem(inputs, exact, work, attempt, errors)
    raise ValueError(f"eager itself is off float64 by {max(errors):.2g}")


def poisoned_outputs(program: Program, device: str) -> list[Tensor]:
    describe = functools.partial(library().fata_program_tensor, program._handle)
    outputs = []
    for pointer in itertools.takewhile(bool, map(describe, itertools.count())):
        tensor = pointer.contents
        if tensor.role == b"output":
            dtype = TYPES[tensor.type.decode()]
            poison = math.nan if dtype.is_floating_point else -12345
            dims = tensor.dims[: tensor.rank]
            outputs.append(torch.full(dims, poison, dtype=dtype, device=device))
    return outputs


@contextlib.contextmanager
def on_emulator(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Copies in the emulator's memory, which the host can reach. They are copied back."""
    driver = ctypes.CDLL(os.environ["FATA_CUDA_LIB"] + "/libcuda.so.1")
    copies = []
    for x in tensors:
        address = ctypes.c_void_p()
        if driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(x.nbytes)):
            raise MemoryError(f"the emulator has no {x.nbytes} bytes left")
        memory = (ctypes.c_char * x.nbytes).from_address(address.value or 0)
        copies.append(torch.frombuffer(memory, dtype=x.dtype).view(x.shape).copy_(x))
    yield copies
    for x, copy in zip(tensors, copies, strict=True):
        x.copy_(copy)
        driver.cuMemFree_v2(ctypes.c_void_p(copy.data_ptr()))


class Cpu:
    """Runs and times calls on one kind of device."""

    name = torch_name = "cpu"
    stream = 0

    def once_us(self, call: Callable[..., object], tensors: Sequence[Tensor]) -> float:
        began = time.perf_counter()
        call(*tensors)
        return (time.perf_counter() - began) * 1e6

    def time_us(self, call: Callable[..., object], tensors: Sequence[Tensor]) -> float:
        first = self.once_us(call, tensors)
        if first > 25 * SLOW_US:
            return first
        return statistics.median(self.once_us(call, tensors) for _ in range(RUNS))


class Emulator(Cpu):
    name = "cuda"

    def once_us(self, call: Callable[..., object], tensors: Sequence[Tensor]) -> float:
        with on_emulator(tensors) as copies:
            return super().once_us(call, copies)


class Gpu(Cpu):
    name = torch_name = "cuda"

    def __init__(self) -> None:
        # A graph cannot be captured on the default stream.
        new_stream: Any = torch.cuda.Stream
        torch.cuda.set_stream(new_stream())
        self.stream = int(torch.cuda.current_stream().cuda_stream)
        self.evictor = torch.zeros(2**25, device="cuda")
        # Loading cuBLAS and cuDNN should not count against the first case's time limit.
        x = torch.ones(1, 1, 128, 64, dtype=torch.bfloat16, device="cuda")
        torch.nn.functional.scaled_dot_product_attention(x, x, x) @ x.mT

    def cold_us(self, call: Callable[[], object], runs: int) -> float:
        """Reading 128 MB empties L2 before each run, and lets the host get ahead of the GPU."""
        new_event: Any = torch.cuda.Event
        events = [[new_event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
        for began, ended in events:
            self.evictor.sum()
            began.record()
            call()
            ended.record()
        torch.cuda.synchronize()
        return 1e3 * float(statistics.median(began.elapsed_time(ended) for began, ended in events))

    def once_us(self, call: Callable[..., object], tensors: Sequence[Tensor]) -> float:
        return self.cold_us(lambda: call(*tensors), 1)

    def time_us(self, call: Callable[..., object], tensors: Sequence[Tensor]) -> float:
        """One call's share of a CUDA graph, in which each call has its own inputs and outputs."""
        call(*tensors)
        once = self.once_us(call, tensors)
        if once > SLOW_US:
            return once
        count = max(1, min(24, int(8000 / once), 2**30 // sum(x.nbytes for x in tensors)))
        sets = [[x.clone() for x in tensors] for _ in range(count)]
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            results = [call(*own) for own in sets]
        finally:
            graph.capture_end()
        graph.replay()
        return self.cold_us(graph.replay, RUNS) / len(results)

    def kernels(self, call: Callable[[], object]) -> list[tuple[str, float]]:
        """The name and the time of each launch of one call, with L2 cold."""
        self.evictor.sum()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        events = [x for x in profile.events() or [] if x.device_type.name == "CUDA"]
        events.sort(key=lambda x: x.time_range.start)
        return [(x.name, x.time_range.elapsed_us()) for x in events]


DEVICES = {"cpu": Cpu, "emulator": Emulator, "cuda": Gpu}


def time_rival(
    case: Case, device: Cpu, spellings: list[Function], problem: Problem, size: int
) -> float:
    if case.against_copy:
        halves = [torch.zeros(size // 8, device=device.torch_name) for _ in range(2)]
        return device.time_us(Tensor.copy_, halves)
    return min(device.time_us(spelling, problem.inputs) for spelling in spellings)


def usable(spellings: list[Function], inputs: list[Tensor]) -> list[Function]:
    """Leaves out those that PyTorch refuses, as a back end of SDPA may, unless all are refused."""
    kept = []
    for spelling in spellings:
        with contextlib.suppress(RuntimeError):
            spelling(*inputs)
            kept.append(spelling)
    return kept or spellings


def run_trial(
    case: Case,
    device: Cpu,
    threads: int = 0,
    timed: bool = False,
    kernels: bool = False,
    known: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the figures. `known` has those of an earlier trial, whose eager side is reused."""
    known = known or {}
    interpreter = Interpreter(case.text, device.torch_name)
    spellings = [] if known else interpreter.eager_spellings()
    if len(spellings) > 1:
        spellings = usable(spellings, draw_inputs(interpreter, 0))
    problem = pose(interpreter, spellings, known)
    began = time.perf_counter()
    program = Program(case.text, device.name, threads)
    figures: dict[str, Any] = {"open_s": time.perf_counter() - began}

    def launch(*tensors: Tensor) -> None:
        program.launch([x.data_ptr() for x in tensors], device.stream)

    def launch_and_wait(*tensors: Tensor) -> None:
        launch(*tensors)
        program.wait(device.stream)

    outputs = poisoned_outputs(program, device.torch_name)
    tensors = [*problem.inputs, *outputs]
    first_us = device.once_us(launch_and_wait, tensors)
    factor, least = ALLOWED[interpreter.coarsest]
    errors = [
        (relative_error(found, exact), factor * max(eager_error, least))
        for found, exact, eager_error in zip(
            outputs, problem.exact, problem.eager_errors, strict=True
        )
    ]
    figures["error"], figures["allowed"] = max(errors, key=lambda pair: pair[0] / pair[1])
    figures["output_errors"] = [error for error, _ in errors]
    figures |= {"attempt": problem.attempt, "eager_errors": problem.eager_errors}
    if timed:
        size = problem.work.read_bytes() + sum(x.nbytes for x in outputs)
        figures["fata_us"] = (
            first_us if first_us > 10 * SLOW_US else device.time_us(launch, tensors)
        )
        program.wait(device.stream)
        figures["eager_us"] = known.get("eager_us") or time_rival(
            case, device, spellings, problem, size
        )
        if isinstance(device, Gpu):
            flops = problem.work.flops * problem.work.unmasked
            figures["floor_us"] = floor_us(size, flops, interpreter.coarsest == torch.float32)
            if kernels and first_us < 10 * SLOW_US:
                figures["kernels"] = device.kernels(lambda: launch(*tensors))
    program.close()
    # A capture cannot reclaim the memory of earlier graphs.
    if isinstance(device, Gpu) and torch.cuda.memory_reserved() > 2**34:
        torch.cuda.empty_cache()
    return figures
