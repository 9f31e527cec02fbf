"""Hundreds of requests in one step, and sliding windows that give their pages back."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from expert_cases import qwen
from libfata import Ask, FataError, Model
from model_cases import Case, decoder, some_tokens, write_checkpoint, write_json

VOCABULARY = 263
PAGE = 64
# Sizes of 256 could be mistaken for the rows of a step.
DENSE = decoder("qwen3", 48, 2, 1, 256, VOCABULARY, head_dim=32)
WINDOWS = decoder("gemma3_text", 48, 2, 1, 50, VOCABULARY, head_dim=16, sliding_window=70) | {
    "layer_types": ["sliding_attention", "full_attention"],
    "max_position_embeddings": 8192,
}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.05}
SAMPLINGS = [
    {},
    PENALTIES,
    {"temperature": 0.9, "top_p": 0.9, "seed": 1},
    {"temperature": 1.2, "top_k": 20, "seed": 2, **PENALTIES},
    # Such replies repeat themselves, so some drafts are right and some wrong.
    {"frequency_penalty": 0.01, "biases": {3: 1000.0, 4: 1000.0}},
]


def changing_mask(tokens):
    return range(len(tokens) % 7, VOCABULARY, 7), False


def random_ask(draw, index):
    """Its log-probabilities show the bits of its logits."""
    length = draw.choice([1, 2, 5, 9, 24, 33, 50, 60]) if index % 5 else draw.randint(65, 200)
    return Ask(
        some_tokens(VOCABULARY, length, index),
        draw.randint(5, 30) if index % 5 != 1 else 200,
        sampling=draw.choice(SAMPLINGS),
        top_logprobs=draw.choice([0, 0, 2, None]) if index % 13 else 1,
        score_prompt=index % 13 == 0,
        mask=changing_mask if index % 7 == 3 else None,
    )


def run_traffic(model, asks, draw, count):
    """Requests trickle in, and then come all at once. Returns each one's index and reply, the most
    that ran together, and whether any went back to waiting."""
    replies, most, preempted = [], 0, False
    while True:
        burst = draw.choice([0, 0, 1, 3]) if len(replies) < count // 8 else count - len(replies)
        for index in draw.choices(range(len(asks)), k=burst):
            ask = replace(asks[index], speculate=draw.random() < 0.3)
            replies.append((index, model.submit(ask)))
        waited = model.usage()[1]
        if not model.advance() and len(replies) == count:
            return replies, most, preempted
        running, waiting, _ = model.usage()
        most, preempted = max(most, running), preempted or waiting > waited


@pytest.mark.parametrize(
    ("config", "ranks", "lora"),
    [
        (DENSE, 1, None),
        (DENSE, 2, b"random:4"),
        (qwen(48, 2, 1, 50, 6, 2, 24, head_dim=16), 1, None),
        (WINDOWS, 1, None),
    ],
    ids=["dense", "ranks-lora", "experts", "windows"],
)
def test_batch_mates_change_no_bit(library, device_of, monkeypatch, tmp_path, config, ranks, lora):
    """Alone, among up to 256 others that come and go, and after preemptions."""
    folder = write_checkpoint(tmp_path, Case(config, gain=4))
    draw = random.Random(0)
    asks = [random_ask(draw, index) for index in range(40)]
    options = {"device": device_of(ranks), "threads": 1, "ranks": ranks, "lora": lora}
    options["compile_ahead"] = True
    with Model(library, folder, kv_tokens=300, **options) as model:
        alone = [model.batch([ask])[0] for ask in asks]
    monkeypatch.setenv("FATA_CUDA_TARGET", "jitter_ns=3000")
    for kv_tokens, count in (256 * 400, 320), (300, 60):
        with Model(library, folder, kv_tokens=kv_tokens, max_batch=256, **options) as model:
            replies, most, preempted = run_traffic(model, asks, draw, count)
            assert preempted if kv_tokens == 300 else most == model.info.max_batch
        assert [reply for _, reply in replies] == [alone[index] for index, _ in replies]


def test_max_batch_follows_the_kv_cache_unless_it_is_given(library, tmp_path):
    name = f"random:{write_json(tmp_path, 'config.json', DENSE)}"
    for options, expected in [
        ({}, 256),
        ({"kv_tokens": 300}, 16),
        ({"kv_tokens": 100 * 128}, 100),
        ({"kv_tokens": 300, "max_batch": 40}, 40),
        ({"max_batch": 1}, 1),
    ]:
        with Model(library, name, threads=1, **options) as model:
            assert model.info.max_batch == expected
    with pytest.raises(FataError, match="max_batch is 257, expected 0 to 256"):
        Model(library, name, max_batch=257)


def test_a_masked_request_does_not_end_a_run(open_model, tmp_path):
    name = f"random:{write_json(tmp_path, 'config.json', DENSE)}"
    with open_model(name, threads=1, compile_ahead=True) as model:
        replies = [model.submit(Ask([5], 40, True, mask=mask)) for mask in (changing_mask, None)]
        rounds = 1
        while model.advance():
            rounds += 1
    assert [len(reply.tokens) for reply in replies] == [40, 40]
    assert rounds < 20


@pytest.mark.parametrize("layers", [["sliding_attention"] * 2, WINDOWS["layer_types"]])
def test_windows_give_their_pages_back(open_model, tmp_path, layers):
    folder = write_checkpoint(tmp_path, Case(WINDOWS | {"layer_types": layers}))
    prompt = some_tokens(VOCABULARY, 7800)
    page_bytes = 2 * PAGE * 16 * 2  # Of a layer.
    options = {"threads": 1, "kv_tokens": 8 * 8192, "max_batch": 8, "prefix_cache": True}
    with open_model(folder, **options) as model:
        assert model.info.kv_bytes < (layers.count("full_attention") + 0.4) * 8 * 128 * page_bytes
        first = model.submit(Ask(prompt, 300, True, top_logprobs=0))
        while not first.tokens:
            model.advance()
        assert model.usage()[2] <= len(prompt) // PAGE + 8
        while model.advance():
            pass

        turn = prompt + first.tokens[:200]
        resumed = model.generate(turn, 1, top_logprobs=0)
        assert resumed.request.cached_tokens == (len(turn) - 1) // PAGE * PAGE
        assert np.isclose(resumed.scores[0].logprob, first.scores[200].logprob, atol=0.05)

        # These take all window pages, and leave the others.
        for seed in 1, 2:
            model.generate(some_tokens(VOCABULARY, 6000, seed), 1)
        again = model.generate(prompt, 1, top_logprobs=0)
        assert (again.request.cached_tokens, again.scores) == (0, first.scores[:1])


SIZES = """
import sys
from pathlib import Path
from libfata import Library, Model
with Model(Library(Path(sys.argv[1])), sys.argv[2], "cuda") as model:
    print(model.info.context, model.info.kv_bytes)
