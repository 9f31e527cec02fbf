"""Keeps users' pickles loadable.

A pickle names each class by its module, private ones included. This module registers the names that
release 0.1.0 wrote. When one of these classes moves in a later release, add its old name here."""

import sys
import types

from fata._graph.builder import Builder, Port, Value
from fata._llm.reply import Logprobs, Reply
from fata._mirage.kernel_graph import Equivalence, KernelGraph
from fata._mirage.tensor import Tensor
from fata._torch.explanation import Explanation, Left, Part


class Discarded:
    """Stands for an object of a graph's call cache, which KernelGraph.__setstate__ drops."""


STORED_NAMES: dict[str, dict[str, type]] = {
    "fata._graph": {"KernelGraph": KernelGraph, "Equivalence": Equivalence},
    "fata._builder": {"Builder": Builder, "Port": Port, "Value": Value},
    "fata._tensor": {"Tensor": Tensor},
    "fata._reply": {"Reply": Reply, "Logprobs": Logprobs},
    "fata._explain": {"Explanation": Explanation, "Left": Left, "Part": Part},
    "fata._call": {"Caller": Discarded},
    "fata._call_torch": {"TorchCaller": Discarded},
    "fata._binding": {"Binder": Discarded},
}


def register_stored_names() -> None:
    for module, classes in STORED_NAMES.items():
        vars(sys.modules.setdefault(module, types.ModuleType(module))).update(classes)
