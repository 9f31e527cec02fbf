"""Lends the weights of a loaded transformers model to the library. Only this module imports torch
for a model, and only once a caller has passed one."""

import contextlib
import ctypes
import json
import os
from typing import Any

import torch

from fata._call_torch import keeping_current
from fata._engine import ModelOptions, Weight
from fata._library import InvalidError, UnsupportedError

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class LoadedModel:
    """Keeps the weights' memory alive, but not the model."""

    def __init__(self, model: Any) -> None:
        # torch.compile wraps a model.
        model = getattr(model, "_orig_mod", model)
        self.label = architecture(model)
        self.tokenizer_name = tokenizer_name(model)
        self._config = config_text(model, self.label)
        self._tensors = {
            name: read_tensor(name, parameter)
            for name, parameter in model.named_parameters(remove_duplicate=False)
        }
        self._addresses = [tensor.data_ptr() for tensor in self._tensors.values()]
        self._device = common_device(self._tensors)

    def lend(self, options: ModelOptions) -> None:
        """Fills in the options, whose device must not contradict the model's."""
        asked, own = os.fsdecode(options.device), str(self._device)
        if asked not in ("auto", own, self._device.type):
            raise InvalidError(
                f"device is {asked!r}, but the model is on {own}; move it, or leave device out"
            )
        weights = [
            Weight(
                name=name.encode(),
                type=TYPE_NAMES[tensor.dtype].encode(),
                rank=tensor.ndim,
                dims=(ctypes.c_int64 * tensor.ndim)(*tensor.shape),
                address=tensor.data_ptr(),
            )
            for name, tensor in self._tensors.items()
        ]
        options.device = own.encode()
        options.config_json = self._config.encode()
        options.weights = (Weight * len(weights))(*weights)
        options.weight_count = len(weights)

    def settle(self) -> None:
        """Makes the weights safe to read from Fata's own stream."""
        for (name, tensor), address in zip(self._tensors.items(), self._addresses, strict=True):
            # A reference keeps a storage alive, but does not pin its memory.
            if tensor.data_ptr() != address:
                raise InvalidError(f"the memory of {name} has moved; make a new LLM of the model")
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def keeping_current_device(self) -> contextlib.AbstractContextManager[Any]:
        return keeping_current(self._device)


def architecture(model: object) -> str:
    """A config's own list of architectures is that of its checkpoint, if it has one at all."""
    for each in type(model).__mro__:
        if each.__module__.startswith("transformers.models."):
            return each.__name__
    raise UnsupportedError(
        f"model is a {type(model).__name__}, expected one of transformers' own model classes"
    )


def tokenizer_name(model: Any) -> str | None:
    """On the hub, that is the commit which the model came from."""
    name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
    return f"{name}@{commit}" if name and commit and not os.path.exists(name) else name or None


def config_text(model: Any, class_name: str) -> str:
    config = json.loads(model.config.to_json_string(use_diff=False))
    generation = getattr(model, "generation_config", None)
    ends = [config.get("eos_token_id"), getattr(generation, "eos_token_id", None)]
    config["eos_token_id"] = [
        token
        for ids in ends
        if ids is not None
        for token in torch.as_tensor(ids).reshape(-1).tolist()
    ]
    config |= {key: getattr(generation, key, None) for key in SAMPLING_KEYS}
    config["architectures"] = [class_name]
    return json.dumps(config)


def read_tensor(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """An alias, which keeps the memory when the parameter gets other data."""
    # Quantized and sharded weights are subclasses, whose memory is not their values.
    if type(parameter) is not torch.nn.Parameter or parameter.layout != torch.strided:
        kind = type(parameter).__name__ if parameter.layout == torch.strided else "sparse tensor"
        raise UnsupportedError(
            f"{name} is a {kind}, but Fata does not support quantized, sharded or sparse weights"
        )
    if parameter.dtype not in TYPE_NAMES:
        raise UnsupportedError(
            f"{name} is {parameter.dtype}; Fata supports bfloat16, float16 and float32, and no "
            "quantized weights"
        )
    if parameter.is_meta:
        raise InvalidError(f"{name} is on the meta device: it is offloaded, or was never loaded")
    return parameter.detach().contiguous()


def common_device(tensors: dict[str, torch.Tensor]) -> torch.device:
    names = {tensor.device: name for name, tensor in reversed(tensors.items())}
    places = " and ".join(f"{name} is on {device}" for device, name in names.items())
    if len(names) > 1:
        raise UnsupportedError(f"{places}, but Fata runs a model on one device")
    device = next(iter(names), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{places}; Fata supports cpu and cuda")
    return device
