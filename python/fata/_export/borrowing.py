"""Runs a user's model in float32 on the CPU, with other tensors than its own, and restores it.

The model is not copied, since a hook or a patched `forward` would still refer to the original."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fata._export.recorder import Traced, map_leaves
from fata._library import InvalidError

Tensor = torch.Tensor
# Gives the stand-in of a weight, which a tie gives several names.
Provider = Callable[[Sequence[str], Tensor], Tensor]

NARROW = (torch.float16, torch.bfloat16)
CPU = torch.device("cpu")


def build_empty(kind: Any, config: Any) -> Any:
    """A new model whose parameters have no memory, but whose buffers have values. A real one
    that the model does not initialise is NaN."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    try:
        with torch.device("meta"):
            empty = kind(config)
        for module in empty.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                unset = torch.nan if buffer.is_floating_point() else 0
                setattr(module, name, torch.full_like(buffer, unset, device="cpu"))
        empty.initialize_weights()
    except Exception as error:
        raise InvalidError(f"transformers makes no model of this config: {error!r}") from error
    return empty


def stored_buffers(module: Any) -> dict[str, Tensor]:
    """The module's own real buffers that a checkpoint holds."""
    return {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and buffer.is_floating_point()
    }


def named_weights(model: Any) -> dict[str, Tensor]:
    weights = dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        weights |= {f"{path}.{name}".lstrip("."): x for name, x in stored_buffers(module).items()}
    return weights


def widened(x: Tensor) -> Tensor:
    return x.detach().to(CPU, torch.float32 if x.dtype in NARROW else x.dtype)


class StandIns(TorchFunctionMode):
    """Replaces the model's tensors wherever PyTorch is given one, in this thread only."""

    def __init__(self, model: Any, provide: Provider) -> None:
        super().__init__()
        self._model, self._provide = model, provide
        self._weights: dict[int, list[str]] = {}
        for name, weight in named_weights(model).items():
            self._weights.setdefault(id(weight), []).append(name)
        buffers = dict(model.named_buffers())
        values = buffers
        if any(each.is_meta and id(each) not in self._weights for each in buffers.values()):
            empty = build_empty(type(model), model.config)
            stored = empty.state_dict()
            values = buffers | {name: x for name, x in empty.named_buffers() if name not in stored}
        # Holding the originals keeps their ids from being reused.
        self._originals = list(buffers.values())
        self.made = {
            id(buffer): widened(values[name]).clone()
            for name, buffer in buffers.items()
            if id(buffer) not in self._weights and not values[name].is_meta
        }

    def _swap(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            if isinstance(x, torch.dtype) and x in NARROW:
                return torch.float32
            return CPU if isinstance(x, torch.device) else x
        if id(x) in self._weights and id(x) not in self.made:
            self.made[id(x)] = self._provide(self._weights[id(x)], x)
        x = self.made.get(id(x), x)
        return x if isinstance(x, Traced) or (x.is_cpu and x.dtype not in NARROW) else widened(x)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        function = Tensor.float if function in (Tensor.half, Tensor.bfloat16) else function
        args, kwargs = map_leaves(self._swap, (args, kwargs or {}))
        if function is torch.arange and len(args) == 2 and isinstance(args[0], Traced):
            # PyTorch would ask for the value of each bound.
            return args[0] + torch.arange(int(args[1] - args[0]), **kwargs)
        return function(*args, **kwargs)


def configs_of(model: Any) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    own = {id(each): each for each in found if hasattr(each, "_attn_implementation")}
    return list(own.values())


@contextlib.contextmanager
def borrowed(model: Any, attention: str | None, experts: str) -> Iterator[None]:
    """Puts the model in eval mode, with these implementations. Afterwards its modules and configs
    have their old attributes and buffers, whatever the run has assigned."""
    modules, configs = list(model.modules()), configs_of(model)
    tables = [vars(each) for each in modules + configs] + [each._buffers for each in modules]
    saved = [dict(table) for table in tables]
    try:
        for module in modules:
            module.training = False
        for config in configs:
            config._attn_implementation_internal = attention or config._attn_implementation
            config._experts_implementation_internal = experts
        with torch.compiler.set_stance("force_eager"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.update(before)
            for key in table.keys() - before.keys():
                del table[key]
