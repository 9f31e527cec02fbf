"""Fata's kernels on the emulated GPU of tests/emulator, and the emulator's own checks."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from fata_cli import TINY_LLAMA, Fata, random_model
from program_cases import positions_first, shrunken

pytestmark = pytest.mark.usefixtures("emulate")

HERE = Path(__file__).resolve().parent
SAMPLES = (HERE.parent / "emulator/samples.cuh").read_text()
HOPPER = HERE / "emulated_hopper.py"
SIDE_BY_SIDE = "typedef unsigned u32;\n// " + SAMPLES.split("// ---- These ")[2]


@pytest.fixture
def launch(emulate):
    def run(kernel, source=SAMPLES, **settings):
        script = HERE / "emulated_launch.py"
        return emulate(sys.executable, script, kernel, source=source, **settings)

    return run


@pytest.mark.parametrize(
    ("target", "order", "first", "count"),
    [("", 0, 0, 1), ("ring=cp.async,sms=3", 1, 1, 1), ("", 1, 97, 1), ("", 2, 99, 4)],
)
def test_kernels_match_the_reference(build_dir, emulate, target, order, first, count):
    settings = {"FATA_CUDA_TARGET": target, "FATA_EMULATOR_SEED": str(order)}
    result = emulate(build_dir / "differential", "cuda", first, count, **settings)
    assert (result.stdout, result.stderr) == (f"0 of {count} seeds failed\n", "")


def test_the_watchdog_ends_a_stall(build_dir, emulate):
    result = emulate(build_dir / "lost_task", FATA_CUDA_TARGET="timeout_ms=500")
    lines = result.stdout.splitlines()
    assert ["made no progress for 500 ms" in line for line in lines[:2]] == [True, True]
    assert lines[2:] == ["ran", "ran", "4096 4096"]
    assert "every thread polls or waits" in result.stderr


def test_a_call_that_waits_in_vain_times_out(build_dir, emulate):
    lines = emulate(build_dir / "lost_edge", FATA_CUDA_TARGET="timeout_ms=1").stdout.splitlines()
    assert lines[:2] == ["kernel second made no progress for 1 ms, so a launch gave garbage"] * 2
    assert lines[2:] == ["ran", "ran", "262144 262144"]


def test_a_searched_random_program_matches_the_reference(build_dir, emulate):
    result = emulate(build_dir / "differential", "search-cuda", 100, 1, FATA_EMULATOR_SEED="1")
    assert (result.stdout, result.stderr) == ("0 of 1 seeds failed\n", "")


@pytest.mark.parametrize(
    ("text", "target", "label"),
    [
        (shrunken("rmsnorm_linear", width=203, outputs=43), "ring=cp.async,sms=2", "contraction"),
        (positions_first(batch=1, positions=150, heads=2, head_dim=16), "sms=4", "; cluster"),
        (shrunken("gqa", heads=4, positions=256, head_dim=16), "sms=4", "2x1x2 by 64"),
    ],
    ids=["rmsnorm_linear", "attention", "whole_rounds"],
)
def test_all_candidates_match_the_reference(build_dir, emulate, tmp_path, text, target, label):
    path = tmp_path / "program.fata"
    path.write_text(text)
    result = emulate(build_dir / "candidates", path, FATA_CUDA_TARGET=target)
    assert (result.stdout, result.stderr) == ("every candidate matches\n", "")
    listed = emulate(
        build_dir / "fata", "optimize", path, "--arch", "sm_90", FATA_CUDA_TARGET=target
    )
    assert label in listed.stdout


@pytest.mark.parametrize("order", ["0", "1"])
@pytest.mark.parametrize("kernel", ["constants", "warps", "matrices", "clusters", "late_copies"])
def test_instructions(launch, kernel, order):
    result = launch(kernel, FATA_EMULATOR_SEED=order)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("kernel", "message", "statement"),
    [
        ("uneven_barrier", "256 threads wait for a barrier of the block", "bar.sync 1, 96"),
        ("endless_poll", "deadlock in endless_poll", "*)memory == 0"),
        ("misaligned_vector", "a misaligned access", "(uint2 *)"),
        ("past_shared", "block 0, thread 24", "words[1000 + "),
        ("copy_past_global", "at offset 4080 from an allocation of 4096", "memory + 1020"),
        ("exit_under_copy", "exits while copies into its shared memory are in flight", None),
        ("partner_gone", "the block of rank 0 has exited", '[%0], 0;" ::"r"(in_partner'),
    ],
)
def test_faults_are_located(launch, kernel, message, statement):
    result = launch(kernel)
    assert result.returncode == 1
    assert message in result.stderr
    if statement:
        line = SAMPLES[: SAMPLES.index(statement)].count("\n") + 1
        assert f"fata.cu:{line} in {kernel}" in result.stderr


@pytest.mark.parametrize("order", ["0", "1"])
def test_hopper_instructions(emulate, order):
    result = emulate(sys.executable, HOPPER, FATA_EMULATOR_SEED=order)
    assert (result.returncode, result.stdout) == (0, "0 of 150 cases differ\n"), result.stderr


def test_hopper_mistakes_are_named(emulate):
    messages = {
        "misaligned_box": "is not aligned to 128 bytes",
        "misaligned_corner": "a box starts at element 4 of a row",
        "negative_corner": "a stored box starts at -1",
        "product_under_load": "reads shared memory at offset 0 while a copy to it is in flight",
        "write_under_store": "changed at offset 16 while a TMA store was reading it",
        "exit_under_store": "exits while a TMA store reads its shared memory",
        "no_fence": "has no wgmma.fence before it",
        "exit_under_product": "exits while a wgmma of warpgroup 0 is pending",
        "too_many_registers": "wait for registers that no warpgroup has given up",
        "local_map": "its parameter must be __grid_constant__",
        "just_past_shared": "wrote past its shared memory, at offset 16784",
        "early_release": "shared memory changed while a wgmma was reading it",
    }
    reports = emulate(sys.executable, HOPPER, *messages).stderr.split("== ")[1:]
    for message, report in zip(messages.values(), reports, strict=True):
        assert message in report


@pytest.fixture
def scenario(emulate):
    def run(name, seed="0"):
        settings = {"FATA_EMULATOR_DEVICES": "2", "FATA_EMULATOR_SEED": seed}
        script = HERE / "emulated_streams.py"
        return emulate(sys.executable, script, name, source=SIDE_BY_SIDE, **settings)

    return run


@pytest.mark.parametrize("order", ["0", "1"])
def test_streams_and_devices(scenario, order):
    result = scenario("passing", order)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"a missing wait shows: {order != '0'}\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("crowded", "deadlock in exchange"),
        ("plain_access", "device 0 touches memory of device 1 without peer access"),
        ("instruction", "device 0 touches memory of device 1 without peer access"),
        ("atomic", "device 0 makes an atomic on memory of device 1"),
    ],
)
def test_faults_between_streams_and_devices(scenario, name, message):
    result = scenario(name)
    assert result.returncode == 1
    assert f"emulator: {message}" in result.stderr


def test_an_instruction_that_the_target_lacks_is_named(launch):
    result = launch("k", 'extern "C" __global__ void k() {\n asm("wgmma.fence.sync.aligned;"); }')
    assert result.returncode == 1
    assert "fata.cu:2:" in result.stderr
    assert "no row in tests/emulator/device for wgmma.fence.sync.aligned" in result.stderr


def test_the_sampler_matches_one_that_sorts(build_dir, emulate):
    result = emulate(build_dir / "test_sampler", "cuda", FATA_EMULATOR_SEED="1")
    assert result.returncode == 0, result.stdout + result.stderr


# A row of 1,100 weights ends in a short chunk.
CODED = TINY_LLAMA | {"hidden_size": 1100, "head_dim": 16, "num_hidden_layers": 1}
TWO_SMS = {"FATA_EMULATOR_SMS": "2"}


@pytest.fixture
def logits(build_dir, emulate, tmp_path):
    def run(device, *flags):
        model, path = random_model(tmp_path, CODED), tmp_path / "logits.npy"
        words = "logits", model, "--tokens=5,299,17", "--kv-tokens=64", "-o", path, *flags
        if device == "cpu":
            Fata(build_dir)(*words, "--device=cpu", "--threads=1")
        else:
            result = emulate(build_dir / "fata", *words, "--device=cuda", **TWO_SMS)
            assert result.returncode == 0, result.stderr
        return np.load(path)

    return run


@pytest.mark.parametrize("flags", ["packed", "fp8", "int8", "int4", "int4 --lora random:4"])
def test_coded_weights_match_the_cpu(logits, flags):
    ours, expected = (logits(device, "--weights", *flags.split()) for device in ("cuda", "cpu"))
    # Rounding to bf16 gives up to 0.02, and int8 differs from stored by 0.06.
    assert np.abs(ours - expected).max() < 0.03 * expected.std()
    if flags == "packed":
        assert ours.tobytes() == logits("cuda", "--weights", "stored").tobytes()


DESCRIBE = """
import sys
from pathlib import Path
from libfata import Library, Model
with Model(Library(Path(sys.argv[1])), sys.argv[2], "cuda", kv_tokens=4096) as model:
    print(model.info.weight_format.decode())
