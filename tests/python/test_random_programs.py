"""The seeded programs of bench/programs.py at small, uneven sizes, against float64."""

import json
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from program_cases import EXAMPLES, FUNCTIONS, shrunken

sys.path.append(str(ROOT / "bench"))

from tensor_programs import trial  # noqa: E402
from tensor_programs.generator import KINDS, random_case  # noqa: E402
from tensor_programs.interpreter import Interpreter  # noqa: E402
from tensor_programs.targets import target_cases  # noqa: E402

SCALE = 0.03
TOOL = [sys.executable, ROOT / "bench/programs.py"]


@pytest.fixture(scope="module")
def runner(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    yield trial.DEVICES[device]()
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())


def exactly(interpreter, inputs):
    return interpreter.function(interpreter.outputs, exact=True)(*inputs)


@pytest.mark.parametrize("first", range(len(KINDS)), ids=[kind.__name__ for kind in KINDS])
def test_random_programs_are_as_accurate_as_eager(runner, first):
    # A GPU takes seconds to compile each.
    for turn in range(8 if runner.name == "cpu" else 1):
        case = random_case(first + turn * len(KINDS), SCALE)
        figures = trial.run_trial(case, runner, threads=1)
        assert figures["error"] <= figures["allowed"], f"{case.name}\n{case.text}"


def test_a_sample_is_right_on_the_emulator(emulate, build_dir):
    flags = "--device", "emulator", "--random", 4, "--seed", 25, "--scale", SCALE
    result = emulate(*TOOL, *flags, FATA_BUILD=str(build_dir), PYTHONPATH=str(ROOT / "python"))
    assert "\n4 ok, in" in result.stdout, result.stdout + result.stderr


def test_each_eager_spelling_computes_what_its_text_does():
    """Else its error, and with it the allowed one, would be too large."""
    for case in [random_case(seed, SCALE) for seed in range(100)]:
        interpreter = Interpreter(case.text, "cpu")
        inputs = trial.draw_inputs(interpreter, 0)
        inputs = [x.double() if x.is_floating_point() else x for x in inputs]
        for spelling in interpreter.eager_spellings():
            for pair in zip(spelling(*inputs), exactly(interpreter, inputs), strict=True):
                assert trial.relative_error(*pair) < 1e-12, case.text


@pytest.mark.parametrize("name", sorted(set(EXAMPLES) - {"layer"}))
def test_the_interpreter_agrees_with_the_examples_in_pytorch(name):
    interpreter = Interpreter(shrunken(name), "cpu")
    inputs = [x.double() for x in trial.draw_inputs(interpreter, 0)]
    expected = FUNCTIONS[name](*inputs)
    torch.testing.assert_close(exactly(interpreter, inputs)[0], expected)
    for spelling in interpreter.eager_spellings():
        assert trial.relative_error(spelling(*inputs)[0], expected) < 2**-8


def test_a_seed_gives_the_same_program_at_every_scale():
    for seed in range(100):
        names = [random_case(seed, scale).name.split("-") for scale in (1, SCALE)]
        full, small = ([word for word in name if not word[0].isdigit()] for name in names)
        assert full == small
    assert len({case.name for case in target_cases()}) == len(target_cases(SCALE))


def test_an_unwritten_output_is_wrong(monkeypatch):
    monkeypatch.setattr(trial.Program, "launch", lambda *_: None)
    figures = trial.run_trial(random_case(0, SCALE), trial.Cpu(), threads=1)
    assert figures["error"] > figures["allowed"]


def test_a_case_that_fails_or_hangs_costs_one_line(tmp_path, monkeypatch):
    head = "fata 1\ninput x: f32[4]\noutput y = "
    (tmp_path / "a_refused.fata").write_text(head + "slice(x, 0, -1, 1)")
    (tmp_path / "b_crashes.fata").write_text(head + "-x\n# eager: __import__('os')._exit(3)")
    (tmp_path / "c_hangs.fata").write_text(head + "-x\n# eager: __import__('time').sleep(60)")
    (tmp_path / "d_runs.fata").write_text(head + "-x")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    flags = "--device", "cpu", "--threads", "1", "--check", "--limit", "3"
    command = [*TOOL, "--folder", tmp_path, "--json", tmp_path / "out.json", *flags]
    assert subprocess.run(command, capture_output=True, timeout=120, check=False).returncode == 1
    refused, crashed, hung, ran = json.loads((tmp_path / "out.json").read_text())
    assert "InvalidError" in refused["failure"]
    assert "ended with 3" in crashed["failure"]
    assert "no result after 3 s" in hung["failure"]
    assert ran["verdict"] == "ok"
