"""fata.export, against the models' own logits. export_survey.py does the same for every kind."""

import json
import math
import os
import re
import subprocess
import sys

import fata
import numpy as np
import pytest
import torch
from conftest import ROOT
from export_cases import (
    MOST_ERROR,
    error_ratio,
    errors,
    own_logits,
    some_tokens,
    tiny_config,
    tiny_model,
)
from fata._export import check, export
from fata._export.folder import load
from fata_cli import Fata
from libfata import Ask, Model
from quantized_cases import PUBLISHED, write_published
from test_formats import write_rounded
from test_llm_changes import check_scores
from test_llm_loaded import open_llm
from test_lora import adapt_every_layer
from transformers import AutoModelForCausalLM, GraniteForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.granite.modeling_granite import eager_attention_forward

FILE = "fata.manifest"
# Each has something that the others lack.
SAMPLE = {
    "gemma2": "capped scores, windows and a tied head",
    "gpt_neox": "a fused qkv, partial RoPE and parallel residuals",
    "cohere2": "interleaved RoPE, and layers with none",
    "bloom": "ALiBi, and no attention interface",
    "bart": "learned positions with an offset, and unused weights",
    "deepseek_v2": "latent attention, complex RoPE and shared experts",
    "ernie4_5_moe": "a router that ranks computed scores",
    "gpt_oss": "sinks, and experts with biases",
    "gemma3n_text": "shared keys, and embeddings for each layer",
}
TOKENS = some_tokens(50)


def logits_of(library, folder, **options):
    with Model(library, folder, threads=1, max_batch=1, **options) as model:
        return model.logits(TOKENS[:20])


def assert_exact(library, folder, model, **options):
    found = logits_of(library, folder, **options)
    np.testing.assert_allclose(found, own_logits(model, TOKENS[:20]), atol=1e-4)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """A model, its checkpoint and its export."""
    folder, model = tmp_path_factory.mktemp("granite"), tiny_model("granite", logits_scaling=2.0)
    model.save_pretrained(folder / "saved", max_shard_size="300KB")
    assert export.main([str(folder / "saved"), str(folder / "exported")]) == 0
    return model, folder / "saved", folder / "exported"


@pytest.mark.parametrize("kind", SAMPLE)
def test_a_kind_matches_transformers(library, device, kind, tmp_path):
    assert error_ratio(library, tiny_model(kind), tmp_path, device) <= MOST_ERROR


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("mamba", "backbone.layers.0.mixer: update_conv_state: it needs recurrent state"),
        ("recurrent_gemma", "layers.0.temporal_block: conv1d_state: it needs recurrent state"),
        ("xlstm", "backbone: rnn_state: it needs recurrent state"),
        ("minimax", r"model: modeling_minimax.py:\d+ raised .*cache of its own"),
        ("gpt_neo", "h.1.attn.attention: attention: its mask does not follow"),
        ("rembert", "at position 0 its logits differ"),
    ],
)
def test_what_a_manifest_cannot_state_is_refused(kind, message, tmp_path):
    with pytest.raises(fata.UnsupportedError, match=message):
        fata.export(tiny_model(kind), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_the_folder_links_to_the_checkpoint(build_dir, library, granite):
    model, saved, exported = granite
    assert [path.name for path in exported.iterdir() if not path.is_symlink()] == [FILE]
    assert {path.resolve() for path in exported.iterdir() if path.is_symlink()} == {
        *saved.iterdir()
    }
    assert_exact(library, exported, model)
    assert "fata export MODEL FOLDER" in Fata(build_dir)("compile", saved, status=1).stderr
    assert "python -m fata export" in Fata(build_dir)("export", status=2).stderr


def test_ranks_adapters_formats_batches_and_drafts_work(library, granite, tmp_path):
    model, _, exported = granite
    assert_exact(library, exported, model, ranks=2)
    model.save_pretrained(tmp_path / "base")
    adapter, merged = adapt_every_layer(tmp_path / "base", tmp_path, 4, torch.float32, head=True)
    merged = AutoModelForCausalLM.from_pretrained(merged)
    assert_exact(library, exported, merged, lora=bytes(adapter))
    rounded = AutoModelForCausalLM.from_pretrained(
        write_rounded(tmp_path / "base", tmp_path, "int8")
    )
    assert_exact(library, exported, rounded, weight_format=b"int8")
    with Model(library, exported, threads=1) as own:
        asks = [Ask(TOKENS[:n] * 2, 6, ignore_eos=True, top_logprobs=2) for n in (3, 50, 9)]
        alone = [own.batch([ask])[0] for ask in asks]
        assert own.batch(asks) == alone
        assert own.generate(TOKENS[:9] * 2, 6, True, speculate=True).tokens == alone[2].tokens


def test_a_quantised_checkpoint_is_read_as_it_is(library, tmp_path):
    tiny_model("granite", hidden_size=128, intermediate_size=256).save_pretrained(tmp_path / "base")
    quantized, values = write_published(tmp_path / "base", tmp_path, PUBLISHED["awq"])
    fata.export(quantized, tmp_path / "exported")
    assert_exact(library, tmp_path / "exported", AutoModelForCausalLM.from_pretrained(values))


def test_a_loaded_model_links_only_to_weights_that_it_still_has(library, granite, tmp_path):
    _, saved, _ = granite
    model = AutoModelForCausalLM.from_pretrained(saved)
    fata.export(model, tmp_path / "out")
    assert all(path.is_symlink() for path in (tmp_path / "out").glob("*.safetensors"))
    model.model.layers[2].mlp.up_proj.weight.data *= 2
    model.model.layers[1].mlp.act_fn = torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.ELU())
    stored = {path: path.read_bytes() for path in saved.iterdir()}
    with pytest.raises(fata.InvalidError, match="holds other files"):
        fata.export(model, saved)
    fata.export(model, tmp_path / "out")
    assert_exact(library, tmp_path / "out", model)
    assert {path: path.read_bytes() for path in saved.iterdir()} == stored


