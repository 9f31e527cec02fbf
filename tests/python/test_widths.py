"""Wide steps and prefill on a GPU: a request's bits depend on neither the step's rows nor its batch
mates. Each case takes the emulator many seconds, so it runs only a few unless FATA_TEST_WIDTHS=all.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import expert_cases
import family_cases
import model_cases
import pytest
import torch
from fata_cli import TINY_LLAMA, random_model
from gpu_marks import needs_gpu
from model_cases import Case, decoder

SCRIPT = Path(__file__).with_name("same_bits.py")
SMALL_CARD = "ring=cp.async,shared_kb=99"


@dataclass
class Trial:
    case: Case
    options: dict = field(default_factory=dict)
    target: str = ""
    tokens: int = 70  # More than a short prompt, and than a KV page.
    write: object = model_cases.write_checkpoint


def dense(dtype=torch.bfloat16, **more):
    return Case(decoder("qwen3", 264, 4, 2, 300, 301, head_dim=64, **more), dtype)


def experts(name, **options):
    return Trial(expert_cases.CASES[name], options, write=expert_cases.write_routed)


WINDOW = decoder("mistral", 120, 6, 2, 200, 301, sliding_window=20)
TRIALS = {
    "packed": Trial(dense(), {"weight_format": "packed"}),
    "int4": Trial(dense(), {"weight_format": "int4"}),
    "fp8-f16": Trial(dense(torch.float16), {"weight_format": "fp8"}),
    "lora": Trial(dense(), {"lora": "random:4"}),
    "lora-96-rows": Trial(
        Case(decoder("llama", 2048, 2, 1, 100, 301, head_dim=64)),
        {"lora": "random:16", "max_batch": 96},
    ),
    "ranks": Trial(dense(), {"ranks": 2}),
    "launches": Trial(dense(), {"no_megakernel": True}),
    "small-card": Trial(dense(), target=SMALL_CARD),
    "small-card-int4": Trial(dense(), {"weight_format": "int4"}, SMALL_CARD),
    "jitter": Trial(dense(), target="jitter_ns=3000"),
    "128-rows": Trial(dense(), {"max_batch": 128}),
    "256-rows": Trial(dense(), {"max_batch": 256, "weight_format": "packed"}),
    "window": Trial(Case(WINDOW), tokens=150),
    "experts-int4": experts("qwen", weight_format="int4"),
    "experts-ranks": experts("qwen", ranks=2),
    "experts-128-rows": experts("qwen", max_batch=128),
    **{f"experts-{name}": experts(name) for name in expert_cases.CASES},
    **{name: Trial(case) for name, case in model_cases.CASES.items()},
    **{
        name: Trial(case, write=family_cases.write_family)
        for name, case in family_cases.CASES.items()
    },
}
QUICK = ["experts-qwen", "window"]


@pytest.fixture
def command(build_dir, tmp_path):
    def make(trial):
        (tmp_path / "model").mkdir()
        folder = trial.write(tmp_path / "model", trial.case)
        words = sys.executable, SCRIPT, build_dir, folder, trial.tokens, json.dumps(trial.options)
        return [str(word) for word in words]

    return make


@pytest.mark.parametrize("name", TRIALS if os.environ.get("FATA_TEST_WIDTHS") == "all" else QUICK)
def test_same_bits_on_the_emulator(emulate, command, name):
    trial = TRIALS[name]
    result = emulate(
        *command(trial),
        FATA_CUDA_TARGET=trial.target,
        FATA_EMULATOR_ARCH="80" if trial.target == SMALL_CARD else "90",
        FATA_EMULATOR_SEED="1",
        FATA_EMULATOR_SMS="4",
    )
    assert (result.returncode, result.stderr) == (0, "")


STALLED = """
import sys
from pathlib import Path
from libfata import Ask, FataError, Library, Model

with Model(Library(Path(sys.argv[1])), sys.argv[2], "cuda", kv_tokens=1024, max_batch=8) as model:
    try:
        model.batch([Ask([5] * 12, 1)])
    except FataError as error:
        print(error)
    print(len(model.generate([5], 1, True).tokens))
"""


def test_the_watchdog_ends_a_stalled_wide_step(build_dir, emulate, tmp_path):
    """The emulator's compiler is wrapped, so that one warp never learns where attention ends."""
    wrapper = tmp_path / "g++"
    wrapper.write_text(
        "#!/bin/sh\nsed -i 's/warp < WARPS && tell/warp < WARPS - 1 \\&\\& tell/' \"$3\"\n"
        f'exec {shutil.which("g++")} "$@"\n'
    )
    wrapper.chmod(0o700)
    model = random_model(tmp_path, TINY_LLAMA | {"num_hidden_layers": 1})
    result = emulate(
        *(sys.executable, "-c", STALLED, build_dir, model),
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        PYTHONPATH=str(SCRIPT.parent),
        FATA_CUDA_TARGET="timeout_ms=50",
        FATA_EMULATOR_SMS="2",
    )
    assert "made no progress for 50 ms\n1\n" in result.stdout, result.stdout + result.stderr


@needs_gpu
@pytest.mark.parametrize("name", TRIALS)
def test_same_bits_on_a_card(command, name):
    env = os.environ | {"FATA_CUDA_TARGET": TRIALS[name].target}
    subprocess.run(command(TRIALS[name]), env=env, timeout=300, check=True)
