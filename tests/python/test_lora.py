"""Adapters against merged weights on each device, and against peft.

`-k cuda` selects the GPU's half, which needs no peft.
"""

import json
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
    stored_type,
    write_checkpoint,
    write_json,
)
from quantized_cases import PUBLISHED, write_published
from safetensors.torch import load_file, save_file
from test_engine_inputs import refused
from test_families import TINY, phi3
from test_formats import write_rounded
from test_models import check_greedy, check_prefill
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PREFIX = "base_model.model."
QUERY = f"{PREFIX}model.layers.0.self_attn.q_proj"
PAIR = {f"{QUERY}.lora_A.weight": (4, 60), f"{QUERY}.lora_B.weight": (60, 4)}


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    write_json(folder, "adapter_config.json", {"peft_type": "LORA", **config})
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def adapt_every_layer(base, folder, rank, dtype, head=False, chosen=lambda name: True):
    """Returns an adapter that changes each matrix by about its own size, and the merged model."""
    generator = torch.Generator().manual_seed(2)
    weights = {name: x.float() for name, x in load_file(base / "model.safetensors").items()}
    tensors = {}
    for name, weight in weights.items():
        if (
            weight.ndim == 2
            and chosen(name)
            and (".layers." in name or ".h." in name or (head and "lm_head" in name))
        ):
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
    reference = Reference(merged, tokens, stored_type(base))
    asks = [Ask(some_tokens(99, length, seed=length), 8) for length in (1, 15, 70)]
    with open_model(base, lora=bytes(adapter)) as model:
        assert reference.accepts(model.logits(tokens))
        check_greedy(model, tokens[:40], 10)
        assert model.batch(asks) == [model.batch([ask])[0] for ask in asks]
    monkeypatch.setenv("LORA", str(adapter))
    check_prefill(build_dir, device, base, tokens, reference, [37, 75])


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
    "head": (Case(SMALL), {"target_modules": ["lm_head", "q_proj"]}),
    "tied head": (Case(gpt2(60, 3, 99), torch.float32), {"target_modules": ["lm_head"]}),
    "fused": (Case(phi3(*TINY)), {"target_modules": "all-linear", "use_rslora": True, "r": 4}),
    "conv1d": (
        Case(gpt2(60, 3, 99), torch.float16, bare=True),
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "layers_to_transform": 1},
    ),
}


def write_with_peft(folder, case, arguments, **saving):
    peft = pytest.importorskip("peft")
    base, adapter = write_base(folder, case), folder / "adapter"
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **arguments)
    torch.manual_seed(0)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(adapter, **saving)
    return base, adapter


def check_against_peft(library, base, adapter):
    peft = pytest.importorskip("peft")
    tokens = some_tokens(99, 70)
    reference = Reference(base, tokens, wrap=lambda m: peft.PeftModel.from_pretrained(m, adapter))
    with Model(library, base, lora=bytes(adapter)) as adapted, Model(library, base) as plain:
        assert reference.accepts(adapted.logits(tokens))
        assert not reference.accepts(plain.logits(tokens))


@pytest.mark.parametrize("name", PEFT)
def test_adapter_matches_peft(library, name, tmp_path):
    check_against_peft(library, *write_with_peft(tmp_path, *PEFT[name]))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("target", ["lm_head", "o_proj"])
def test_saved_heads_and_embeddings_win_as_in_peft(library, tmp_path, tied, target):
    case = Case(SMALL | {"tie_word_embeddings": tied})
    arguments = {"target_modules": [target]}
    base, adapter = write_with_peft(tmp_path, case, arguments, save_embedding_layers=True)
    path = adapter / "adapter_model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    saved = [name for name in tensors if "lora_" not in name]
    assert len(saved) == (1 if target == "lm_head" else 2)
    save_file(tensors | {name: tensors[name].roll(len(name), 0).float() for name in saved}, path)
    check_against_peft(library, base, adapter)


