"""Adapters against merged weights on each device, and against peft.

`-k cuda` selects the GPU's half, which needs no peft.
"""

import shutil

import numpy as np
import pytest
import torch
from fata_cli import TINY_LLAMA, Fata, random_model
from libfata import INVALID, IO, UNSUPPORTED, Ask, Model
from model_cases import (
    SMALL,
    Case,
    Reference,
    decoder,
    gpt2,
    some_tokens,
    write_checkpoint,
    write_json,
)
from quantized_cases import PUBLISHED, write_published
from safetensors.torch import load_file, save_file
from test_engine_inputs import refused
from test_families import TINY, phi3
from test_formats import write_rounded
from test_models import check_chunks, check_greedy
from transformers import AutoModelForCausalLM

PREFIX = "base_model.model."
QUERY = f"{PREFIX}model.layers.0.self_attn.q_proj"
PAIR = {f"{QUERY}.lora_A.weight": (4, 60), f"{QUERY}.lora_B.weight": (60, 4)}


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    write_json(folder, "adapter_config.json", {"peft_type": "LORA", **config})
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def adapt_every_layer(base, folder, rank, dtype):
    """Returns an adapter that changes each matrix by about its own size, and the merged model."""
    generator = torch.Generator().manual_seed(2)
    weights = {name: x.float() for name, x in load_file(base / "model.safetensors").items()}
    tensors = {}
    for name, weight in weights.items():
        if weight.ndim == 2 and (".layers." in name or ".h." in name):
            weight = weight.T if ".c_" in name else weight
            a, b = (
                (torch.randn(shape, generator=generator) / (3 * shape[1]) ** 0.5).to(dtype)
                for shape in [(rank, weight.shape[1]), (weight.shape[0], rank)]
            )
            weight += 1.5 * b.float() @ a.float()
            tensors[PREFIX + name.replace("weight", "lora_A.weight")] = a
            tensors[PREFIX + name.replace("weight", "lora_B.weight")] = b
    merged = shutil.copytree(base, folder / "merged")
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    return write_adapter(folder / "adapter", tensors, r=rank, lora_alpha=1.5 * rank), merged


def write_base(folder, case):
    (folder / "base").mkdir()
    return write_checkpoint(folder / "base", case)


# The model, and the adapter's rank and type.
MERGED = {
    "qwen3": (Case(decoder("qwen3", 1100, 4, 2, 300, 257, head_dim=32)), 16, torch.float32),
    "phi3": (Case(phi3(96, 4, 2, 133, 99)), 5, torch.float16),
    "gpt2": (Case(gpt2(60, 3, 99), torch.float32), 80, torch.bfloat16),
}


@pytest.mark.parametrize("name", MERGED)
def test_adapter_matches_merged_weights(build_dir, open_model, device, name, tmp_path, monkeypatch):
    case, rank, dtype = MERGED[name]
    base = write_base(tmp_path, case)
    adapter, merged = adapt_every_layer(base, tmp_path, rank, dtype)
    tokens = some_tokens(99, 90)
    reference = Reference(merged, tokens)
    asks = [Ask(some_tokens(99, length, seed=length), 8) for length in (1, 15, 70)]
    with open_model(base, lora=bytes(adapter)) as model:
        assert reference.accepts(model.logits(tokens))
        check_greedy(model, tokens[:40], 10)
        assert model.batch(asks) == [model.batch([ask])[0] for ask in asks]
    monkeypatch.setenv("LORA", str(adapter))
    check_chunks(build_dir, device, base, tokens, reference, [37, 75])


# The model, and LoraConfig's arguments.
PEFT = {
    "patterns": (
        Case(SMALL, torch.float32),
        {
            "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
            "rank_pattern": {"^model.layers.0.mlp.up_proj": 3, r"\d\.self_attn\.[qk]_proj": 12},
            "alpha_pattern": {"proj": 99, "layers.1.*_proj": 3, "down_proj": 20},
        },
    ),
    "fused": (Case(phi3(*TINY)), {"target_modules": "all-linear", "use_rslora": True, "r": 4}),
    "conv1d": (
        Case(gpt2(60, 3, 99), torch.float16, bare=True),
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "layers_to_transform": 1},
    ),
}


@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys did not match")
@pytest.mark.parametrize("name", PEFT)
def test_adapter_matches_peft(library, name, tmp_path):
    peft = pytest.importorskip("peft")
    case, arguments = PEFT[name]
    base, adapter = write_base(tmp_path, case), tmp_path / "adapter"
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **arguments)
    torch.manual_seed(0)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(adapter)
    tokens = some_tokens(99, 70)
    reference = Reference(base, tokens, wrap=lambda m: peft.PeftModel.from_pretrained(m, adapter))
    with Model(library, base, lora=bytes(adapter)) as adapted, Model(library, base) as plain:
        assert reference.accepts(adapted.logits(tokens))
        assert not reference.accepts(plain.logits(tokens))


