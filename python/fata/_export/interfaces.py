"""What a traced model gets through transformers' interfaces for caches, attention and experts."""

import sys
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import eager_mask

from fata._export.recorder import Traced
from fata._library import UnsupportedError

Tensor = torch.Tensor
NAME = "fata_export"


def past() -> None:
    """The target of a node that takes a token's keys or values, [1, heads, 1, size], and gives
    those of all its request's positions."""


def needs_state(operator: str) -> UnsupportedError:
    return UnsupportedError(f"{operator}: it needs recurrent state, which a manifest cannot have")


class StepCache(DynamicCache):  # type: ignore[misc]
    """A cache at a traced position. If `waits`, it leaves the past to the attention function. What
    a model does to its keys between the two, as expanding a latent, then costs one token's work."""

    def __init__(
        self, config: Any, position: Tensor, positions: int, waits: bool, tokens: int = 1
    ) -> None:
        super().__init__(config=config)
        self.position, self.positions, self.waits, self.tokens = position, positions, waits, tokens
        # Whether the last update has not reached that function, and whether an earlier never did.
        self.is_pending = self.is_bypassed = False

    def with_past(self, fresh: Any) -> Tensor:
        if (
            not isinstance(fresh, Traced)
            or fresh.dim() != 4
            or fresh.shape[::2] != (1, self.tokens)
        ):
            raise UnsupportedError(
                f"attention: it caches {list(fresh.shape)}, expected [1, heads, tokens, size]"
            )
        dims = 1, fresh.shape[1], self.positions, fresh.shape[3]
        return fresh.recorder.capture(past, (fresh,), dims)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.waits:
            return self.with_past(keys), self.with_past(values)
        self.is_bypassed |= self.is_pending
        self.is_pending = True
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        return self.position.clone()

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.positions, 0

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return False

    def update_conv_state(self, *_: Any, **__: Any) -> NoReturn:
        raise needs_state("update_conv_state")

    def update_recurrent_state(self, *_: Any, **__: Any) -> NoReturn:
        raise needs_state("update_recurrent_state")

    def update_indexer(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("update_indexer: Fata has no attention over chosen positions")


def attend(module: Any, query: Any, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs the model's own eager attention, so that its sinks, caps and biases are traced too."""
    eager = sys._getframe(1).f_globals["eager_attention_forward"]
    if isinstance(query, Traced):
        cache = query.recorder.cache
        cache.is_pending = False
        key, value = cache.with_past(key), cache.with_past(value)
    return eager(module, query, key, value, *args, **kwargs)


def run_experts(experts: Any, x: Tensor, indices: Tensor, shares: Tensor) -> Tensor:
    """Multiplies x [tokens, hidden] by the chosen experts' matrices, with no loop over experts."""
    tokens, chosen = indices.shape

    def project(x: Tensor, name: str) -> Tensor:
        matrices = getattr(experts, name).index_select(0, indices.flatten())
        y = torch.bmm(x.unsqueeze(1), matrices if experts.is_transposed else matrices.mT).squeeze(1)
        if experts.has_bias:
            y = y + getattr(experts, f"{name}_bias").index_select(0, indices.flatten())
        return y

    x = x.unsqueeze(1).expand(-1, chosen, -1).flatten(0, 1)
    if experts.has_gate:
        x = experts._apply_gate(project(x, "gate_up_proj"))
    else:
        x = experts.act_fn(project(x, "up_proj"))
    return (project(x, "down_proj").view(tokens, chosen, -1) * shares.unsqueeze(-1)).sum(1)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, eager_mask)
ExpertsInterface.register(NAME, run_experts)
