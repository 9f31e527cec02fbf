"""bench/timeline.py, on a trace of the CPU."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from fata_cli import TINY_LLAMA, Fata, random_model

SCRIPT = Path(__file__).resolve().parents[2] / "bench/timeline.py"


@pytest.fixture(scope="module")
def trace(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("timeline")
    flags = ["-p", "a", "-n", 2, "--device", "cpu", "--threads", 2, "--profile", folder / "trace"]
    Fata(build_dir)("run", random_model(folder, TINY_LLAMA), *flags)
    return (folder / "trace").read_text()


def run(folder, trace, *flags):
    (folder / "trace").write_text(trace)
    command = [sys.executable, SCRIPT, folder / "trace", "-o", folder / "svg", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def draw(folder, trace, *flags):
    result = run(folder, trace, *flags)
    assert result.returncode == 0, result.stderr
    picture = ElementTree.parse(folder / "svg")
    return picture, [element.text for element in picture.findall("{*}text")]


def test_the_middle_layer_has_a_pale_and_a_dark_bar_for_each_task(trace, tmp_path):
    picture, texts = draw(tmp_path, trace)
    assert texts[0].startswith("layers.1: ")
    assert {"q", "attention", "gate_up", "down"} <= set(texts)
    kernels = picture.findall("{*}g")
    assert len({kernel.get("stroke") for kernel in kernels}) == len(kernels)
    bars = []
    for pale, dark, _ in kernels:
        waits, works = (re.findall(r"M(\S+) (\S+?)H([\d.]+)", p.get("d")) for p in (pale, dark))
        assert [(end, row) for _, row, end in waits] == [(begin, row) for begin, row, _ in works]
        bars += works
    assert len(bars) == trace.count('"cat":"task","name":"layers.1.')
    assert len({row for _, row, _ in bars}) == 2


def test_names_are_escaped(trace, tmp_path):
    _, texts = draw(tmp_path, trace.replace('"head"', r'"<a>&\u0001"'), "--match", "<a>|embed")
    assert {"<a>&?", "embed"} <= set(texts)


def test_bad_input_is_named(trace, tmp_path):
    assert "is no trace" in run(tmp_path, "[]").stderr
    assert "no kernel" in run(tmp_path, trace, "--match", "absent").stderr
    assert "--match: " in run(tmp_path, trace, "--match", "(").stderr
