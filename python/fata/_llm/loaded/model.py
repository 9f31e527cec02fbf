"""Keeps a fata_model in step with the parameters and the config of a loaded transformers model."""

import contextlib
import ctypes
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import torch

from fata._abi import ModelOptions, Weight
from fata._library import FataError, InvalidError, UnsupportedError, call, keeping_current, library
from fata._llm.loaded.code_check import (
    UNUSED_CONFIG_KEYS,
    CodeCheck,
    check_hooks,
    is_in_tower,
    library_class,
)

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
CHECKSUM_WORDS = 4096
# How many blocks of words one operation sums. A GPU needs few launches, while a CPU thread is
# faster if the intermediate products fit its cache.
GPU_CHECKSUMS, THREAD_CHECKSUMS = 2048, 16

Tensors = dict[str, torch.Tensor]


class LoadedModel:
    """Keeps a transformers model alive. It holds the parameters' memory only during a call, so that
    `model.to(...)` can free the old memory."""

    def __init__(self, model: Any) -> None:
        self._given = model
        # Look inside the wrapper that torch.compile puts around a model.
        self.module = getattr(model, "_orig_mod", model)
        # The class names the architecture. config.architectures describes the checkpoint instead,
        # and may be missing.
        self.label = library_class(self.module).__name__
        self._code = CodeCheck()
        self._copies: Tensors = {}
        # What the library was last given.
        self._device = torch.device("cpu")
        self._config = ""
        self._generation_config = ""
        self._locations: list[object] = []
        self._checksums = torch.empty(0)

    @contextlib.contextmanager
    def synchronized(self, handle: ctypes.c_void_p, options: ModelOptions) -> Iterator[None]:
        """Brings the fata_model in `handle` up to date, and holds the parameters' memory until the
        context ends. The model is opened anew if fata_update_weights cannot take the change."""
        parameters = read_parameters(self.module)
        device = common_device(parameters)
        check_device(os.fsdecode(options.device), device)
        config = read_config(self.module, self.label)
        check_hooks("", self._given)
        self._code.check(self.module, config)
        wait_for(device)
        tensors = self._make_contiguous(parameters)
        wait_for(device)
        text = json.dumps(config)
        current = handle and (text, device) == (self._config, self._device)
        if not (current and self._update(handle, options, tensors)):
            self._open(handle, options, text, device, tensors)
        generation = generation_config_text(self.module)
        if generation != self._generation_config:
            call("fata_update_generation_config", handle, generation.encode())
            self._generation_config = generation
        yield

    def keeping_current_device(self) -> contextlib.AbstractContextManager[Any]:
        return keeping_current(self._device)

    def _make_contiguous(self, parameters: Tensors) -> Tensors:
        """Copies the parameters that are not contiguous. A copy keeps its address from call to
        call, so that no kernel has to be loaded again."""
        before, self._copies = self._copies, {}
        for name, tensor in parameters.items():
            if not tensor.is_contiguous():
                copy = before.pop(name, None)
                if copy is None or kind_of(copy) != kind_of(tensor):
                    copy = tensor.new_empty(tensor.shape)
                self._copies[name] = copy.copy_(tensor)
        return parameters | self._copies

    def _open(
        self,
        handle: ctypes.c_void_p,
        options: ModelOptions,
        config: str,
        device: torch.device,
        tensors: Tensors,
    ) -> None:
        library().fata_model_close(handle)
        handle.value = None
        own, weights = ModelOptions.from_buffer_copy(options), describe(tensors)
        own.device, own.config_json = str(device).encode(), config.encode()
        own.weights, own.weight_count = weights, len(weights)
        call("fata_model_open", self.label.encode(), ctypes.byref(own), ctypes.byref(handle))
        self._config, self._device, self._generation_config = config, device, ""
        self._locations = locations_of(tensors)
        self._checksums = watched_checksums(handle, options, tensors)

    def _update(self, handle: ctypes.c_void_p, options: ModelOptions, tensors: Tensors) -> bool:
        """Returns whether the open model could take these tensors."""
        locations, checksums = locations_of(tensors), watched_checksums(handle, options, tensors)
        if locations != self._locations or not torch.equal(checksums, self._checksums):
            try:
                call("fata_update_weights", handle, describe(tensors), len(locations))
            except FataError:
                return False
            self._locations, self._checksums = locations, checksums
        return True


