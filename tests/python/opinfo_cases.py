"""Runs the samples of PyTorch's OpInfo database through the back end, and compares with eager.

Dynamo is passed over and many samples share a graph, since tracing takes most of the time."""

import contextlib
import functools
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

import fata
import torch
from fata._torch import backend, decompose, nodes, rules
from tolerance import assert_as_good_as_eager, widened
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

REALS = torch.float32, torch.bfloat16, torch.float16
DTYPES = (*REALS, torch.int64, torch.int32, torch.bool)
TAKEN = {*rules.RULES, *decompose.COMPOUNDS, *nodes.APPENDS}
TAKEN |= {name.replace("logical_", "bitwise_") for name in TAKEN}
MOVES = nodes.VIEWS | nodes.COPIES | nodes.FILLS
SAMPLES_A_GRAPH = 12
MOST_ELEMENTS = 2**15
NEIGHBOURS = 16


@functools.cache
def database():
    """Importing it takes seconds, and freezes PyTorch's flags."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db}


def is_tensor(x):
    return isinstance(x, torch.Tensor)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()
        self.is_repeatable = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op._schema.name.removeprefix("aten::").rstrip("_"))
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
        draws = given.get("dropout_p") if "attention" in op.name() else True
        self.is_repeatable &= not (draws and torch.Tag.nondeterministic_seeded in op.tags)
        return op(*args, **kwargs or {})


@dataclass
class Case:
    """A function of tensors. Its keyword `real` replaces the real types that it names."""

    label: str
    function: object
    tensors: list
    backward: bool = False
    each: bool = False  # Whether every element is held to its own error.

    def leaves(self, tensors):
        def leaf(x):
            return x.detach().requires_grad_(self.backward and x.is_floating_point())

        return [leaf(x) for x in tensors]

    def results(self, tensors, **options):
        return [y for y in tree_leaves(self.function(*tensors, **options)) if is_tensor(y)]

    def in_pytorch(self, tensors, **options):
        """The results, and then the gradients."""
        leaves = self.leaves(tensors)
        results = self.results([x * 1 if x.requires_grad else x for x in leaves], **options)
        return results + gradients(results, leaves)

    def exposed(self, tensors, eager):
        """Views and integers stay with PyTorch unless reals are computed from them."""
        results = self.results([x * 1 if x.requires_grad else x for x in tensors])
        expected = iter(eager)
        return [(y == next(expected)) * 1.0 if is_whole(y) else y * 1 for y in results]


def is_whole(y):
    return not (y.is_floating_point() or y.is_complex())


def tangent(y):
    """Numbers that every type holds, and that depend only on the shape."""
    counts = torch.arange(y.numel(), device=y.device).view(y.shape)
    return ((counts * 7 + 3) % 16 / 8 - 0.6875).to(y.dtype)


def gradients(results, leaves):
    results, leaves = ([x for x in some if x.requires_grad] for some in (results, leaves))
    if not results:
        return [torch.zeros_like(x) for x in leaves]
    tangents = list(map(tangent, results))
    return list(torch.autograd.grad(results, leaves, tangents, materialize_grads=True))


def summary(sample):
    def brief(x):
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" if is_tensor(x) else x

    return tree_map(brief, (sample.input, *sample.args, sample.kwargs))


def case_of(op, label, sample, backward):
    leaves, shape = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if is_tensor(leaf)]

    def function(*tensors, real=None):
        given = dict(zip(places, tensors, strict=True))
        x, args, kwargs = tree_unflatten([given.get(*pair) for pair in enumerate(leaves)], shape)
        if real and kwargs.get("dtype") in REALS:
            kwargs["dtype"] = real
        return op(x, *args, **kwargs)

    # Near 0, x - tanh(x) is made of nothing but the last bits of tanh.
    is_elementwise = type(op).__name__.endswith("UfuncInfo") and "tanhshrink" not in op.name
    label = f"{label} {summary(sample)}"
    return Case(
        label,
        function,
        [leaves[place] for place in places],
        backward,
        is_elementwise and not backward,
    )


def through(compiler, cases, eagers):
    """The results and the gradients of each case, all from one graph."""

    def together(inputs, wholes):
        return [case.exposed(*rest) for case, *rest in zip(cases, inputs, wholes, strict=True)]

    inputs = [case.leaves(case.tensors) for case in cases]
    wholes = [[y.clone() for y in eager if is_whole(y)] for eager in eagers]
    results = aot_function(together, compiler)(inputs, wholes)
    found = iter(gradients(sum(results, []), sum(inputs, [])))
    return [
        own + [next(found) for x in leaves if x.requires_grad]
        for own, leaves in zip(results, inputs, strict=True)
    ]


def in_fata(module, examples):
    return backend.Compiled(False, module, examples)


def in_float64(case, tensors):
    torch.set_default_dtype(torch.float64)
    try:
        return case.in_pytorch(list(map(widened, tensors)), real=torch.float64)
    except RuntimeError:  # An argument names the type.
        return case.in_pytorch(tensors)
    finally:
        torch.set_default_dtype(torch.float32)


def neighbours(case):
    """Eager's and float64's results on inputs that differ in their last bits."""
    generator = torch.Generator().manual_seed(0)

    def nudged(x):
        if not x.is_floating_point():
            return x
        steps = torch.randint(-8, 9, x.shape, generator=generator).to(x.device)
        return (x.detach().double() * (1 + steps * torch.finfo(x.dtype).eps)).to(x.dtype)

    for _ in range(NEIGHBOURS):
        tensors = list(map(nudged, case.tensors))
        yield list(zip(case.in_pytorch(tensors), in_float64(case, tensors), strict=True))


def compare(case, found, eager):
    exact = in_float64(case, case.tensors)
    for place, (mine, theirs, right) in enumerate(zip(found, eager, exact, strict=True)):
        if is_whole(theirs):
            assert mine.shape == theirs.shape and mine.all(), f"it differs from {theirs}"
            continue
        try:
            assert_as_good_as_eager(mine, theirs, right, case.each)
        except AssertionError:
            # Where terms cancel, eager's error on one input can be small by luck.
            nearby = [pairs[place] for pairs in neighbours(case)]
            assert_as_good_as_eager(mine, theirs, right, case.each, nearby)


class Tally:
    """What became of the cases. A fault is Fata's only if PyTorch runs the same graph right."""

    def __init__(self):
        self.counts = Counter()
        self.faults = []
        self.excused = []

    def _blame(self, case, error, attempt):
        try:
            attempt(nop)
        except Exception:
            self.counts["wrong or refused in PyTorch's own tracing"] += 1
            self.excused.append(f"{case.label}: {error}")
        else:
            self.faults.append(f"{case.label}: {type(error).__name__}: {error}")

    def _run(self, cases, eagers):
        outcome = []
        try:
            call = torch.compiler.disable(lambda: outcome.extend(through(in_fata, cases, eagers)))
            self.counts["launches"] += len(fata.explain(call).launches)
        except Exception as error:
            if len(cases) == 1:
                return self._blame(cases[0], error, lambda c: through(c, cases, eagers))
            for case, eager in zip(cases, eagers, strict=True):
                self._run([case], [eager])
            return
        for case, found, eager in zip(cases, outcome, eagers, strict=True):
            try:
                compare(case, found, eager)
                self.counts["backward" if case.backward else "forward"] += 1
            except AssertionError as error:

                def attempt(compiler, case=case, eager=eager):
                    compare(case, through(compiler, [case], [eager])[0], eager)

                self._blame(case, error, attempt)

    def expect_error(self, case):
        def attempt(compiler):
            def function(tensors):
                return [y * 1.0 for y in case.results(tensors)]

            try:
                aot_function(function, compiler)(case.leaves(case.tensors))
            except Exception:
                return
            raise AssertionError("eager raises")

        try:
            attempt(in_fata)
            self.counts["errors"] += 1
        except AssertionError as error:
            self._blame(case, error, attempt)

    def assert_right(self):
        print(dict(self.counts))
        assert not self.faults, "\n".join(self.faults)
        assert self.counts["launches"]

    def check(self, cases):
        """Those of the cases that have work for the back end."""
        chosen = [(case, eager) for case in cases if (eager := reaching(case))]
        for start in range(0, len(chosen), SAMPLES_A_GRAPH):
            self._run(*zip(*chosen[start : start + SAMPLES_A_GRAPH], strict=True))


