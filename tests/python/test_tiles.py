"""Kernels of the tile level, under random boundaries and schedules, against PyTorch in float64."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT
from fata_cli import TINY_LLAMA, Fata, random_model
from gpu_marks import needs_gpu

TRIAL = [sys.executable, ROOT / "tests/python/tile_trial.py"]
PACKAGE = {"PYTHONPATH": str(ROOT / "python"), "FATA_BUILD": os.environ["FATA_BUILD"]}
CASES = {
    "products": "product:0-11 experts:0-3 overlaps:0-1 masked_sums:0-3",
    "attention": "attention:0-9 cached_attention:8-13 drafted_cache:0-1 wide_heads:0-1 layer:0",
    "others": "reduction:0-7 floods:0-3 integers:0-2 composition:0-3 realistic:0-1",
    "rare": """lagging_product:0-2 overlapped_attention:0-3 shared_weights:0-1 grouped_experts:0-1
               infinite_weight:0 ragged_cache:15 computed_cache:1-2 batched_terms:2
               long_sum:0 narrow_cache:2-3 long_cache:26 latent_cache:5 latent_cache:10""",
}


def assert_all_right(result):
    assert re.fullmatch(r"0 of [1-9]\d* cases failed\n", result.stdout), (
        result.stdout + result.stderr
    )


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(emulate, build_dir, name):
    settings = PACKAGE | {"FATA_CUDA_LIB": str(build_dir / "emulator")}
    assert_all_right(emulate(*TRIAL, *CASES[name].split(), **settings))


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    libraries = [os.environ["FATA_CUDA_LIB"], os.environ.get("LD_LIBRARY_PATH", "")]
    env = os.environ | PACKAGE | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
    command = [*TRIAL, *CASES[name].split()]
    assert_all_right(subprocess.run(command, env=env, capture_output=True, text=True, check=False))


def test_no_wgmma_takes_registers_from_before_its_loop(build_dir):
    """ptxas may overwrite those, which the emulator cannot show. These queries are computed."""
    program = ROOT / "examples/qknorm_attention.fata"
    text = Fata(build_dir)("compile", program, "--arch", "sm_90", "--emit", "tiles").stdout.decode()
    made = dict(re.findall(r"(?m)^  (t\d+) = (convert|share)", text))
    taken = re.findall(r'(?m)^    mma.* a=(t\d+) .*"wgmma', text)
    assert {made[tile] for tile in taken if tile in made} == {"share"}


def test_prefill_with_one_expert_a_token_matches_the_cpu(emulate, build_dir, tmp_path):
    experts = {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 24}
    config = TINY_LLAMA | experts | {"model_type": "qwen3_moe", "num_hidden_layers": 2}
    model = random_model(tmp_path, config | {"head_dim": 16})
    settings = {"FATA_CUDA_TARGET": "draw=9", "FATA_EMULATOR_SMS": "3"}
    tokens = " ".join(str(7 * at) for at in range(28))
    for device in ("cuda", "cpu"):
        words = build_dir / "prefill_logits", model, device, "fp8", tmp_path / device, 2, 26
        result = emulate(*words, source=tokens, **settings)
        assert result.returncode == 0, result.stderr
    found, expected = (np.fromfile(tmp_path / device, np.float32) for device in ("cuda", "cpu"))
    assert np.abs(found - expected).max() < 0.03 * expected.std()
