"""A folder with a manifest runs from it, with no family's code, and gives the family's bits."""

import json
import re
import shutil
import subprocess

import family_cases
import numpy as np
import pytest
import torch
from conftest import ROOT
from expert_cases import fuse_experts, mixtral, qwen
from fata_cli import Fata, random_model
from fata_server import COMPLETIONS, Server
from libfata import INVALID, UNSUPPORTED, FataError, Model
from model_cases import (
    TIED,
    YARN,
    Case,
    decoder,
    gpt2,
    some_tokens,
    write_byte_tokenizer,
    write_json,
)
from quantized_cases import PUBLISHED, read_folder, write_folder, write_published
from test_families import CONFIG_CASES, TINY, gemma3, longrope, phi3
from test_lora import adapt_every_layer, write_base

FILE = "fata.manifest"
EXAMPLE = ROOT / "examples/small.manifest"
LONG = {"rope_scaling": longrope(12), "original_max_position_embeddings": 100}
FAMILIES = {
    "llama": Case(decoder("llama", 48, 2, 1, 50, 263, rope_scaling=YARN, **TIED), bare=True),
    "qwen2": Case(decoder("qwen2", *TINY), torch.float32),
    "qwen3": CONFIG_CASES["qwen3-layer-types"],
    "qwen3_moe": Case(qwen(48, 2, 1, 50, 4, 2, 24, mlp_only_layers=[1])),
    "mistral": CONFIG_CASES["mistral-no-window"],
    "ministral": CONFIG_CASES["ministral"],
    "mixtral": Case(mixtral(48, 2, 1, 50, 3, 2)),
    "gemma3_text": Case(gemma3(*TINY, head_dim=16, sliding_window=30, sliding_window_pattern=2)),
    "gemma3": CONFIG_CASES["gemma3-with-vision"],
    "phi3": Case(phi3(*TINY, **LONG)),
    "gpt2": Case(gpt2(48, 2, 99, n_inner=50), torch.float16),
    "ministral3": family_cases.CASES["ministral3"],
    "mistral3": family_cases.CONFIG_CASES["mistral3"],
    "gpt_oss": family_cases.CONFIG_CASES["gpt_oss-f32"],
    "gemma4_text": family_cases.CASES["gemma4-e"],
    "gemma4": family_cases.CONFIG_CASES["gemma4-wrapped"],
    "gemma4_unified_text": family_cases.CONFIG_CASES["gemma4_unified_text"],
    "gemma4_unified": family_cases.CONFIG_CASES["gemma4_unified"],
    "deepseek_v3": family_cases.CASES["deepseek"],
    "lfm2": family_cases.CASES["lfm2"],
    "glm4_moe_lite": family_cases.CONFIG_CASES["glm-layer-types"],
}
TOKENS = some_tokens(99, 70)


def export(build_dir, folder, *flags):
    """A copy of the model that no family can run, since its config has lost the model's keys."""
    copy = shutil.copytree(folder, folder.with_name(folder.name + "-exported"))
    Fata(build_dir)("compile", folder, "--emit", "manifest", "-o", copy / FILE, *flags)
    config = json.loads((copy / "config.json").read_text())
    kept = {key: config[key] for key in ("quantization_config", "eos_token_id") if key in config}
    write_json(copy, "config.json", kept)
    return copy


def answers(library, folder, **options):
    """The logits of single steps, and the scores of a reply that follows prefill."""
    with Model(library, folder, threads=1, **options) as model:
        reply = model.generate(TOKENS, 4, ignore_eos=True, top_logprobs=5)
        return model.logits(TOKENS[:8]).tobytes(), reply.scores, model.info.context


def test_every_family_has_a_case(build_dir, tmp_path):
    refusal = Fata(build_dir)("compile", random_model(tmp_path, {"model_type": "x"}), status=1)
    assert set(refusal.stderr.partition("Fata supports ")[2].strip().split(", ")) == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_the_same_from_its_manifest(build_dir, library, device, family, tmp_path):
    base = write_base(tmp_path, FAMILIES[family])
    copy = export(build_dir, base)
    assert answers(library, copy, device=device) == answers(library, base, device=device)
    printed = Fata(build_dir)("compile", copy, "--emit", "manifest").stdout
    assert printed == (copy / FILE).read_bytes()