"""


@pytest.mark.parametrize("full_layers", [0, 1])
def test_little_memory_still_holds_a_whole_context(build_dir, emulate, tmp_path, full_layers):
    """A GPU keeps 2 GB spare, which leaves 97 MB. A layer takes 34 MB for the whole context."""
    layers = ["full_attention"] * full_layers + ["sliding_attention"] * (6 - full_layers)
    sizes = {"num_hidden_layers": 6, "head_dim": 128, "max_position_embeddings": 65536}
    config = write_json(tmp_path, "config.json", WINDOWS | sizes | {"layer_types": layers})
    settings = {"FATA_EMULATOR_MEMORY_MB": "2000", "PYTHONPATH": str(Path(__file__).parent)}
    result = emulate(sys.executable, "-c", SIZES, build_dir, f"random:{config}", **settings)
    assert result.returncode == 0, result.stderr
    context, kv_bytes = map(int, result.stdout.split())
    assert context == 65536
    assert kv_bytes < 97.5e6


def test_bench_takes_mixed_contexts(open_model, tmp_path):
    name = f"random:{write_json(tmp_path, 'config.json', DENSE)}"
    with open_model(name, threads=1) as model:
        even = model.bench(batch=32, context=10)
        mixed = model.bench(batch=32, context=10, longest_context=160)
    token_bytes = 2 * 2 * 32 * 2
    tokens = np.geomspace(10, 160, 32).round().sum()
    assert mixed.step_bytes - even.step_bytes == (tokens - 32 * 10) * token_bytes
