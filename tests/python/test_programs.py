"""Tensor programs through `fata compile`, and the examples against PyTorch."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from conftest import ROOT
from fata_cli import TIMEOUT_S, TINY_LLAMA, Fata, comma_locale, random_model
from program_cases import EXAMPLES, FUNCTIONS, shrunken


@pytest.fixture
def fata(build_dir):
    return Fata(build_dir)


def run_reference(build_dir, path, inputs, env=None):
    result = subprocess.run(
        [build_dir / "program_tool", path],
        input=b"".join(x.numpy().tobytes() for x in inputs),
        capture_output=True,
        env=os.environ | (env or {"LC_ALL": "C"}),
        timeout=TIMEOUT_S,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout)


def random_inputs(graph):
    torch.manual_seed(0)
    steps = {"position": [12, 0, 5], "request": [2, 0, 1]}
    return [
        torch.tensor(steps[name], dtype=torch.float64)
        if name in steps
        else torch.randn([int(n) for n in extents.split(",")], dtype=torch.float64) / 2
        for name, extents in re.findall(r"^\w+ (\w+): \w+\[(.*)]", graph, re.MULTILINE)
    ]


@pytest.mark.parametrize("name", EXAMPLES)
def test_small_copy_of_example_matches_pytorch(build_dir, fata, tmp_path, name):
    path = tmp_path / "small.fata"
    path.write_text(shrunken(name))
    inputs = random_inputs(fata("compile", path, "--emit", "graph").stdout.decode())
    expected = FUNCTIONS[name](*inputs).flatten().numpy()
    np.testing.assert_allclose(run_reference(build_dir, path, inputs), expected, 1e-9, 1e-12)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_compiles_and_stores_bf16(fata, name):
    for level in ("mugraph", "dot", "plan", "cuda"):
        assert fata("compile", EXAMPLES[name], "--emit", level).stdout
    graph = fata("compile", EXAMPLES[name], "--emit", "graph").stdout.decode()
    assert re.search(r"# bf16\[.*]\n\noutput y = %\d+\n$", graph)


def test_program_compiles_to_a_cubin(fata):
    result = fata("compile", EXAMPLES["ntrans"], "--emit", "cubin")
    assert result.stdout.startswith(b"\x7fELF")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize(("name", "mode"), [("layer", "-cubin"), ("ntrans", "-c"), ("", "-c")])
def test_emitted_cuda_builds_alone_with_nvcc(fata, tmp_path, name, mode):
    """The last is a product with wgmma."""
    product = tmp_path / "product.fata"
    product.write_text("fata 1\ninput x: bf16[1024, 1024]\noutput y = matmul(x, x)")
    fata("compile", EXAMPLES.get(name, product), "-o", tmp_path / "kernel.cu")
    command = ["nvcc", "-gencode", "arch=compute_90a,code=sm_90a", mode, "kernel.cu"]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_S, check=False
    )
    assert result.returncode == 0, result.stderr


def test_names_stay_out_of_the_code(fata, tmp_path):
    name = r'"*/ \"%s%n\n#error leaked\\"'
    path = tmp_path / "names.fata"
    path.write_text(f"fata 1\ninput {name}: f32[4]\nscope {name}\noutput {name} = exp({name})")
    for level in ("graph", "mugraph", "dot", "plan", "cuda"):
        assert b"\n#error leaked" not in fata("compile", path, "--emit", level).stdout, level


def test_printed_model_compiles_to_the_same_plan(fata, tmp_path):
    model = random_model(tmp_path, TINY_LLAMA)
    fata("compile", model, "--rows", 4, "--emit", "graph", "-o", tmp_path / "step.fata")
    # The CUDA and the estimate differ, since a program is called and a model loops over steps.
    env = {"FATA_CUDA_TARGET": "calls=megakernel"}
    for level in ("graph", "mugraph", "plan"):
        expected = fata("compile", model, "--rows", 4, "--emit", level).stdout
        found = fata("compile", tmp_path / "step.fata", "--emit", level, env=env).stdout
        # Only a model owns its weights, and so may pad them. Its order of sums takes scratch.
        own = rb" called| padded|  order .*\n| ring_slots=\d+"
        found, expected = (re.sub(own, b"", text) for text in (found, expected))
        assert found.partition(b"estimate_ns=")[0] == expected.partition(b"estimate_ns=")[0]


def test_failures_name_the_file_and_the_place(fata, tmp_path):
    path = tmp_path / "bad.fata"
    assert str(path) in fata("compile", path, status=1).stderr
    path.write_text("fata 1\noutput y = x\n")
    assert f"{path}: line 2, column 12: x is not defined" in fata("compile", path, status=1).stderr
    assert "own shapes" in fata("compile", EXAMPLES["lora"], "--rows", 2, status=1).stderr


@pytest.mark.parametrize(
    ("link", "length"),
    [
        ("reshape(transpose(reshape({0}, [2,4])), [8])", 30_000),
        ("slice(concat({0}, {0}, 0), 0, 1, 8)", 60),
        ("gather({0}, 0, {0})", 60),
    ],
)
@pytest.mark.parametrize("calls", ["megakernel", "separate"])
def test_a_chain_of_views_is_cut_into_kernels(fata, tmp_path, link, length, calls):
    """In one kernel the first would overrun the stack, and the others would take 2^60 steps."""
    lines = [f"x{i + 1} = {link.format(f'x{i}')}" for i in range(length)]
    path = tmp_path / "chain.fata"
    path.write_text("\n".join(["fata 1", "x0 = iota(8)", *lines, f"output y = x{length}"]))
    result = fata("compile", path, "--emit", "mugraph", env={"FATA_CUDA_TARGET": f"calls={calls}"})
    assert result.stdout.count(b"\nstage ") > 2


def test_decimal_comma_locale_changes_nothing(build_dir, tmp_path):
    path = tmp_path / "number.fata"
    path.write_text("fata 1\noutput y = maximum(1,2) + 0.25")
    assert run_reference(build_dir, path, [], comma_locale(tmp_path)) == [2.25]


def test_reference_page_has_every_elementwise_operator():
    callable_ops = (ROOT / "src/ir/ops.h").read_text().partition("#define ROUNDING_OPS")[0]
    names = re.findall(r"X\(\w+, (\w+), \d, \d+,", callable_ops)
    words = set(re.findall(r"\w+", (ROOT / "docs/superoptimizer.md").read_text()))
    assert names
    assert not set(names) - words
