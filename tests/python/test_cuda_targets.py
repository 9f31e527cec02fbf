"""Other cards' rings and budgets on the GPU at hand, through FATA_CUDA_TARGET; and time-outs."""

import os
import subprocess

import pytest

NO_DEVICE = 77

TARGETS = {
    "sm_80": "ring=cp.async,sms=108,shared_kb=163",
    "sm_86": "ring=cp.async,sms=28,shared_kb=99",
    "sm_120": "sms=20,shared_kb=99",
    "one_sm": "sms=1,in_flight=1",
}


def run_on_gpu(command, target):
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
        env={**os.environ, "FATA_CUDA_TARGET": target},
    )
    if result.returncode == NO_DEVICE:
        pytest.skip(result.stderr.strip())
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("card", TARGETS)
@pytest.mark.parametrize("first_seed", [0, 4, 8, 100])
def test_cuda_target_matches_the_reference(build_dir, card, first_seed):
    output = run_on_gpu([build_dir / "differential", "cuda", str(first_seed), "4"], TARGETS[card])
    assert output == "0 of 4 seeds failed\n"


@pytest.mark.parametrize(("ring", "words"), [("", []), (",ring=cp.async", []), ("", ["by-stage"])])
def test_cuda_time_out_names_the_task_and_the_process_works_on(build_dir, ring, words):
    lines = run_on_gpu([build_dir / "lost_task", *words], "timeout_ms=500" + ring).splitlines()
    assert lines[:2] == ["task second[0] on worker 0 made no progress for 500 ms"] * 2
    assert lines[2:] == ["ran", "ran", "4096 4096"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [("sms=0", "sms=0; expected a positive number"), ("ring=none", "unknown setting ring=none")],
)
def test_bad_target_is_refused(build_dir, target, cause):
    result = subprocess.run(
        [build_dir / "fata", "compile", "random:smollm2-135m"],
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, "FATA_CUDA_TARGET": target},
    )
    assert result.returncode == 1
    assert cause in result.stderr
