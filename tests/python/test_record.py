"""The parts of bench/record.py that need no GPU."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from fata_cli import Fata

BENCH = Path(__file__).resolve().parents[2] / "bench"
sys.path.append(str(BENCH))

import chart  # noqa: E402
import energy  # noqa: E402
import figures  # noqa: E402
import rivals  # noqa: E402
import shapes  # noqa: E402
import torch_step  # noqa: E402

SVG = "{http://www.w3.org/2000/svg}"
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 48,
    "vocab_size": 96,
}


def tiny_model(shape, **changes):
    config = shapes.read_config(shape) | TINY | changes
    if "num_experts" in config:
        config |= {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
    torch.manual_seed(0)
    model = rivals.random_model(config, "cpu", torch.float32)
    # So that attention and routing are far from uniform.
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.2)
    return model


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ("llama-3.2-1b", {}),
        ("qwen3-8b", {}),
        ("qwen3-30b-a3b", {}),
        ("qwen3-30b-a3b", {"norm_topk_prob": False}),
    ],
)
@torch.no_grad()
def test_the_pytorch_step_gives_the_logits_of_transformers(monkeypatch, shape, changes):
    # Compiling would take a minute.
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model = tiny_model(shape, **changes)
    prompt = torch.randint(TINY["vocab_size"], (1, 9))
    expected = model(prompt, use_cache=True)
    step = torch_step.Step(model, 9)
    for layer, cached in zip(step.layers, expected.past_key_values.layers, strict=True):
        layer.keys[:, :, :-1] = cached.keys[:, :, :-1]
        layer.values[:, :, :-1] = cached.values[:, :, :-1]
    step.token.copy_(prompt[:, -1])
    torch.testing.assert_close(step(), expected.logits[:, -1], atol=1e-4, rtol=1e-4)
    assert step.token == expected.logits[0, -1].argmax()
    # The model now has views of the step's matrices.
    torch.testing.assert_close(model(prompt).logits, expected.logits)


@torch.no_grad()
def test_generate_only_decodes():
    model = tiny_model("qwen3-0.6b")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    decode = rivals.generate_decoder(model)
    rows = []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel()))
    assert decode() == decode() == rivals.GENERATE_STEPS
    assert rows == [1] * 2 * rivals.GENERATE_STEPS


@pytest.mark.parametrize("shape", ["llama-3.2-1b", "qwen3-0.6b", "qwen3-8b", "qwen3-30b-a3b"])
def test_a_config_is_of_the_shape_that_fata_has(build_dir, tmp_path, shape):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(shapes.read_config(shape)))
    own, read = (
        Fata(build_dir)("compile", f"random:{name}", "--emit", "graph").stdout
        for name in (shape, path)
    )
    assert own and own == read


def test_power_is_taken_between_updates_of_the_counter(monkeypatch):
    now = [0.033]

    def sleep(seconds):
        now[0] += seconds

    monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: now[0], sleep=sleep))
    counter = SimpleNamespace(joules=lambda: 500 * (now[0] // 0.1) * 0.1)
    assert energy.mean_watts(counter) == pytest.approx(500, rel=0.005)
    with pytest.raises(OSError, match="stands still"):
        energy.mean_watts(SimpleNamespace(joules=lambda: 7))


def test_without_nvml_there_is_no_energy(monkeypatch, capsys):
    def refuse():
        raise OSError("Not Supported")

    monkeypatch.setattr(energy, "Counter", refuse)
    assert energy.joules_a_token(lambda: 1) is None
    assert "Not Supported" in capsys.readouterr().err


def record(*arguments):
    command = [sys.executable, BENCH / "record.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_saved_figures_give_the_table_and_the_chart(tmp_path):
    times = {"fata": 5.0, "no_megakernel": 6.0, "pytorch": 6.5, "transformers": 49.0}
    rows = [
        figures.Row("a<b", "stored", 15e9, 3125, 0.96, times, {"fata": 2.5}),
        figures.Row("a<b", "packed", 12e9, 3125, 0.96, {"fata": 4.0}),
        figures.Row("failed"),
    ]
    saved, drawn = tmp_path / "figures.json", tmp_path / "chart.svg"
    figures.save(figures.Figures(rows, "R&D card", 3125), saved)
    result = record("--from", saved, "--chart", drawn)
    assert result.returncode == 0, result.stderr
    assert "| a<b | `stored` | 4.80 | 5.00 | 96.0% | 6.00 | 6.50 | 49.0 |" in result.stdout

    svg = ElementTree.parse(drawn)
    texts = [text.text for text in svg.iter(f"{SVG}text")]
    assert {"a<b", "Fata, packed", "49.0", "2.50 J", "not measured"} <= set(texts)
    assert any(text.startswith("R&D card") for text in texts)
    packed, stored, *_, cut = (float(bar.get("width")) for bar in svg.iterfind(f"*/{SVG}rect"))
    assert packed / stored == pytest.approx(0.8, abs=0.01)
    assert cut == chart.BAR_WIDTH

    saved.write_text('{"format": 2}')
    assert "the format is 2, expected 1" in record("--from", saved, "--chart", drawn).stderr


def test_a_failure_leaves_a_gap(build_dir, tmp_path):
    good, bad, saved = (tmp_path / f"{name}.json" for name in ("good", "bad", "figures"))
    good.write_text(json.dumps({"model_type": "llama", **TINY}))
    bad.write_text('{"model_type": "unheard"}')
    flags = ["--build", build_dir, "--device", "cpu", "--only", "fata", "--json", saved]
    result = record(bad, good, *flags, "--chart", tmp_path / "chart.svg")
    assert result.returncode == 1
    assert "unheard" in result.stderr
    failed, measured = figures.load(saved).rows
    assert not failed.ms
    assert measured.ms.keys() == {"fata", "no_megakernel"}
