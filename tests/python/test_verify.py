"""`fata verify` as a user runs it."""

import re

import pytest
from fata_cli import Fata, random_model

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


def test_a_model_that_is_not_proved_says_so(build_dir, tmp_path):
    """It is too wide for the verifier's budget."""
    config = {"model_type": "llama", "hidden_size": 2, "intermediate_size": 16_000_000}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 300}
    words = "--device", "cpu", "--kv-tokens", 64, "--raw", "-p", "a", "-n", 1
    result = Fata(build_dir)("run", random_model(tmp_path, config), *words)
    assert "the kernels run unverified: not proved" in result.stderr


def test_not_proved(verify):
    assert verify("tanh(-x)", "-tanh(x)", 1).stdout.startswith(b"not proved: y[0, 0] differs")


@pytest.mark.parametrize(
    ("second", "cause"),
    [("g", "the output y is bf16[4,96] in one program"), ("x +", "second.fata: line 5")],
)
def test_errors(verify, second, cause):
    result = verify("x", second, 1)
    assert result.stdout == b""
    assert cause in result.stderr
