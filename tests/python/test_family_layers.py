"""Sinks, shared and latent caches, short convolutions and the general mixture of experts, in the
families that have them, against transformers. `-k cuda` selects the GPU's half."""

import functools
import re
import subprocess

import numpy as np
import pytest
import torch
from expert_cases import VOCABULARY, qwen
from family_cases import CASES, CONFIG_CASES, E_MODEL, TINY, gemma4, latent, wrapped, write_family
from fata_cli import Fata, random_model
from libfata import INVALID, UNSUPPORTED, Ask, Model
from model_cases import Case, Reference, some_tokens, write_json
from quantized_cases import PUBLISHED, read_folder, write_folder, write_published
from test_engine_inputs import refused
from test_lora import adapt_every_layer
from test_models import check_prefill
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

TOKENS = some_tokens(VOCABULARY, 140)
FEW = TOKENS[:40]
FIRST_THREE = {"num_hidden_layers": 3, "layer_types": E_MODEL["layer_types"][:3]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A case's folder, and transformers' logits for it."""

    @functools.cache
    def get(name):
        folder = write_family(tmp_path_factory.mktemp(name), CASES[name])
        reference = Reference(folder, TOKENS)
        assert reference.own[0] < 0.2, "an expert that flips in bf16 would widen the tolerance"
        return folder, reference

    return get


def check(library, folder, expected=None, dtype=None, **options):
    with Model(library, folder, threads=1, **options) as model:
        assert Reference(expected or folder, FEW, dtype).accepts(model.logits(FEW))


@pytest.mark.parametrize("name", CASES)
def test_random_checkpoint(build_dir, open_model, device, source, name):
    folder, reference = source(name)
    asks = [Ask(TOKENS[-length:], 3, top_logprobs=2) for length in (1, 15, 70)]
    with open_model(folder, max_context=300) as model:
        assert reference.accepts(model.logits(TOKENS))
        drafted = [model.generate(FEW[:9] * 3, 12, speculate=on).tokens for on in (False, True)]
        assert drafted[0] == drafted[1]
        assert model.batch(asks) == [model.batch([ask])[0] for ask in asks]
    with open_model(folder, max_context=300, prefix_cache=True) as model:
        model.generate(TOKENS[:130], 1)
        reply = model.generate(TOKENS, 1, top_logprobs=20)
    assert reply.request.cached_tokens >= 128
    ids, found = map(list, zip(*reply.scores[0].tops.items(), strict=True))
    errors = found - reference.exact[-1, ids]
    assert np.abs(errors - errors.mean()).max() <= reference.factor * reference.own[0]
    check_prefill(build_dir, device, folder, TOKENS, reference, [20, 131])


def test_latent_attention_on_the_emulated_gpu(build_dir, emulate, source):
    """Rows of 576 need larger slots, and the values are streamed from the keys' cache."""
    folder, reference = source("glm")
    check_prefill(build_dir, "cuda", folder, TOKENS, reference, [136], emulate)


def test_layers_that_share_keys_share_their_memory(library, tmp_path):
    sizes = []
    for config in (CASES["gemma4-e"].config, gemma4(72, 4, 2, 100, **FIRST_THREE)):
        with Model(library, random_model(tmp_path, config), kv_tokens=256) as model:
            sizes.append(model.info.kv_bytes)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("name", CONFIG_CASES)
def test_config_is_read_as_transformers_does(library, name, tmp_path):
    check(library, write_family(tmp_path, CONFIG_CASES[name]))


@pytest.mark.parametrize(
    "family",
    [
        "ministral3",
        "gpt_oss",
        "gemma4_text",
        "gemma4_unified_text",
        "deepseek_v3",
        "glm4_moe_lite",
        "lfm2",
    ],
)
def test_absent_keys_are_those_of_transformers(library, tmp_path, family):
    manifests = [
        library.emit(f"random:{write_json(tmp_path, 'config.json', config)}", "manifest")
        for config in ({"model_type": family}, AutoConfig.for_model(family).to_dict())
    ]
    assert manifests[0] == manifests[1]


@pytest.mark.parametrize("name", [name for name in CASES if name != "ministral3"])
def test_ranks(library, device_of, source, name):
    folder, reference = source(name)
    with Model(library, folder, device_of(2), threads=2, ranks=2, max_context=300) as model:
        assert reference.accepts(model.logits(TOKENS))


@pytest.mark.parametrize("name", ["gpt_oss-f32", "gemma4-e", "deepseek", "lfm2"])
def test_adapter_matches_merged_weights(library, name, tmp_path):
    case = (CASES | CONFIG_CASES)[name]
    base = write_family(tmp_path / "base", case)
    only = r"\.(\w+_proj|\w+_mqa|per_layer_\w+|w\d)\.weight"
    is_adapted = lambda name: re.search(only, name) and ".experts." not in name  # noqa: E731
    adapter, merged = adapt_every_layer(base, tmp_path, 4, torch.float32, chosen=is_adapted)
    check(library, base, merged, case.dtype, lora=bytes(adapter))


def test_packing_a_scaled_embedding_changes_no_bit(open_model, source):
    logits = []
    for weights in (b"stored", b"packed"):
        with open_model(source("gemma4-e")[0], weight_format=weights) as model:
            logits.append(model.logits(FEW[:4]))
    assert np.array_equal(*logits)


def test_experts_with_no_gate(build_dir, tmp_path):
    """The square of relu(up) is what a ReLU gate gives if its matrix equals up's."""
    case = Case(qwen(*TINY, 6, 2, 24, hidden_act="relu"), torch.float32)
    config, tensors = read_folder(write_family(tmp_path / "gated", case))
    ups = {name: x for name, x in tensors.items() if "gate_proj" not in name}
    gates = {name.replace("up_proj", "gate_proj"): x.clone() for name, x in ups.items()}
    reference = Reference(write_folder(tmp_path / "gated", config, ups | gates), FEW)
    command = [build_dir / "fata_variant", "logits", write_folder(tmp_path, config, ups)]
    command += ["--device", "cpu", "--tokens", ",".join(map(str, FEW)), "-o", tmp_path / "out.npy"]
    subprocess.run(command, check=True)
    assert reference.accepts(np.load(tmp_path / "out.npy"))


def test_mxfp4_experts(build_dir, open_model, device, source, tmp_path):
    """transformers turns random codes and scales into the plain checkpoint."""
    config, plain = read_folder(source("gpt_oss")[0])
    published = dict(plain)
    generator = torch.Generator().manual_seed(3)
    for name in [name for name in plain if name.endswith("_proj")]:
        count, inputs, outputs = published.pop(name).shape
        shape = (count, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        sizes = plain[name].float().std(1)[..., None].log2().round()
        scales = (125 + sizes + torch.randint(2, shape, generator=generator)).to(torch.uint8)
        published |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    reference = Reference(write_folder(tmp_path / "plain", config, plain), TOKENS)
    config["quantization_config"] = {"quant_method": "mxfp4"}
    folder = write_folder(tmp_path / "published", config, published)
    assert b"mxfp4" in Fata(build_dir)("compile", folder, "--emit", "mugraph").stdout
    with open_model(folder, max_context=300) as model:
        assert reference.accepts(model.logits(TOKENS))
    check_prefill(build_dir, device, folder, TOKENS, reference, [20, 131])
    del published["model.layers.1.mlp.experts.down_proj_scales"]
    refused(INVALID, "down_proj_scales", open_model, write_folder(tmp_path, config, published))


@pytest.mark.parametrize("form", ["fp8-blocks", "awq-64", "gptq-order"])
def test_quantised_latent_attention(library, form, tmp_path):
    """The bands of kv_b_proj begin inside tiles, and inside blocks of scales."""
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 192, "qk_nope_head_dim": 20, "v_head_dim": 32}
    config = latent("deepseek_v3", 128, 4, 4, 2, first_k_dense_replace=2, **sizes)
    base = write_family(tmp_path / "base", Case(config | {"intermediate_size": 64}))
    check(library, *write_published(base, tmp_path, PUBLISHED[form]), torch.bfloat16)


def test_ministral_as_it_is_published(library, tmp_path):
    base = write_family(tmp_path / "base", CONFIG_CASES["mistral3"])
    case = PUBLISHED["fp8-tensor"]
    case = type(case)(case.scheme, others={"vision_tower": None})
    check(library, *write_published(base, tmp_path, case), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "unused", "surplus"),
    [
        ("deepseek", "layers.2.eh_proj", "layers.3.eh_proj"),
        ("gemma4-e", "layers.4.self_attn.k_proj", "layers.4.self_attn.kv_proj"),
    ],
)
def test_only_what_transformers_drops_is_passed_over(
    build_dir, library, source, name, unused, surplus, tmp_path
):
    folder = source(name)[0]
    config, tensors = read_folder(folder)
    tensors[f"model.{unused}.weight"] = torch.ones(2, 2)
    write_folder(tmp_path, config, tensors)
    Fata(build_dir)("compile", tmp_path, "--emit", "manifest", "-o", tmp_path / "fata.manifest")
    with Model(library, folder) as plain, Model(library, tmp_path) as model:
        assert np.array_equal(model.logits(FEW[:3]), plain.logits(FEW[:3]))
    tensors[f"model.{surplus}.weight"] = torch.ones(2, 2)
    refused(UNSUPPORTED, surplus, Model, library, write_folder(tmp_path, config, tensors))


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4-e", "gemma4-experts", "glm"])
def test_products_and_attention_stream(build_dir, source, name):
    code = Fata(build_dir)("compile", source(name)[0], "--emit", "cuda").stdout.decode()
    streaming = {
        re.search(r"first used by (?:layers\.\d+\.)?(\S+)\.", block)[1]
        for block in code.split("\n// Block graph ")[1:]
        if re.search(r"typedef (Contraction|Attention)<", block)
    }
    assert streaming >= {"q", "attention", "o", "gate_up", "head"}
    assert name != "glm" or streaming >= {"absorb", "expand"}
    assert b"fence" not in Fata(build_dir)("compile", source(name)[0], "--emit", "plan").stdout


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("glm", '", 24, 64)', '", 25, 64)', "takes 40 from 25 on, of every 64"),
        ("gpt_oss", '", 1, 2)', '", 1, 65)', "the limit is 64"),
        ("lfm2", "iota(rows)", "iota(-2)", "negative"),
    ],
)
def test_a_bad_manifest_is_refused(build_dir, source, tmp_path, name, old, new, words):
    text = Fata(build_dir)("compile", source(name)[0], "--emit", "manifest").stdout.decode()
    (tmp_path / "fata.manifest").write_text(text.replace(old, new))
    write_json(tmp_path, "config.json", {})
    assert words in Fata(build_dir)("compile", f"random:{tmp_path}", status=1).stderr


