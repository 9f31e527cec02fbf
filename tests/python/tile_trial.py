"""tile_trial.py [--show] KIND:FIRST[-LAST] ...: runs these seeds of functions of tile_cases.py,
and compares with PyTorch in float64.

Each seed also draws a target, and through it random kernel boundaries and schedules. It needs only
the driver, so it runs on the emulator and on a card. It prints the seeds that fail, and a count.
"""

import ctypes
import os
import random
import re
import sys
import traceback

import torch
from fata._graph.compiler import emit
from fata._graph.program import Program
from fata._library import library
from tile_cases import TYPES, Given, Interpreter, draw_case, trial
from tolerance import assert_as_good_as_eager, same

GUARD_BYTES, GUARD, OTHER_DRAWS, MOST_DRAWS = 64, 0xA5, 8, 500
# An architecture for the emulator to claim, and settings. With few SMs, a block takes many tiles.
TARGETS = [
    *2 * [(90, "calls=separate,sms=8")],
    (90, "calls=separate,sms=1"),
    (90, "calls=separate,sms=3,shared_kb=99"),
    (90, "calls=separate,sms=2,ring=cp.async"),
    (80, "calls=separate,sms=3"),
    (80, "calls=separate,sms=8,shared_kb=99"),
    (90, "calls=megakernel,sms=8"),
]


def list_tiles(text):
    return emit(text, "tiles", "sm_" + os.environ["FATA_EMULATOR_ARCH"])


def choose_target(text, seed, wanted):
    """Sets the variables. It draws until the program's tiles match the pattern, if there is one."""
    rng = random.Random(f"target {seed}")
    for turn in range(MOST_DRAWS):
        arch, target = rng.choice(TARGETS)
        os.environ["FATA_CUDA_TARGET"] = f"{target},draw={seed + 1 + 1000 * turn}"
        os.environ["FATA_EMULATOR_ARCH"] = str(arch)
        os.environ["FATA_EMULATOR_SEED"] = str(seed % 3)
        if not wanted or re.search(wanted, list_tiles(text)):
            return
    raise AssertionError(f"no schedule that is offered matches {wanted}")


def launch(program, tensors, first_output):
    """Leaves in each tensor what its copy on the device then holds."""
    from emulated_hopper import download, upload

    images = {}
    for at, x in enumerate(tensors):
        if isinstance(x, torch.Tensor):
            guard = torch.full([GUARD_BYTES * (at >= first_output)], GUARD, dtype=torch.uint8)
            images[at] = torch.cat([x.reshape(-1).contiguous().view(torch.uint8), guard]).numpy()
    addresses = [upload(images[at]).value if at in images else x for at, x in enumerate(tensors)]
    program.launch(addresses)
    program.wait()
    for at, image in images.items():
        x, found = tensors[at], torch.from_numpy(download(ctypes.c_void_p(addresses[at]), image))
        assert (found[x.nbytes :] == GUARD).all(), f"it wrote past tensor {at}"
        x.copy_(found[: x.nbytes].view(x.dtype).view_as(x))


def as_laid_out(program, number, given):
    """The program chooses the strides of a state. Its gaps hold zeros."""
    tensor = library().fata_program_tensor(program._handle, number).contents
    if tensor.role != b"state":
        return given
    memories = [x.new_zeros(len(x) * tensor.strides[0]) for x in given if x is not None]
    for memory, x in zip(memories, given, strict=False):
        memory.as_strided(x.shape, tensor.strides[:4]).copy_(x)
    return Given(*memories)


def oracle(case, cast=None):
    """For each output, eager's result and float64's. Eager may get its reals in another type."""
    interpreter = Interpreter("\n".join(case.oracle_lines), "cpu")
    eager, exact = (interpreter.function(interpreter.outputs, exact) for exact in (False, True))
    inputs = [x.to(cast) if cast and x.is_floating_point() else x for x in case.oracle_inputs]
    return list(zip(eager(*inputs), exact(*case.oracle_inputs), strict=True))


def judge(kind, seed, outputs):
    """With few elements eager may be lucky, so its errors on other values count too, and so does
    the rounding of the program's type. A product of two types may take that of all outputs."""
    cases = [draw_case(kind, seed, values) for values in range(OTHER_DRAWS)]
    others = list(map(oracle, cases))
    if not cases[0].mixes:
        others.append([(exact.to(TYPES[cases[0].type]), exact) for _, exact in others[0]])
    elif len({x.dtype for x in outputs}) == 1:
        others += [oracle(case, outputs[0].dtype) for case in cases]
    for found, (eager, exact), *nearby in zip(outputs, *others, strict=True):
        assert_as_good_as_eager(found, eager.to(found.dtype), exact, nearby=nearby)


def run(kind, seed, shows):
    case = draw_case(kind, seed)
    text = "\n".join(case.lines) + "\n"
    choose_target(text, seed, case.wanted)
    if shows:
        print(os.environ["FATA_CUDA_TARGET"], text, list_tiles(text), sep="\n", flush=True)
    program = Program(text, "cuda")
    outputs = trial.poisoned_outputs(program, "cpu")
    inputs = [as_laid_out(program, *numbered) for numbered in enumerate(case.given)]
    launch(program, [given.memory for given in inputs] + outputs, len(inputs))
    for memory, after in inputs:
        assert after is None or same(memory, after).all(), "a cache is wrong after its append"
    judge(kind, seed, outputs)


def fails(kind, seed, shows):
    """Each has a process of its own, since a failed launch spoils the context."""
    if os.fork() == 0:
        try:
            run(kind, seed, shows)
        except Exception:
            traceback.print_exc(None if shows else 0)
            os._exit(1)
        os._exit(0)
    if status := os.wait()[1]:
        print(f"{kind}:{seed} fails with {os.waitstatus_to_exitcode(status)}", flush=True)
    return status != 0


def main(arguments):
    torch.set_num_threads(1)
    cases = [
        (kind, seed)
        for kind, first, last in re.findall(r"(\w+):(\d+)-?(\d*)", " ".join(arguments))
        for seed in range(int(first), int(last or first) + 1)
    ]
    failures = sum(fails(*case, "--show" in arguments) for case in cases)
    print(f"{failures} of {len(cases)} cases failed")
    return failures != 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
