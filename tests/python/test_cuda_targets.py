"""Other cards' rings and budgets on the GPU at hand, through FATA_CUDA_TARGET; time-outs; and the
search's candidates at awkward sizes."""

import json
import os
import re
import subprocess

import pytest
from program_cases import COLUMNS_LAST, positions_first, shrunken

NO_DEVICE = 77

TARGETS = {
    "sm_80": "ring=cp.async,sms=108,shared_kb=163",
    "sm_86": "ring=cp.async,sms=28,shared_kb=99",
    "sm_120": "sms=20,shared_kb=99",
    "one_sm": "sms=1,in_flight=1",
    "late_warps": "jitter_ns=3000",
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


@pytest.mark.parametrize("ring", ["", ",ring=cp.async"])
def test_cuda_call_that_times_out_names_the_kernel(build_dir, ring):
    lines = run_on_gpu([build_dir / "lost_edge"], "timeout_ms=500" + ring).splitlines()
    # The last kernel's wait ends at about the same time.
    expected = r"kernel (second|third) made no progress for 500 ms, so a launch gave garbage"
    assert all(re.fullmatch(expected, line) for line in lines[:2]), lines
    assert lines[2:] == ["ran", "ran", "262144 262144"]


SEARCHED = {
    "odd_rmsnorm": shrunken("rmsnorm_linear", rows=3, width=1003, outputs=517),
    "tall_gated_mlp": shrunken("gated_mlp", rows=37, width=512, hidden=328),
    "tall_lora": shrunken("lora", rows=19, width=520, outputs=264, rank=12),
    "f16_ffn": shrunken("ffn", rows=5, width=256, hidden=712).replace("bf16", "f16"),
    "odd_ntrans": shrunken("ntrans", rows=5, width=1001),
    "gqa_80": shrunken("gqa", queries=1, positions=1037, head_dim=80),
    "f16_gqa": shrunken("gqa_speculative", positions=515, head_dim=64).replace("bf16", "f16"),
    "tall_mha": shrunken("mha", heads=3, queries=21, positions=640, head_dim=128),
    "qknorm": shrunken("qknorm_attention", positions=777, head_dim=64),
    "columns_last": COLUMNS_LAST,
    "positions_first": positions_first(),
    "paged_layer": shrunken("layer", width=192, hidden=328, head_dim=64, positions=192, page=64),
}


@pytest.mark.parametrize(
    ("name", "card"),
    [*((name, "own") for name in SEARCHED), ("tall_lora", "sm_86"), ("gqa_80", "sm_80")]
    + [("f16_ffn", "late_warps"), ("f16_gqa", "late_warps")],
)
def test_cuda_candidates_match_the_reference(build_dir, tmp_path, name, card):
    path = tmp_path / "program.fata"
    path.write_text(SEARCHED[name])
    output = run_on_gpu([build_dir / "candidates", path], TARGETS.get(card, ""))
    assert output == "every candidate matches\n"


def test_cuda_optimize_times_its_candidates_and_reuses_the_winner(build_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # Skips without a GPU, which `fata` only reports as a failure.
    run_on_gpu([build_dir / "differential", "cuda", "0", "0"], "")
    path = tmp_path / "program.fata"
    path.write_text(SEARCHED["gqa_80"])
    command = [build_dir / "fata", "optimize", path, "--device", "cuda", "--json"]
    for reused in (False, True):
        result = json.loads(run_on_gpu(command, ""))
        assert (result["reused"], result["timed"], result["verdict"]) == (reused, True, "equal")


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


def test_cuda_sampler_matches_one_that_sorts(build_dir):
    run_on_gpu([build_dir / "test_sampler", "cuda"], "")
