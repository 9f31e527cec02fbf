"""Models against transformers, and the engine's promises, on each device.

`-k cuda` selects the GPU's half. FATA_TEST_SMOLLM2 may name a folder to use instead of the hub.
"""

import functools
import json
import subprocess

import numpy as np
import pytest
import torch
from hub_models import download
from libfata import CANCELLED, LENGTH, STOP, UNSUPPORTED, Ask, FataError, Model, Tokenizer
from model_cases import (
    CASES,
    CHAOTIC,
    CONFIG_CASES,
    LLAMA3,
    SMALL,
    TIED,
    Case,
    Reference,
    decoder,
    some_tokens,
    write_byte_tokenizer,
    write_checkpoint,
    write_json,
)
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.models.llama import modeling_llama

TEXT = (
    "The lighthouse keeper climbed the 212 steps every evening, trimmed the wick, and wrote the "
    "weather in a green ledger. In 1903 a storm took the roof, and he kept the lamp lit for three "
    "nights with a blanket and a bucket of oil.\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n\n"
    "Water boils at 100 °C at sea level, but at about 70 °C on top of Mount Everest, because the "
    "air there presses less on it. Paris, Rome and Madrid are the capitals of France, Italy and "
    "Spain. When asked why he stayed, the keeper said that somebody had to, and went up again."
)
PROMPT = some_tokens(SMALL["vocab_size"], 37)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), CHAOTIC)


def check_logits(model, folder, tokens=None):
    tokens = tokens or some_tokens(model.info.vocabulary)
    reference = Reference(folder, tokens)
    assert reference.accepts(model.logits(tokens))
    return reference


def check_greedy(model, prompt, count):
    """A prompt that is scored goes through 16 rows, and the logits through one."""
    reply = model.generate(prompt, count, ignore_eos=True, top_logprobs=0, score_prompt=True)
    best = model.logits(prompt + reply.tokens[:-1]).argmax(axis=1)
    assert reply.tokens == best[len(prompt) - 1 :].tolist()
    assert reply.finish == LENGTH


def run_tool(*command, source):
    words = list(map(str, command))
    return subprocess.run(words, input=source, capture_output=True, text=True, check=False)


def prefill_logits(build_dir, device, folder, tokens, ends, weights="auto", run=run_tool):
    """Of the steps that follow chunks up to `ends`."""
    path = folder.with_name(folder.name + ".logits")
    source = " ".join(map(str, tokens))
    result = run(build_dir / "prefill_logits", folder, device, weights, path, *ends, source=source)
    assert (result.returncode, result.stderr) == (0, "")
    return np.fromfile(path, np.float32).reshape(len(tokens) - ends[-1], -1)


def check_prefill(build_dir, device, folder, tokens, reference, ends, run=run_tool):
    """The steps that follow chunks are as near to transformers as any."""
    assert reference.accepts(prefill_logits(build_dir, device, folder, tokens, ends, run=run))


@pytest.mark.parametrize("name", CASES)
def test_random_checkpoint(build_dir, open_model, device, name, tmp_path):
    with open_model(write_checkpoint(tmp_path, CASES[name])) as model:
        tokens = some_tokens(model.info.vocabulary)
        check_prefill(build_dir, device, tmp_path, tokens, check_logits(model, tmp_path), [37, 131])
        check_greedy(model, some_tokens(model.info.vocabulary, 120), 30)


def test_whole_prefill_chunks(build_dir, device, small):
    tokens = some_tokens(SMALL["vocab_size"], 1090)
    check_prefill(build_dir, device, small, tokens, Reference(small, tokens), [512, 1024, 1025])


@pytest.mark.parametrize("name", ["llama-group3", "gpt2-scales", "gpt2-head20"])
def test_prefill_on_the_emulated_gpu(build_dir, emulate, tmp_path, name):
    folder = write_checkpoint(tmp_path, (CASES | CONFIG_CASES)[name])
    tokens = some_tokens(99, 134)
    check_prefill(build_dir, "cuda", folder, tokens, Reference(folder, tokens), [37, 131], emulate)


@pytest.mark.parametrize("name", CONFIG_CASES)
def test_config_is_read_as_transformers_does(library, name, tmp_path):
    with Model(library, write_checkpoint(tmp_path, CONFIG_CASES[name])) as model:
        check_logits(model, tmp_path)