"""


def test_auto_packs_a_large_model(build_dir, emulate, tmp_path):
    # The default memory has no room beside what a GPU keeps spare.
    settings = TWO_SMS | {"FATA_EMULATOR_MEMORY_MB": "8192"}

    def describe(model):
        words = sys.executable, "-c", DESCRIBE, build_dir, model
        result = emulate(*words, PYTHONPATH=str(HERE), **settings)
        assert result.returncode == 0, result.stderr
        return result.stdout

    sizes = {"hidden_size": 1024, "intermediate_size": 14336, "num_attention_heads": 16}
    model = random_model(tmp_path / "large", TINY_LLAMA | sizes | {"num_hidden_layers": 1})
    after_prefill = []
    for weights in "auto", "stored":
        words = build_dir / "prefill_logits", model, "cuda", weights, tmp_path / weights, 1
        result = emulate(*words, source="5 299", **settings)
        assert (result.returncode, result.stderr) == (0, "")
        after_prefill.append(np.fromfile(tmp_path / weights, np.float32))
    assert after_prefill[0].std() > 0
    assert np.array_equal(*after_prefill)
    assert re.fullmatch("packed, .* in 10,000\n", describe(model))
    assert describe(random_model(tmp_path / "small", TINY_LLAMA)) == "stored\n"