@pytest.mark.parametrize(
    "changes",
    [
        {"unsloth_training_method": "lora", "unsloth_fixed": True, "trained_by": "me", "steps": 3},
        {"loftq_config": {"loftq_bits": 4}, "peft_version": "9.0", "unsloth_version": "1"},
        {
            "target_modules": ["v_proj", "proj", "model.layers.0.mlp.up_proj"],
            "layers_to_transform": 1,
        },
        {"target_modules": r".*1\.mlp\.up_proj|.*\.v_pro", "exclude_modules": []},
        {"exclude_modules": ["0.mlp.up_proj"]},
        {"exclude_modules": ".*v_proj", "layers_to_transform": [0], "layers_pattern": "layers"},
    ],
    ids=range(6),
)
def test_an_edited_config_is_read_as_by_peft(library, tmp_path, changes):
    base, adapter = write_with_peft(
        tmp_path, Case(SMALL), {"target_modules": ["v_proj", "up_proj"]}
    )
    config = json.loads((adapter / "adapter_config.json").read_text())
    write_json(adapter, "adapter_config.json", config | changes)
    check_against_peft(library, base, adapter)


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapter_on_the_head(build_dir, library, device_of, tmp_path, monkeypatch, ranks):
    base = write_base(tmp_path, Case(decoder("llama", 128, 2, 2, 128, 99)))
    adapter, merged = adapt_every_layer(base, tmp_path, 8, torch.float32, head=True)
    tokens = some_tokens(99, 60)
    reference = Reference(merged, tokens, stored_type(base))
    with Model(library, base, device_of(ranks), ranks=ranks, lora=bytes(adapter)) as model:
        assert reference.accepts(model.logits(tokens))
        check_greedy(model, tokens[:20], 6)
    monkeypatch.setenv("LORA", str(adapter))
    monkeypatch.setenv("RANKS", str(ranks))
    check_prefill(build_dir, device_of(ranks), base, tokens, reference, [37])


def test_an_adapter_among_the_models_files_is_not_passed_over(library, tmp_path):
    base = write_base(tmp_path, Case(SMALL))
    adapter, merged = adapt_every_layer(base, tmp_path, 4, torch.float32)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    refused(INVALID, "also has adapter_config.json.* --lora", Model, library, base)
    tokens = some_tokens(99, 20)
    with Model(library, base, lora=bytes(base)) as model:
        assert Reference(merged, tokens, torch.bfloat16).accepts(model.logits(tokens))


def test_adapter_on_other_formats(open_model, tmp_path):
    base = write_base(tmp_path, Case(phi3(128, 2, 1, 128, 99)))
    adapter, merged = adapt_every_layer(base, tmp_path, 8, torch.float32)
    logits = {}
    for weights in (b"stored", b"packed"):
        with open_model(base, lora=bytes(adapter), weight_format=weights) as model:
            logits[weights] = model.logits(some_tokens(99, 40))
    assert np.array_equal(*logits.values())
    assert Reference(merged, some_tokens(99, 40), stored_type(base)).accepts(logits[b"packed"])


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
        assert Reference(merged, tokens, stored_type(base)).accepts(model.logits(tokens))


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
        ({}, PAIR | {f"{QUERY}.base_layer.weight": (60, 60)}, UNSUPPORTED, "layer.weight has no"),
        ({}, PAIR | {f"{PREFIX}lm_head.weight": (999, 60)}, INVALID, r"lm_head.* \[999, 60\]"),
        ({"use_next": 2}, PAIR, UNSUPPORTED, "use_next"),
        ({"turned": True}, PAIR, UNSUPPORTED, "turned"),
        ({"peft_version": "0.100.0", "mixing": "on"}, PAIR, UNSUPPORTED, "mixing"),
        ({"target_modules": "("}, PAIR, INVALID, "target_modules .* not a regex"),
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
