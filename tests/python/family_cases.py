"""Random checkpoints of Ministral 3, gpt-oss, Gemma 4, DeepSeek-V3, GLM-4.7-Flash and LFM2."""

import re

import torch
from expert_cases import VOCABULARY, routing_columns, sized
from model_cases import YARN, Case, decoder, write_checkpoint
from quantized_cases import read_folder, write_folder

SLIDING, FULL = "sliding_attention", "full_attention"
TINY = (48, 2, 1, 50)


def ministral3(*sizes, **more):
    rope = YARN | {"rope_theta": 500.0, "original_max_position_embeddings": 20, "factor": 15.0}
    rope |= {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
    return decoder("ministral3", *sizes, VOCABULARY, rope_parameters=rope, **more)


def gpt_oss(*sizes, count, chosen, **more):
    more = {"sliding_window": 9, "max_position_embeddings": 131072} | more
    return sized("gpt_oss", sizes, chosen, num_local_experts=count, **more)


def gemma4(*sizes, family="gemma4_text", **more):
    usual = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20}
    usual |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
    return decoder(family, *sizes, VOCABULARY, **usual | more)


def gemma4_experts(*sizes, count, chosen, **more):
    more |= {"num_experts": count, "top_k_experts": chosen, "experts_implementation": "eager"}
    return gemma4(*sizes, enable_moe_block=True, moe_intermediate_size=40, **more)


def latent(family, hidden, heads, count, chosen, **more):
    usual = {"q_lora_rank": 40, "kv_lora_rank": 48, "qk_nope_head_dim": 24, "v_head_dim": 40}
    usual |= {"qk_rope_head_dim": 16, "moe_intermediate_size": 24, "n_routed_experts": count}
    usual |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    return sized(family, (hidden, heads, heads, 50), chosen, **usual | more)


def lfm2(*sizes, **more):
    return decoder("lfm2", *sizes, VOCABULARY, num_hidden_layers=3, block_multiple_of=24, **more)


def wrapped(family, text, **more):
    return {"model_type": family, "text_config": text, **more}


SAME_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
E_MODEL = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCABULARY,
}
DEEPSEEK_YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 75}
DEEPSEEK_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}

CASES = {
    "ministral3": Case(ministral3(120, 6, 2, 300, head_dim=20)),
    "gpt_oss": Case(gpt_oss(160, 6, 2, 96, count=6, chosen=3, head_dim=16)),
    "gemma4": Case(gemma4(136, 4, 2, 200, global_head_dim=512, **SAME_KEYS)),
    "gemma4-experts": Case(gemma4_experts(136, 4, 2, 72, count=10, chosen=3, **SAME_KEYS)),
    "gemma4-e": Case(gemma4(72, 4, 2, 100, **E_MODEL)),
    "glm": Case(latent("glm4_moe_lite", 136, 5, 10, 3, kv_lora_rank=512, qk_rope_head_dim=64)),
    "lfm2": Case(lfm2(120, 6, 2, 200, layer_types=["conv", FULL, "conv"])),
    # In float32 no tie is near, so the bias and the groups may decide.
    "deepseek": Case(
        latent("deepseek_v3", 72, 3, 24, 4, n_group=4, topk_group=2, rope_scaling=DEEPSEEK_YARN),
        torch.float32,
    ),
}
PIXTRAL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
PIXTRAL |= {"num_attention_heads": 1, "head_dim": 8, "image_size": 28, "patch_size": 14}
GEMMA_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
GEMMA_VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
UNIFIED = gemma4(*TINY, family="gemma4_unified_text", use_bidirectional_attention="vision")
BY_LAYER = {"1": {"head_dim": 24, "num_key_value_heads": 2}}
# These differ from the above in what the host reads, and not in what a device runs.
CONFIG_CASES = {
    "mistral3": Case(
        wrapped(
            "mistral3",
            ministral3(*TINY, head_dim=16),
            vision_config=PIXTRAL,
            tie_word_embeddings=False,
        )
    ),
    "mistral-small": Case(
        wrapped("mistral3", decoder("mistral", *TINY, VOCABULARY), vision_config=PIXTRAL)
    ),
    "gpt_oss-f32": Case(
        gpt_oss(*TINY, count=5, chosen=2, layer_types=[FULL, SLIDING], attention_bias=False),
        torch.float32,
    ),
    "gemma4-wrapped": Case(
        wrapped(
            "gemma4",
            gemma4_experts(*TINY, count=5, chosen=2),
            vision_config=GEMMA_VISION,
            experts_implementation="eager",
        ),
        torch.float32,
    ),
    "gemma4-by-layer": Case(gemma4(*TINY, per_layer_config=BY_LAYER, attention_bias=True)),
    "gemma4_unified_text": Case(UNIFIED | {"final_logit_softcapping": None}, torch.float16),
    "gemma4_unified": Case(wrapped("gemma4_unified", UNIFIED | SAME_KEYS)),
    "deepseek-one-query-matrix": Case(
        latent(
            *("deepseek_v3", 48, 2, 6, 2),
            q_lora_rank=None,
            rope_interleave=False,
            norm_topk_prob=False,
            n_shared_experts=2,
            attention_bias=True,
        ),
        torch.float32,
    ),
    "lfm2-older-keys": Case(
        lfm2(
            *TINY,
            full_attn_idxs=[],
            block_ff_dim=70,
            block_auto_adjust_ff_dim=False,
            tie_embedding=False,
            conv_bias=True,
            conv_L_cache=7,
        ),
        torch.float32,
    ),
    "glm-layer-types": Case(
        latent("glm4_moe_lite", 48, 2, 4, 2, mlp_layer_types=["sparse", "dense"]), torch.float32
    ),
}