def test_a_large_model_is_checked_on_its_distinct_layers(monkeypatch, tmp_path):
    monkeypatch.setattr(check, "MOST_WEIGHTS", 0)
    with torch.device("meta"):
        config = tiny_config("gemma2", num_hidden_layers=6, vocab_size=70001)
        model = AutoModelForCausalLM.from_config(config)
    ran = set()
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(
            lambda _, __, x, i=index: ran.add(i) if x.shape[1] == 44 else None
        )
    fata.export(model, tmp_path / "out")
    assert ran == {0, 1, 2}  # The first reads the embedding, and then windows alternate.
    assert (tmp_path / "out" / FILE).read_text().count("\nstate ") == 12
    model.model.layers[4].register_forward_hook(lambda _, __, x: x.roll(1, 1))
    with pytest.raises(fata.UnsupportedError, match="its logits differ"):
        fata.export(model, tmp_path / "other")


def test_a_large_checkpoints_integer_buffers_are_read(library, monkeypatch, tmp_path):
    class Hashed(GraniteForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("aliases", torch.zeros(config.vocab_size, dtype=torch.int64))

        def forward(self, input_ids, **keywords):
            return super().forward(self.aliases[input_ids], **keywords)

    model = Hashed(tiny_config("granite", num_hidden_layers=1)).eval()
    model.aliases.copy_(torch.randperm(len(model.aliases)))
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(check, "MOST_WEIGHTS", 0)
    monkeypatch.setattr(AutoModelForCausalLM, "from_config", lambda config, **_: Hashed(config))
    fata.export(tmp_path, tmp_path)
    assert_exact(library, tmp_path, model)


def write_in_place(x):
    y = x.clone()
    halves = y.view(*y.shape[:-1], 2, -1)
    y[..., ::3] *= 2
    halves[..., 1, :4] = halves[..., 0, 4:8].sin()
    z = torch.zeros(x.shape)
    z[..., 5:] += y[..., :-5]
    return z + halves.flatten(-2)


def choose(x):
    values, indices = x.view(*x.shape[:-1], 8, 8).topk(3, dim=-2)
    kept = torch.zeros_like(x).view(*x.shape[:-1], 8, 8).scatter(-2, indices, values).flatten(-2)
    return kept.flip(-1) + x.gather(-1, x.argmax(-1, keepdim=True)) + x.min(-1, keepdim=True)[0]


def bend(x):
    return (
        (x * 4).floor() / 4 + torch.nn.functional.softplus(x) + x[..., :16].repeat(1, 1, 4).expm1()
    )


@pytest.mark.parametrize("function", [write_in_place, choose, bend])
def test_a_researchers_operators(function):
    model = tiny_model("granite", num_hidden_layers=1, vocab_size=263)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: function(x))
    check_scores(open_llm(model), model)


