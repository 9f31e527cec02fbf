"""GGUF files as models, against transformers on the values that the `gguf` package reads.

`-k cuda` selects the GPU's half.
"""

import functools
import json
import re
import struct

import gguf
import numpy as np
import pytest
import torch
from family_cases import (
    DEEPSEEK_YARN,
    E_MODEL,
    FULL,
    SAME_KEYS,
    gemma4,
    gemma4_experts,
    gpt_oss,
    latent,
    lfm2,
    ministral3,
)
from fata_cli import Fata, random_model
from gguf_cases import convert
from libfata import INVALID, IO, UNSUPPORTED, Model
from model_cases import (
    BIASES,
    LLAMA3,
    TIED,
    YARN,
    Case,
    Reference,
    decoder,
    gpt2,
    some_tokens,
    write_checkpoint,
)
from quantized_cases import read_folder
from test_engine_inputs import refused
from test_families import gemma3, longrope, phi3
from test_lora import adapt_every_layer, write_base
from test_models import check_prefill
from transformers import AutoModelForCausalLM

TOKENS = some_tokens(99, 45)
SMALL = decoder("llama", 64, 4, 2, 96, 99)
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
# As llama-quantize mixes them, and with a gate and an up projection that differ.
K_MIX = {"attn_v": "Q6_K", "attn_k": "Q5_K", "ffn_up": "IQ4_XS", "ffn_down": "Q5_0", "": "Q4_K"}

# The config, the matrices' types, and the type that the model runs in.
CASES = {
    "llama-k-quants": (decoder("llama", 256, 8, 2, 160, 99, rope_scaling=LLAMA3), K_MIX),
    "llama-f16": (SMALL | BIASES, {"": "F16"}, torch.float16),
    "llama-f32": (SMALL | TIED, {"": "F32"}, torch.float32),
    "mixtral": (decoder("mixtral", 64, 4, 2, 96, 99, **EXPERTS), {"exps": "Q4_0", "": "BF16"}),
    "qwen2": (decoder("qwen2", 96, 3, 1, 64, 99, rope_scaling=YARN, **TIED), {"": "Q8_0"}),
    "qwen3": (
        decoder("qwen3", 256, 2, 1, 64, 99, head_dim=48, **TIED),
        {"embd": "Q6_K", "": "IQ4_NL"},
    ),
    "qwen3-moe": (
        decoder("qwen3_moe", 64, 4, 2, 50, 99, moe_intermediate_size=96, norm_topk_prob=True)
        | EXPERTS,
        {"gate_exps": "BF16", "exps": "MXFP4", "": "Q8_0"},
    ),
    "gemma3": (
        gemma3(64, 2, 1, 96, 99, num_hidden_layers=7, head_dim=32, query_pre_attn_scalar=32)
        | {"sliding_window": 9, "rope_local_base_freq": 300.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"": "Q8_0"},
    ),
    "phi3": (
        phi3(192, 6, 2, 96, 99, sliding_window=20, partial_rotary_factor=0.75)
        | {"rope_scaling": longrope(12), "original_max_position_embeddings": 100},
        {"": "Q5_0"},
    ),
    "ministral3": (ministral3(64, 4, 2, 96, head_dim=16), {"": "Q8_0"}),
    "gpt-oss": (gpt_oss(64, 4, 2, 96, count=3, chosen=3), {"exps": "MXFP4", "": "Q8_0"}),
    "gemma4-e": (
        gemma4(64, 4, 2, 96, **E_MODEL | {"hidden_size_per_layer_input": 32}),
        {"": "Q8_0"},
    ),
    "gemma4-experts": (
        gemma4_experts(64, 4, 2, 96, count=3, chosen=3, **SAME_KEYS),
        {"down_exps": "BF16", "": "Q4_0"},
    ),
    "deepseek": (
        latent("deepseek_v3", 64, 3, 3, 3, **LATENT, rope_scaling=DEEPSEEK_YARN),
        {"ffn_down": "BF16", "k_b": "Q5_0", "": "Q8_0"},
    ),
    "deepseek-groups": (
        latent("deepseek_v3", 48, 2, 8, 2, n_group=4, topk_group=2, q_lora_rank=None),
        {"": "F32"},
        torch.float32,
    ),
    "lfm2": (
        lfm2(64, 4, 2, 96, layer_types=["conv", FULL, "conv"], block_auto_adjust_ff_dim=False),
        {"": "Q8_0"},
    ),
    "gpt2": (gpt2(64, 4, 99, n_inner=96), {"": "Q8_0"}),
}


