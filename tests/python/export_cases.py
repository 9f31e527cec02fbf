"""Tiny random models of transformers' causal kinds, and how an exported one is judged."""

import copy
import math

import fata
import numpy as np
import torch
from libfata import Model
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

MOST_ERROR = 1.5
LAYERS, VOCABULARY, WINDOW = 4, 203, 12
# Each kind takes the keys that its config has.
SIZES = {
    (
        "vocab_size",
        "vocab_size_per_layer_input",
        "decoder_vocab_size",
        "unpadded_vocab_size",
    ): VOCABULARY,
    ("hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "embedding_size", "emb_dim"): 64,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"): LAYERS,
    ("encoder_layers",): LAYERS,
    ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"): 4,
    ("decoder_attention_heads", "encoder_attention_heads", "index_n_heads"): 4,
    ("num_key_value_heads", "kv_n_heads", "num_global_key_value_heads"): 2,
    ("head_dim", "v_head_dim", "qk_nope_head_dim", "kv_channels", "global_head_dim"): 16,
    ("qk_rope_head_dim", "rotary_dim", "hidden_size_per_layer_input", "laurel_rank"): 8,
    ("kv_lora_rank", "q_lora_rank"): 24,
    ("intermediate_size", "ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "n_inner", "dff"): 96,
    ("intermediate_size_mlp", "ffn_hidden_size", "dense_intermediate_size"): 96,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"): 32,
    ("expert_ffn_hidden_size", "moe_shared_expert_intermediate_size"): 32,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 8,
    ("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts", "n_group"): 2,
    ("topk_group", "first_k_dense_replace"): 1,
    ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"): 128,
    ("original_max_position_embeddings",): 128,
    ("sliding_window", "sliding_window_size", "attention_chunk_size", "window_size"): WINDOW,
    ("is_decoder",): True,
    ("pad_token_id",): 1,
    ("bos_token_id", "eos_token_id", "decoder_start_token_id"): 2,
}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
NO_PADDING = {"biases": {1: -math.inf}}
# What those leave out or contradict.
ONE_OF_EACH = ["sliding_attention", "full_attention"] * 2
OWN = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ONE_OF_EACH},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ONE_OF_EACH},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_keys(kind, defaults):
    keys = {key: value for names, value in SIZES.items() for key in names if key in defaults}
    if "kv_lora_rank" in keys:
        keys |= {"num_key_value_heads": 4}
        keys.pop("head_dim", None)
    for name, sub in (kind.sub_configs or {}).items():
        if isinstance(defaults.get(name), dict):
            own = CONFIG_MAPPING[defaults[name]["model_type"]] if "Auto" in sub.__name__ else sub
            keys[name] = tiny_keys(own, defaults[name]) | OWN.get(own.model_type, {})
            keys[name] |= {"model_type": own.model_type} if own.model_type else {}
    return keys


def tiny_config(name, **more):
    kind = CONFIG_MAPPING[name]
    return kind(**tiny_keys(kind, kind().to_dict()) | OWN.get(name, {}) | more)


def tiny_model(name, seed=0, **more):
    """Its weights are exact in bfloat16."""
    config = tiny_config(name, **more)
    with torch.device("meta"):
        count = sum(x.numel() for x in AutoModelForCausalLM.from_config(config).parameters())
    assert count < 50e6, f"the config still has {count} weights"
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **EAGER)
    for key, x in model.state_dict().items():
        if x.is_floating_point() and key not in (model._keys_to_ignore_on_save or ()):
            noise = torch.randn(x.shape)
            is_matrix = sum(extent > 1 for extent in x.shape) > 1
            x.copy_(noise / math.sqrt(x.shape[-1]) if is_matrix else x + noise * 0.1)
            x.copy_(x.bfloat16())
    return model.eval()


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY - 8, count).tolist()


def errors(found, expected):
    """Each position's root mean square."""
    return np.sqrt(np.mean((np.float64(found) - expected) ** 2, axis=-1))


def own_logits(model, tokens):
    with torch.no_grad():
        ids = torch.tensor([tokens])
        output = model(ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return output.logits[0].double().numpy()


def error_ratio(library, model, folder, device="cpu"):
    """Saves the model in bfloat16 and exports it. Returns Fata's error over that of transformers in
    bfloat16, against float32: the worse of single steps, and of a reply after prefill.

    A near tie between experts spoils single positions of either, so the errors are medians."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder / "saved")
    fata.export(folder / "saved", folder / "exported")
    narrow = type(model).from_pretrained(folder / "saved", dtype=torch.bfloat16, **EAGER)
    prompt = some_tokens(70)
    with Model(library, folder / "exported", device, threads=1, max_batch=1) as own:
        steps = own.logits(prompt[: 3 * WINDOW])
        reply = own.generate(prompt, 8, ignore_eos=True, top_logprobs=20, sampling=NO_PADDING)
    exact, theirs = (own_logits(each, prompt + reply.tokens) for each in (model, narrow))
    count = len(steps)
    pairs = [(errors(steps, exact[:count]), errors(theirs[:count], exact[:count]))]
    ids = np.array([list(score.tops) for score in reply.scores])
    found = np.array([list(score.tops.values()) for score in reply.scores])

    def scores(logits):
        logprobs = torch.tensor(logits[len(prompt) - 1 : -1]).log_softmax(-1).numpy()
        return np.take_along_axis(logprobs, ids, -1)

    pairs.append((errors(found, scores(exact)), errors(scores(theirs), scores(exact))))
    return max(np.median(ours) / np.median(allowed) for ours, allowed in pairs)