def is_plain(x):
    return x.layout == torch.strided and not x.is_complex() and x.numel() <= MOST_ELEMENTS


def reaching(case):
    """Eager's results, if it has some and the back end takes part of the work."""
    if not all(map(is_plain, case.tensors)):
        return None
    try:
        with Recorder() as forward:
            case.results([x.detach() for x in case.tensors])
        names = forward.names
        takes_part = bool(names) and (names <= TAKEN or bool(names & (TAKEN - MOVES)))
        if not takes_part or not forward.is_repeatable or any("empty" in n for n in names):
            return None
        eager = case.in_pytorch(case.tensors)
    except Exception:
        return None
    return eager if all(map(is_plain, eager)) and any(y.numel() for y in eager) else None


def samples_of(op, device, dtype, backward):
    """The reference inputs begin with the samples, and add extremal values and odd strides."""
    if backward:
        samples = op.sample_inputs(device, dtype, requires_grad=True)
    else:
        samples = op.reference_inputs(device, dtype)
    return [sample for sample in samples if op.name != "topk" or has_one_answer(sample)]


def has_one_answer(sample):
    """PyTorch leaves open which of equal elements topk takes, and the order of an unsorted one."""
    return sample.input.unique().numel() == sample.input.numel() and all(sample.args[3:])


