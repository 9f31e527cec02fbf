"""Binds a model's weights to a checkpoint's tensors.

transformers renames tensors as it loads them, and joins or stacks some. The same conversions are
traced here, so that the manifest reads the checkpoint as it is."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from fata._export.borrowing import widened
from fata._export.recorder import Recorder
from fata._export.trace import Stored, weight
from fata._graph.builder import Dims
from fata._library import InvalidError

Tensor = torch.Tensor
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """The folder's safetensors, as Fata finds them. There may be none."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE] if (folder / SINGLE).exists() else []
    try:
        names = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidError(f"{folder / INDEX} is no index of shards: {error!r}") from None


def opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InvalidError(f"{path}: {error}") from None


def files_by_key(folder: Path) -> dict[str, Any]:
    return {key: file for file in map(opened, weight_files(folder)) for key in file.offset_keys()}


def stored_shapes(folder: Path) -> dict[str, Dims]:
    files = files_by_key(folder)
    return {key: tuple(file.get_slice(key).get_shape()) for key, file in files.items()}


def saved_shapes(model: Any) -> dict[str, Dims]:
    """The tensors that `save_pretrained` would write, and the tied ones that it leaves out."""
    state = {name: torch.empty(x.shape, device="meta") for name, x in model.state_dict().items()}
    return {key: tuple(x.shape) for key, x in revert_weight_conversion(model, state).items()}


class Checkpoint:
    """A binder for `trace`."""

    def __init__(self, model: Any, shapes: dict[str, Dims]) -> None:
        self._model, self.shapes = model, shapes
        self._keys: dict[str, str] = {}
        # For each weight that is converted: its converter, the first weight that this makes, and
        # each of its sources with the pattern that it matches.
        self._conversions: dict[str, tuple[Any, str, list[tuple[str, str]]]] = {}
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        state, prefix = model.state_dict(), model.base_model_prefix
        for key in sorted(shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if pattern is None:
                self._keys[name] = key
                continue
            if name not in self._conversions:
                converter = next(each for each in converters if pattern in each.source_patterns)
                conversion: Any = converter, name, []
                for target in converter.target_patterns:
                    self._conversions[name.replace(converter.target_patterns[0], target)] = (
                        conversion
                    )
            self._conversions[name][2].append((key, pattern))

    def _converted(self, name: str, read: Any) -> Tensor:
        original, first, sources = self._conversions[name]
        converter = copy.deepcopy(original)
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, read(key))
        result = converter.convert(first, model=self._model, config=self._model.config)[name]
        return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]

    def __call__(self, recorder: Recorder, names: Sequence[str], own: Tensor) -> Tensor:
        def read(key: str, head_name: str | None = None) -> Tensor:
            return recorder.capture(weight, (Stored(key, None, head_name),), self.shapes[key])

        name = next((each for each in names if each in self._keys or each in self._conversions), "")
        if name in self._conversions:
            found = self._converted(name, read)
        elif name:
            head = names[-1] if names[-1] != name else None
            found = read(self._keys[name], head and self._keys.get(head, head))
        else:
            return self._unsaved(recorder, names[0], own)
        if found.shape != own.shape:
            raise InvalidError(f"{name} has shape {list(found.shape)}, expected {list(own.shape)}")
        return found

    def _unsaved(self, recorder: Recorder, name: str, own: Tensor) -> Tensor:
        """A table that the model computes is a constant. Any other is missed only if it is used."""
        is_computed = name in (self._model._keys_to_ignore_on_save or ())
        if not own.is_meta and (is_computed or not isinstance(own, torch.nn.Parameter)):
            return widened(own)
        return recorder.capture(weight, (Stored(name),), own.shape)

    def load_integers(self, folder: Path) -> None:
        """Gives the model its stored buffers that cannot be weights, and so become constants."""
        files = files_by_key(folder)
        for name, buffer in self._model.state_dict().items():
            if not buffer.is_floating_point() and self._keys.get(name) in files:
                buffer.copy_(files[self._keys[name]].get_tensor(self._keys[name]))

    def holds(self, folder: Path, weights: dict[str, Tensor]) -> bool:
        """Whether these weights of the model have the values that are stored in the folder."""
        files, found = files_by_key(folder), set()
        for name, own in weights.items():
            if name in self._conversions:
                stored = self._converted(name, lambda key: files[key].get_tensor(key))
            elif name in self._keys:
                stored = files[self._keys[name]].get_tensor(self._keys[name])
            else:
                continue
            if not torch.equal(stored.to(own), own):
                return False
            found.add(id(own))
        return found == set(map(id, weights.values()))
