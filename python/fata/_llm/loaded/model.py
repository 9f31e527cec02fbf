"""Keeps a fata_model in step with the parameters and the config of a loaded transformers model."""

import contextlib
import ctypes
import json
import os
from typing import Any, NamedTuple

import torch

from fata._abi import ModelOptions
from fata._export.check import describe
from fata._library import FataError, InvalidError, UnsupportedError, call, keeping_current, library
from fata._llm.loaded.adapters import wrappers_and_model
from fata._llm.loaded.code_check import (
    UNUSED_CONFIG_KEYS,
    ChangedCodeError,
    CodeCheck,
    check_hooks,
    library_class,
)
from fata._llm.loaded.exported import Exporter
from fata._llm.loaded.weights import Sources, checksums, common_device, read_sources


class State(NamedTuple):
    """All that the library's answers depend on. It holds no parameter's memory."""

    # A change of these three needs the model opened anew.
    config: str = ""
    manifest: str = ""  # Empty if a family computes the model.
    device: torch.device = torch.device("cpu")
    locations: object = None
    checksums: bytes = b""
    generation_config: str = ""


class LoadedModel:
    """Keeps a transformers model alive. It holds the parameters' memory only while requests run, so
    that `model.to(...)` can free the old memory."""

    def __init__(self, model: Any) -> None:
        self._given = model
        self._wrappers, self.module = wrappers_and_model(model)
        # The class names the architecture. config.architectures describes the checkpoint instead,
        # and may be missing.
        self.label = library_class(self.module).__name__
        self._code = CodeCheck()
        self._exporter = Exporter(self.module)
        self._refusals: dict[str, str] = {}  # Why no family takes the model, by its config.
        self._copies: dict[str, torch.Tensor] = {}
        self._held: Sources = {}
        self._state = State()  # What the library was last given.

    def follow(self, handle: ctypes.c_void_p, options: ModelOptions, is_idle: bool) -> bool:
        """Brings the fata_model in `handle` up to date, and holds the parameters' memory until
        `release`. Returns false if there is a change, which must wait until no request runs."""
        state, sources = self._read_state(handle, options)
        if not handle or state != self._state:
            if not is_idle:
                return False
            self._apply(handle, options, sources, state)
            if not handle:
                return self.follow(handle, options, is_idle)
        self._held = sources
        return True

    def release(self) -> None:
        self._held = {}

    def keeping_current_device(self) -> contextlib.AbstractContextManager[Any]:
        return keeping_current(self._state.device)

    def _read_code(self, config: dict[str, Any], sources: Sources) -> tuple[str, Sources]:
        """The manifest, if no family computes the model, and the weights that will be used."""
        for wrapper in self._wrappers:
            check_hooks("", wrapper)
        try:
            self._code.check(self.module, config)
        except ChangedCodeError as error:
            return self._exporter.follow(str(error), None)
        reason = self._refusals.get(json.dumps(config))
        return self._exporter.follow(reason, json.dumps(config)) if reason else ("", sources)

    def _read_state(self, handle: ctypes.c_void_p, options: ModelOptions) -> tuple[State, Sources]:
        sources = dict(read_sources(self.module))
        device = common_device(sources)
        check_device(os.fsdecode(options.device), device)
        config = read_config(self.module, self.label)
        wait_for(device)
        manifest, sources = self._read_code(config, sources)
        state = State(
            json.dumps(config),
            manifest,
            device,
            [(name, source.location()) for name, source in sources.items()],
            checksums(sources, keeps_derived_values(handle, options)),
            generation_config_text(self._given),
        )
        return state, sources

    def _apply(
        self, handle: ctypes.c_void_p, options: ModelOptions, sources: Sources, state: State
    ) -> None:
        """The model is opened anew if fata_update_weights cannot take the change. It is left closed
        if no family takes it."""
        before = self._state
        state, generation = state._replace(generation_config=""), state.generation_config
        if not handle or state != before._replace(generation_config=""):
            self._state = State(device=state.device)
            tensors = self._tensors(sources)
            wait_for(state.device)
            same_model = handle and state[:3] == before[:3]
            if not (same_model and update_weights(handle, tensors)):
                watched_all = keeps_derived_values(handle, options)
                self._open(handle, options, state, tensors)
                if not handle:
                    return
                if keeps_derived_values(handle, options) != watched_all:
                    state = state._replace(checksums=checksums(sources, not watched_all))
                before = state
            self._state = state._replace(generation_config=before.generation_config)
        if generation != self._state.generation_config:
            call("fata_update_generation_config", handle, generation.encode())
            self._state = self._state._replace(generation_config=generation)

    def _tensors(self, sources: Sources) -> dict[str, torch.Tensor]:
        self._copies = {
            name: source.copy(self._copies.get(name))
            for name, source in sources.items()
            if not source.serves_in_place
        }
        return {name: source.parts[0] for name, source in sources.items()} | self._copies

    def _open(
        self,
        handle: ctypes.c_void_p,
        options: ModelOptions,
        state: State,
        tensors: dict[str, torch.Tensor],
    ) -> None:
        library().fata_model_close(handle)
        handle.value = None
        own, weights = ModelOptions.from_buffer_copy(options), describe(tensors)
        own.device, own.config_json = str(state.device).encode(), state.config.encode()
        own.weights, own.weight_count = weights, len(weights)
        own.manifest = state.manifest.encode() or None
        try:
            call("fata_model_open", self.label.encode(), ctypes.byref(own), ctypes.byref(handle))
        except UnsupportedError as error:
            if state.manifest or options.ranks > 1:
                raise
            self._refusals = {state.config: str(error)}


def update_weights(handle: ctypes.c_void_p, tensors: dict[str, torch.Tensor]) -> bool:
    """Returns whether the open model could take these tensors."""
    try:
        call("fata_update_weights", handle, describe(tensors), len(tensors))
    except FataError:
        return False
    return True


def keeps_derived_values(handle: ctypes.c_void_p, options: ModelOptions) -> bool:
    """Whether the library has a prefix cache or copies, which a change in place would outdate."""
    has_copies = handle and library().fata_info(handle).contents.copied_bytes
    return bool(has_copies or not options.no_prefix_cache)


def wait_for(device: torch.device) -> None:
    """Waits for the whole GPU, since the caller, this thread and Fata use different streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def plain_value(value: Any) -> Any:
    """The fallback of json.dumps. An unknown object becomes the name of its type, since the library
    only needs to see that the key is set."""
    if isinstance(value, set | range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def read_config(model: Any, class_name: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.config.to_json_string(use_diff=False))
    for key in UNUSED_CONFIG_KEYS:
        config.pop(key, None)
    # transformers' generate() takes its end ids from the generation config alone.
    for each in config, config.get("text_config") or {}:
        each["eos_token_id"] = None
    return config | {"architectures": [class_name]}


def generation_config_text(model: Any) -> str:
    settings = dict(getattr(getattr(model, "generation_config", None), "__dict__", {}))
    if isinstance(biases := settings.get("sequence_bias"), dict):
        settings["sequence_bias"] = list(biases.items())
    return json.dumps(settings, default=plain_value, skipkeys=True)


def check_device(asked: str, own: torch.device) -> None:
    if asked not in ("auto", str(own), own.type):
        raise InvalidError(
            f"device is {asked!r}, but the model is on {own}; move it, or leave device out"
        )