@pytest.fixture
def open_model(open_model, monkeypatch):
    """Rounded activations would hide small faults. test_file_formats.py has them."""
    monkeypatch.setenv("ACTIVATIONS", "exact")
    return functools.partial(open_model, activations=b"exact")


def write_case(folder, config, types, dtype=torch.bfloat16):
    """Returns the file, and a folder with its values."""
    values = write_base(folder, Case(config, dtype))
    return convert(values, types).write(folder / "model.gguf"), values


@pytest.mark.parametrize("name", CASES)
def test_logits(build_dir, open_model, device, name, tmp_path):
    path, values = write_case(tmp_path, *CASES[name])
    reference = Reference(values, TOKENS, (*CASES[name], torch.bfloat16)[2])
    with open_model(path, max_context=100) as model:
        assert reference.accepts(model.logits(TOKENS))
    check_prefill(build_dir, device, path, TOKENS, reference, [37])


@pytest.mark.parametrize("name", ["llama-k-quants", "gemma3", "gpt2"])
def test_transformers_reads_these_files_alike(name, tmp_path):
    """So the tests' converter permutes, shifts and transposes as the real one does."""
    path, values = write_case(tmp_path, *CASES[name])
    ours = read_folder(values)[1]
    config = AutoModelForCausalLM.from_pretrained(values).config
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, config=config, dtype=torch.float32
    ).state_dict()
    for key, weight in ours.items():
        torch.testing.assert_close(theirs[key], weight, rtol=0, atol=2e-7)


@pytest.mark.parametrize("kind", ["Q8_0", "BF16"])
def test_ranks_and_adapters_see_the_rows_in_order(open_model, device_of, kind, tmp_path):
    path, values = write_case(tmp_path, decoder("llama", 256, 4, 2, 256, 300), {"": kind})
    with open_model(path, device=device_of(2), ranks=2) as model:
        assert Reference(values, TOKENS, torch.bfloat16).accepts(model.logits(TOKENS))
    adapter, merged = adapt_every_layer(values, tmp_path, 4, torch.bfloat16)
    with open_model(path, lora=bytes(adapter)) as model:
        assert Reference(merged, TOKENS, torch.bfloat16).accepts(model.logits(TOKENS))


def test_a_bf16_file_has_the_kernels_and_the_bits_of_its_original(library, open_model, tmp_path):
    original = write_checkpoint(tmp_path, Case(CASES["qwen3-moe"][0]))
    with open_model(original) as model:
        expected = model.logits(TOKENS)
    kernels = library.emit(original, "mugraph")
    path = convert(original, {"": "BF16"}).write(tmp_path / "model.gguf")
    with open_model(path) as model:
        np.testing.assert_array_equal(model.logits(TOKENS), expected)
    assert library.emit(path, "mugraph") == kernels


def test_layers_for_multi_token_prediction_are_passed_over(library, tmp_path):
    file = convert(write_checkpoint(tmp_path, Case(CASES["deepseek"][0])), {"": "BF16"})
    drafting = {f"blk.2.{name}.weight": ONES for name in ["attn_norm", "nextn.enorm"]}
    longer = file.changed({".block_count": 3, ".nextn_predict_layers": 1}, drafting)
    expected = logits(library, file.write(tmp_path / "plain.gguf"))
    np.testing.assert_array_equal(logits(library, longer.write(tmp_path / "mtp.gguf")), expected)
    older = file.changed({".expert_gating_func": 1}).write(tmp_path / "v2.gguf")
    refused(UNSUPPORTED, "DeepSeek-V2", logits, library, older)


def test_a_mix_on_the_emulated_gpu(build_dir, emulate, tmp_path):
    path, values = write_case(tmp_path, *CASES["llama-k-quants"])
    reference = Reference(values, TOKENS[:20], torch.bfloat16)
    check_prefill(build_dir, "cuda", path, TOKENS[:20], reference, [17], emulate)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return convert(write_checkpoint(tmp_path_factory.mktemp("gguf"), Case(SMALL)), {"": "Q8_0"})


def logits(library, name):
    with Model(library, name, threads=1) as model:
        return model.logits(TOKENS[:5])


