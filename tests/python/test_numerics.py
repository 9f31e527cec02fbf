"""Each type is computed in its own precision, on each device."""

import functools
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
    ("declarations", "expression", "half"),
    [
        ("x: f16, w: f16", "f16(linear(x * 0.5, w))", "f16"),
        ("x: bf16, w: bf16", "linear(bf16(rms_norm(f32(x), 1e-6)), w)", "bf16"),
        ("x: f32, w: bf16", "linear(bf16(x), w)", "bf16"),
        ("x: f32, w: bf16", "bf16(linear(x, w))", "bf16"),
        ("x: f32, w: bf16", "linear(x, w)", None),
        ("x: bf16, w: bf16", "bf16(linear(f32(x), f32(w)))", None),
    ],
)
@pytest.mark.parametrize("calls", ["megakernel", "separate"])
def test_tensor_cores_take_what_the_program_lets_them_round(
    build_dir, monkeypatch, tmp_path, declarations, expression, half, calls
):
    monkeypatch.setenv("FATA_CUDA_TARGET", f"calls={calls}")
    rows = 8 if calls == "megakernel" else 512
    inputs = [f"input {declaration}[{rows}, 256]" for declaration in declarations.split(", ")]
    path = tmp_path / "product.fata"
    path.write_text("\n".join(["fata 1", *inputs, f"output y = {expression}"]))
    level = "cuda" if calls == "megakernel" else "tiles"
    source = Fata(build_dir)("compile", path, "--emit", level).stdout.decode()
    pattern = r'(?:typedef Contraction<|atom="\w+\.)(b?f16)'
    assert set(re.findall(pattern, source)) == {half} - {None}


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


def test_the_searchs_splits_keep_a_padded_rows_weights(build_dir, emulate, tmp_path):
    """The cost model chooses the winner, so that it is always one with splits."""
    fata, path = build_dir / "fata", tmp_path / "padded.fata"
    path.write_text(f"fata 1\n{CASES['f32-padded-row'].text}\n")
    settings = {"FATA_BUILD": str(build_dir), "FATA_CUDA_LIB": str(build_dir / "emulator")}
    run = functools.partial(emulate, FATA_EMULATOR_SMS="132", **settings)
    assert run(fata, "optimize", path, "--arch", "sm_90", "--no-default").returncode == 0
    text = run(fata, "compile", path, "--emit", "mugraph").stdout
    assert re.search(r'"\.shifts\d"', text) and "separate" not in text
    result = run(sys.executable, numerics_cases.__file__, "f32-padded-row")
    assert result.returncode == 0, result.stderr
