"""Each large allocation, file read and GPU call fails in turn: see tests/faults."""

from collections import Counter

import pytest
import torch
from fata_cli import TINY_LLAMA, Fata, random_model
from program_cases import shrunken
from puppet import write_puppet
from test_lora import write_adapter

SHAPE = TINY_LLAMA | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
PROGRAM = shrunken("rmsnorm_linear", rows=2, width=64, outputs=16)
SLOWLY = "prefill of long prompts is slow: "


@pytest.fixture
def sweep(build_dir, emulate):
    """Returns how often each call was failed, and the messages."""

    def run(*words):
        result = emulate(build_dir / "fault_sweep", *words, FATA_EMULATOR_SMS="1")
        assert (result.returncode, result.stderr) == (0, "")
        *lines, last = result.stdout.splitlines()
        assert last == "nothing same"
        wrong = [line for line in lines if line.split()[1] not in ("error:", "same")]
        assert not wrong, "\n".join(wrong)
        return Counter(line.split()[0] for line in lines), "\n".join(lines)

    return run


def test_each_large_allocation_may_fail(sweep, tmp_path):
    model = random_model(tmp_path, SHAPE | {"vocab_size": 70000, "max_position_embeddings": 99999})
    calls, messages = sweep("memory", "model", model, "cpu", "int4", 99999)
    assert calls.keys() >= {"mmap", "calloc", "aligned_alloc"}
    assert SLOWLY + "no memory" in messages


def test_each_file_read_may_fail(sweep, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    write_puppet(folder, "{{ messages[0].content }}", {"a": "b"})
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    (folder / "chat_template.jinja").write_text("Not the config's. {{ messages[0].content }}")
    calls, messages = sweep("file", "model", folder, "cpu", "stored", 64)
    assert calls.keys() == {"open", "stat", "pread"}
    assert all(f"{path}: Input/output error" in messages for path in folder.iterdir())


def test_each_read_of_an_adapter_may_fail(sweep, tmp_path):
    query = "base_model.model.model.layers.0.self_attn.q_proj"
    pair = {
        f"{query}.lora_A.weight": torch.ones(4, 32),
        f"{query}.lora_B.weight": torch.ones(32, 4),
    }
    adapter = write_adapter(tmp_path / "adapter", pair, r=4, lora_alpha=4)
    _, messages = sweep(
        "file", "model", random_model(tmp_path, SHAPE), "cpu", "stored", 64, adapter
    )
    assert all(f"{path}: Input/output error" in messages for path in adapter.iterdir())


@pytest.mark.parametrize("kind", ["memory", "file"])
def test_each_call_of_the_optimizer_may_fail(sweep, kind):
    calls, _ = sweep(kind, "optimize", PROGRAM)
    assert {"memory": "aligned_alloc", "file": "open"}[kind] in calls


def test_a_thread_may_fail_to_start(build_dir, tmp_path):
    # A thread's stack is as large as the limit on the first one's, so only a few fit.
    limited = Fata(build_dir, ["prlimit", f"--stack={1 << 30}", f"--as={4 << 30}"])
    model = random_model(tmp_path, SHAPE)
    result = limited("bench", model, "--device", "cpu", "--threads", 16, status=1)
    assert "cannot start 16 threads" in result.stderr


@pytest.mark.parametrize("kind", ["memory", "file", "gpu"])
def test_each_call_of_a_program_may_fail(sweep, kind):
    calls, _ = sweep(kind, "program", PROGRAM, "cuda" if kind == "gpu" else "cpu")
    assert {"memory": "aligned_alloc", "file": "open", "gpu": "cuLaunchKernelEx"}[kind] in calls


def test_each_gpu_call_of_a_model_may_fail(sweep, tmp_path):
    calls, _ = sweep("gpu", "model", random_model(tmp_path, SHAPE), "cuda", "stored", 64)
    assert calls.keys() >= {"cuMemAlloc_v2", "cuLaunchCooperativeKernel"}


def test_a_failed_compilation_is_not_cached(sweep):
    _, messages = sweep("gpu", "compile")
    assert "nvrtcGetCUBIN error: " in messages