def test_shards_folders_and_blobs(library, small, tmp_path, monkeypatch):
    (tmp_path / "shards").mkdir()
    expected = logits(library, small.write(tmp_path / "sha256-0123"))
    small.write(tmp_path / "shards/m.gguf", split_max_tensors=8, small_first_shard=True)
    (tmp_path / "shards/mmproj-F16.gguf").touch()
    small.changed({"general.alignment": 8}).write(tmp_path / "aligned.gguf")
    monkeypatch.chdir(tmp_path)
    for name in [
        "shards",
        "shards/m-00001-of-00004.gguf",
        "shards/m-00003-of-00004.gguf",
        "aligned.gguf",
    ]:
        np.testing.assert_array_equal(logits(library, name), expected)

    small.write(tmp_path / "shards/other.gguf")
    refused(INVALID, "several .* m-00001-of-00004.gguf, other.gguf", logits, library, "shards")
    third = (tmp_path / "shards/m-00003-of-00004.gguf").rename(tmp_path / "third.gguf")
    refused(INVALID, "third.gguf: this is shard 3 of 4", logits, library, third)
    first = "shards/m-00001-of-00004.gguf"
    refused(IO, "shard shards/m-00003-of-00004.gguf is missing", logits, library, first)
    (tmp_path / "shards/m-00003-of-00004.gguf").symlink_to("m-00002-of-00004.gguf")
    refused(INVALID, "00003-of-00004.gguf: this is shard 2 of 4", logits, library, first)
    refused(IO, "models/gone.gguf: No such file", logits, library, "models/gone.gguf")


def blocks(name, rows, count=1):
    return name, np.zeros(
        (rows, count * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]), np.uint8
    )


ONES = np.ones(64, np.float32)
GEMMA3 = {"general.architecture": "gemma3"}


@pytest.mark.parametrize(
    ("keys", "tensors", "status", "words"),
    [
        (
            {},
            {"blk.1.ffn_up.weight": blocks("Q2_K", 96)},
            UNSUPPORTED,
            "blk.1.ffn_up.weight has type Q2_K; .*Q4_K",
        ),
        (
            {"general.architecture": "mamba"},
            {},
            UNSUPPORTED,
            '"mamba"; Fata supports llama, .*qwen2',
        ),
        ({"general.architecture": "clip"}, {}, INVALID, "projector"),
        ({"general.type": "adapter"}, {}, INVALID, "LoRA adapter"),
        ({"general.architecture": "gptoss"}, {}, UNSUPPORTED, "Ollama's dialect.*gptoss"),
        (GEMMA3 | {".rope.global.freq_base": 1e6}, {}, UNSUPPORTED, "Ollama's dialect.*global"),
        (GEMMA3, {"v.post_layernorm.weight": ONES}, UNSUPPORTED, "Ollama's dialect.*v.post"),
        ({".block_count": None}, {}, INVALID, "llama.block_count is missing"),
        ({".block_count": "2"}, {}, INVALID, "llama.block_count is a string, expected a number"),
        ({".block_count": -2}, {}, INVALID, "llama.block_count is -2"),
        ({".block_count": 1}, {}, UNSUPPORTED, r"tensor blk\.1\.attn_norm.weight has no place"),
        ({".block_count": 3}, {}, INVALID, r"no tensor blk\.2\.attn_norm.weight"),
        ({".attention.head_count_kv": [2, 4]}, {}, UNSUPPORTED, "head_count_kv differs by layer"),
        ({".attention.causal": False}, {}, UNSUPPORTED, "only generates text"),
        ({".rope.freq_base": float("nan")}, {}, INVALID, "freq_base is not a finite number"),
        ({".rope.scaling.type": "ntk"}, {}, UNSUPPORTED, 'scaling.type is "ntk"'),
        ({}, {"rope_freqs.weight": ONES}, INVALID, "rope_freqs.weight is not 8 numbers"),
        ({}, {"blk.0.attn_q.scale": ONES}, UNSUPPORTED, "blk.0.attn_q.scale has no place"),
        ({}, {"output.bias": ONES}, UNSUPPORTED, "output.bias has no place"),
        ({}, {"token_embd.weight": None}, INVALID, "token_embd.weight is missing"),
        (
            {},
            {"blk.0.attn_k.weight": blocks("Q8_0", 31, 2)},
            INVALID,
            r"attn_k.weight has shape \[31, 64\]",
        ),
    ],
)
def test_refusals(library, small, tmp_path, keys, tensors, status, words):
    path = small.changed(keys, tensors).write(tmp_path / "model.gguf")
    refused(status, f"model.gguf.*{words}", logits, library, path)


