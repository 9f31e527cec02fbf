"""Writes GGUF files with the `gguf` package, laid out as llama.cpp's converter lays them out."""

import re
import zlib
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from quantized_cases import read_folder, write_folder
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}
# The package cannot quantise to these, so their blocks are random. These are the offsets of each
# block's f16 factors, with their sizes beside each other.
FACTORS = {
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "IQ4_NL": {0: 1},
    "IQ4_XS": {0: 1},
}


@dataclass
class File:
    """A tensor is its type's name and its rows of bytes, or an array of floats."""

    keys: dict
    tensors: dict = field(default_factory=dict)

    def write(self, path, **options):
        keys = dict(self.keys)
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **options)
        if "general.alignment" in keys:
            writer.add_custom_alignment(keys.pop("general.alignment"))
        for key, value in keys.items():
            if value is not None:
                key = writer.arch + key if key[0] == "." else key
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            if isinstance(tensor, tuple):
                writer.add_tensor(name, tensor[1], raw_dtype=Type[tensor[0]])
            elif tensor is not None:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def changed(self, keys=None, tensors=None):
        """None removes one."""
        return File(self.keys | (keys or {}), self.tensors | (tensors or {}))


def random_blocks(values, name, seed):
    columns, size = gguf.GGML_QUANT_SIZES[Type[name]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (values.size // columns, size), np.uint8)

    def with_factor(factor):
        spread = np.linspace(0.5, 1.5, len(blocks))[:, None]
        for at, times in FACTORS[name].items():
            blocks[:, at : at + 2] = (factor * times * spread).astype(np.float16).view(np.uint8)
        return blocks.reshape(*values.shape[:-1], -1)

    return with_factor(values.std() / gguf.dequantize(with_factor(1), Type[name]).std())


def quantize(values, name, seed):
    """The rows of bytes, and what the package reads them as."""
    data = (
        random_blocks(values, name, seed) if name in FACTORS else gguf.quantize(values, Type[name])
    )
    data = np.ascontiguousarray(data).view(np.uint8)
    return data, gguf.dequantize(data, Type[name])


def interleave(rows, head_size):
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def rope_of(c, head_size):
    """The keys and the tensors."""
    rope = c.rope_parameters.get("full_attention", c.rope_parameters)
    columns = int(head_size * rope.get("partial_rotary_factor", 1))
    keys = {".rope.freq_base": float(rope["rope_theta"]), ".rope.dimension_count": columns}
    if rope["rope_type"] == "proportional":
        factors = np.where(np.arange(0, head_size, 2) < columns, 1, 1e30).astype(np.float32)
        return keys | {".rope.dimension_count": head_size}, {"rope_freqs.weight": factors}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(0, columns, 2) / columns)
        return keys, {"rope_freqs.weight": (plain / ROPE_INIT_FUNCTIONS["llama3"](c)[0]).numpy()}
    keys[".rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "longrope":
        keys[".rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](c)[1]
        lists = {f"rope_factors_{x}.weight": rope[f"{x}_factor"] for x in ["short", "long"]}
        return keys, {name: np.array(factors, np.float32) for name, factors in lists.items()}
    if rope["rope_type"] != "default":
        keys |= {".rope.scaling.type": rope["rope_type"], ".rope.scaling.factor": rope["factor"]}
    if weight := rope.get("mscale_all_dim"):
        keys[".rope.scaling.yarn_log_multiplier"] = weight / (10 if "deep" in c.model_type else 1)
    return keys | {".attention.temperature_scale": rope.get("llama_4_scaling_beta")}, {}


# The keys that only copy a config's, if it has them.
COPIED = {
    ".block_count": "num_hidden_layers n_layer",
    ".context_length": "max_position_embeddings n_positions",
    ".embedding_length": "hidden_size n_embd",
    ".embedding_length_per_layer_input": "hidden_size_per_layer_input",
    ".feed_forward_length": "intermediate_size n_inner",
    ".final_logit_softcapping": "final_logit_softcapping",
    ".attention.head_count": "num_attention_heads n_head",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    ".shortconv.l_cache": "conv_L_cache",
    ".attention.layer_norm_epsilon": "layer_norm_epsilon",
    ".attention.sliding_window": "sliding_window",
    ".attention.shared_kv_layers": "num_kv_shared_layers",
    ".attention.q_lora_rank": "q_lora_rank",
    ".attention.kv_lora_rank": "kv_lora_rank",
    ".leading_dense_block_count": "first_k_dense_replace",
    ".expert_count": "num_local_experts num_experts n_routed_experts",
    ".expert_used_count": "num_experts_per_tok top_k_experts",
    ".expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    ".expert_shared_count": "n_shared_experts",
    ".expert_group_count": "n_group",
    ".expert_group_used_count": "topk_group",
    ".expert_weights_scale": "routed_scaling_factor",
    ".expert_weights_norm": "norm_topk_prob",
}


def gemma4_keys(config, slides):
    full = config.get("num_global_key_value_heads", config["num_key_value_heads"])
    own = len(slides) - config.get("num_kv_shared_layers", 0)
    width = config["intermediate_size"]
    return {
        ".attention.key_length": config["global_head_dim"],
        ".attention.key_length_swa": config["head_dim"],
        ".attention.sliding_window_pattern": slides,
        ".attention.head_count_kv": [config["num_key_value_heads"] if x else full for x in slides],
        ".feed_forward_length": [width * (1 + (i >= own)) for i in range(len(slides))],
    }


def latent_keys(c):
    return {
        ".attention.head_count_kv": 1,
        ".attention.key_length": c.kv_lora_rank + c.qk_rope_head_dim,
        ".attention.value_length": c.kv_lora_rank,
        ".attention.key_length_mla": c.qk_nope_head_dim + c.qk_rope_head_dim,
        ".attention.value_length_mla": c.v_head_dim,
    }


def describe(c, config) -> File:
    """`c` is transformers' object for the config."""
    full = c.to_dict() | config
    keys = {"general.architecture": ARCHITECTURES.get(c.model_type, c.model_type)}
    for key, names in COPIED.items():
        keys[key] = next((full[name] for name in names.split() if full.get(name)), None)
    if c.model_type == "gpt2":
        return File(keys)
    head_size = config.get("global_head_dim") or keys[".attention.key_length"]
    rope, tensors = rope_of(c, head_size or c.hidden_size // c.num_attention_heads)
    keys[".rope.freq_base_swa"] = c.rope_parameters.get("sliding_attention", {}).get("rope_theta")
    if c.model_type == "lfm2":
        heads = [c.num_key_value_heads * (kind != "conv") for kind in c.layer_types]
        keys[".attention.head_count_kv"] = heads
    if c.model_type == "gemma4_text":
        keys |= gemma4_keys(config, [kind == "sliding_attention" for kind in c.layer_types])
    return File(keys | rope | (latent_keys(c) if "kv_lora_rank" in config else {}), tensors)


def views_of(c, name, weight):
    """What a tensor becomes, under names that the package's map knows."""
    module, _, last = name.rpartition(".")
    if ".c_" in name and weight.ndim == 2:
        return {name: weight.T}
    if "conv.conv" in name:
        return {name: weight[:, 0]}
    if "kv_b_proj" in name:
        heads = weight.unflatten(0, (c.num_attention_heads, -1))
        keys, values = heads.split([c.qk_nope_head_dim, c.v_head_dim], 1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if c.model_type == "gpt_oss" and ".experts." in name:
        parts = ["gate", "up"] if "gate" in last else ["down"]
        views = {part: weight[..., i :: len(parts)] for i, part in enumerate(parts)}
        if last.endswith("bias"):
            return {f"{module}.{part}_proj.bias": view for part, view in views.items()}
        return {f"{module}.{part}_proj.weight": view.mT for part, view in views.items()}
    if c.model_type == "mixtral" and ".experts." in name:
        name = name.removeprefix("model.").replace("block_sparse_moe", "feed_forward")
    name = name.replace("correction_bias", "correction.bias")
    return {name if name.endswith((".weight", ".bias")) else f"{name}.weight": weight}


def gather_views(c, weights, architecture):
    """For each name in the file, the view that it holds, or its experts' views by their index."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, c.num_hidden_layers)
    scales = {
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    found = {}
    for whole, weight in weights.items():
        for name, view in views_of(c, whole, weight).items():
            index = re.search(r"experts\.(\d+)\.", name)
            stored = names.get_name(re.sub(r"experts\.\d+", "experts", name), (".weight", ".bias"))
            if own := scales.get(whole.split(".", 3)[-1]):
                stored = f"blk.{whole.split('.')[2]}.{own}"
            found.setdefault(stored, {})[index and int(index[1])] = view
    return found


def convert(source, types) -> File:
    """Replaces the checkpoint's weights by the values that the file has. `types` gives a matrix's
    type by a part of its name in the file; the first that fits wins."""
    config, weights = read_folder(source)
    weights = {name: weight.float().clone() for name, weight in weights.items()}
    c = AutoConfig.from_pretrained(source)
    file = describe(c, config)
    architecture = file.keys["general.architecture"]
    for name, views in gather_views(c, weights, architecture).items():
        values = torch.stack([views[i] for i in sorted(views)]).numpy()
        if values.ndim == 2 or re.search(r"gate_inp|position|bias|conv\.conv", name):
            kind, data = "F32", (values + np.float32(architecture == "gemma3")).view(np.uint8)
        else:
            kind = next(kind for part, kind in types.items() if part in name)
            data, values = quantize(values, kind, zlib.crc32(name.encode()))
        for i, own in zip(sorted(views), values, strict=True):
            views[i].copy_(torch.from_numpy(own.copy()))
        data = data[0] if None in views else data
        if architecture in ("llama", "mistral3") and re.search(r"attn_[qk]\.", name):
            rows = data.reshape(values.shape[1], -1)
            data = interleave(rows, file.keys[".rope.dimension_count"]).reshape(data.shape)
        file.tensors[name] = kind, data
    write_folder(source, config, weights)
    return file
