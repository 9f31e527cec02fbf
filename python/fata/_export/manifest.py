"""Makes a model's manifest."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from fata._export.checkpoint import Checkpoint
from fata._export.terms import Term
from fata._export.text import Writer
from fata._export.trace import Step, by_own_name, trace
from fata._export.translate import translate
from fata._graph.builder import Dims, quote

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


@dataclass
class Manifest:
    step: Step
    logits: Term
    model_type: str
    end_id: object
    weights: dict[str, Dims]  # The checkpoint's tensors that it names.
    stored: Collection[str]  # All of the checkpoint's.

    def text(self, dtype: torch.dtype) -> str:
        """`dtype` is that of the cache and of random weights."""
        prefix = "".join(next(iter(self.weights)).partition(".")[:2])
        header = [
            "manifest 1",
            f"model_type {quote(self.model_type)}",
            f"prefix {quote(prefix)}",
            *(f"ignore {quote(each)}" for each in self._unused(prefix)),
            f"positions {self.step.positions}",
        ]
        if isinstance(self.end_id, int) and self.end_id >= 0:
            header.append(f"end_id {self.end_id}")
        lines = Writer(self.logits, TYPE_NAMES[dtype]).lines
        return "\n".join([*header, "", "module step", *lines, "", "phase decode step", ""])

    def _unused(self, prefix: str) -> list[str]:
        """The starts of the tensors' names that text does not pass through, as a vision tower's."""
        used = {start for name in self.weights for start in starts_of(name)}
        stacks = tuple(name.partition("*")[0] for name in self.weights if "*" in name)
        names = (x for x in self.stored if x.startswith(prefix) and not x.startswith(stacks))
        found = (next((x for x in starts_of(name) if x not in used), "") for name in names)
        return sorted(set(found) - {""})


def starts_of(name: str) -> list[str]:
    """As "a.", "a.b." and "a.b.c"."""
    return [name[: i + 1] for i, letter in enumerate(name) if letter == "."] + [name]


def make_manifest(model: Any, checkpoint: Checkpoint | None = None) -> Manifest:
    """With no checkpoint, the weights have the names that they have in the model."""
    step = trace(model, checkpoint or by_own_name)
    logits = translate(step)
    weights = Writer(logits, "f32").weights
    name = model.config.model_type or type(model).__name__
    end_id = getattr(model.config.get_text_config(), "eos_token_id", None)
    return Manifest(step, logits, name, end_id, weights, checkpoint.shapes if checkpoint else ())