def test_a_manifest_may_be_given_as_text(build_dir, library, tmp_path):
    base = write_base(tmp_path, FAMILIES["qwen2"])
    copy = export(build_dir, base)
    text = (copy / FILE).read_bytes()
    (copy / FILE).write_text("not read")
    assert answers(library, copy, manifest=text) == answers(library, base)
    with pytest.raises(FataError, match="the manifest: line 1"):
        Model(library, base, manifest=b"fata 1")


def test_experts_that_are_stored_as_stacks(build_dir, library, tmp_path):
    fused = fuse_experts(write_base(tmp_path, FAMILIES["mixtral"]), tmp_path / "fused")
    assert answers(library, export(build_dir, fused)) == answers(library, fused)


def test_long_factors_are_chosen_as_the_manifest_is_printed(build_dir, library, tmp_path):
    base = write_base(tmp_path, FAMILIES["phi3"])
    long = answers(library, export(build_dir, base, "--max-context", 300))
    assert long == answers(library, base, max_context=300)
    assert long[0] != answers(library, base)[0]


def test_the_passes_apply_to_a_parsed_manifest(build_dir, library, tmp_path):
    """One manifest serves the plain model, and its GPTQ checkpoint with column orders."""
    base = write_base(tmp_path, Case(decoder("llama", 128, 4, 2, 256, 99)))
    adapter, _ = adapt_every_layer(base, tmp_path, 4, torch.bfloat16, head=True)
    published, _ = write_published(base, tmp_path, PUBLISHED["gptq-order"])
    plain, quantised = export(build_dir, base), export(build_dir, published)
    assert (plain / FILE).read_text() == (quantised / FILE).read_text()
    lora = {"lora": bytes(adapter)}
    assert answers(library, quantised, **lora) == answers(library, published, **lora)
    options = {"weight_format": b"int8", "ranks": 2, **lora}
    assert answers(library, plain, **options) == answers(library, base, **options)


def test_the_command_line_and_the_server(build_dir, tmp_path):
    fata, base = Fata(build_dir), write_base(tmp_path, FAMILIES["llama"])
    write_byte_tokenizer(base, 2)
    copy = export(build_dir, base)
    request = {"prompt": "Hello", "max_tokens": 6, "temperature": 0}
    seen = []
    for folder in (base, copy):
        flags = ["--device", "cpu", "--threads", 1]
        ran = fata("run", folder, "Hello", "--max-tokens", 6, *flags).stdout
        with Server(build_dir, tmp_path, folder) as server:
            seen.append((ran, server.json(COMPLETIONS, request)["choices"]))
    assert seen[0] == seen[1]
    assert fata.json("bench", copy, "--context", 64, "--json", *flags)["ms_per_token"] > 0


def test_a_shell_can_redirect_the_manifest_into_its_folder(build_dir, library, tmp_path):
    base = write_base(tmp_path, FAMILIES["qwen2"])
    before = answers(library, base)
    with (base / FILE).open("wb") as file:
        with pytest.raises(FataError, match=f"{FILE}: line 1, column 1: expected 'manifest 1'"):
            Model(library, base)
        Fata(build_dir)("compile", base, "--emit", "manifest", stdout=file)
    (base / FILE).write_bytes(b"\xef\xbb\xbf" + (base / FILE).read_bytes().replace(b"\n", b"\r\n"))
    assert answers(library, base) == before


def test_what_a_manifest_cannot_hold_is_said(build_dir):
    fata = Fata(build_dir)
    assert fata("compile", "random:gpt2", "--emit", "manifest").stderr == ""
    assert "holds no" in fata("compile", "random:gpt2", "--emit=manifest", "--lora=random:2").stderr
    program = ROOT / "examples/ffn.fata"
    assert "only a model has one" in fata("compile", program, "--emit=manifest", status=1).stderr