@pytest.mark.parametrize("copy", [True, False])
def test_tied_head_is_present(library, tmp_path, copy):
    write_checkpoint(tmp_path, Case({**SMALL, **TIED}))
    with Model(library, tmp_path) as model:
        tied_bytes = model.info.weight_bytes
    weights = load_file(tmp_path / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = embedding.clone() if copy else embedding.flip(0)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with Model(library, tmp_path) as model:
        check_logits(model, tmp_path)
        assert (model.info.weight_bytes == tied_bytes) == copy


@pytest.mark.parametrize("routines", ["avx512", "avx2", "portable"])
@pytest.mark.parametrize("name", ["llama-group3", "gpt2-head20", "gpt2-scales"])
def test_simd_routines(library, monkeypatch, routines, name, tmp_path):
    monkeypatch.setenv("FATA_CPU_ROUTINES", routines)
    try:
        model = Model(library, write_checkpoint(tmp_path, (CASES | CONFIG_CASES)[name]))
    except FataError as error:
        if error.status != UNSUPPORTED or routines == "portable":
            raise
        pytest.skip(str(error))
    with model:
        assert routines in model.info.device.decode()
        check_logits(model, tmp_path)
        check_greedy(model, some_tokens(model.info.vocabulary, 70), 10)


def test_smollm2_logits(library, device, smollm2):
    with Model(library, smollm2, device) as model:
        check_logits(model, smollm2, AutoTokenizer.from_pretrained(smollm2)(TEXT).input_ids)


def test_smollm2_reply(library, device, smollm2):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    theirs = AutoTokenizer.from_pretrained(smollm2)
    with Model(library, smollm2, device) as model, Tokenizer(library, smollm2) as tokenizer:
        prompt = tokenizer.chat(messages=messages)
        reply = model.generate(prompt, 60, tokenizer=tokenizer)
        for opened in (False, True):
            expected = theirs.apply_chat_template(messages, add_generation_prompt=opened).input_ids
            assert tokenizer.chat(messages=messages, add_generation_prompt=opened) == expected
    print(reply.text)
    assert prompt == expected
    assert b"Paris" in reply.text
    assert reply.text.decode() == theirs.decode(reply.tokens[:-1])
    assert (reply.finish, reply.tokens[-1]) == (STOP, theirs.eos_token_id)


def test_gpt2_logits(library):
    folder = download("openai-community/gpt2")
    with Model(library, folder) as model:
        check_logits(model, folder, AutoTokenizer.from_pretrained(folder)(TEXT).input_ids)


def interleaved_rope(q, k, cos, sin):
    cos, sin = (x.chunk(2, -1)[0].repeat_interleave(2, -1).unsqueeze(1) for x in (cos, sin))
    return [
        x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin for x in (q, k)
    ]


def capped_attention(module, query, key, value, attention_mask, scaling, **_):
    cap = module.config.attn_logit_softcapping
    key, value = (modeling_llama.repeat_kv(x, module.num_key_value_groups) for x in (key, value))
    scores = cap * torch.tanh(query @ key.transpose(2, 3) * scaling / cap) + attention_mask
    weights = torch.softmax(scores, -1, dtype=torch.float32).to(query.dtype)
    return (weights @ value).transpose(1, 2).contiguous(), weights


def test_variant_is_only_a_graph(build_dir, device, monkeypatch, tmp_path):
    config = decoder("llama", 256, 4, 2, 700, 517, rope_scaling=LLAMA3, attn_logit_softcapping=2.0)
    write_checkpoint(tmp_path, Case(config))
    tokens = some_tokens(config["vocab_size"])
    command = [build_dir / "fata_variant", "logits", tmp_path, "--device", device]
    command += ["--tokens", ",".join(map(str, tokens)), "-o", tmp_path / "logits.npy"]
    subprocess.run(command, check=True)
    logits = np.load(tmp_path / "logits.npy")

    def matches(rope=interleaved_rope, attention=capped_attention, activation="gelu"):
        with monkeypatch.context() as patch:
            patch.setattr(modeling_llama, "apply_rotary_pos_emb", rope)
            patch.setattr(modeling_llama, "eager_attention_forward", attention)
            options = {"attn_implementation": "eager", "hidden_act": activation}
            return Reference(tmp_path, tokens, **options).accepts(logits)

    assert matches()
    # The rule is tight enough to notice each of the three changes.
    assert not matches(rope=modeling_llama.apply_rotary_pos_emb)
    assert not matches(attention=modeling_llama.eager_attention_forward)
    assert not matches(activation="silu")


def unequal_asks(count):
    lengths = [1, 70, 2, 16, 17, 18, 33, 64, 65, 5, 129, 48, 3, 63, 100, 9]
    return [
        Ask(some_tokens(SMALL["vocab_size"], length, seed=i), 1 + (i * 29 + 40) % 90)
        for i, length in enumerate(lengths[:count])
    ]


@pytest.mark.parametrize("counts", [(2, 3, 4), range(5, 17)], ids=["few", "many"])
def test_batch_mates_change_nothing(open_model, small, counts):
    asks = unequal_asks(max(counts))
    with open_model(small, kv_tokens=4096) as model:
        alone = [model.batch([ask])[0] for ask in asks]
        assert [len(reply.tokens) for reply in alone] == [ask.max_tokens for ask in asks]
        for count in counts:
            assert model.batch(asks[-count:]) == alone[-count:]


def test_requests_wait_for_room_in_the_pool(library, small):
    asks = [Ask(ask.prompt) for ask in unequal_asks(16)]
    with Model(library, small, kv_tokens=140) as model:
        replies = model.batch(asks)
        assert replies == [model.batch([ask])[0] for ask in asks]
    for ask, reply in zip(asks, replies, strict=True):
        assert (len(ask.prompt) + len(reply.tokens), reply.finish) == (140, LENGTH)


def test_used_pages_change_nothing(library, small):
    with Model(library, small) as model:
        fresh = model.logits(some_tokens(SMALL["vocab_size"]))
        model.batch(unequal_asks(16))
        assert np.array_equal(model.logits(some_tokens(SMALL["vocab_size"])), fresh)


@pytest.mark.parametrize("source", ["config", "generation", "long-list", "tokenizer"])
def test_every_end_id_stops(library, open_model, small, source, tmp_path):
    with open_model(small) as model:
        free = model.generate(PROMPT, 60).tokens
    end = next(t for t in free[10:] if t < 256 and free.index(t) >= 10)
    unused = [t for t in range(256) if t not in free]
    ids = {"config": end, "long-list": [*unused[:20], end]}.get(source, unused[0])
    (tmp_path / "model.safetensors").symlink_to(small / "model.safetensors")
    write_json(tmp_path, "config.json", {**SMALL, "eos_token_id": ids})
    ids = [unused[1], end if source == "generation" else unused[2]]
    write_json(tmp_path, "generation_config.json", {"eos_token_id": ids})
    theirs = write_byte_tokenizer(tmp_path, end if source == "tokenizer" else unused[3])

    with open_model(tmp_path) as model, Tokenizer(library, tmp_path) as tokenizer:
        ask = functools.partial(Ask, PROMPT, 60)
        asks = [ask(tokenizer=tokenizer), ask(tokenizer=tokenizer, ignore_eos=True), ask()]
        stopped, ignoring, plain = model.batch(asks)
        assert model.batch(asks[:1]) == [stopped]
    assert (stopped.tokens, stopped.finish) == (free[: free.index(end) + 1], STOP)
    assert stopped.text.decode() == theirs.decode(stopped.tokens[:-1])
    assert (ignoring.tokens, ignoring.finish) == (free, LENGTH)
    assert ignoring.text.decode() == theirs.decode(free)
    assert plain.tokens == (free if source == "tokenizer" else stopped.tokens)


def test_cancelling_ends_one_request(open_model, small):
    with open_model(small) as model:
        free = model.generate(PROMPT, 200).tokens
        replies = model.batch([Ask(PROMPT, 200, cancel_after=n) for n in (1, None, 7, 100)])
        replies += [model.generate(PROMPT, cancel_after=3), model.generate(PROMPT, 200)]
    assert [r.tokens for r in replies] == [free[:n] for n in (1, 200, 7, 100, 3, 200)]
    assert [r.finish == CANCELLED for r in replies] == [True, False, True, True, True, False]


def test_cancelling_works_while_the_prompt_is_read(open_model, small):
    long = PROMPT * 20
    with open_model(small) as model:
        free = model.generate(PROMPT, 5).tokens
        cancelled, other = model.batch([Ask(long, 5, cancel_after=0), Ask(PROMPT[:9], 5)])
        assert other.tokens == model.generate(PROMPT[:9], 5).tokens
        assert model.generate(PROMPT, 5).tokens == free
    assert (cancelled.tokens, cancelled.finish) == ([], CANCELLED)


def test_separate_launches_change_nothing(open_model, small):
    results = []
    for cut in (False, True):
        with open_model(small, no_megakernel=cut) as model:
            results.append((model.logits(PROMPT).tobytes(), model.batch(unequal_asks(9))))
    assert results[0] == results[1]


def test_twenty_long_runs_are_identical(library, device, small):
    with Model(library, small, device) as model:
        runs = [model.generate([5], 1000).tokens for _ in range(20)]
        logits = [model.logits([5, *runs[0][:-1]]) for _ in range(2)]
    assert runs == [logits[0].argmax(axis=1).tolist()] * 20
    assert np.array_equal(*logits)
    assert len(set(runs[0])) > 100, "a short cycle would hide differences"


def test_bench_and_profile(open_model, tmp_path):
    config = write_json(tmp_path, "config.json", SMALL)
    with open_model(f"random:{config}", profile=True) as model:
        before = model.generate([5], 20)
        result = model.bench(batch=3, context=100, prompt_tokens=1)
        trace, table = model.profile()
        assert model.generate([5], 20) == before
    hidden, head_dim, layers = SMALL["hidden_size"], 20, SMALL["num_hidden_layers"]
    layer = hidden * (2 * hidden + 2 * head_dim + 3 * SMALL["intermediate_size"] + 2)
    weights = layers * layer + hidden * (SMALL["vocab_size"] + 1) + 3 * hidden
    cache = 3 * 100 * layers * 2 * head_dim
    rope_tables = 2 * 4 * head_dim
    assert result.step_bytes == 2 * (weights + cache) + rope_tables
    assert min(result.step_ms, result.first_token_ms, result.read_bytes_per_second) > 0
    assert "layers.1.attention" in json.dumps(json.loads(trace))
    assert b"gate_up" in table