@pytest.mark.parametrize("persistent", [True, False])
def test_state_in_a_buffer_is_refused(persistent):
    def drift(module, _, x):
        before = module.total.clone()
        module.total += x[0, -1]
        return x + before

    model = tiny_model("granite", num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.register_buffer("total", torch.zeros(64), persistent)
    mlp.register_forward_hook(drift)
    with pytest.raises(fata.UnsupportedError, match="mlp: total: it needs recurrent state|differ"):
        open_llm(model)
    assert not mlp.total.any()


def test_a_context_ends_where_the_code_takes_another_path():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope |= {"original_max_position_embeddings": 60, "rope_theta": 1e4}
    assert open_llm(tiny_model("granite", rope_parameters=rope)).context == 60
    # Its table of 128 positions begins after the padding's id.
    assert open_llm(tiny_model("roberta")).context == 126


def assert_long_replies_match(model):
    """Alone, and then in a batch that finds the first prompt in the prefix cache."""
    llm, long = open_llm(model), some_tokens(330)
    for prompts in [long], [long, long[:200] + some_tokens(70, 1), long[:5]]:
        replies = llm.generate(prompts, max_tokens=3, ignore_eos=True, logprobs=5)
        for prompt, reply in zip(prompts, replies, strict=True):
            logits = torch.tensor(own_logits(model, prompt + reply.tokens)[len(prompt) - 1 : -1])
            for row, found in zip(logits.log_softmax(-1), reply.logprobs, strict=True):
                assert [*found.top.values()] == pytest.approx(row[[*found.top]].tolist(), abs=1e-4)
    assert replies[0].cached_tokens


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama4_text", {"attention_chunk_size": 96, "floor_scale": 70}),
        ("olmo3", {"sliding_window": 100}),
    ],
)
def test_windows_chunks_and_scales_that_act_after_the_check(kind, keys):
    assert_long_replies_match(tiny_model(kind, max_position_embeddings=512, **keys))


def test_a_hooks_arithmetic_on_late_positions():
    def shift(_, __, keywords, x):
        at = keywords["position_ids"].unsqueeze(-1)
        return x + (100 - at) % 7 * 0.1 + (at + (2**31 - 100) > 0) + table[(at / 3).long()]

    model, table = (
        tiny_model("granite", num_hidden_layers=1, max_position_embeddings=512),
        torch.randn(200),
    )
    model.model.layers[0].register_forward_hook(shift, with_kwargs=True)
    assert_long_replies_match(model)


def patch_one_token(x):
    if x.shape[1] > 100:
        x[:, 100] = 1.0
    return x


def steer_the_tail(x):
    x[:, 100:] += 1.0
    return x


def mask_the_tail(x):
    return x * (torch.arange(x.shape[1]) < 100).unsqueeze(-1)


def steer_prompts(x):
    return x + 1.0 if x.shape[1] > 1 else x


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "function", [patch_one_token, steer_the_tail, mask_the_tail, steer_prompts]
)
def test_a_hook_that_acts_only_on_prompts_is_refused(function, is_large, monkeypatch):
    """The model is exported already, and the hook leaves its single step as it was."""
    monkeypatch.setattr(check, "MOST_WEIGHTS", 0 if is_large else check.MOST_WEIGHTS)
    model, functions = tiny_model("granite", num_hidden_layers=3), [lambda x: x]
    model.model.layers[2].mlp.register_forward_hook(lambda _, __, x: functions[0](x))
    llm = open_llm(model)
    functions[0] = function
    with pytest.raises(fata.UnsupportedError, match="treats? a prompt .*unlike"):
        llm.generate(some_tokens(110), max_tokens=1)


def sharpen(query, keys, values):
    return query * max(1.0, math.log(keys.shape[2], 64)), keys, values


def forget(query, keys, values):
    start = -64 if query.shape[2] == 1 else 0
    return query, keys[:, :, start:], values[:, :, start:]


@pytest.mark.parametrize("change", [sharpen, forget])
def test_attention_that_counts_its_keys_is_refused(change, monkeypatch):
    def forward(self, hidden_states, attention_mask, past_key_values=None, **_):
        query, keys, values = (
            each(hidden_states).unflatten(-1, (-1, 16)).transpose(1, 2)
            for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        if past_key_values is not None:
            keys, values = past_key_values.update(keys, values, self.layer_idx)
        eager = eager_attention_forward
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
        x, _ = attend(self, *change(query, keys, values), attention_mask, scaling=self.scaling)
        return self.o_proj(x.flatten(2)), None

    model = tiny_model("granite", num_hidden_layers=1)
    monkeypatch.setattr(type(model.model.layers[0].self_attn), "forward", forward)
    with pytest.raises(fata.UnsupportedError, match="self_attn: .* a past of 127 tokens unlike"):
        open_llm(model)


@pytest.mark.parametrize("kind", ["olmoe", "gpt_oss", "deepseek_v3"])
def test_an_llm_exports_a_loaded_model_once(kind, monkeypatch):
    model = tiny_model(kind, num_hidden_layers=2, vocab_size=263)
    llm = open_llm(model)
    monkeypatch.delattr(fata._llm.loaded.exported, "make_manifest")
    before = check_scores(llm, model)
    model.model.layers[1].mlp.experts.down_proj.data *= 2
    assert check_scores(llm, model) != before


def test_a_loaded_models_stored_buffers_are_weights():
    model = tiny_model("gemma4_text", vocab_size=263, vocab_size_per_layer_input=263)
    llm = open_llm(model)
    before = check_scores(llm, model)
    model.model.layers[0].layer_scalar *= 2
    assert check_scores(llm, model) != before


def test_an_llm_exports_a_folder(granite):
    _, saved, exported = granite
    replies = [open_llm(x).generate(TOKENS, max_tokens=4, logprobs=2) for x in (saved, exported)]
    assert replies[0] == replies[1]


CODE = """
from transformers import GraniteConfig, GraniteForCausalLM

open({marker!r}, "w").close()

class OwnConfig(GraniteConfig):
    model_type = "own"

class OwnModel(GraniteForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """transformers copies a checkpoint's code to a package of its own."""
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)


