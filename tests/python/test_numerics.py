"""Each type is computed in its own precision, on each device."""

import re
import sys

import numerics_cases
import pytest
from fata_cli import Fata
from numerics_cases import CASES, check

EMULATED = ["f16-large-operand", "f32-masked", "f32-router", "rounding", "clamp", "i64"]
EMULATED += ["bf16-padded-row", "f16-padded-row-of-a-cache", "f16-large-scores"]
EMULATED += ["sine", "cosine", "small-exponentials"]
AS_LAUNCHES = ["f32-beside-an-operand", "f32-largest-operand", "f32-infinite-operand"]
AS_LAUNCHES += ["f32-quotient-after-a-product", "divided-scores", "f16-scaled-gradient"]
AS_LAUNCHES += ["f16-three-factors"]


@pytest.mark.parametrize("name", CASES)
def test_result_is_as_good_as_eagers(library, device, name):
    check(library, CASES[name], device, lambda tensor: tensor.to(device))


@pytest.mark.parametrize(("target", "names"), [("", EMULATED), ("calls=separate", AS_LAUNCHES)])
def test_on_the_emulated_gpu(build_dir, emulate, target, names):
    settings = {"FATA_BUILD": str(build_dir), "FATA_CUDA_LIB": str(build_dir / "emulator")}
    command = sys.executable, numerics_cases.__file__, *names
    result = emulate(*command, FATA_CUDA_TARGET=target, **settings)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("declarations", "expression", "primitive"),
    [
        ("x: f16, w: f16", "f16(linear(x * 0.5, w))", "Contraction<f16"),
        ("x: bf16, w: bf16", "linear(bf16(rms_norm(f32(x), 1e-6)), w)", "Contraction<bf16"),
        ("x: f32, w: bf16", "linear(bf16(x), w)", "Contraction<bf16"),
        ("x: f32, w: bf16", "bf16(linear(x, w))", "Contraction<bf16"),
        ("x: f32, w: bf16", "linear(x, w)", None),
        ("x: bf16, w: bf16", "bf16(linear(f32(x), f32(w)))", None),
    ],
)
def test_tensor_cores_take_what_the_program_lets_them_round(
    build_dir, tmp_path, declarations, expression, primitive
):
    inputs = [f"input {declaration}[8, 256]" for declaration in declarations.split(", ")]
    path = tmp_path / "product.fata"
    path.write_text("\n".join(["fata 1", *inputs, f"output y = {expression}"]))
    source = Fata(build_dir)("compile", path).stdout.decode()
    assert f"typedef {primitive}" in source if primitive else "typedef Contraction" not in source


def test_an_f32_output_beside_a_steps_products_keeps_every_bit(build_dir, tmp_path):
    """A model's edges keep 16 bits, since its products round anyway."""
    path = tmp_path / "step.fata"
    path.write_text("""fata 1
        step position: i32[1]
        input x: f32[1, 256]
        weight w: bf16[64, 256]
        scope rounded
        rounded = sin(x + position)
        output y = linear(rounded + cos(rounded), w)
        scope kept
        kept = sin(x * 2)
        output z = kept + cos(kept)""")
    text = Fata(build_dir)("compile", path, "--emit", "mugraph").stdout.decode()
    edges = re.findall(r'"(\w+)" : edge f32\[1,256\]( exact)?', text)
    assert dict(edges) == {"rounded": "", "kept": " exact"}


def test_the_searchs_splits_keep_a_padded_rows_weights(build_dir, library, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    case, path = CASES["f32-padded-row"], tmp_path / "padded.fata"
    path.write_text(f"fata 1\n{case.text}\n")
    fata = Fata(build_dir)
    fata("optimize", path, "--device", "cpu", "--no-default")
    assert b".shifts0" in fata("compile", path, "--arch", "cpu", "--emit", "mugraph").stdout
    check(library, case, "cpu", lambda tensor: tensor)
