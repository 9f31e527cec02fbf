"""A decode step in plain PyTorch, over the weights of a Llama, Qwen3 or Qwen3-MoE of transformers.

The products are cuBLAS's, attention is SDPA, and torch.compile fuses the rest. The position is
fixed, which spares attention a mask.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FAMILIES = ("llama", "qwen3", "qwen3_moe")


class Layer(NamedTuple):
    attention_gain: Tensor
    qkv: Tensor
    head_gains: tuple[Tensor, Tensor] | None
    keys: Tensor
    values: Tensor
    out: Tensor
    mlp_gain: Tensor
    router: Tensor | None
    gate_up: Tensor
    down: Tensor


class Settings(NamedTuple):
    epsilon: float
    chosen_experts: int
    normalizes_choice: bool
    position: Tensor
    cos: Tensor
    signed_sin: Tensor


def join(*linears: Any) -> Tensor:
    """One matrix for one product. The modules get views of it, so that no weight is held twice."""
    joined = torch.cat([linear.weight for linear in linears])
    parts = joined.split_with_sizes([linear.out_features for linear in linears])
    for linear, part in zip(linears, parts, strict=True):
        linear.weight.data = part
    return joined


def read_layer(module: Any, cache_shape: tuple[int, ...]) -> Layer:
    attention, mlp = module.self_attn, module.mlp
    qkv = join(attention.q_proj, attention.k_proj, attention.v_proj)
    routed, normed = hasattr(mlp, "experts"), hasattr(attention, "q_norm")
    return Layer(
        attention_gain=module.input_layernorm.weight,
        qkv=qkv,
        head_gains=(attention.q_norm.weight, attention.k_norm.weight) if normed else None,
        keys=qkv.new_empty(cache_shape).normal_(),
        values=qkv.new_empty(cache_shape).normal_(),
        out=attention.o_proj.weight,
        mlp_gain=module.post_attention_layernorm.weight,
        router=mlp.gate.weight if routed else None,
        gate_up=mlp.experts.gate_up_proj if routed else join(mlp.gate_proj, mlp.up_proj),
        down=mlp.experts.down_proj if routed else mlp.down_proj.weight,
    )


def norm(x: Tensor, gain: Tensor, settings: Settings) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, settings.epsilon)


def rotate(x: Tensor, settings: Settings) -> Tensor:
    swapped = torch.unflatten(x, -1, (2, -1)).flip(-2).flatten(-2)
    return x * settings.cos + swapped * settings.signed_sin


def attend(x: Tensor, layer: Layer, settings: Settings) -> Tensor:
    _, key_heads, _, width = layer.keys.shape
    heads = F.linear(x, layer.qkv).view(1, -1, 1, width)
    q, k, v = heads.tensor_split([-2 * key_heads, -key_heads], 1)
    if layer.head_gains is not None:
        q, k = norm(q, layer.head_gains[0], settings), norm(k, layer.head_gains[1], settings)
    layer.keys[:, :, settings.position] = rotate(k, settings)
    layer.values[:, :, settings.position] = v
    q = rotate(q, settings)
    mixed = F.scaled_dot_product_attention(q, layer.keys, layer.values, enable_gqa=True)
    return F.linear(mixed.reshape(1, -1), layer.out)


def gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def expert_products(x: Tensor, stack: Tensor, chosen: Tensor) -> Tensor:
    """Inductor fuses the gather into this sum. For bmm it would first copy the matrices."""
    return (stack[chosen].float() * x[:, None].float()).sum(-1)


def feed_forward(x: Tensor, layer: Layer, settings: Settings) -> Tensor:
    if layer.router is None:
        return F.linear(gated(F.linear(x, layer.gate_up)), layer.down)
    logits = F.linear(x, layer.router)[0]
    best, chosen = logits.topk(settings.chosen_experts, sorted=False)
    if settings.normalizes_choice:
        shares = best.float().softmax(-1)
    else:
        shares = logits.float().softmax(-1)[chosen]
    hidden = gated(expert_products(x, layer.gate_up, chosen)).to(x.dtype)
    # This makes Inductor store it. It would otherwise work the gate out again for every weight.
    hidden = hidden.as_strided(hidden.shape, hidden.stride())
    outputs = expert_products(hidden, layer.down, chosen)
    return (shares[:, None] * outputs).sum(0, keepdim=True).to(x.dtype)


def run_layer(
    x: Tensor, pending: Tensor, layer: Layer, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The last sum is left pending, so that it fuses with the next layer's norm."""
    x = x + pending
    x = x + attend(norm(x, layer.attention_gain, settings), layer, settings)
    return x, feed_forward(norm(x, layer.mlp_gain, settings), layer, settings)


class Step:
    """Decodes `token` at the last of `context` positions, and puts the next token in its place."""

    def __init__(self, model: Any, context: int) -> None:
        config, self.model = model.config, model
        if config.model_type not in FAMILIES:
            raise ValueError(f"the family is {config.model_type}, expected one of {FAMILIES}")
        width = model.model.layers[0].self_attn.head_dim
        cache_shape = (1, config.num_key_value_heads, context, width)
        self.layers = [read_layer(module, cache_shape) for module in model.model.layers]
        self.token = torch.zeros(1, dtype=torch.long, device=model.device)
        position = torch.tensor([context - 1], device=model.device)
        cos, sin = model.model.rotary_emb(model.lm_head.weight, position[None])
        sin[..., : width // 2] *= -1
        self.settings = Settings(
            epsilon=config.rms_norm_eps,
            chosen_experts=getattr(config, "num_experts_per_tok", 0),
            normalizes_choice=getattr(config, "norm_topk_prob", False),
            position=position,
            cos=cos.flatten(),
            signed_sin=sin.flatten(),
        )
        self.run_layer = torch.compile(run_layer, dynamic=False, fullgraph=True)

    def __call__(self) -> Tensor:
        """Returns the logits."""
        x = self.model.model.embed_tokens(self.token)
        pending = torch.zeros_like(x)
        for layer in self.layers:
            x, pending = self.run_layer(x, pending, layer, self.settings)
        x = norm(x + pending, self.model.model.norm.weight, self.settings)
        logits = F.linear(x, self.model.lm_head.weight)
        torch.argmax(logits, -1, out=self.token)
        return logits
