"""What only a real GPU can show: races, stray accesses, neighbours and Ctrl-C."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expert_cases import qwen
from fata_cli import TIMEOUT_S, Fata, Terminal, random_model
from gpu_marks import needs_gpu
from libfata import Ask, Model
from model_cases import Case, decoder, some_tokens, write_checkpoint

pytestmark = needs_gpu

LONG = {"max_position_embeddings": 1100}
DENSE = decoder("qwen3", 520, 8, 2, 1100, 2049, head_dim=64, num_hidden_layers=3, **LONG)
EXPERTS = qwen(264, 4, 2, 50, 12, 3, 72, head_dim=32, **LONG)
SAMPLINGS = [{}, {"temperature": 1, "top_p": 0.9, "seed": 1}, {"temperature": 2, "seed": 2}]


@pytest.mark.parametrize(
    ("config", "target", "options", "steps"),
    [
        (DENSE, "", {}, 100_000),
        (DENSE, ",ring=cp.async,shared_kb=99", {"weight_format": b"packed"}, 10_000),
        (DENSE, "", {"device": "cuda:0,0", "ranks": 2}, 10_000),
        (DENSE, "", {"weight_format": b"int4"}, 10_000),
        (EXPERTS, "", {}, 10_000),
    ],
    ids=["dense", "small-card", "ranks", "int4", "experts"],
)
def test_delays_change_no_bit(library, tmp_path, monkeypatch, config, target, options, steps):
    """Requests of unequal lengths leave rows idle, and the next wave fills them again. Every kernel
    starts its counts four steps below their wrap-around, and its tags come round every two."""
    folder = write_checkpoint(tmp_path, Case(config, gain=4))
    options = {"device": "cuda", "kv_tokens": 16 * 1100} | options
    draw = random.Random(0)
    asks = [
        Ask(
            some_tokens(config["vocab_size"], draw.randint(1, 30), i),
            draw.randint(1, 1000),
            sampling=SAMPLINGS[i % 3],
            top_logprobs=0 if i % 2 else None,
        )
        for i in range(16)
    ]
    monkeypatch.setenv("FATA_CUDA_TARGET", target.removeprefix(","))
    with Model(library, folder, **options) as model:
        model.call("fata_prepare")
        alone = [model.batch([ask])[0] for ask in asks]
    monkeypatch.setenv("FATA_CUDA_TARGET", "jitter_ns=3000" + target)
    with Model(library, folder, **options) as model:
        model.call("fata_prepare")
        while steps > 0:
            wave = draw.sample(range(16), draw.choice([1, 1, 2, 2, 3, 3, 6, 13]))
            assert model.batch([asks[i] for i in wave]) == [alone[i] for i in wave]
            steps -= max(asks[i].max_tokens for i in wave)


@pytest.mark.parametrize(
    ("config", "target", "flags"),
    [
        (DENSE, "", ["--weights=stored", "--temperature=1", "--top-p=0.9", "--speculate"]),
        (DENSE, "ring=cp.async,shared_kb=99,", ["--weights=packed", "--no-megakernel"]),
        (EXPERTS, "", ["--weights=int4"]),
    ],
    ids=["dense", "small-card", "experts"],
)
def test_memcheck_finds_nothing(build_dir, tmp_path, config, target, flags):
    """The prompt takes a chunk and a step of 16 rows."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("there is no compute-sanitizer")
    checked = Fata(build_dir, ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=9"])
    words = "run", random_model(tmp_path, config), "--device=cuda", "--raw", "-p", "ab" * 262
    env = {"FATA_CUDA_TARGET": target + "timeout_ms=60000"}
    output = checked(*words, "-n", 4, "--kv-tokens=640", *flags, env=env).stdout
    assert b"ERROR SUMMARY: 0 errors" in output


def test_processes_that_share_the_gpu_get_their_own_tokens(build_dir, tmp_path):
    words = "run", random_model(tmp_path, DENSE), "--device=cuda", "--raw", "-p", "ab" * 40
    words += "-n", 1000, "--kv-tokens=1100", "--temperature=1", "--seed=1", "--json"
    alone = Fata(build_dir).json(*words)["tokens"]
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(Fata(build_dir).json, *words) for _ in range(3)]
        while not all(run.done() for run in runs):
            (square @ square).sum().item()
    assert [run.result()["tokens"] for run in runs] == [alone] * 3


def test_a_model_that_is_too_large_says_what_would_fit(build_dir, tmp_path):
    """The pool would take 400 GB."""
    model = random_model(tmp_path, DENSE | {"max_position_embeddings": 1 << 22, "head_dim": 256})
    words = "run", model, "--device=cuda", "--raw", "-p", "a", "--weights=stored"
    message = Fata(build_dir)(*words, "--kv-tokens=67000000", status=1).stderr
    assert "MB are needed, and the GPU has" in message
    assert "it would fit with" in message


def test_ctrl_c_ends_a_reply_and_the_kernel(build_dir, tmp_path):
    """bench/interrupt.py holds it to 100 ms."""
    config = DENSE | {"max_position_embeddings": 1 << 17}
    words = "run", random_model(tmp_path, config), "--device=cuda", "--raw", "-p", "a"
    words += "--logit-bias=120=1000", "--kv-tokens=131072"
    with Terminal(Fata(build_dir).command(*words)) as terminal:
        assert terminal.process.stdout.read(1) == b"x"
        terminal.type("\x03")
        rest = terminal.process.stdout.read()
        assert terminal.process.wait(TIMEOUT_S) == 0
    assert len(rest) < 1 << 14