DEEPSEEK = CASES["deepseek"].config
REFUSED = {
    "n_group is 5": (INVALID, DEEPSEEK | {"n_group": 5}),
    "the chosen hold 13": (INVALID, DEEPSEEK | {"num_experts_per_tok": 13}),
    "scoring_func": (UNSUPPORTED, DEEPSEEK | {"scoring_func": "softmax"}),
    "mlp_layer_types": (INVALID, CASES["glm"].config | {"mlp_layer_types": ["dense"]}),
    "neither conv": (INVALID, CASES["lfm2"].config | {"layer_types": ["conv"]}),
    "swiglu_limit": (UNSUPPORTED, CASES["gpt_oss"].config | {"swiglu_limit": 6}),
    "no earlier layer": (INVALID, gemma4(*TINY, num_kv_shared_layers=1)),
    "later tokens": (UNSUPPORTED, gemma4(*TINY, use_bidirectional_attention="all")),
    "1.hidden_size": (UNSUPPORTED, gemma4(*TINY, per_layer_config={"1": {"hidden_size": 8}})),
    "layer 0": (UNSUPPORTED, gemma4(*TINY, per_layer_config={"0": {"head_dim": 8}})),
    "mistral4": (UNSUPPORTED, wrapped("mistral3", {"model_type": "mistral4"})),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals_name_the_key(library, tmp_path, words):
    status, config = REFUSED[words]
    refused(status, words, Model, library, random_model(tmp_path, config))
