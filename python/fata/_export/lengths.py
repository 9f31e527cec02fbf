"""Finds code that takes another path for a long prompt or a long past.

A step is traced for one token and compared on a few, so neither shows a hook that patches the
hundredth token of a prompt, or attention that drops old keys. Traces at other lengths do. Those
have no values either, and only their operators are kept."""

import contextlib
import itertools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fata._export import interfaces
from fata._export.borrowing import StandIns, borrowed
from fata._export.recorder import Recorder, constant, map_leaves, unbroadcast
from fata._export.trace import (
    Step,
    by_own_name,
    call_model,
    has_own_attention,
    position,
    refusal,
    value_at_start,
)

Tensor = torch.Tensor
# The model's code may make a real mask of this many tokens, squared.
MOST_TOKENS = 8192


class Operator(NamedTuple):
    module: str
    name: str
    reals: tuple[float, ...] = ()
    integers: tuple[int, ...] = ()  # Most are sizes.
    extremes: tuple[float, ...] = ()  # The least and the largest value of a constant.

    def outline(self, with_constants: bool) -> object:
        """What no length may change."""
        is_uniform = with_constants and len(set(self.extremes)) == 1
        return self.module, self.name, self.reals, self.extremes if is_uniform else ()


Sketch = list[Operator]
# A sketch ends in the first of these, unless the model's code raised.
RETURNED, RAISED = Operator("", "return"), Operator("", "raise")


def write() -> None:
    """The target of a node with the arguments (tensor, its new value)."""


class Sketcher(Recorder):  # type: ignore[no-untyped-call]
    def _write(self, x: Tensor, value: Tensor) -> None:
        """To follow it would take memory for each element."""
        self.add(write, (self._read(x), self._read(value)), {}, None)


def operator_of(node: Node) -> Operator | None:
    """None for a view of all elements, which PyTorch leaves out at some sizes."""
    result = node.meta["val"]
    is_view = getattr(node.target, "is_view", False) and isinstance(result, Tensor)
    if is_view and result.numel() >= node.all_input_nodes[0].meta["val"].numel():
        return None
    leaves: list[Any] = []
    map_leaves(leaves.append, (list(node.args), dict(node.kwargs)))
    reals = tuple(x for x in leaves if type(x) is float)
    integers = tuple(x for x in leaves if type(x) is int)
    extremes: tuple[float, ...] = ()
    if node.target is constant and result.numel():
        values = unbroadcast(node.meta["values"])
        values = values.abs() if values.is_complex() else values
        extremes = tuple(float(each.double().nan_to_num()) for each in values.aminmax())
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return Operator(node.meta["module"], name, reals, integers, extremes)


def sketch(model: Any, step: Step, tokens: int, positions: int) -> Sketch:
    """The operators for so many tokens, with a cache that gives so many positions."""
    recorder = Sketcher({id(x): name for name, x in model.named_modules()}, value_at_start)
    stand_ins = StandIns(model, lambda names, x: by_own_name(recorder, names, x))
    lent = borrowed(model, None if has_own_attention(model) else "eager", interfaces.NAME)
    ending = []
    with contextlib.suppress(Exception), lent, torch.inference_mode(), recorder, stand_ins:
        at = recorder.capture(position, (), (), torch.int64)
        cache = interfaces.StepCache(model.config, at, positions, False, tokens)
        call_model(model, recorder, cache, step.gives_position_ids)
        ending = [RETURNED]
    return [*filter(None, map(operator_of, recorder.graph.nodes)), *ending]


class Lengths:
    """The operators of the longest prompt, and of one token after the longest past."""

    def __init__(self, model: Any, step: Step) -> None:
        self._model, self._step = model, step
        self._longest = max(1, min(step.positions - 1, MOST_TOKENS))
        self.prompt = sketch(model, step, self._longest, self._longest)
        self.past = sketch(model, step, 1, self._longest)

    def _change(self, long: Sketch, tokens: int, positions: int) -> Operator | None:
        """The first operator in which a shorter sketch differs."""
        short = sketch(self._model, self._step, tokens, positions)
        for a, b in itertools.zip_longest(long, short, fillvalue=RAISED):
            # A mask's constants may rightly be uniform for a short past alone.
            if a.outline(tokens > 1) != b.outline(tokens > 1):
                return max(a, b, key=lambda each: len(each.module))
        return None

    def check(self, compared: int) -> None:
        """Raises unless they are the operators of the length that is compared."""
        if self._longest <= compared:
            return
        # With a short past a mask may be uniform, and with a long one attention may slice it.
        prompt = self._change(self.prompt, compared, compared)
        prompt = prompt and self._change(self.prompt, compared, self._longest)
        for what, change in ("prompt", prompt), ("past", self._change(self.past, 1, compared)):
            if change:
                raise refusal(
                    change.module,
                    f"{change.name}: its code treats a {what} of {self._longest} tokens unlike "
                    f"one of {compared}",
                )