def test_adapter_on_other_formats(open_model, tmp_path):
    base = write_base(tmp_path, Case(phi3(128, 2, 1, 128, 99)))
    adapter, merged = adapt_every_layer(base, tmp_path, 8, torch.float32)
    logits = {}
    for weights in (b"stored", b"packed"):
        with open_model(base, lora=bytes(adapter), weight_format=weights) as model:
            logits[weights] = model.logits(some_tokens(99, 40))
    assert np.array_equal(*logits.values())
    assert Reference(merged, some_tokens(99, 40)).accepts(logits[b"packed"])


@pytest.mark.parametrize("name", ["int4", "gptq-order"])
def test_adapter_on_quantised_weights(open_model, name, tmp_path):
    """With activation order the matrix reads its inputs reordered, and the adapter must not."""
    base = write_base(tmp_path, Case(decoder("llama", 140, 7, 1, 300, 99)))
    if name == "int4":
        folder, values, weights = base, write_rounded(base, tmp_path, name), b"int4"
    else:
        folder, values, weights = *write_published(base, tmp_path, PUBLISHED[name]), b"auto"
    adapter, merged = adapt_every_layer(values, tmp_path, 8, torch.float32)
    tokens = some_tokens(99, 40)
    with open_model(folder, lora=bytes(adapter), weight_format=weights) as model:
        assert model.info.weight_format.startswith(b"int4")
        assert Reference(merged, tokens).accepts(model.logits(tokens))


def renamed(old, new):
    return {name.replace(old, new): shape for name, shape in PAIR.items()}


@pytest.mark.parametrize(
    ("config", "shapes", "status", "words"),
    [
        ({"peft_type": "IA3"}, PAIR, UNSUPPORTED, "IA3"),
        ({"use_dora": True}, PAIR, UNSUPPORTED, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, PAIR, UNSUPPORTED, "modules_to_save"),
        ({"bias": "all"}, PAIR, UNSUPPORTED, "bias"),
        ({"alora_invocation_tokens": [1]}, PAIR, UNSUPPORTED, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, PAIR, UNSUPPORTED, "pissa"),
        ({"r": 8}, PAIR, INVALID, r"lora_A.weight has shape \[4, 60\], expected \[8, 60\]"),
        ({"rank_pattern": {"q_proj": 0}}, PAIR, INVALID, "rank of .*q_proj is 0"),
        ({"rank_pattern": {"(": 4}}, PAIR, INVALID, "rank_pattern .* not a regex"),
        ({"alpha_pattern": {"q_proj": "1"}}, PAIR, INVALID, "alpha_pattern has no number"),
        ({}, {}, INVALID, "has no tensors"),
        ({}, {f"{QUERY}.lora_B.weight": (60, 4)}, INVALID, "has no tensor .*lora_A"),
        ({}, PAIR | {f"{QUERY}.lora_B.bias": (60,)}, UNSUPPORTED, "lora_B.bias has no place"),
        ({}, renamed("lora_A.weight", "lora_embedding_A"), UNSUPPORTED, "lora_embedding_A"),
        ({}, renamed("layers.0", "layers.2"), UNSUPPORTED, "layers.2.* has no place"),
        ({}, renamed(QUERY, f"{PREFIX}lm_head"), UNSUPPORTED, "lm_head.* has no place"),
    ],
)
def test_bad_adapter_is_refused(library, tmp_path, config, shapes, status, words):
    tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
    adapter = write_adapter(tmp_path / "adapter", tensors, **{"r": 4} | config)
    refused(status, words, Model, library, random_model(tmp_path, SMALL), lora=bytes(adapter))


def test_missing_adapter_is_named(library, tmp_path):
    model = random_model(tmp_path, SMALL)
    refused(IO, "adapter_config.json", Model, library, model, lora=bytes(tmp_path))
    write_json(tmp_path, "adapter_config.json", {})
    refused(IO, "adapter_model.safetensors", Model, library, model, lora=bytes(tmp_path))
    refused(IO, "an adapter's folder", Model, library, model, lora=bytes(tmp_path / "absent"))
    refused(INVALID, 'rank is "0"', Model, library, model, lora=b"random:0")


def test_random_adapter_is_seeded_and_on_every_layer(build_dir, library, tmp_path):
    name = random_model(tmp_path, TINY_LLAMA)
    logits = []
    for lora in (b"random:16", b"random:16", None):
        with Model(library, name, lora=lora, kv_tokens=64) as model:
            logits.append(model.logits([1, 2, 3]))
    assert np.array_equal(logits[0], logits[1])
    assert not np.array_equal(logits[0], logits[2])
    graph = Fata(build_dir)("compile", name, "--lora", "random:16", "--emit", "graph").stdout
    assert graph.count(b'.lora_A": bf16[16,') == 7 * TINY_LLAMA["num_hidden_layers"]
