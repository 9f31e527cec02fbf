"""Finds where a loaded model's Python code differs from what its config describes.

A family builds the computation from the config and runs none of the model's Python, so it would
silently ignore a hook, a patched `forward` or a replaced layer. To find those, the model is
compared with a new model that transformers builds from the same config on the meta device."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any, NoReturn

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

from fata._export.borrowing import build_empty, stored_buffers
from fata._library import UnsupportedError
from fata._llm.loaded.adapters import unwrap

# The image modules of a multimodal model. Text does not pass through them.
TOWERS = {"vision_tower", "multi_modal_projector"}
# Code from these modules counts as unchanged. accelerate's wrapper for mixed precision only casts.
LIBRARIES = ("transformers.", "torch.", "kernels.", "accelerate.utils.operations.")
PEFT_OWNERS = ("peft.", "torch.")
# These hooks only record outputs, or act only in training.
HARMLESS_HOOKS = {
    "output_capturing_hook",
    "make_inputs_require_grad",
    "make_inputs_require_grads",
    "neftune_post_forward_hook",
}
HARMLESS_HOOK_OWNERS = ("transformers.", "peft.", "trl.")
# These attributes are for training or bookkeeping, or restate the shape of a weight.
HARMLESS_ATTRIBUTES = {
    *("training", "gradient_checkpointing", "p", "attention_dropout", "jitter_noise"),
    *("padding_idx", "sparse", "layer_idx", "max_seq_len_cached", "original_max_seq_len"),
    *("num_embeddings", "in_features", "out_features", "intermediate_size"),
}
# Trainers change these keys as they run. No token depends on them, so they do not reopen the model.
UNUSED_CONFIG_KEYS = ("use_cache", "pad_token_id", "_name_or_path")
# These keys do not affect what a layer computes either.
HARMLESS_CONFIG_KEYS = {*UNUSED_CONFIG_KEYS, "eos_token_id", "dtype", "architectures"}


class ChangedCodeError(UnsupportedError):
    """No family may stand for the model."""


def refuse(what: str) -> NoReturn:
    raise ChangedCodeError(what)


def library_class(model: object) -> Any:
    """The class of transformers that the model derives from, or else its own."""
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedError(f"model is a {type(model).__name__}, expected one of transformers")
    own = (
        each for each in type(model).__mro__ if each.__module__.startswith("transformers.models.")
    )
    return next(own, type(model))


def owner_of(function: Any) -> str:
    """The name of the module that defines the function, and a dot. `__module__` is not reliable,
    since functools.wraps copies it to a wrapper."""
    if inspect.isbuiltin(function):
        return f"{function.__module__ or 'builtins'}."
    own = function.__globals__.get("__name__") if inspect.isfunction(function) else None
    return f"{own or type(function).__module__}."


def layers_of(function: Any) -> Iterator[Any]:
    """The function, and each that it wraps."""
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        else:
            yield function
            function = getattr(function, "__wrapped__", None)


def is_the_librarys(function: Any) -> bool:
    return all(owner_of(layer).startswith(LIBRARIES) for layer in layers_of(function))


def check_hooks(path: str, module: torch.nn.Module) -> None:
    if module._forward_pre_hooks or module._forward_hooks:
        check_hook_tables(
            f"{path or 'the model'} has a", module._forward_pre_hooks, module._forward_hooks
        )


def check_hook_tables(subject: str, before: dict[int, Any], after: dict[int, Any]) -> None:
    for kind, hooks in ("forward pre-hook", before), ("forward hook", after):
        for hook in hooks.values():
            name = getattr(hook, "__name__", type(hook).__name__)
            if not (name in HARMLESS_HOOKS and owner_of(hook).startswith(HARMLESS_HOOK_OWNERS)):
                refuse(f"{subject} {kind} ({name})")


def functions_behind(value: object) -> list[Any]:
    """transformers turns a function that a kernel may replace into a module that closes over it."""
    if isinstance(value, torch.nn.Module):
        closure = getattr(type(value).forward, "__closure__", None) or ()
        return [cell.cell_contents for cell in closure if inspect.isfunction(cell.cell_contents)]
    return [value] if callable(value) and not isinstance(value, type) else []


def innermost(function: Any) -> Any:
    return [*layers_of(function)][-1]


def is_defined_as(function: Any, module: str, name: str) -> bool:
    """Whether the function is the library's, and was defined under this qualified name in a module
    whose name starts with `module`. Another of the library's functions in its place was not."""
    inner = innermost(function)
    if not is_the_librarys(function):
        return False
    if inspect.isbuiltin(inner):
        return inner.__name__ == name
    found = getattr(inner, "__qualname__", "")
    # A decorator that does not use functools.wraps hides the name.
    return "<locals>" in found or (found == name and owner_of(inner).startswith(module))