def wait_for(device: torch.device) -> None:
    """Waits for the whole GPU, since the caller, this thread and Fata use different streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def kind_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.device


def locations_of(tensors: Tensors) -> list[object]:
    return [(name, tensor.data_ptr(), kind_of(tensor)) for name, tensor in tensors.items()]


def describe(tensors: Tensors) -> "ctypes.Array[Weight]":
    weights = [
        Weight(
            name=name.encode(),
            type=TYPE_NAMES[tensor.dtype].encode(),
            rank=tensor.ndim,
            dims=(ctypes.c_int64 * tensor.ndim)(*tensor.shape),
            address=tensor.data_ptr(),
        )
        for name, tensor in tensors.items()
    ]
    return (Weight * len(weights))(*weights)


@functools.cache
def checksum_factors(device: torch.device) -> torch.Tensor:
    draw = torch.Generator().manual_seed(0)
    factors = torch.randint(2**63 - 1, (CHECKSUM_WORDS,), generator=draw, device="cpu")
    return (factors | 1).to(device)


def checksums_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Sums each block's words with random odd factors, modulo 2^64. That misses a change to a block
    about once in 2^32 times at worst."""
    words, factors = tensor.view(-1).view(torch.int16), checksum_factors(tensor.device)
    if len(words) % 2 == words.storage_offset() % 2 == words.data_ptr() % 4 == 0:
        words = words.view(torch.int32)
    at_once = GPU_CHECKSUMS if tensor.is_cuda else THREAD_CHECKSUMS * torch.get_num_threads()
    rest = len(words) % CHECKSUM_WORDS
    yield (words[:rest] * factors[:rest]).sum(0, keepdim=True)
    for blocks in torch.split(words[rest:].view(-1, CHECKSUM_WORDS), at_once):
        yield (blocks * factors).sum(1)


def watched_checksums(
    handle: ctypes.c_void_p, options: ModelOptions, tensors: Tensors
) -> torch.Tensor:
    """Checksums that reveal a change in place. They are needed only if the library keeps something
    derived from the weights: a prefix cache or a copy. PyTorch's version counters cannot replace
    them, since a write through `.data` does not bump those."""
    if options.no_prefix_cache and not library().fata_info(handle).contents.copied_bytes:
        return torch.empty(0, device="cpu")
    return torch.cat([part for tensor in tensors.values() for part in checksums_of(tensor)]).cpu()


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


def read_parameters(model: Any) -> Tensors:
    return {
        name: read_tensor(name, parameter)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not is_in_tower(name)
    }


def read_tensor(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """Returns an alias, which keeps the memory alive even if the parameter gets a new `.data`."""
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
    if not parameter.untyped_storage().nbytes():
        raise InvalidError(f"the memory of {name} has been freed")
    return parameter.detach()


def common_device(tensors: Tensors) -> torch.device:
    names = {tensor.device: name for name, tensor in reversed(tensors.items())}
    where = " and ".join(f"{name} is on {device}" for device, name in names.items())
    if len(names) > 1:
        raise UnsupportedError(f"{where}, but Fata runs a model on one device")
    device = next(iter(names), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{where}; Fata supports cpu and cuda")
    return device


def check_device(asked: str, own: torch.device) -> None:
    if asked not in ("auto", str(own), own.type):
        raise InvalidError(
            f"device is {asked!r}, but the model is on {own}; move it, or leave device out"
        )
