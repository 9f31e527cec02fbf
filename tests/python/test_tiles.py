"""Kernels of the tile level, under random boundaries and schedules, against PyTorch in float64."""

import os
import re
import subprocess
import sys

import pytest
from conftest import ROOT
from gpu_marks import needs_gpu

TRIAL = [sys.executable, ROOT / "tests/python/tile_trial.py"]
PACKAGE = {"PYTHONPATH": str(ROOT / "python"), "FATA_BUILD": os.environ["FATA_BUILD"]}
CASES = {
    "products": "product:0-11 experts:0-3",
    "attention": "attention:0-13 cached_attention:0-7",
    "others": "reduction:0-9 composition:0-5",
    "corners": "narrow_cache:2 long_cache:26",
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
