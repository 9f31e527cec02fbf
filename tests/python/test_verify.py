"""`fata verify` as a user runs it."""

import re

import pytest
from fata_cli import Fata

INPUTS = "fata 1\ninput x: bf16[4, 96]\nweight g: bf16[96]\nweight w: bf16[50, 96]\n"
NORM_THEN_LINEAR = "linear(rms_norm(x, 1e-6) * g, w)"


@pytest.fixture
def verify(build_dir, tmp_path):
    def run(first, second, status):
        paths = [tmp_path / "first.fata", tmp_path / "second.fata"]
        for path, formula in zip(paths, [first, second], strict=True):
            path.write_text(f"{INPUTS}output y = {formula}\n")
        return Fata(build_dir)("verify", *paths, status=status)

    return run


def test_equal(verify):
    result = verify(NORM_THEN_LINEAR, "linear(x * g, w) / sqrt(mean(x * x, -1) + 1e-6)", 0)
    assert result.stdout == b"equal: 200 elements agree in the finite fields\n"


def test_different_gives_the_element_and_both_values(verify):
    text = verify(NORM_THEN_LINEAR, f"2 * {NORM_THEN_LINEAR}", 1).stdout.decode()
    found = re.match(r"different: y\[0, 0\] is (\S+) in the first and (\S+) in the second", text)
    assert found, text
    assert float(found[2]) == 2 * float(found[1]) != 0


def test_a_cast_that_is_widened_again_rounds(verify):
    assert verify("f32(f16(x / 3))", "x / 3", 1).stdout.startswith(b"different")
    assert verify("bf16(x / 3) * g", "x / 3 * g", 0).stdout.startswith(b"equal")


def test_a_stride_of_zero_is_proved(build_dir, tmp_path):
    path = tmp_path / "broadcast.fata"
    path.write_text(
        "fata 1\ninput g: f32[2, 3]\ninput n: f32[2, 3] strides(1, 0)\noutput y = sum(g * n, 1)"
    )
    assert "stages: equal" in Fata(build_dir)("compile", path, "--emit", "cubin").stderr


@pytest.mark.parametrize("more", [(), ("--tp", 2)])
def test_the_widest_step_of_a_model_is_proved(build_dir, tmp_path, monkeypatch, more):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    words = "random:qwen3-8b", "--rows", 4096, "--prefill", "--emit", "cuda", *more
    Fata(build_dir)("compile", *words)
    verdicts = [path.read_bytes() for path in (tmp_path / "fata/proofs").iterdir()]
    assert len(verdicts) == 1 + bool(more) and all(b": equal: " in text for text in verdicts)


def test_not_proved(verify):
    assert verify("sin(-x)", "-sin(x)", 1).stdout.startswith(b"not proved: y[0, 0] differs")


@pytest.mark.parametrize(
    ("second", "cause"),
    [("g", "the output y is bf16[4,96] in one program"), ("x +", "second.fata: line 5")],
)
def test_errors(verify, second, cause):
    result = verify("x", second, 1)
    assert result.stdout == b""
    assert cause in result.stderr
