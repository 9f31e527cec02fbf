"""Qwen3, built layer by layer on the weights of a transformers model.

python examples/persistent_qwen3.py Qwen/Qwen3-0.6B --prompt "Why is the sky blue?"

transformers reads the prompt, and one persistent kernel writes the reply. Under mpirun, each
process is a rank, with a share of the heads and of the MLP.
"""

import argparse
import os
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
    ranks = kernel.world_size
    if c.num_key_value_heads % ranks or c.intermediate_size % ranks:
        raise ValueError(f"{ranks} ranks do not divide the KV heads and the MLP")

    def attach(tensor: torch.Tensor, name: str, cut: int | None) -> Any:
        share = tensor if cut is None else tensor.chunk(ranks, cut)[kernel.mpi_rank].contiguous()
        return kernel.attach_input(share, name)

    def weight(module: str, cut: int | None = None) -> Any:
        return attach(model.get_submodule(module).weight, module.removeprefix("model."), cut)

    def allreduce(x: Any) -> None:
        if ranks > 1:
            kernel.allreduce_layer(x, kernel.new_tensor((ranks, *x.dims)), x)

    def activation(name: str, width: int) -> Any:
        return kernel.new_tensor((requests, width), name=name)

    # The tables take their type from the first argument.
    like = torch.empty(0, dtype=torch.float32, device=model.device)
    tables = model.model.rotary_emb(like, torch.arange(positions, device=model.device)[None])
    cos, sin = kernel.attach_input(tables[0][0], "cos"), kernel.attach_input(tables[1][0], "sin")
    x = activation("x", c.hidden_size)
    qkv = activation(
        "qkv", (c.num_attention_heads + 2 * c.num_key_value_heads) * c.head_dim // ranks
    )
    mixed = activation("mixed", c.num_attention_heads * c.head_dim // ranks)
    gate_up = activation("gate_up", 2 * c.intermediate_size // ranks)

    kernel.embed_layer(None, weight("model.embed_tokens"), x)
    for index, (keys, values) in enumerate(caches):
        layer = f"model.layers.{index}"
        parts = [weight(f"{layer}.self_attn.{part}_proj", 0) for part in "qkv"]
        fused = kernel.fuse_tensors(parts, fused_dim=0, num_groups=c.num_key_value_heads // ranks)
        kernel.rmsnorm_linear_layer(x, weight(f"{layer}.input_layernorm"), fused, qkv)
        kernel.attention_layer(
            qkv,
            k_cache=attach(keys, f"layers.{index}.keys", 2),
            v_cache=attach(values, f"layers.{index}.values", 2),
            q_norm=weight(f"{layer}.self_attn.q_norm"),
            k_norm=weight(f"{layer}.self_attn.k_norm"),
            cos_pos_embed=cos,
            sin_pos_embed=sin,
            output=mixed,
        )
        kernel.linear_with_residual_layer(mixed, weight(f"{layer}.self_attn.o_proj", 1), x, x)
        allreduce(x)

        parts = [weight(f"{layer}.mlp.{part}_proj", 0) for part in ("gate", "up")]
        fused = kernel.fuse_tensors(parts, fused_dim=0, num_groups=1)
        kernel.rmsnorm_linear_layer(x, weight(f"{layer}.post_attention_layernorm"), fused, gate_up)
        kernel.silu_mul_linear_with_residual_layer(
            gate_up, weight(f"{layer}.mlp.down_proj", 1), x, x
        )
        allreduce(x)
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
    ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
    gpus = torch.cuda.device_count()
    parser.add_argument("--device", default=f"cuda:{rank % gpus}" if gpus else "cpu")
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

    end_ids = model.generation_config.eos_token_id
    kernel = build(
        model, step, tokens, caches, world_size=ranks, mpi_rank=rank, eos_token_id=end_ids
    )
    kernel.compile()
    kernel()
    kernel.finalize()
    if rank == 0:
        print(tokenizer.decode(tokens[0, count : int(step) + 1], skip_special_tokens=True))


if __name__ == "__main__":
    main()
