"""Writes GGUF files with the `gguf` package, laid out as llama.cpp's converter lays them out."""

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
    original = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(0, columns, 2) / columns)
        return keys, {"rope_freqs.weight": (plain / ROPE_INIT_FUNCTIONS["llama3"](c)[0]).numpy()}
    keys[".rope.scaling.original_context_length"] = original
    if rope["rope_type"] == "longrope":
        keys[".rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](c)[1]
        lists = {f"rope_factors_{x}.weight": rope[f"{x}_factor"] for x in ["short", "long"]}
        return keys, {name: np.array(factors, np.float32) for name, factors in lists.items()}
    if rope["rope_type"] != "default":
        keys |= {".rope.scaling.type": rope["rope_type"], ".rope.scaling.factor": rope["factor"]}
    return keys, {}


def describe(c) -> File:
    keys = {
        "general.architecture": ARCHITECTURES.get(c.model_type, c.model_type),
        ".block_count": c.num_hidden_layers,
        ".context_length": c.max_position_embeddings,
        ".embedding_length": c.hidden_size,
        ".attention.head_count": c.num_attention_heads,
    }
    if c.model_type == "gpt2":
        own = {".feed_forward_length": c.n_inner}
        return File(keys | own | {".attention.layer_norm_epsilon": c.layer_norm_epsilon})
    head_size = getattr(c, "head_dim", None)
    rope, tensors = rope_of(c, head_size or c.hidden_size // c.num_attention_heads)
    keys |= rope | {
        ".feed_forward_length": c.intermediate_size,
        ".attention.head_count_kv": c.num_key_value_heads,
        ".attention.key_length": head_size,
        ".attention.value_length": head_size,
        ".attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        ".attention.sliding_window": getattr(c, "sliding_window", None),
        ".rope.freq_base_swa": c.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        ".expert_count": getattr(c, "num_local_experts", None),
        ".expert_used_count": getattr(c, "num_experts_per_tok", None),
        ".expert_feed_forward_length": getattr(c, "moe_intermediate_size", None),
    }
    return File(keys, tensors)


def convert(source, types) -> File:
    """Replaces the checkpoint's weights by the values that the file has. `types` gives a matrix's
    type by a part of its name in the file; the first that fits wins."""
    config, weights = read_folder(source)
    c = AutoConfig.from_pretrained(source)
    file = describe(c)
    architecture = file.keys["general.architecture"]
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, c.num_hidden_layers)
    experts = {}
    for name, weight in weights.items():
        before, is_expert, after = name.partition(".experts.")
        index, _, after = after.partition(".")
        module = f"{before}.experts.{after}" if is_expert else name
        if is_expert and c.model_type == "mixtral":
            module = module.removeprefix("model.").replace("block_sparse_moe", "feed_forward")
        stored = names.get_name(module, (".weight", ".bias"))
        values = weight.float().numpy()
        if weight.ndim == 1 or "gate_inp" in stored or "position" in stored:
            kind, data = (
                "F32",
                (values + (architecture == "gemma3")).astype(np.float32).view(np.uint8),
            )
        else:
            kind = next(kind for part, kind in types.items() if part in stored)
            lie = (lambda x: np.ascontiguousarray(x.T)) if ".c_" in name else (lambda x: x)
            data, values = quantize(lie(values), kind, zlib.crc32(name.encode()))
            values = lie(values)
        weights[name] = torch.from_numpy(values.copy())
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            rows = data.reshape(len(values), -1)
            data = interleave(rows, file.keys[".rope.dimension_count"]).reshape(data.shape)
        if is_expert:
            experts.setdefault((stored, kind), {})[int(index)] = data
        else:
            file.tensors[stored] = kind, data
    for (stored, kind), parts in experts.items():
        file.tensors[stored] = kind, np.stack([parts[i] for i in range(len(parts))])
    write_folder(source, config, weights)
    return file