@functools.cache
def globals_used(code: CodeType) -> set[tuple[str, ...]]:
    """Each global that the code reads, with the attributes after it, as ("F", "silu")."""
    paths: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    nested = (globals_used(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(map(tuple, paths)).union(*nested)


def functions_used(caller: Any) -> Iterator[tuple[str, str, Any]]:
    """The module, name and value of each function that `caller` reaches through its globals."""
    for path in globals_used(caller.__code__):
        scope = caller.__globals__
        for name in path:
            value = scope.get(name)
            if not isinstance(value, ModuleType):
                yield from ((scope["__name__"], name, each) for each in functions_behind(value))
                break
            scope = vars(value)


def check_calls(function: Any, seen: set[Any]) -> None:
    """Refuses a patch of a function that this one uses, from its own module or from PyTorch."""
    caller = innermost(function)
    if not inspect.isfunction(caller) or caller in seen:
        return
    seen.add(caller)
    home = owner_of(caller)
    for module, name, called in functions_used(caller):
        origin = owner_of(innermost(called))
        if module in ("torch", "torch.nn.functional"):
            is_unchanged = is_defined_as(called, "torch.", name)
        elif f"{module}." != home or origin.partition(".")[0] in sys.stdlib_module_names:
            continue
        elif home.startswith("transformers.models."):
            # Models have functions of one name that differ, such as rotate_half.
            is_a_models = origin.startswith("transformers.models.")
            is_unchanged = is_defined_as(called, home if is_a_models else "", name)
        else:
            is_unchanged = is_the_librarys(called)
        if not is_unchanged:
            refuse(f"{module}.{name} is overridden or patched")
        if origin == home:
            check_calls(called, seen)


def check_class(kind: type, expected: type, seen: set[Any]) -> set[str]:
    """Refuses `kind`, a subclass of `expected`, if `forward` or a method or function that it uses
    has been overridden or patched. Returns the names of the methods that it visited."""
    methods = {"forward", "__call__"}
    pending = list(methods)
    while pending:
        name = pending.pop()
        if getattr(kind, name) is not getattr(expected, name, None):
            refuse(f"{kind.__name__}.{name} is overridden or patched")
        # The method of any base class may be reached through super().
        for base in expected.__mro__:
            if (method := vars(base).get(name)) is None:
                continue
            label = f"{base.__qualname__}.{name}"
            # The methods that all models share, such as `to`, may have another's name.
            computes = base.__module__.startswith("transformers.models.") or (
                name == "forward" and base is not torch.nn.Module
            )
            if not is_the_librarys(method) or (
                computes and not is_defined_as(method, f"{base.__module__}.", label)
            ):
                refuse(f"{label} is overridden or patched")
            if not (computes and inspect.isfunction(inner := innermost(method))):
                continue
            check_calls(inner, seen)
            for used in set(inner.__code__.co_names) - methods:
                if inspect.isfunction(getattr(kind, used, None)):
                    methods.add(used)
                    pending.append(used)
    return methods


def check_config(name: str, found: object, wanted: object) -> None:
    """Refuses a module's config that differs from the model's, which is the one that Fata reads."""
    ours, theirs = vars(wanted), getattr(found, "__dict__", {})
    keys = (ours.keys() | theirs.keys()) - HARMLESS_CONFIG_KEYS
    if changed := sorted(key for key in keys if ours.get(key) != theirs.get(key)):
        refuse(f"{name} differs from the model's config in {', '.join(changed)}")


def is_own_method(module: torch.nn.Module, name: str) -> bool:
    """Whether an instance attribute that shadows a method is harmless: it is the class's own
    method, perhaps compiled, or a kernel that transformers has put in its place."""
    function = vars(module)[name]
    if getattr(function, "__self__", module) is not module:
        return False
    if hasattr(module, "_kernel_repo") and inspect.ismethod(function):
        return function.__qualname__.endswith(f".{name}")
    return is_the_librarys(function) and getattr(type(module), name) in layers_of(function)


def same_buffer(found: object, expected: torch.Tensor) -> bool:
    """Allows for 16-bit rounding, since casting a model rounds its buffers too."""
    if not isinstance(found, torch.Tensor) or found.is_meta or found.shape != expected.shape:
        return False
    values = found.detach().to("cpu", torch.float32)
    if torch.allclose(values, expected.float(), rtol=1e-5, atol=0):
        return True
    rounded = any(torch.equal(values.to(t).float(), values) for t in (torch.half, torch.bfloat16))
    return rounded and torch.allclose(values, expected.float(), rtol=2**-7, atol=2**-24)


@dataclass
class Expected:
    """A module as the config makes it."""

    kind: type
    model_type: str | None  # Of its config, if it has one.
    attributes: dict[str, object]
    buffers: dict[str, torch.Tensor]
    children: dict[str, "Expected"]


def expectation(module: torch.nn.Module) -> Expected:
    # The attributes of a PreTrainedModel itself concern only its checkpoint and its training.
    own = {} if isinstance(module, PreTrainedModel) else vars(module)
    buffers = dict(module.named_buffers(recurse=False))
    for name in stored_buffers(module):
        del buffers[name]
    # longrope changes inv_freq with the length of the last input. The original, which it keeps in
    # another buffer, is still compared.
    if own.get("rope_type") == "longrope":
        del buffers["inv_freq"]
    return Expected(
        type(module),
        getattr(vars(module).get("config"), "model_type", None),
        {
            name: value
            for name, value in own.items()
            if isinstance(value, bool | int | float | str | None)
            and name not in HARMLESS_ATTRIBUTES
            and not name.startswith("_")
        },
        buffers,
        {name: expectation(child) for name, child in children_of(module).items()},
    )


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike named_children, this gives a module once for each of its names."""
    return {
        name: child
        for name, child in module._modules.items()
        if child is not None and name not in TOWERS
    }


@dataclass
class Visit:
    """The state of one comparison, which checks each class and function once."""

    configs: dict[str | None, object]  # The model's config and its text config, by model_type.
    methods: dict[type, set[str]] = field(default_factory=dict)
    functions: set[Any] = field(default_factory=set)


def without_adapter(path: str, module: torch.nn.Module) -> torch.nn.Module:
    """Checks what peft has put around a layer, and returns the layer."""
    layer, terms = unwrap(path, module)
    if layer is not module:
        for each in module, *(half for term in terms for half in (term.a, term.b)):
            check_hooks(path, each)
            if "forward" in vars(each) or not owner_of(type(each).forward).startswith(PEFT_OWNERS):
                refuse(f"the forward of {path}'s adapter has been replaced")
    return layer


def compare(path: str, module: torch.nn.Module, expected: Expected, visit: Visit) -> None:
    """Refuses the first difference."""
    module = without_adapter(path, module)
    kind, own, prefix = type(module), vars(module), path and f"{path}."
    if not issubclass(kind, expected.kind):
        refuse(f"{path} is a {kind.__module__}.{kind.__name__}, not a {expected.kind.__name__}")
    check_hooks(path, module)
    if kind not in visit.methods:
        visit.methods[kind] = check_class(kind, expected.kind, visit.functions)
    config = visit.configs.get(expected.model_type)
    if config is not None and own.get("config") is not config:
        check_config(f"{prefix}config", own.get("config"), config)
    for name in visit.methods[kind]:
        if name in own and not is_own_method(module, name):
            refuse(f"{prefix or kind.__name__ + '.'}{name} has been replaced")
    for name, value in expected.attributes.items():
        found = own.get(name)
        if isinstance(found, torch.Tensor) or found != value:
            refuse(f"{prefix}{name} is {found!r} where the config gives {value!r}")
    for name, buffer in expected.buffers.items():
        if not same_buffer(getattr(module, name, None), buffer):
            refuse(f"{prefix}{name} has other values than the config gives")
    children = children_of(module)
    for name in sorted(children.keys() ^ expected.children.keys()):
        refuse(f"{prefix}{name} has been {'added' if name in children else 'removed'}")
    for name, child in children.items():
        compare(prefix + name, child, expected.children[name], visit)


class CodeCheck:
    """Checks a model before each call. It caches the expected modules of the last config."""

    def __init__(self) -> None:
        self._config: dict[str, Any] = {}
        self._expected: Expected | None = None

    def check(self, model: Any, config: dict[str, Any]) -> None:
        if not library_class(model).__module__.startswith("transformers.models."):
            refuse(f"{type(model).__name__} is not one of transformers' own classes")
        hooks = torch.nn.modules.module
        check_hook_tables(
            "PyTorch has a global", hooks._global_forward_pre_hooks, hooks._global_forward_hooks
        )
        text_config = model.config.get_text_config()
        visit = Visit({each.model_type: each for each in (model.config, text_config)})
        attention = text_config._attn_implementation
        if function := ALL_ATTENTION_FUNCTIONS.get(attention):
            if not is_the_librarys(function):
                refuse(f"the attention implementation {attention!r} is not transformers' own")
            check_calls(function, visit.functions)
        expected = self._expected if config == self._config else None
        expected = expected or expectation(build_empty(library_class(model), model.config))
        self._config, self._expected = config, expected
        compare("", model, expected, visit)
