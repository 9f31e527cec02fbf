"""Loads one rank's shard of a checkpoint into a PyTorch model that was made on the meta device."""

import enum
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fata._library import InvalidError, UnsupportedError


class ShardType(enum.Enum):
    """The value of a tensor-parallel type is the dimension that it cuts."""

    COL_PARALLEL = 0
    ROW_PARALLEL = 1
    EXPERT_PARALLEL = 2
    NONE = 100


class BaseDynamicShardLoader:
    """`mapping` has, for the last part of each module's name, a "shard_type": a list of one
    ShardType, or of one tuple of it and a number of shards. `model_name` is a folder or is on the
    hub. It needs the packages safetensors and huggingface_hub."""

    def __init__(
        self,
        model: torch.nn.Module,
        model_name: str,
        mapping: Mapping[str, Mapping[str, Any]],
        rank: int,
        world_size: int,
        device: torch.device | str,
    ) -> None:
        self.model, self.model_name, self.device = model, model_name, device
        self.rank, self.world_size = rank, world_size
        self._cuts = {key: self._cut(key, entry["shard_type"]) for key, entry in mapping.items()}

    def _cut(self, key: str, given: list[Any]) -> tuple[int, int]:
        """The dimension, and the number of shards."""
        kind, *count = given[0] if isinstance(given[0], tuple) else (given[0],)
        if len(given) > 1 or kind is ShardType.EXPERT_PARALLEL:
            raise UnsupportedError(f"{key} is cut by experts, or in several ways; expected one cut")
        return (0, 1) if kind is ShardType.NONE else (kind.value, (*count, self.world_size)[0])

    def _shard(self, name: str, stored: Any) -> torch.Tensor:
        key = name.split(".")[-2]
        if key not in self._cuts:
            raise InvalidError(f"the checkpoint has {name}, but the mapping has no {key!r}")
        dim, count = self._cuts[key]
        dims = stored.get_shape()
        if dim >= len(dims) or dims[dim] % count:
            raise InvalidError(f"{name} is {dims}, which has no {count} shards of dimension {dim}")
        size, at = dims[dim] // count, self.rank % count
        shard: torch.Tensor = stored[(*[slice(None)] * dim, slice(at * size, (at + 1) * size))]
        return shard

    def load(self) -> None:
        """Buffers that the checkpoint lacks become zeros, for the subclass to fill."""
        folder = Path(self.model_name)
        if not folder.is_dir():
            download = importlib.import_module("huggingface_hub").snapshot_download
            folder = Path(download(self.model_name, allow_patterns="*.safetensors"))
        wanted = self.model.state_dict()
        shards = {}
        for path in sorted(folder.glob("*.safetensors")):
            with importlib.import_module("safetensors").safe_open(path, "pt") as file:
                for name in wanted.keys() & file.keys():
                    shard = self._shard(name, file.get_slice(name))
                    shards[name] = shard.to(self.device, wanted[name].dtype).contiguous()
        if missing := [name for name, _ in self.model.named_parameters() if name not in shards]:
            raise InvalidError(f"the checkpoint in {folder} lacks {missing[0]}")
        for name, shard in shards.items():
            self._replace(name, shard)
        for name, buffer in list(self.model.named_buffers()):
            if buffer.is_meta:
                self._replace(name, torch.zeros_like(buffer, device=self.device))
        self.model_specific_initialization_logic()

    def _replace(self, name: str, tensor: torch.Tensor) -> None:
        path, _, last = name.rpartition(".")
        module = self.model.get_submodule(path)
        is_parameter = isinstance(getattr(module, last), torch.nn.Parameter)
        setattr(module, last, torch.nn.Parameter(tensor, False) if is_parameter else tensor)

    def model_specific_initialization_logic(self) -> None:
        """Runs after the weights are loaded."""