def refused_cases(op, device):
    """The error inputs, and a sample of each type that eager has no kernel for."""
    samples = (
        [error.sample_input for error in op.error_inputs(device)] if op.error_inputs_func else []
    )
    for dtype in DTYPES:
        if not op.supports_dtype(dtype, device):
            # Some operators cannot even draw such samples.
            with contextlib.suppress(Exception):
                samples += itertools.islice(op.sample_inputs(device, dtype), 2)
    cases = [case_of(op, f"{op.full_name} error", sample, False) for sample in samples]
    return [case for case in cases if raises(case)]


def raises(case):
    try:
        case.results([x.detach() for x in case.tensors])
    except Exception:
        return True
    return False


def check_operator(tally, name, device, most=math.inf):
    """With `most`, so many samples of one type and direction, drawn by the operator's name."""
    op, rng = database()[name], random.Random(name)
    kinds = [(dtype, False) for dtype in DTYPES if op.supports_dtype(dtype, device)]
    if op.supports_autograd:
        kinds += [(t, True) for t in REALS if t in op.supported_backward_dtypes(device)]
    probes = (s for dtype, _ in kinds[:1] for s in op.sample_inputs(device, dtype))
    if not any(reaching(case_of(op, name, s, False)) for s in itertools.islice(probes, 16)):
        return
    tally.counts["operators"] += 1

    def drawn(items, count):
        return items if count >= len(items) else rng.sample(items, count)

    for dtype, backward in drawn(kinds, 1 if most < math.inf else most):
        label = f"{name} {dtype} {'backward' if backward else 'forward'}"
        samples = drawn(list(enumerate(samples_of(op, device, dtype, backward))), most)
        tally.check([case_of(op, f"{label} #{i}", sample, backward) for i, sample in samples])
    for case in drawn(refused_cases(op, device), 1 if most < math.inf else most):
        tally.expect_error(case)
