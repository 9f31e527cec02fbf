"""Random checkpoints of awkward sizes, and transformers' answers for them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

# Enough to cross two KV pages and several splits.
TOKENS = 150


@dataclass
class Case:
    config: dict
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"
    bare: bool = False  # Saved without the head's class, so names lack their prefix.
    gain: float = 1.2  # Of each matrix.


def decoder(family, hidden, heads, kv_heads, intermediate, vocabulary, **more):
    return {
        "model_type": family,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": intermediate,
        "vocab_size": vocabulary,
        "num_hidden_layers": 2,
        "max_position_embeddings": 300,
        "eos_token_id": None,
        **more,
    }


def gpt2(hidden, heads, vocabulary, **more):
    sizes = {"n_embd": hidden, "n_head": heads, "vocab_size": vocabulary}
    ids = {"bos_token_id": None, "eos_token_id": None}
    return {"model_type": "gpt2", "n_layer": 2, "n_positions": 200, **sizes, **ids, **more}


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"type": "linear", "factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 75}
YARN_TUNED = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 6.0,
    "original_max_position_embeddings": 50,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "mscale": 2.0,
    "mscale_all_dim": 0.5,
    "truncate": False,
}
TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True}

SMALL = decoder("llama", 60, 3, 1, 100, 263, max_position_embeddings=1100)
# Its sharp attention makes replies chaotic, so that a small fault changes their tokens.
CHAOTIC = Case(SMALL, gain=4)

CASES = {
    "llama-group3": Case(
        decoder("llama", 126, 6, 2, 1100, 1001, head_dim=20, rope_scaling=LLAMA3, **TIED)
    ),
    "llama-group20-biases": Case(
        decoder("llama", 1060, 20, 1, 333, 517, head_dim=16, rope_scaling=LINEAR, **BIASES),
        torch.float16,
        shard_size="1MB",
    ),
    "qwen2-group7": Case(
        decoder("qwen2", 140, 7, 1, 1030, 777, rope_theta=500.0, rope_scaling=YARN), torch.float32
    ),
    "qwen3-head256": Case(
        decoder("qwen3", 100, 2, 2, 75, 301, head_dim=256, rope_parameters=YARN_TUNED, **TIED)
    ),
    "qwen3-head80": Case(decoder("qwen3", 2056, 6, 3, 200, 2049, head_dim=80, **BIASES)),
    "gpt2-head20": Case(gpt2(60, 3, 311, n_inner=1027), torch.float32),
    "gpt2-bare": Case(gpt2(1030, 5, 99, n_inner=90), torch.float16, bare=True),
}
# These differ from the above in what the host reads, and not in what a device runs.
CONFIG_CASES = {
    "llama-defaults": Case(decoder("llama", 64, 4, None, 50, 99, hidden_act="gelu_new")),
    "llama-bare": Case({**SMALL, "hidden_act": "relu", **TIED}, bare=True),
    "llama-older-key-wins": Case({**SMALL, "rope_parameters": YARN, "rope_scaling": LINEAR}),
    "qwen2-unused-window": Case(decoder("qwen2", 64, 4, 2, 50, 99, sliding_window=8, **TIED)),
    "qwen3-defaults": Case(
        decoder("qwen3", 48, 2, 1, 50, 99, rope_scaling={**YARN, "attention_factor": 1.7})
    ),
    "gpt2-scales": Case(
        gpt2(
            64,
            4,
            99,
            scale_attn_weights=False,
            scale_attn_by_inverse_layer_idx=True,
            activation_function="gelu",
            tie_word_embeddings=False,
        ),
        torch.float16,
    ),
}


def write_json(folder: Path, name: str, value) -> Path:
    (folder / name).write_text(json.dumps(value))
    return folder / name


def model_class(folder):
    """Mistral's multimodal model has no class for text alone."""
    is_wrapped = json.loads((Path(folder) / "config.json").read_text())["model_type"] == "mistral3"
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def write_checkpoint(folder: Path, case: Case) -> Path:
    """Weights keep activations near 1, so that attention is far from uniform and RoPE matters."""
    write_json(folder, "config.json", case.config)
    model = model_class(folder).from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.ndim >= 2:
            inputs = weight.shape[0 if ".c_" in name else -1]
            weight.data = values * case.gain / inputs**0.5
        else:
            weight.data = values * 0.2 + weight.data
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += torch.randn(buffer.shape, generator=generator) * 0.2
    model = (model.base_model if case.bare else model).to(case.dtype)
    model.save_pretrained(folder, max_shard_size=case.shard_size)
    # Saving fills in defaults and respells keys, which would leave those untested.
    write_json(folder, "config.json", case.config)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return folder


def write_byte_tokenizer(folder, end_id):
    """Ids below 256 have text; the model's last few have none."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    alphabet[end_id : end_id + 1] = ["<end>"]
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    write_json(folder, "tokenizer_config.json", settings)
    return tokenizer


def some_tokens(vocabulary: int, count: int = TOKENS, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def transformers_logits(folder, tokens, dtype, wrap=lambda model: model, **options) -> np.ndarray:
    model = model_class(folder).from_pretrained(folder, dtype=dtype, **options)
    for module in model.modules():
        # Without bf16 instructions, PyTorch multiplies six times as fast in a Linear's layout.
        if isinstance(module, Conv1D):
            module.weight.data = module.weight.data.T.contiguous().T
    model = wrap(model)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].double().numpy()


def stored_type(folder) -> torch.dtype:
    with safe_open(min(Path(folder).glob("*.safetensors")), "pt") as tensors:
        return tensors.get_tensor(tensors.keys()[0]).dtype


class Reference:
    """transformers' logits in a wider type, and how far those in the model's own are from them."""

    def __init__(self, folder, tokens, dtype=None, **options):
        self.dtype = dtype or stored_type(folder)
        wider = torch.float64 if self.dtype == torch.float32 else torch.float32
        self.factor = 10 if self.dtype == torch.float32 else 1.5
        self.exact = transformers_logits(folder, tokens, wider, **options)
        self.own = self.errors(transformers_logits(folder, tokens, self.dtype, **options))

    def errors(self, logits) -> np.ndarray:
        """Of the last positions: the largest error, and the root of the mean square."""
        difference = logits - self.exact[-len(logits) :]
        return np.array([np.abs(difference).max(), np.sqrt(np.mean(difference**2))])

    def accepts(self, logits) -> bool:
        ours = self.errors(logits)
        print(
            f"max error {ours[0]:.3g} (transformers in {self.dtype}: {self.own[0]:.3g}),", end=" "
        )
        print(f"rms {ours[1]:.3g} ({self.own[1]:.3g})")
        return bool((ours <= self.factor * self.own).all())