def settle_routing(config, tensors):
    """As write_routed does, gives the routing some columns of the residual to itself."""
    count = config.get("num_experts") or config.get("num_local_experts")
    count = count or config["n_routed_experts"]
    chosen = config.get("top_k_experts") or config["num_experts_per_tok"]
    is_gemma = "gemma" in config["model_type"]
    root = config["hidden_size"] ** 0.5
    generator = torch.Generator().manual_seed(2)
    columns = routing_columns(count, chosen, generator)
    for name, tensor in sorted(tensors.items()):
        if "embed_tokens" in name:
            tensor *= 1 if is_gemma else root
            tensor[:, :count] = columns / (root if is_gemma else 1)
        elif re.search(r"\.(gate|router|router\.proj)\.weight", name):
            tensor /= 20
            tensor[:, :count] = 1.5 * torch.eye(count)[torch.randperm(count, generator=generator)]
        elif re.search(r"router\.bias|correction_bias", name):
            tensor /= 8
        elif "router.scale" in name:
            tensor[:count] = root
        elif is_gemma and re.search(r"post_\w+_layernorm\.", name):
            tensor[:count] /= 64
        elif "post_attention_layernorm" in name:
            tensor[:count] = 1
        elif re.search(r"(o_proj|down_proj)\.(weight|bias)", name):
            tensor[:count] /= 64
        elif not is_gemma and "experts.down_proj" in name:
            tensor[..., :count] /= 64


def write_family(folder, case: Case):
    folder.mkdir(exist_ok=True)
    config, tensors = read_folder(write_checkpoint(folder, case))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if config["model_type"] == "gpt_oss" and name.endswith("gate_up_proj"):
            tensor *= 4  # So that gate and up reach their limits.
        elif config["model_type"] == "gpt_oss" and name.endswith("experts.down_proj"):
            tensor /= 8
        elif name.endswith("sinks"):
            tensor *= 10
        elif name.endswith("q_norm.weight"):
            tensor /= len(tensor) ** 0.5  # Gemma 4 leaves the scores' scale to this gain.
    if case.dtype != torch.float32 and any("experts" in name for name in tensors):
        settle_routing(config, tensors)
    return write_folder(folder, config, tensors)
