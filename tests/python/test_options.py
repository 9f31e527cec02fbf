"""A generation's options, and perplexity, through the command line and fata.LLM alike."""

import dataclasses
import functools
import json
import math
import shutil

import fata
import pytest
import torch
from fata_cli import Fata, Terminal
from model_cases import SMALL, Case, write_byte_tokenizer, write_checkpoint, write_json
from test_llm import joined
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer

open_cpu = functools.partial(fata.LLM, device="cpu", threads=1, prefix_cache=False)
CPU = ("--device", "cpu", "--threads", 1)
PROMPT = "one two three, one two three, one two"
TEXT = "The keeper climbed 212 steps every evening, and wrote the weather in a green ledger. Ça va?"
ASK = {"max_tokens": 40, "ignore_eos": True}
# Keys and values are rounded to bf16.
NATS = 0.03


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), Case(SMALL, torch.float32))
    write_byte_tokenizer(folder, end_id=0)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with open_cpu(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def command(build_dir):
    return Fata(build_dir)


def flags_of(options):
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif isinstance(value, dict):
            yield from (f"{flag}={token}={bias}" for token, bias in value.items())
        else:
            yield from (f"{flag}={each}" for each in (value if name == "stop" else [value]))


@pytest.fixture
def generate(command):
    """Returns the reply, which the command, a call and a stream must all give."""

    def run(folder, **options):
        options = ASK | options
        words = "run", folder, *CPU, "--raw", "-p", PROMPT, "--json", *flags_of(options)
        printed = command.json(*words)
        del printed["timings"]
        for each in printed.setdefault("logprobs", []):
            each["logprob"] = pytest.approx(each["logprob"])
            each["top"] = pytest.approx({top["token"]: top["logprob"] for top in each["top"]})
        with open_cpu(folder) as llm:
            reply = llm.generate(PROMPT, **options)
            assert joined(llm.stream(PROMPT, **options)).text == reply.text
        assert printed.items() <= dataclasses.asdict(reply).items()
        return reply

    return run


SAMPLED = {"temperature": 0.5, "seed": 2**64 - 1}


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 1.5},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 3},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {7: 3.5, 9: 3}},
        {"seed": 0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_changes_the_reply(generate, folder, llm, option):
    before = llm.generate(PROMPT, **ASK, **SAMPLED)
    assert generate(folder, **SAMPLED | option).tokens != before.tokens


@pytest.mark.parametrize(
    ("name", "on", "off"), [("top_k", 20, 0), ("top_p", 0.9, 1), ("min_p", 0.01, 0)]
)
def test_a_filter_turns_sampling_on(generate, folder, llm, name, on, off):
    """The command and the package each have this rule."""
    ask = functools.partial(llm.generate, PROMPT, **ASK, seed=1)
    assert generate(folder, **{name: on}, seed=1) == ask(**{name: on}, temperature=1) != ask()
    assert generate(folder, **{name: on}, temperature=0) == ask()
    assert generate(folder, **{name: off}, seed=1) == ask()


def test_the_generation_config_gives_the_defaults(generate, folder, llm, tmp_path):
    settings = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.4}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    write_json(tmp_path, "generation_config.json", {"do_sample": True, **settings})
    for given in [{}, {"top_k": 0}, {"temperature": 0}]:
        expected = llm.generate(PROMPT, **ASK, **settings | given, seed=3)
        assert generate(tmp_path, **given, seed=3) == expected


def test_only_a_seed_repeats_the_draws(llm):
    first, second = llm.generate([PROMPT] * 2, **ASK, temperature=1)
    assert first != second
    seeded = functools.partial(llm.generate, **ASK, **SAMPLED)
    samples = seeded([PROMPT] * 20)
    assert samples == seeded([PROMPT] * 20)
    assert samples[0] == seeded(PROMPT)
    neighbours = [reply for seed in (0, 1) for reply in seeded([PROMPT] * 3, seed=seed)]
    assert len({tuple(reply.tokens) for reply in samples + neighbours}) == 26


def test_a_salt_parts_the_cache_and_max_context_limits_a_reply(folder):
    with open_cpu(folder, prefix_cache=True, max_context=100) as llm:
        replies = [llm.generate([5] * 90, ignore_eos=True, cache_salt=s) for s in ("a", None, "a")]
        assert [(len(r.tokens), r.cached_tokens) for r in replies] == [(10, 0), (10, 0), (10, 89)]
    with pytest.raises(
        fata.InvalidError, match="max_context is 1101, but the model's limit is 1100"
    ):
        open_cpu(folder, max_context=1101)


