"""Ranks as processes, under Open MPI. Those that share a GPU take turns on it."""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
from expert_cases import CASES as EXPERT_CASES
from expert_cases import write_routed
from fata_cli import TIMEOUT_S, TINY_LLAMA, Fata, random_model
from fata_server import COMPLETIONS, wait_for
from libfata import INVALID, FataError, Model
from model_cases import Case, Reference, decoder, some_tokens, write_checkpoint
from test_models import prefill_logits, run_tool
from test_persistent import QWEN3

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")

SMALL = Case(decoder("qwen2", 64, 4, 2, 72, 99))


def mpirun(ranks, *command):
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    # Shared memory alone, whatever networks the machine has.
    flags += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    return ["mpirun", *flags, "-np", str(ranks), *map(str, command)]


def under_mpirun(ranks, run=run_tool, **settings):
    return lambda *command, source="": run(*mpirun(ranks, *command), source=source, **settings)


def test_a_real_model(build_dir, smollm2):
    words = ["run", smollm2, "--device", "cpu", "--json", "-n", 12, "--temperature", 0]
    words += ["-p", "Many rivers run through many cities. What is the capital of France?"]
    result = under_mpirun(2)(build_dir / "fata", *words, "--threads", 1)
    assert result.returncode == 0, result.stderr
    reply = json.loads(result.stdout)
    assert len(reply["prompt_tokens"]) > 33 and "Paris" in reply["text"]
    assert reply["tokens"] == Fata(build_dir).json(*words)["tokens"]


@pytest.mark.parametrize(("routed", "ranks"), [(False, 4), (True, 2)])
def test_chunks_and_steps_match_transformers(build_dir, device, tmp_path, routed, ranks):
    write, case = (write_routed, EXPERT_CASES["qwen"]) if routed else (write_checkpoint, SMALL)
    folder = write(tmp_path, case)
    tokens = some_tokens(99, 140)
    found = prefill_logits(build_dir, device, folder, tokens, [37, 131], run=under_mpirun(ranks))
    assert Reference(folder, tokens).accepts(found)


@pytest.mark.parametrize("flags", [[], ["--no-megakernel"]])
def test_processes_draw_what_threads_do(build_dir, device, device_of, tmp_path, flags):
    words = ["run", random_model(tmp_path, TINY_LLAMA), "--raw", "-p", "abc", "--json", "-n", 40]
    words += ["--temperature", 1, "--seed", 3, "--logprobs", 2, "--weights", "packed", *flags]
    result = under_mpirun(2)(build_dir / "fata", *words, "--device", device, "--threads", 2)
    assert result.returncode == 0, result.stderr
    alone = Fata(build_dir).json(*words, "--device", device_of(2), "--threads", 4, "--tp", 2)
    assert {**json.loads(result.stdout), "timings": 0} == {**alone, "timings": 0}


def test_processes_score_wide_steps_as_threads_do(build_dir, device, device_of, tmp_path):
    (tmp_path / "text").write_text("Rivers run to the sea. " * 13)
    words = ["perplexity", random_model(tmp_path, TINY_LLAMA), tmp_path / "text", "--json"]
    result = under_mpirun(2)(build_dir / "fata", *words, "--device", device, "--threads", 1)
    assert result.returncode == 0, result.stderr
    alone = Fata(build_dir).json(*words, "--device", device_of(2), "--threads", 2, "--tp", 2)
    assert json.loads(result.stdout) == alone


def test_every_link_gives_the_same_bits_on_the_emulated_gpu(build_dir, emulate, tmp_path):
    folder = write_checkpoint(tmp_path, SMALL)
    tokens = some_tokens(99, 36)
    two_gpus = {"FATA_EMULATOR_DEVICES": "2", "FATA_EMULATOR_SMS": "2"}

    def logits(device, run):
        return prefill_logits(build_dir, device, folder, tokens, [33], run=run)

    peers = logits("cuda:0,1", lambda *words, source: emulate(*words, source=source, **two_gpus))
    assert Reference(folder, tokens).accepts(peers)
    links = {
        "CUDA IPC": {"FATA_EMULATOR_SMS": "4"},
        "NCCL": {**two_gpus, "FATA_EMULATOR_IPC": "0"},
        "MPI": {"FATA_EMULATOR_SMS": "4", "FATA_EMULATOR_IPC": "0"},
    }
    replies = []
    for link, settings in links.items():
        run = under_mpirun(2, emulate, **settings)
        np.testing.assert_array_equal(logits("cuda", run), peers)
        words = ["run", f"random:{folder / 'config.json'}", "--raw", "-p", "A", "-n", 4]
        result = run(build_dir / "fata", *words, "--temperature", 9, "--seed", 1, "--json")
        assert result.returncode == 0, result.stderr
        replies.append(json.loads(result.stdout)["tokens"])
        assert f"2 ranks of 2 SMs, over {link}" in result.stderr
    assert replies[0] == replies[1] == replies[2] and len(replies[0]) == 4