@pytest.fixture
def example(tmp_path):
    """The example's folder, with float32 weights in place of the bf16 that it declares."""
    generator = torch.Generator().manual_seed(3)
    shapes = {"embed": (300, 64), "norm": (64,)} | dict.fromkeys("qkvo", (64, 64))
    tensors = {
        f"model.{name}.weight": torch.randn(shape, generator=generator) / 6
        for name, shape in shapes.items()
    }
    folder = write_folder(tmp_path / "example", {}, tensors)
    (folder / FILE).write_text(re.sub(r"bf16\[slots", "f32[slots", EXAMPLE.read_text()))
    return folder


def example_logits(folder, tokens):
    w = {name.split(".")[-2]: tensor.double() for name, tensor in read_folder(folder)[1].items()}
    x = w["embed"][tokens]
    n = torch.rms_norm(x, [64], eps=1e-6)
    q, k, v = ((n @ w[name].T).view(-1, 4, 16).transpose(0, 1) for name in "qkv")
    behind = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
    bias = -(0.25 ** torch.arange(1, 5).double()).view(4, 1, 1) * behind
    bias = bias.masked_fill((behind < 0) | (behind >= 40), -torch.inf)
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    x = x + mixed.transpose(0, 1).flatten(1) @ w["o"].T
    return (torch.rms_norm(x, [64], w["norm"], 1e-6) @ w.get("lm_head", w["embed"]).T).numpy()


@pytest.mark.parametrize("has_own_head", [False, True])
def test_a_written_manifest_matches_pytorch(open_model, example, has_own_head):
    config, tensors = read_folder(example)
    if has_own_head:
        tensors["lm_head.weight"] = tensors["model.embed.weight"].flip(0)
        write_folder(example, config, {name: x.clone() for name, x in tensors.items()})
    expected = example_logits(example, TOKENS)
    with open_model(example) as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=2e-5)
        score = model.generate(TOKENS, 1, top_logprobs=0).scores[0]
    best = torch.tensor(expected[-1]).log_softmax(0).max(0)
    assert (score.token, score.logprob) == (
        best.indices,
        pytest.approx(best.values.item(), abs=2e-5),
    )


def test_a_weight_may_be_a_scalar(open_model, example):
    expected = -2 * example_logits(example, TOKENS[:4])
    config, tensors = read_folder(example)
    tensors["model.scale"] = torch.tensor(-2.0)
    write_folder(example, config, {name: x.clone() for name, x in tensors.items()})
    scaled = 'weight "model.scale": f32[]\noutput logits = "model.scale" *'
    (example / FILE).write_text((example / FILE).read_text().replace("output logits =", scaled))
    with open_model(example) as model:
        np.testing.assert_allclose(model.logits(TOKENS[:4]), expected, atol=4e-5)


@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("model.k.", "model.key.", INVALID, "has no tensor model.key.weight"),
        ("[300, 64]", "[301, 64]", INVALID, "embed.weight has shape [300, 64], expected [301, 64]"),
        ("bf16[64] gain", "f32[1] table(1)", UNSUPPORTED, "norm.weight has no place in this alibi"),
        ("manifest 1", "manifest 2", UNSUPPORTED, f"{FILE}: line 4, column 10: unknown format"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(library, example, old, new, status, message):
    (example / FILE).write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(FataError, match=re.escape(message)) as caught:
        Model(library, example)
    assert caught.value.status == status


def test_the_engine_includes_no_header_of_the_families():
    users = [*ROOT.glob("src/engine/**/*.c"), *ROOT.glob("src/api/*.c")]
    command = ["cc", "-MM", "-MG", "-I", ROOT / "src", "-I", ROOT / "include", *users]
    headers = subprocess.check_output(command, text=True)
    assert "model/model.h" in headers
    assert re.findall(r"model/(?:families/\w+|builder|decoder|layers)\.h", headers) == []