def test_a_banned_token_is_not_chosen(generate, folder, llm):
    best = llm.generate(PROMPT, max_tokens=1).tokens[0]
    assert best not in generate(folder, logit_bias={best: -math.inf}).tokens


def test_stop_strings(generate, folder, llm):
    letters = {"logit_bias": dict.fromkeys(llm.generate("abcd", **ASK).prompt_tokens, 30)}
    text = llm.generate(PROMPT, **ASK, **SAMPLED, **letters).text
    stop = text[20:24]
    reply = generate(folder, **SAMPLED, **letters, stop=["never", stop])
    assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")
    assert joined(llm.stream(PROMPT, **ASK, **SAMPLED, **letters, stop=stop)) == reply


def test_logprobs_are_those_of_transformers(generate, folder, llm, reference):
    reply = generate(folder, **SAMPLED, logprobs=3)
    logits = reference(torch.tensor([reply.prompt_tokens + reply.tokens[:-1]])).logits[0]
    rows = logits[-len(reply.tokens) :].log_softmax(-1)
    assert [each.token for each in reply.logprobs] == reply.tokens
    for ours, row in zip(reply.logprobs, rows, strict=True):
        assert ours.logprob == pytest.approx(row[ours.token].item(), abs=NATS)
        assert [*ours.top.values()] == pytest.approx(row.topk(3).values.tolist(), abs=NATS)
        assert [*ours.top.values()] == pytest.approx(row[[*ours.top]].tolist(), abs=NATS)
    for piece in llm.stream(PROMPT, **ASK, logprobs=0):
        assert [(e.token, e.top) for e in piece.logprobs] == [(t, {}) for t in piece.tokens]


def test_speculation_changes_no_token(generate, folder, llm):
    repeating = {"logit_bias": {7: 30}}
    reply = generate(folder, **repeating, speculate=True)
    assert reply.tokens == llm.generate(PROMPT, **ASK, **repeating).tokens
    assert 0 < reply.accepted_tokens <= reply.drafted_tokens


@pytest.mark.parametrize("cache", [True, False])
def test_the_prefix_cache(command, folder, cache):
    with open_cpu(folder, prefix_cache=None if cache else False) as llm:
        counts = [llm.generate(TEXT * 7, max_tokens=1).cached_tokens for _ in range(2)]
    assert (counts[0], counts[1] > 0) == (0, cache)
    flags = [] if cache else ["--no-prefix-cache"]
    with Terminal(command.command("run", folder, *CPU, "--json", "-n", 1, *flags)) as terminal:
        for keys in [TEXT * 7 + "\r"] * 2 + ["\x04"]:
            terminal.read_until("\n> ")
            terminal.type(keys)
        assert [json.loads(line)["cached_tokens"] for line in terminal.process.stdout] == counts


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("context", [None, 23])
def test_perplexity_is_that_of_transformers(command, folder, reference, tmp_path, bos, context):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tokenizer = write_byte_tokenizer(tmp_path, end_id=0)
    if bos:
        tokenizer.post_processor = TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = AutoTokenizer.from_pretrained(tmp_path)(TEXT, return_tensors="pt").input_ids
    chunks = ids[:, bos:].split((context or 999) - bos, dim=1)
    windows = [torch.cat([ids[:, :bos], chunk], dim=1) for chunk in chunks]
    scored = sum(w.numel() - 1 for w in windows)
    loss = sum(reference(w, labels=w).loss * (w.numel() - 1) for w in windows if w.numel() > 1)

    (tmp_path / "text").write_text(TEXT)
    flags = ["--context", context] if context else []
    result = command("perplexity", tmp_path, tmp_path / "text", *CPU, *flags, "--json")
    report = json.loads(result.stdout)
    assert report == {
        "perplexity": pytest.approx(math.exp(loss / scored), rel=2e-3),
        "tokens": ids.numel(),
        "scored_tokens": scored,
        "windows": len(windows),
        "context": context or SMALL["max_position_embeddings"] - 1,
    }
    assert f"{ids.numel()} of {ids.numel()} tokens: perplexity" in result.stderr


def test_wrong_perplexities_are_named(command, folder, tmp_path):
    path = tmp_path / "text"
    path.write_text(TEXT)
    words = "perplexity", folder, path, *CPU
    assert "--context is 5000; expected 2 to" in command(*words, "--context=5000", status=1).stderr
    path.write_bytes(b"ab\xff")
    assert f"fata: {path}: " in command(*words, status=1).stderr