def after(name, skipped, form, value):
    """Overwrites a number that lies so many bytes after a name."""

    def change(data):
        struct.pack_into(form, data, data.index(name) + len(name) + skipped, value)
        return data

    return change


NORM = b"blk.1.ffn_norm.weight"
DAMAGE = {
    "empty": (lambda _: b"", INVALID, "cut off"),
    "pointer": (lambda _: b"version https://git-lfs.github.com/spec/v1", INVALID, "Git LFS"),
    "magic": (lambda data: b"ggjt" + data[4:], INVALID, "not a GGUF file"),
    "cut in the header": (lambda data: data[:300], INVALID, "cut off .* inside the header"),
    "cut in the data": (lambda data: data[:-40], INVALID, "cut off.* before tensor"),
    "version": (after(b"GGUF", 0, "<I", 4), UNSUPPORTED, "version 4"),
    "big-endian": (after(b"GGUF", 0, ">I", 3), UNSUPPORTED, "big-endian"),
    "tensor count": (after(b"GGUF", 4, "<Q", 2**63), INVALID, "tensors; the limit is"),
    "key's length": (after(b"GGUF", 20, "<Q", 2**40), INVALID, "key 0 has a name of"),
    "key's text": (after(b"general", 0, "B", 255), INVALID, "key 0 is not text"),
    "value's type": (after(b"architecture", 0, "<I", 77), INVALID, "77 is no type"),
    "string's length": (
        after(b"architecture", 4, "<Q", 2**64 - 1),
        INVALID,
        "architecture: .*cut off",
    ),
    "rank": (after(NORM, 0, "<I", 5), INVALID, "ffn_norm.weight: it has 5 axes"),
    "extent": (after(NORM, 4, "<Q", 2**62), INVALID, "too large"),
    "type": (after(NORM, 12, "<I", 31), UNSUPPORTED, "number 31"),
    "blocks": (after(NORM, 12, "<I", 12), INVALID, "not whole blocks of Q4_K"),
    "alignment": (after(NORM, 16, "<Q", 1), INVALID, "not aligned|overlap"),
    "overlap": (after(NORM, 16, "<Q", 32), INVALID, "overlap"),
    "offset": (after(NORM, 16, "<Q", 2**64 - 32), INVALID, "before tensor blk.1.ffn_norm"),
    "name twice": (lambda data: data.replace(NORM, NORM.replace(b"1", b"0")), INVALID, "twice"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_files(library, small, tmp_path, name):
    damage, status, words = DAMAGE[name]
    path = small.write(tmp_path / "model.gguf")
    path.write_bytes(damage(bytearray(path.read_bytes())))
    refused(status, f"model.gguf: .*({words})", logits, library, path)


def test_a_random_model_takes_a_label(build_dir, library, tmp_path):
    name = random_model(tmp_path, decoder("llama", 256, 4, 2, 96, 99, num_hidden_layers=8))
    weights = dict(
        re.findall(r'"(.*)" : weight .* format=(\w+)', library.emit(f"{name}:Q4_K_M", "mugraph"))
    )
    finer = [i for i in range(8) if weights[f"model.layers.{i}.self_attn.v_proj.weight"] == "q6_k"]
    assert finer == [0, 3, 6, 7]
    expected = {
        "model.embed_tokens": "q4_k",
        "lm_head": "q6_k",
        "model.layers.0.mlp.up_proj": "q4_k",
    }
    # These have rows of 96.
    expected |= {"model.layers.0.mlp.down_proj": "q8_0", "model.layers.1.mlp.down_proj": "q5_0"}
    for module, kind in expected.items():
        assert weights[f"{module}.weight"] == kind
    fata = Fata(build_dir)
    flags = "--device", "cpu", "--threads", "1", "--prompt", "0", "--context", "4", "--json"
    for label in ["Q4_K_M", "q8_0", "NVFP4"]:
        assert label[:4].lower() in json.dumps(fata.json("bench", f"{name}:{label}", *flags))
    assert "Q4_K_M, " in fata("bench", "random:qwen3-8b:Q2_K", status=1).stderr
