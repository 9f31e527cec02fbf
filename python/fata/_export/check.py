"""Compares a manifest with the model that it was made of, through prefill and decoding.

Both run in float32 on the CPU, so they agree closely or not at all. A large model is cut to its
distinct layers, and gets random weights that share their memory."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fata import _abi
from fata._export.borrowing import StandIns, borrowed, named_weights, widened
from fata._export.interfaces import needs_state
from fata._export.lengths import Lengths, Sketch
from fata._export.manifest import TYPE_NAMES, Manifest, make_manifest
from fata._export.random_weights import draw
from fata._export.trace import Step, has_own_attention, refusal
from fata._library import FataError, call, library

Tensor = torch.Tensor

# A model with more weights than this is large.
MOST_WEIGHTS = 2**29
# On the CPU, a prompt of over 32 tokens takes a prefill step.
PROMPT_TOKENS, REPLY_TOKENS = 40, 4
# The share of the logits' spread by which they may differ.
TOLERANCE = 2e-3


def describe(tensors: dict[str, Tensor]) -> "ctypes.Array[_abi.Weight]":
    weights = [
        _abi.Weight(
            name=name.encode(),
            type=TYPE_NAMES[tensor.dtype].encode(),
            rank=tensor.ndim,
            dims=(ctypes.c_int64 * tensor.ndim)(*tensor.shape),
            address=tensor.data_ptr(),
        )
        for name, tensor in tensors.items()
    ]
    return (_abi.Weight * len(weights))(*weights)


def is_large(model: Any) -> bool:
    return bool(sum(each.numel() for each in model.parameters()) > MOST_WEIGHTS)


def repeated_layers(model: Any, manifest: Manifest, prompt: Sketch) -> Iterator[tuple[Any, bool]]:
    """Each layer, and whether an earlier one has its operators, shapes and neighbours, and treats
    a prompt as it does."""
    lists = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)]
    if not lists:
        return
    path, layers = max(lists, key=lambda pair: sum(x.numel() for x in pair[1].parameters()))

    def layer_at(module: str) -> int | None:
        inside = module.startswith(f"{path}.")
        return int(module[len(path) + 1 :].partition(".")[0]) if inside else None

    def layer_of(node: Any) -> int | None:
        return layer_at(node.meta["module"])

    forms: list[list[object]] = [[] for _ in layers]
    for node in manifest.step.graph.nodes:
        if (own := layer_of(node)) is not None:
            far = [x for x in node.all_input_nodes if layer_of(x) not in (own, own - 1) and own]
            is_shared = any((layer_of(user) or 0) > own + 1 for user in node.users)
            forms[own].append((node.target, node.meta.get("layout"), far, is_shared))
    for each in prompt:
        if (own := layer_at(each.module)) is not None:
            forms[own].append(each.name)
    for index, layer in enumerate(layers):
        yield layer, forms[index] in forms[:index]


@contextlib.contextmanager
def cut(model: Any, manifest: Manifest, prompt: Sketch) -> Iterator[None]:
    """Makes each repeated layer pass on its input."""
    others: list[Any] = [None]  # What else the last layer returned, if that was a tuple.

    def run(forward: Any, is_final: bool, *args: Any, **kwargs: Any) -> Any:
        if forward:
            result = forward(*args, **kwargs)
        else:
            result = args[0] if args else kwargs["hidden_states"]
            result = result if others[0] is None else (result, *others[0])
        others[0] = None if is_final or isinstance(result, Tensor) else result[1:]
        return result

    layers = list(repeated_layers(model, manifest, prompt))
    with borrowed(model, None, "eager"):
        for layer, repeats in layers:
            forward = None if repeats else layer.forward
            layer.forward = functools.partial(run, forward, layer is layers[-1][0])
        yield


class Run:
    """What Fata computes: the logits of the first tokens, and the scores of a reply."""

    def __init__(self, name: bytes, options: _abi.ModelOptions, special: set[Any]) -> None:
        self.scores: list[tuple[int, list[int], list[float]]] = []
        options.device, options.weight_format, options.max_batch = b"cpu", b"stored", 1
        options.kv_tokens, options.threads = 128, torch.get_num_threads()
        model = ctypes.c_void_p()
        call("fata_model_open", name, ctypes.byref(options), ctypes.byref(model))
        try:
            self._run(model, special)
        finally:
            library().fata_model_close(model)

    def _note(self, _user: int, pointer: Any) -> None:
        row = pointer.contents
        top = row.top_tokens[: row.top_count], row.top_logprobs[: row.top_count]
        self.scores.append((len(self.tokens) - 1, *top))
        self.tokens.append(row.token)

    def _run(self, model: ctypes.c_void_p, special: set[Any]) -> None:
        info = library().fata_info(model).contents
        count = max(1, min(PROMPT_TOKENS, info.context - REPLY_TOKENS))
        drawn = torch.randint(info.vocabulary, (4 * count,), generator=torch.Generator())
        self.tokens = [each for each in drawn.tolist() if each not in special][:count]
        prompt = _abi.int32_array(self.tokens)
        self.logits = torch.empty(min(REPLY_TOKENS, count), info.vocabulary)
        address = ctypes.cast(self.logits.data_ptr(), ctypes.POINTER(ctypes.c_float))
        call("fata_logits", model, prompt, len(self.logits), address)
        banned = [_abi.Bias(each, -math.inf) for each in special if each in range(info.vocabulary)]
        sampling = _abi.Sampling(biases=(_abi.Bias * len(banned))(*banned), bias_count=len(banned))
        request = _abi.Request(
            prompt=prompt,
            prompt_count=len(prompt),
            max_tokens=REPLY_TOKENS,
            ignore_eos=True,
            sampling=ctypes.pointer(sampling),
            on_logprobs=_abi.LogprobsFn(self._note),
            top_logprobs=_abi.MAX_TOP_LOGPROBS,
        )
        call("fata_generate", model, ctypes.pointer(ctypes.pointer(request)), 1)


def own_logits(model: Any, tokens: list[int], stand_ins: StandIns) -> Tensor:
    attention = None if has_own_attention(model) else "eager"
    try:
        with borrowed(model, attention, "eager"), torch.no_grad(), stand_ins:
            # The first call shows in the second if the model keeps state between calls.
            for ids in torch.tensor([tokens[-1:]]), torch.tensor([tokens]):
                output = model(ids, attention_mask=torch.ones_like(ids), use_cache=False)
            logits: Tensor = output[0] if isinstance(output, tuple) else output.logits
            return logits[0].float()
    except Exception as error:
        raise refusal("", f"its code raised {error!r} on {len(tokens)} tokens") from error


def compare(run: Run, expected: Tensor, step: Step) -> None:
    def error(found: Tensor, wanted: Tensor) -> float:
        return float(
            torch.where(found == wanted, 0, found - wanted).abs().nan_to_num(math.inf).max()
        )

    finite, logprobs = expected[expected.abs() < 1e30], expected.log_softmax(-1)
    allowed = TOLERANCE * float(finite.std()) + 1e-5 * (1 + float(finite.abs().max()))
    errors = [(at, error(row, expected[at])) for at, row in enumerate(run.logits)]
    errors += [(at, error(torch.tensor(top), logprobs[at, ids])) for at, ids, top in run.scores]
    for at, found in errors:
        if not found <= allowed:
            for module, attribute in step.kept[:1]:
                raise refusal(module, needs_state(attribute))
            raise refusal(
                "",
                f"at position {at} its logits differ from the manifest's by {found:.3g}, where "
                f"{allowed:.3g} is allowed. Its code may mix tokens outside attention, see later "
                "ones, keep state, or treat a prompt unlike a single token",
            )


def check_whole(model: Any, manifest: Manifest, is_random: bool, folder: Path | None) -> None:
    weights = named_weights(model)
    generator = torch.Generator().manual_seed(0)

    @functools.cache
    def values(name: str) -> Tensor:
        own = weights[name]
        if is_random:
            return draw(name, own.shape, generator)
        # The model's code may write to a buffer.
        return widened(own if isinstance(own, torch.nn.Parameter) else own.clone()).contiguous()

    options = _abi.ModelOptions(manifest=manifest.text(torch.float32).encode())
    if folder is None:
        tensors = describe({name: values(name) for name in manifest.weights})
        options.config_json, options.weights, options.weight_count = b"{}", tensors, len(tensors)
    padding = {getattr(model.config.get_text_config(), "pad_token_id", None)} - {None}
    try:
        run = Run(bytes(folder) if folder else type(model).__name__.encode(), options, padding)
    except FataError as error:
        raise type(error)(f"cannot export the model: {error}") from None
    stand_ins = StandIns(model, lambda names, _: values(names[0]))
    compare(run, own_logits(model, run.tokens, stand_ins), manifest.step)


def check(model: Any, manifest: Manifest, lengths: Lengths, folder: Path | None = None) -> None:
    """Raises if they differ. The manifest reads the folder's checkpoint, which must hold the
    model's weights. With no folder, it names the weights as the model does."""
    if is_large(model):
        with cut(model, manifest, lengths.prompt):
            check_whole(model, make_manifest(model), True, None)
    elif any(each.is_meta for each in model.parameters()):
        check_whole(model, make_manifest(model), True, None)
    else:
        check_whole(model, manifest, False, folder)
    lengths.check(PROMPT_TOKENS)
