"""Random mixtures of experts, whose routing no rounding can change.

A near tie would flip an expert in one precision and not in another, and that error would drown all
others. So the first columns of the residual, one for each expert, belong to the routing: a token's
embedding is high in those that it chooses, and the layers add next to nothing to them.
"""

import re

import torch
from model_cases import Case, decoder, write_checkpoint
from quantized_cases import read_folder, write_folder

VOCABULARY = 301
ROUTER = r"\.gate\.weight"
TINY = (48, 2, 1, 50)


def sized(family, sizes, chosen, **more):
    """transformers' faster experts need aligned sizes."""
    more = {"max_position_embeddings": 600, "experts_implementation": "eager"} | more
    return decoder(family, *sizes, VOCABULARY, num_experts_per_tok=chosen, **more)


def qwen(hidden, heads, kv_heads, dense, count, chosen, intermediate, **more):
    more |= {"num_experts": count, "moe_intermediate_size": intermediate}
    return sized("qwen3_moe", (hidden, heads, kv_heads, dense), chosen, **more)


def mixtral(hidden, heads, kv_heads, intermediate, count, chosen, **more):
    more |= {"num_local_experts": count}
    return sized("mixtral", (hidden, heads, kv_heads, intermediate), chosen, **more)


def renamed(config, old, new):
    return {new if key == old else key: value for key, value in config.items()}


CASES = {
    "qwen": Case(qwen(136, 4, 2, 50, 12, 3, 72, head_dim=16)),
    "mixtral": Case(mixtral(120, 6, 2, 1100, 5, 2)),
    "deep": Case(qwen(1060, 2, 1, 50, 6, 4, 75, head_dim=20, norm_topk_prob=True)),
    "many": Case(qwen(160, 2, 1, 50, 128, 8, 16, head_dim=16, norm_topk_prob=True)),
    "top-1-f16": Case(qwen(60, 3, 1, 50, 7, 1, 33), torch.float16),
}
# These differ from the above in what the host reads, and not in what a device runs.
CONFIG_CASES = {
    "sparse-step": Case(qwen(*TINY, 4, 2, 24, num_hidden_layers=4, decoder_sparse_step=2)),
    "dense-layers": Case(qwen(*TINY, 4, 4, 24, mlp_only_layers=[1], attention_bias=True)),
    "qwen-window": Case(
        renamed(
            qwen(*TINY, 4, 2, 24, use_sliding_window=True, sliding_window=9),
            *("num_experts", "num_local_experts"),
        )
    ),
    "mixtral-window": Case(
        renamed(mixtral(*TINY, 3, 2, sliding_window=9), "num_local_experts", "num_experts"),
        torch.float32,
    ),
    "one-expert": Case(mixtral(*TINY, 1, 1)),
}


def routing_columns(count, chosen, generator):
    """Each token's values in the columns that belong to the routing."""
    liking, levels = torch.rand(2, VOCABULARY, count, generator=generator)
    liking[:, 0] += 0.8
    is_chosen = liking >= liking.topk(chosen).values[:, -1:]
    return torch.where(is_chosen, 2 + levels, 0.5 + levels / 2)


def write_routed(folder, case: Case):
    """Most tokens choose column 0, and each layer gives the columns to other experts."""
    config, tensors = read_folder(write_checkpoint(folder, case))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    count = config.get("num_experts") or config["num_local_experts"]
    generator = torch.Generator().manual_seed(2)
    columns = routing_columns(count, config["num_experts_per_tok"], generator)
    for name, tensor in sorted(tensors.items()):
        if "embed_tokens" in name:
            tensor *= tensor.shape[1] ** 0.5 / case.gain
            tensor[:, :count] = columns
        elif re.search(ROUTER, name):
            tensor /= 20
            tensor[:, :count] = 1.5 * torch.eye(count)[torch.randperm(count, generator=generator)]
        elif "post_attention_layernorm" in name:
            tensor[:count] = 1
        elif re.search(r"(o_proj|down_proj|w2)\.weight", name):
            tensor[:count] /= 64
    return write_folder(folder, config, tensors)


def favourite_count(folder, tokens) -> int:
    """How many of the tokens choose the expert of column 0."""
    return int((read_folder(folder)[1]["model.embed_tokens.weight"][tokens, 0] >= 2).sum())


def fuse_experts(source, folder):
    """Writes the tensors as a model of transformers 5 holds them."""
    config, tensors = read_folder(source)
    fused, stacks = {}, {}
    for name, tensor in tensors.items():
        name = name.replace("block_sparse_moe", "mlp")
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name):
            role = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(match[3], match[3])
            stacks.setdefault(match[1], {}).setdefault(role, {})[int(match[2])] = tensor
        else:
            fused[name] = tensor
    assert stacks
    for module, roles in stacks.items():
        whole = {role: torch.stack([own[i] for i in sorted(own)]) for role, own in roles.items()}
        fused[f"{module}.gate_up_proj"] = torch.cat([whole["gate_proj"], whole["up_proj"]], 1)
        fused[f"{module}.down_proj"] = whole["down_proj"]
    return write_folder(folder, config, fused)
