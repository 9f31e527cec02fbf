"""Requests that share a model: batching, eviction, the prefix cache, and each one's options."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from libfata import CANCELLED, LENGTH, STOP, Ask, FataError, Model, Tokenizer, make_sampling
from model_cases import (
    CHAOTIC,
    SMALL,
    Case,
    Reference,
    some_tokens,
    write_checkpoint,
    write_json,
)
from puppet import cue, write_puppet

VOCABULARY = SMALL["vocab_size"]
PAGE = 64
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.05}


def favouring(*tokens):
    """Replies of few tokens repeat themselves, so some drafts are right and some wrong."""
    return {"biases": dict.fromkeys(tokens, 1000.0)}


@pytest.fixture(scope="module")
def chaotic(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("chaotic"), CHAOTIC)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("calm"), Case(SMALL))


@pytest.fixture(scope="module")
def open_quick(open_model):
    """Threads that outnumber the cores wait for each other at every stage."""
    return lambda folder, **options: open_model(folder, **options | {"threads": 1})


def random_ask(draw, index):
    length = draw.choice([1, 2, 17, 33, 34, 60, 63, 120, 125, 250]) if index % 12 else 540 + index
    sampling = draw.choice(
        [
            {},
            PENALTIES,
            {"temperature": 0.9, "top_p": 0.9, "seed": index},
            {"temperature": 1.2, "top_k": 20, "seed": index, **PENALTIES},
            {"frequency_penalty": 0.01, **favouring(3, 4)},
        ]
    )
    return Ask(
        some_tokens(VOCABULARY, length, index),
        draw.randint(20, 140),
        sampling=sampling,
        top_logprobs=draw.choice([None, 0, 3]),
    )


def test_arrivals_and_cancellations_change_nothing(open_quick, chaotic):
    """The engine asserts that every page is free whenever no request runs."""
    draw = random.Random(0)
    asks = [random_ask(draw, index) for index in range(28)]
    asks[5] = replace(asks[5], score_prompt=True, top_logprobs=1)
    with open_quick(chaotic, kv_tokens=720) as model:
        alone = [model.batch([ask])[0] for ask in asks]
        replies, cancelled = [], set()
        while model.advance() or len(replies) < len(asks):
            for ask in asks[len(replies) :][: draw.choice([0, 0, 1, 5])]:
                replies.append(model.submit(replace(ask, speculate=draw.random() < 0.5)))
            unfinished = [i for i, reply in enumerate(replies) if reply.finish is None]
            if unfinished and len(cancelled) < 6 and draw.random() < 0.1:
                index = draw.choice(unfinished)
                cancelled.add(index)
                model.cancel(replies[index])
    for index, (reply, expected) in enumerate(zip(replies, alone, strict=True)):
        if reply.finish == CANCELLED:
            assert index in cancelled
            assert reply.tokens == expected.tokens[: len(reply.tokens)]
        else:
            assert reply == expected
    assert any(reply.finish == CANCELLED for reply in replies)


def test_evicted_requests_keep_their_bits(open_quick, chaotic):
    """All start at once, and need twice the pool by their ends."""
    sampling = {"temperature": 1, "seed": 1, **PENALTIES}
    asks = [
        Ask(some_tokens(VOCABULARY, 20 + 5 * i, i), 230, sampling=sampling, top_logprobs=0)
        for i in range(8)
    ]
    with open_quick(chaotic, kv_tokens=300) as model:
        assert model.batch(asks) == [model.batch([ask])[0] for ask in asks]


def test_speculation_changes_no_token(open_quick, chaotic):
    samplings = [
        favouring(3),
        favouring(3, 4),
        {"frequency_penalty": 0.5, "biases": {3: 1030.0, 4: 1000.0}},
        {"temperature": 10, "seed": 7, "biases": {3: 1030.0, 4: 1000.0}},
        {"temperature": 100, "seed": 7},
    ]
    # Drafts begin at once, so the counts do not depend on how soon a GPU stops a run.
    asks = [Ask([3] * 16, 200, sampling=s, top_logprobs=1, speculate=True) for s in samplings]
    with open_quick(chaotic) as model:
        plain = model.batch([replace(ask, speculate=False) for ask in asks])
        drafting = [model.batch([ask])[0] for ask in asks]
        assert drafting == plain
        assert model.batch(asks[:3]) == plain[:3]
    counts = [(r.request.accepted_tokens, r.request.drafted_tokens) for r in drafting]
    assert counts[0][0] > 130
    assert all(0 < accepted < drafted for accepted, drafted in counts[2:4])
    assert counts[4][1] < 20


def test_prefix_cache(open_quick, calm):
    def cached(prompt, **options):
        reply = model.generate(prompt, 10, top_logprobs=0, **options)
        logits = torch.tensor(model_logits(prompt + reply.tokens)[len(prompt) - 1 : -1])
        expected = logits.log_softmax(-1)[range(10), reply.tokens]
        assert np.allclose([s.logprob for s in reply.scores[-10:]], expected, atol=0.05)
        return reply.request.cached_tokens, prompt + reply.tokens

    first = some_tokens(VOCABULARY, 150)
    with open_quick(calm, prefix_cache=True, kv_tokens=400) as model, open_quick(calm) as plain:
        model_logits = plain.logits
        count, turn = cached(first)
        assert count == 0
        # The last token of a reply was never fed.
        assert cached(turn + first[:50])[0] == len(turn) - 1
        assert cached([*first[:PAGE], *first[:70]])[0] == PAGE
        assert cached(first[PAGE:])[0] == 0
        assert cached(first, score_prompt=True)[0] == 0
        assert cached(first)[0] == len(first) - 1

        # The least recently used pages go first.
        others = [some_tokens(VOCABULARY, 380, seed) for seed in range(1, 6)]
        for other in others:
            model.generate(other, 1)
            assert model.generate(first, 1).request.cached_tokens >= 2 * PAGE
        assert model.generate(others[0], 1).request.cached_tokens == 0

        twins = model.batch([Ask(some_tokens(VOCABULARY, 300, 9), 5)] * 3)
        assert [twin.request.cached_tokens for twin in twins] == [0, 4 * PAGE, 4 * PAGE]

        assert model.bench(context=20, prompt_tokens=9, sampling=make_sampling(temperature=1))
        assert cached(first)[0] == 0
        plain.generate(first, 1)
        assert plain.generate(first, 1).request.cached_tokens == 0


@pytest.mark.parametrize("length", [10, 2 * PAGE + 1, 150])
def test_salts_share_no_page(open_quick, calm, length):
    prompt = some_tokens(VOCABULARY, length)
    salts = [None, b"a", b"b", b"a" * 100, b"a" * 99 + b"b"]
    with open_quick(calm, prefix_cache=True) as model:

        def cached(salts):
            replies = model.batch([Ask(prompt, 1, cache_salt=salt) for salt in salts])
            return [reply.request.cached_tokens for reply in replies]

        assert cached(salts[:3]) + cached(salts[3:]) == [0] * 5
        assert cached([b"", *salts[1:]]) == [length - 1] * 5


def cut_at_stop(text, stops):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    return text[: min(ends)[1]] if ends else text


def test_stop_strings(library, calm):
    """The tokens are bytes, so an é takes two, and half of one becomes U+FFFD."""
    draw = random.Random(0)
    sampling = {"temperature": 20, **favouring(*"abé".encode())}
    finishes = set()
    with Model(library, calm, threads=1) as model, Tokenizer(library, "random:gpt2") as tokenizer:
        for seed in range(60):
            ask = Ask([1], 30, tokenizer=tokenizer, sampling={**sampling, "seed": seed})
            text = model.batch([ask])[0].text.decode()
            stops = ["".join(draw.choices("aabé\ufffd", k=draw.randint(2, 4))) for _ in range(3)]
            stops += [text[-3:] + "x", text[-2:]][: seed % 3]
            reply = model.batch([replace(ask, stops=tuple(s.encode() for s in stops))])[0]
            assert reply.text.decode() == cut_at_stop(text, stops)
            assert reply.finish == (STOP if any(s in text for s in stops) else LENGTH)
            finishes.add(reply.finish)
    assert finishes == {STOP, LENGTH}


def test_stops_go_by_token_and_where_they_apply(library, tmp_path):
    folder = write_puppet(tmp_path, "", {"turn": ""})
    with Model(library, folder, threads=1) as model, Tokenizer(library, folder) as tokenizer:

        def recite(text, *stops, **options):
            script = tokenizer.encode(text)
            reply = model.generate(
                [1],
                len(script),
                tokenizer=tokenizer,
                stops=tuple(stop.encode() for stop in stops),
                mask=lambda tokens: (script[len(tokens) :][:1] or [0], False),
                **options,
            )
            return reply.text.decode(), reply.finish

        turn = cue("turn")
        assert recite(f"a<{turn}b", turn) == ("a<", STOP)
        assert recite(f"a{turn}b", cue("turn-bytes")) == ("ab", LENGTH)
        assert recite(f"a{turn}b", turn, stops_apply=lambda _: False) == ("ab", LENGTH)
        assert recite(f"a{turn}b\n{turn}c!", f"\n{turn}c") == ("ab", STOP)
        assert recite(f"a{turn}b", f"a{turn}c") == ("ab", LENGTH)
        assert recite("a</think>b", "</think>") == ("a", STOP)
        lower = {"stops_apply": lambda token: not chr(token).isupper()}
        assert recite("aB.aXb.abc", "aB", "B.", "ab", **lower) == ("aB.aXb.", STOP)


@pytest.mark.parametrize("score_prompt", [True, False], ids=["rows", "prefill"])
def test_logprobs_are_the_models_own(open_quick, calm, score_prompt):
    prompt = some_tokens(VOCABULARY, 70 if score_prompt else 600)
    sampling = {"temperature": 3, "seed": 0, "biases": {5: 2.0, 6: -math.inf}, **PENALTIES}
    with open_quick(calm) as model:
        reply = model.generate(
            prompt, 20, sampling=sampling, top_logprobs=5, score_prompt=score_prompt
        )
    tokens = prompt + reply.tokens
    reference = Reference(calm, tokens)
    expected = torch.tensor(reference.exact).log_softmax(-1).numpy()
    wanted = list(enumerate(tokens))[1 if score_prompt else len(prompt) :]
    assert [(s.position, s.token) for s in reply.scores] == wanted
    for s in reply.scores:
        row = expected[s.position - 1]
        ours = [s.logprob, *s.tops.values()]
        assert np.allclose(ours, row[[s.token, *s.tops]], atol=1.5 * reference.own[0])
        assert np.allclose(ours[1:], np.sort(row)[:-6:-1], atol=1.5 * reference.own[0])


def test_defaults_come_from_the_generation_config(library, calm, tmp_path):
    def defaults(**config):
        write_json(tmp_path, "generation_config.json", config)
        with Model(library, tmp_path, threads=1) as model:
            s = model.info.sampling.contents
            varies = model.generate([1], 20) != model.generate([1], 20)
            return s.temperature, s.top_k, s.top_p, s.min_p, s.repetition_penalty, varies

    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(calm / name)
    assert defaults(temperature=0.5, repetition_penalty=1.5) == (0, 0, 0, 0, 1.5, False)
    assert defaults(do_sample=True) == (1, 0, 0, 0, 0, True)
    given = {"temperature": 2, "top_k": 0, "top_p": 0.75, "min_p": 0.125}
    assert defaults(do_sample=True, **given) == (*given.values(), 0, True)
    with pytest.raises(FataError, match=r"generation_config\.json: top_p is 2"):
        defaults(top_p=2)


def by_turns(tokens):
    """Holds one mask for three tokens, so that a ban can stand in for the first."""
    return range(10 + len(tokens) // 3 % 5, VOCABULARY, 5), False


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_k": 9, "seed": 4} | PENALTIES])
def test_a_mask_is_a_ban_that_changes_with_each_token(open_quick, chaotic, sampling):
    masked = Ask([5, 6, 7], 70, True, sampling=sampling, speculate=True, mask=by_turns)
    plain = Ask([8] * 60, 70, True)
    banned = dict.fromkeys(set(range(VOCABULARY)) - set(by_turns([])[0]), -math.inf)
    with open_quick(chaotic, kv_tokens=3 * PAGE) as model:
        alone = [model.batch([ask])[0] for ask in (plain, plain, masked)]
        assert model.batch([plain, plain, masked]) == alone
        biased = model.generate([5, 6, 7], 3, True, sampling=sampling | {"biases": banned})
    tokens = alone[2].tokens
    assert (len(tokens), tokens[:3]) == (70, biased.tokens)
    assert all(token in by_turns(tokens[:at])[0] for at, token in enumerate(tokens))


def test_a_mask_decides_where_a_reply_ends(open_quick, tmp_path):
    eager = {"biases": {2: 1000.0}}
    with open_quick(write_checkpoint(tmp_path, Case(SMALL | {"eos_token_id": 2}))) as model:
        held = model.generate([5], 9, sampling=eager, mask=lambda t: ([2, 7], len(t) >= 3))
        spent = model.generate([5], 2, mask=lambda t: ([7] * (len(t) < 2), len(t) == 2))
        barred = model.generate([5], 9, mask=lambda t: ([], False))
    assert (held.tokens, spent.tokens, barred.tokens) == ([7, 7, 7, 2], [7, 7], [])
    assert held.finish == spent.finish == barred.finish == STOP


def test_usage_counts_requests_and_their_pages(open_quick, calm):
    with open_quick(calm, max_batch=16) as model:
        model.call("fata_prepare")
        replies = [model.submit(Ask([5] * 3, 20, True)) for _ in range(18)]
        assert model.usage() == (0, 18, 0)
        model.advance()
        assert model.usage() == (16, 2, 16)
        while model.advance():
            pass
        assert (model.usage(), replies[-1].finish) == ((0, 0, 0), LENGTH)
