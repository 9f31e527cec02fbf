"""Checks what a PersistentKernel is made with."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fata._graph.call.caller import is_of
from fata._library import InvalidError, UnsupportedError

MOST_END_IDS = 14
MOST_REQUESTS = 16

MetaTensors = Sequence[Any] | Mapping[str, Any]


def describe(tensor: Any) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def checked_meta_tensors(meta_tensors: MetaTensors) -> tuple[Any, Any, Any]:
    """Returns step, tokens and prompt_lengths. The last is None unless they are given by name."""
    is_named = isinstance(meta_tensors, Mapping)
    given: Any = meta_tensors
    if is_named:
        given = [given.get(name) for name in ("step", "tokens", "prompt_lengths")]
    if not (
        isinstance(given, (list, tuple))
        and len(given) == 2 + is_named
        and all(is_of(tensor, "torch", "Tensor") for tensor in given)
    ):
        raise TypeError(
            "meta_tensors must be a list of two PyTorch tensors: [step, tokens]; or a dict with "
            "step, tokens and prompt_lengths"
        )
    step, tokens, lengths = given[0], given[1], given[2] if is_named else None
    if str(tokens.dtype) != "torch.int64" or tokens.ndim != 2 or not tokens.numel():
        raise InvalidError(f"tokens is {describe(tokens)}, expected int64[requests, length]")
    if len(tokens) > MOST_REQUESTS:
        raise UnsupportedError(
            f"tokens has {len(tokens)} requests, but a kernel takes at most {MOST_REQUESTS}"
        )
    if tokens.device.type not in ("cpu", "cuda"):
        raise InvalidError(f"tokens is on {tokens.device}, expected cpu or cuda")
    counts = f"int32[{len(tokens) if is_named else 1}]"
    for name, tensor in (("step", step), ("prompt_lengths", lengths)):
        if tensor is not None and describe(tensor) != counts:
            raise InvalidError(f"{name} is {describe(tensor)}, expected {counts}")
    return step, tokens, lengths


def checked_rows(requests: int, mode: str | None, is_named: bool, most_tokens: int | None) -> int:
    """The first extent of activations."""
    if mode not in (None, "offline"):
        raise UnsupportedError(f"mode is {mode!r}, expected 'offline'")
    if mode and not is_named:
        raise InvalidError("in the offline mode, meta_tensors must be a dict with prompt_lengths")
    if most_tokens is not None and most_tokens < requests:
        raise UnsupportedError(
            f"max_num_batched_tokens is {most_tokens}, expected at least the {requests} requests"
        )
    return most_tokens or requests


def checked_end_ids(eos_token_id: int | Iterable[int] | None) -> list[int]:
    if eos_token_id is None:
        return []
    given = eos_token_id if isinstance(eos_token_id, Iterable) else [eos_token_id]
    ids = [token for token in map(operator.index, given) if 0 <= token < 2**31]
    if len(ids) > MOST_END_IDS:
        raise UnsupportedError(f"eos_token_id has {len(ids)} ids, expected at most {MOST_END_IDS}")
    return ids