@pytest.mark.parametrize(("rank", "ipc", "link"), [(0, "1", "CUDA IPC"), (1, "0", "MPI")])
def test_the_emulated_gpu_says_why_nccl_failed(build_dir, emulate, tmp_path, rank, ipc, link):
    settings = {"FATA_EMULATOR_DEVICES": "2", "FATA_EMULATOR_SMS": "2", "FATA_EMULATOR_IPC": ipc}
    run = under_mpirun(2, emulate, FATA_EMULATOR_NCCL_FAILS=str(rank), **settings)
    model = f"random:{write_checkpoint(tmp_path, SMALL) / 'config.json'}"
    result = run(build_dir / "fata", "run", model, "--raw", "-p", "A", "-n", 2, "--json")
    assert result.returncode == 0, result.stderr
    assert f"over {link} (rank {rank}: NCCL cannot join the ranks: invalid usage)" in result.stderr


def test_persistent_kernels(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).resolve().parents[2] / "python"))
    folder = write_checkpoint(tmp_path, Case(QWEN3))
    tokens = some_tokens(QWEN3["vocab_size"], 20)
    script = Path(__file__).with_name("mpi_persistent.py")
    result = under_mpirun(2)(sys.executable, script, folder, device, *tokens)
    found = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("?.json"))]
    assert len(found) == 2 and found[0] == found[1], result.stderr
    assert Reference(folder, tokens).accepts(np.array(found[0]["logits"]))
    assert found[0]["sums"] == [101, 110, 11]
    reply = found[0]["reply"]
    exact = Reference(folder, reply[:-1]).exact
    assert (exact.max(axis=1) - exact[range(19), reply[1:]]).max() < 0.1
    assert "ranks 0 and 1 differ in the step that they are at" in found[0]["refusal"]
    workers = [
        {event["tid"] for event in trace["traceEvents"] if event.get("cat") == "task"}
        for trace in (json.loads(Path(f"fata_trace_{rank}.json").read_text()) for rank in (0, 1))
    ]
    assert workers[0] and max(workers[0]) < min(workers[1])


def rank_processes(launcher):
    found = {}
    for task in Path(f"/proc/{launcher}/task").iterdir():
        for child in (task / "children").read_text().split():
            variables = Path(f"/proc/{child}/environ").read_text(errors="replace")
            if rank := re.search(r"OMPI_COMM_WORLD_RANK=(\d)", variables):
                found[int(rank[1])] = int(child)
    return found


@pytest.mark.parametrize(
    ("blow", "said"),
    [
        (signal.SIGSTOP, "rank 1 has failed or stalled|made no progress"),
        (signal.SIGKILL, "signal 9"),
    ],
    ids=["stalls", "dies"],
)
def test_a_lost_rank_ends_the_others(build_dir, device, tmp_path, blow, said):
    endless = random_model(tmp_path, TINY_LLAMA | {"eos_token_id": None})
    words = ["run", endless, "--device", device, "--threads", 1]
    command = mpirun(2, build_dir / "fata", *words, "--raw", "-p", "a", "--temperature", 9)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as job:
        try:
            assert select.select([job.stdout], [], [], TIMEOUT_S)[0] and job.stdout.read(1)
            os.kill(rank_processes(job.pid)[1], blow)
            errors = job.communicate(timeout=TIMEOUT_S)[1].decode()
        finally:
            job.terminate()
    assert job.returncode != 0 and re.search(said, errors), errors


def test_a_server_ends_with_its_ranks(build_dir, tmp_path):
    words = ["serve", random_model(tmp_path, TINY_LLAMA), "--device", "cpu", "--port", 0]
    log = tmp_path / "log"
    command = mpirun(2, build_dir / "fata", *words, "--threads", 1)
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=errors) as job,
    ):
        try:
            ready = wait_for(lambda: re.search(r"(?s)127.0.0.1:(\d+).*ready", log.read_text()))

            def complete():
                connection = HTTPConnection("127.0.0.1", int(ready[1]), timeout=TIMEOUT_S)
                connection.request("POST", COMPLETIONS, '{"prompt": "a", "max_tokens": 3}')
                with contextlib.closing(connection):
                    return connection.getresponse().status

            assert complete() == 200
            os.kill(rank_processes(job.pid)[1], signal.SIGSTOP)
            assert complete() == 500
            assert job.wait(TIMEOUT_S) != 0
        finally:
            job.terminate()
    assert "rank 1 has failed or stalled" in log.read_text()


def test_ranks_must_have_one_model(build_dir, tmp_path):
    first, second = (
        [build_dir / "fata", "bench", random_model(tmp_path / name, config), "--device", "cpu"]
        for name, config in {"a": TINY_LLAMA, "b": {**TINY_LLAMA, "rope_theta": 500}}.items()
    )
    result = under_mpirun(1)(*first, ":", "-np", 1, *second)
    assert result.returncode != 0 and "ranks 0 and 1 differ in their model" in result.stderr
    result = under_mpirun(2)(*first, "--tp", 3)
    assert "there are to be 3 ranks, but mpirun started 2 processes" in result.stderr


def test_processes_need_mpirun(library, tmp_path):
    with pytest.raises(FataError, match="mpirun did not start this one") as error:
        Model(library, random_model(tmp_path, TINY_LLAMA), mpi=True)
    assert error.value.status == INVALID