def save_with_code(model, saved, marker):
    model.save_pretrained(saved)
    (saved / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((saved / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": classes}
    (saved / "config.json").write_text(json.dumps(config))


@pytest.mark.usefixtures("own_modules")
def test_only_the_code_of_the_commit_that_was_asked_for_runs(granite, tmp_path, monkeypatch):
    repository, asked, newest = tmp_path / "models--some--model", "a" * 40, "b" * 40
    for commit in asked, newest:
        save_with_code(granite[0], repository / "snapshots" / commit, tmp_path / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(newest)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    load(f"some/model@{asked}", repository / "snapshots" / asked, trust_remote_code=True)
    assert (tmp_path / asked).exists()
    assert not (tmp_path / newest).exists()


@pytest.mark.usefixtures("own_modules")
def test_a_checkpoints_code_runs_only_if_asked(library, granite, tmp_path, capsys):
    model, saved, marker = granite[0], tmp_path / "saved", tmp_path / "ran"
    save_with_code(model, saved, marker)
    assert export.main([str(saved), str(saved)]) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    with pytest.raises(fata.UnsupportedError, match="trust_remote_code=True"):
        open_llm(saved)
    assert not marker.exists()
    assert export.main([str(saved), str(saved), "--trust-remote-code"]) == 0
    assert marker.exists()
    assert_exact(library, saved, model)


def test_bad_input_is_named(granite, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "nothing"}')
    with pytest.raises(fata.InvalidError, match="no language model in .*nothing"):
        fata.export(tmp_path, tmp_path)
    with pytest.raises(fata.InvalidError, match="holds other files"):
        fata.export(granite[1], tmp_path)
    with pytest.raises(OSError, match="config.json"):
        fata.export(granite[1], tmp_path / "config.json")
    with pytest.raises(TypeError, match="model"):
        fata.export(torch.nn.Linear(1, 1), tmp_path)
    assert os.listdir(tmp_path) == ["config.json"]
    command = sys.executable, "-m", "fata", "export", "--help"
    usage = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": ROOT / "python"})
    assert usage.startswith(b"usage: fata export")


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_family_gets_the_same_plan_from_its_export(library, kind, tmp_path):
    more = {"norm_topk_prob": True} if kind == "qwen3_moe" else {}
    sizes = {"hidden_size": 512, "head_dim": 128, "num_hidden_layers": 2, "dtype": "bfloat16"}
    tiny_config(kind, **sizes, **more).save_pretrained(tmp_path)
    fata.export(tmp_path, tmp_path)
    for rows in 1, 64:
        plans = (
            library.emit(f"random:{path}", "plan", "sm_90", rows)
            for path in (tmp_path, tmp_path / "config.json")
        )
        exported, built_in = (re.sub(r'"[^"]*"|\bt\d+', "", plan) for plan in plans)
        assert exported == built_in


def test_a_wide_layer_norm_on_the_emulated_gpu(build_dir, emulate, tmp_path):
    """A warp sums a row of over 2,048 in batches, of which the last is ragged here."""
    model = tiny_model("nemotron", hidden_size=2312, num_hidden_layers=1)
    expected = own_logits(model, TOKENS[:3])
    fata.export(model.bfloat16(), tmp_path / "out")
    flags = "--device", "cuda", "--tokens", ",".join(map(str, TOKENS[:3])), "--kv-tokens", 64
    result = emulate(
        build_dir / "fata", "logits", tmp_path / "out", *flags, "-o", tmp_path / "x.npy"
    )
    assert result.returncode == 0, result.stderr
    found, theirs = np.load(tmp_path / "x.npy"), own_logits(model, TOKENS[:3])
    assert errors(found, expected).mean() <= MOST_ERROR * errors(theirs, expected).mean()
