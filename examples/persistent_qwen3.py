"""Qwen3, built layer by layer on the weights of a transformers model.

python examples/persistent_qwen3.py Qwen/Qwen3-0.6B --prompt "Why is the sky blue?"

transformers reads the prompt, and one persistent kernel writes the reply.
"""

import argparse
from typing import Any

import fata
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def new_caches(model: Any, requests: int, positions: int) -> torch.Tensor:
    """Each layer's keys and values."""
    c = model.config
    shape = (c.num_hidden_layers, 2, requests, positions, c.num_key_value_heads, c.head_dim)
    return torch.zeros(shape, dtype=torch.bfloat16, device=model.device)


@torch.no_grad()
def prefill(model: Any, tokens: torch.Tensor, caches: torch.Tensor) -> None:
    """Fills the caches for these tokens: [requests, count]."""
    if count := tokens.shape[1]:
        past = model.model(tokens, use_cache=True).past_key_values
        for cache, layer in zip(caches, past.layers, strict=True):
            cache[:, :, :count] = torch.stack([layer.keys, layer.values]).transpose(2, 3)


def add_decoder(
    kernel: fata.PersistentKernel, model: Any, caches: torch.Tensor, logits: Any
) -> None:
    """Adds the layers from the embedding to `logits`, a tensor of the kernel."""
    c = model.config
    if c.model_type != "qwen3" or c.rms_norm_eps != 1e-6 or c.attention_bias or c.sliding_window:
        raise ValueError("expected a Qwen3 with epsilon 1e-6, and no biases or sliding window")
    requests, positions = caches.shape[2:4]

    def weight(module: str) -> Any:
        return kernel.attach_input(
            model.get_submodule(module).weight, module.removeprefix("model.")
        )

    def activation(name: str, width: int) -> Any:
        return kernel.new_tensor((requests, width), name=name)

    # The tables take their type from the first argument.
    like = torch.empty(0, dtype=torch.float32, device=model.device)
    tables = model.model.rotary_emb(like, torch.arange(positions, device=model.device)[None])
    cos, sin = kernel.attach_input(tables[0][0], "cos"), kernel.attach_input(tables[1][0], "sin")
    x = activation("x", c.hidden_size)
    qkv = activation("qkv", (c.num_attention_heads + 2 * c.num_key_value_heads) * c.head_dim)
    mixed = activation("mixed", c.num_attention_heads * c.head_dim)
    gate_up = activation("gate_up", 2 * c.intermediate_size)

    kernel.embed_layer(None, weight("model.embed_tokens"), x)
    for index, (keys, values) in enumerate(caches):
        layer = f"model.layers.{index}"
        parts = [weight(f"{layer}.self_attn.{part}_proj") for part in "qkv"]
        fused = kernel.fuse_tensors(parts, fused_dim=0, num_groups=c.num_key_value_heads)
        kernel.rmsnorm_linear_layer(x, weight(f"{layer}.input_layernorm"), fused, qkv)
        kernel.attention_layer(
            qkv,
            k_cache=kernel.attach_input(keys, f"layers.{index}.keys"),
            v_cache=kernel.attach_input(values, f"layers.{index}.values"),
            q_norm=weight(f"{layer}.self_attn.q_norm"),
            k_norm=weight(f"{layer}.self_attn.k_norm"),
            cos_pos_embed=cos,
            sin_pos_embed=sin,
            output=mixed,
        )
        kernel.linear_with_residual_layer(mixed, weight(f"{layer}.self_attn.o_proj"), x, x)

        parts = [weight(f"{layer}.mlp.{part}_proj") for part in ("gate", "up")]
        fused = kernel.fuse_tensors(parts, fused_dim=0, num_groups=1)
        kernel.rmsnorm_linear_layer(x, weight(f"{layer}.post_attention_layernorm"), fused, gate_up)
        kernel.silu_mul_linear_with_residual_layer(gate_up, weight(f"{layer}.mlp.down_proj"), x, x)
    kernel.rmsnorm_linear_layer(x, weight("model.norm"), weight("lm_head"), logits)


def build(
    model: Any, step: torch.Tensor, tokens: torch.Tensor, caches: torch.Tensor, **options: Any
) -> fata.PersistentKernel:
    """A kernel that decodes greedily."""
    kernel = fata.PersistentKernel(meta_tensors=[step, tokens], **options)
    logits = kernel.new_tensor((len(tokens), model.config.vocab_size), name="logits")
    add_decoder(kernel, model, caches, logits)
    kernel.argmax_layer(logits, kernel.new_tensor((len(tokens), 1), dtype=fata.int64))
    return kernel


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with a Qwen3 model.")
    parser.add_argument("model", help="a folder or a Hugging Face id")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    model.to(arguments.device)
    text = arguments.prompt
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prompt = torch.tensor([tokenizer.encode(text)], device=model.device)
    count = prompt.shape[1]

    # The prompt's last token is the kernel's first iteration.
    tokens = torch.nn.functional.pad(prompt, (0, arguments.max_tokens))
    step = torch.tensor([count - 1], dtype=torch.int32, device=model.device)
    caches = new_caches(model, *tokens.shape)
    prefill(model, prompt[:, :-1], caches)

    kernel = build(model, step, tokens, caches, eos_token_id=model.generation_config.eos_token_id)
    kernel.compile()
    kernel()
    kernel.finalize()
    print(tokenizer.decode(tokens[0, count : int(step) + 1], skip_special_tokens=True))


if __name__ == "__main__":
    main()
