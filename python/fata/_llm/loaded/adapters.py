"""Sees through peft's wrappers, to the layers that compute and to their LoRA matrices.

The wrappers' own state decides, so `set_adapter`, `disable_adapter` and `merge_adapter` all show.
peft is never imported: a model that has its classes has imported it."""

from typing import Any, NamedTuple

import torch

from fata._library import InvalidError, UnsupportedError

LORA_LAYER = "peft.tuners.lora.layer.Linear"
SAVED_MODULE = "peft.utils.other.ModulesToSaveWrapper"


class LoraTerm(NamedTuple):
    """Adds scale * b(a(x)) to a layer's output."""

    a: Any
    b: Any
    scale: float


def class_path(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def is_from_peft(module: object) -> bool:
    return type(module).__module__.startswith("peft.")


def wrappers_and_model(model: Any) -> tuple[list[Any], Any]:
    """Takes off what torch.compile and peft put around a whole model."""
    wrappers = []
    while True:
        if "_orig_mod" in getattr(model, "_modules", ()):
            wrappers.append(model)
            model = model._orig_mod
        elif is_from_peft(model) and hasattr(model, "get_base_model"):
            if (config := model.active_peft_config).is_prompt_learning:
                raise UnsupportedError(
                    f"the adapter has a {type(config).__name__}, not a LoraConfig"
                )
            wrappers += [model, model.base_model]
            model = model.get_base_model()
        else:
            return wrappers, model


def unwrap(path: str, module: Any) -> tuple[torch.nn.Module, list[LoraTerm]]:
    """The layer that computes in place of `module`, and the terms that are added to it."""
    if not is_from_peft(module):
        return module, []
    if class_path(module) == LORA_LAYER:
        return module.base_layer, lora_terms(path, module)
    if class_path(module) != SAVED_MODULE:
        raise UnsupportedError(
            f"{path} is a {class_path(module)}, but of peft's layers Fata supports only LoRA on "
            "linear ones, and modules_to_save"
        )
    names = [] if module.disable_adapters else module.active_adapters
    if names and all(name in module.modules_to_save for name in names):
        return module.modules_to_save[names[0]], []
    return module.original_module, []


def lora_terms(path: str, layer: Any) -> list[LoraTerm]:
    if layer.merged:
        if layer.disable_adapters:
            raise InvalidError(f"the adapter of {path} is disabled but merged; unmerge it first")
        return []
    terms = []
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        a, b = layer.lora_A[name], layer.lora_B[name]
        if variant := getattr(layer, "lora_variant", {}).get(name):
            raise UnsupportedError(f"{path} has a {type(variant).__name__}, not plain LoRA")
        if any(type(each) is not torch.nn.Linear or each.bias is not None for each in (a, b)):
            raise UnsupportedError(f"the adapter of {path} is not two linear layers with no bias")
        # A disabled adapter keeps its place, so that the same kernels serve.
        terms.append(LoraTerm(a, b, 0.0 if layer.disable_adapters else float(layer.scaling[name])))
    return terms
