"""Exports a loaded model that no family computes, and again whenever its code may have changed."""

from typing import Any

from fata._export.borrowing import named_weights
from fata._export.check import check
from fata._export.lengths import Lengths
from fata._export.manifest import make_manifest
from fata._library import UnsupportedError
from fata._llm.loaded.adapters import is_from_peft
from fata._llm.loaded.weights import Source, Sources, read_tensor


class Exporter:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._key: object = None
        self._text = ""
        self._names: list[str] = []
        self._checked: object = None

    def _renew(self) -> None:
        manifest, weights = make_manifest(self._module), named_weights(self._module)
        names = list(manifest.weights)
        text = manifest.text(weights[names[0]].dtype)
        # A hook that acts only on prompts leaves the text as it was.
        lengths = Lengths(self._module, manifest.step)
        if (found := (text, lengths.prompt, lengths.past)) != self._checked:
            check(self._module, manifest, lengths)
            self._checked = found
        self._text, self._names = text, names

    def follow(self, reason: str, config: str | None) -> tuple[str, Sources]:
        """The manifest, and its weights. `config` is given if it decides what the model computes.
        Otherwise only a new trace can tell, since a hook may read anything."""
        is_fixed = config is not None and not any(map(is_from_peft, self._module.modules()))
        parameters = [(name, x.shape, x.dtype) for name, x in self._module.named_parameters()]
        key = (config, parameters) if is_fixed else None
        if key is None or key != self._key:
            self._key = None
            try:
                self._renew()
            except UnsupportedError as error:
                raise UnsupportedError(f"{error}. It needs exporting because {reason}") from error
            self._key = key
        weights = named_weights(self._module)
        tensors = {name: read_tensor(name, weights[name]) for name in self._names}
        return self._text, {name: Source([x], x.dtype) for name, x in tensors.items()}
