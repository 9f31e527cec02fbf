"""fata.LLM for RL and batch jobs: samples, options for each prompt, scores and threads."""

import functools
import json
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fata
import pytest
import torch
from fata._llm.engine import Engine
from fata_cli import TIMEOUT_S
from model_cases import some_tokens
from puppet import cue, write_puppet
from test_llm import QUESTION, joined, open_cpu
from test_llm_loaded import make
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer

PROMPTS = [some_tokens(256, count, seed=count) for count in (1, 9, 150)]


@pytest.fixture(scope="module")
def model():
    model = make()
    model.generation_config.eos_token_id = None
    return model


@pytest.fixture(scope="module")
def llm(model):
    with open_cpu(model, threads=1) as llm:
        yield llm


def tokens_of(groups):
    return [[tuple(reply.tokens) for reply in group] for group in groups]


def test_n_gives_different_samples_that_a_seed_repeats(llm):
    generate = functools.partial(llm.generate, max_tokens=8, seed=1)
    groups = tokens_of(generate([PROMPTS[1]] * 3, n=4))
    assert len({sample for group in groups for sample in group}) == 12
    assert groups == tokens_of(generate([PROMPTS[1]] * 3, n=4))
    assert groups[:1] == tokens_of([generate(PROMPTS[1], n=4)])
    assert [group[0] for group in groups] == tokens_of([generate([PROMPTS[1]] * 3, temperature=1)])[
        0
    ]
    greedy = generate(PROMPTS[1])
    assert generate(PROMPTS[1], n=2, temperature=0) == [greedy] * 2
    assert generate(PROMPTS[1], n=1) == [greedy]


def test_samples_share_their_prompts_pages(model):
    with fata.LLM(model, threads=1) as llm:
        replies = llm.generate(PROMPTS[2], n=3, max_tokens=1)
    assert [reply.cached_tokens >= 128 for reply in replies] == [False, True, True]


def test_each_prompt_has_its_own_options(llm):
    shared = {"max_tokens": 5, "temperature": 1, "top_k": 9}
    each = [
        {"max_tokens": 2, "seed": 3, "top_k": None},
        {"seed": 3, "logprobs": 1, "n": 2},
        {"temperature": 0, "logit_bias": {7: 100}},
    ]
    alone = [
        llm.generate(prompt, **{"n": 1} | shared | {k: v for k, v in own.items() if v is not None})
        for prompt, own in zip(PROMPTS, each, strict=True)
    ]
    assert llm.generate(PROMPTS, each, **shared) == alone
    assert alone[2][0].tokens == [7] * 5


def test_prompt_logprobs_are_those_of_transformers(model):
    with fata.LLM(model, threads=1) as llm:
        llm.generate(PROMPTS, max_tokens=1)  # A cached prompt is scored all the same.
        groups = llm.generate(PROMPTS, n=2, max_tokens=3, prompt_logprobs=2, logprobs=4, seed=0)
    for reply in (reply for group in groups for reply in group):
        ids = reply.prompt_tokens + reply.tokens
        expected = model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
        first, *found = reply.prompt_logprobs + reply.logprobs
        assert first is None and [each.token for each in found] == ids[1:]
        for at, each in enumerate(found):
            values, tokens = expected[at].topk(2 if at + 1 < len(reply.prompt_tokens) else 4)
            assert each.logprob == pytest.approx(expected[at, each.token].item(), abs=1e-4)
            assert list(each.top) == tokens.tolist()
            assert list(each.top.values()) == pytest.approx(values.tolist(), abs=1e-4)


@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_streams_first_delta_scores_the_prompt(llm, logprobs):
    options = {"max_tokens": 3, "prompt_logprobs": 3, "logprobs": logprobs}
    first, *rest = llm.stream(PROMPTS[1], **options)
    assert [delta.prompt_logprobs for delta in rest] == [None] * 3
    whole = joined([first, *rest])
    whole.prompt_logprobs = first.prompt_logprobs
    assert whole == llm.generate(PROMPTS[1], **options)
    assert len(whole.logprobs) == (3 if logprobs else 0)


def test_a_reply_names_what_stopped_it(tmp_path):
    with open_cpu(write_puppet(tmp_path, "", {"a": "One. Two."}), threads=1) as llm:

        def reply(**options):
            whole = llm.generate(cue("a-bytes"), max_tokens=20, **options)
            assert whole == joined(llm.stream(cue("a-bytes"), max_tokens=20, **options))
            return whole.text, whole.finish_reason, whole.stop_reason

        space = llm.generate(cue("a-bytes")).tokens[4]
        assert reply() == ("One. Two.", "stop", None)
        assert reply(stop=["x", "."]) == ("One", "stop", ".")
        assert reply(stop=".", min_tokens=4) == ("One. Two", "stop", ".")
        assert reply(stop_token_ids={space}, ignore_eos=True) == ("One.", "stop", space)


def test_the_calls_of_threads_run_as_one_batch(llm, monkeypatch):
    prompts = [some_tokens(256, 5, seed=seed) for seed in range(8)]
    ask = functools.partial(llm.generate, max_tokens=20)
    expected, running, advance = [ask(prompt) for prompt in prompts], [], Engine.advance
    arrived = threading.Semaphore(0)

    def hand_over(*arguments, original=llm._worker._hand_over):
        original(*arguments)
        arrived.release()

    def counting(engine):
        # The first call waits here for the others, which then join it.
        assert running or all(arrived.acquire(timeout=TIMEOUT_S) for _ in prompts)
        running.append(len(llm._worker._submitted))
        advance(engine)

    monkeypatch.setattr(llm._worker, "_hand_over", hand_over)
    monkeypatch.setattr(Engine, "advance", counting)
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(ask, prompts)) == expected
    assert max(running) == len(prompts)


def test_threads_that_come_go_and_fail_get_their_own_replies(llm):
    def work(seed):
        prompt = some_tokens(256, 1 + seed % 7, seed=seed)
        options = {"max_tokens": 1 + seed % 5, "seed": seed, "temperature": 1}
        if seed % 4 == 0:
            next(llm.stream(prompt))
        if seed % 5 == 0:
            with pytest.raises(fata.InvalidError, match=r"prompt\[1\]: .*token"):
                llm.generate([prompt, [1000]])
        return (
            joined(llm.stream(prompt, **options)) if seed % 2 else llm.generate(prompt, **options)
        )

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(work, range(60))) == list(map(work, range(60)))


def test_a_token_of_a_batch_runs_no_python(llm):
    calls = []
    threading.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
    try:
        counts = []
        for max_tokens in 2, 200:
            llm.generate([PROMPTS[0]] * 8, max_tokens=max_tokens, logprobs=1)
            counts.append(sum(name.endswith("job.py") for name in calls))
            calls.clear()
    finally:
        threading.setprofile(sys.getprofile())
    assert 0 < counts[1] <= counts[0]


def test_a_reply_that_was_pickled_with_fewer_fields_opens():
    reply = fata.Reply(text="a", tokens=[1], prompt_tokens=[2])
    first = "text tokens prompt_tokens logprobs finish_reason cached_tokens drafted_tokens"
    old = fata.Reply.__new__(fata.Reply)
    vars(old).update({name: getattr(reply, name) for name in [*first.split(), "accepted_tokens"]})
    assert pickle.loads(pickle.dumps(old)) == reply


def write_sentencepiece(folder):
    words = ["<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {word: i for i, word in enumerate(words)}
    built = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    built.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    built.add_special_tokens(words[:2])
    built.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<s>{{ m.content | trim }}</s>{% endfor %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_the_tokenizer_agrees_with_transformers(smollm2, tmp_path, kind):
    folder = smollm2 if kind == "byte level" else write_sentencepiece(tmp_path)
    ours, theirs = fata.Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in "", "a b", " a東京 <|im_end|></s> a\0":
        for adds in True, False:
            ids = theirs.encode(text, add_special_tokens=adds)
            assert ours.encode(text, add_special_tokens=adds) == ids
            for skips in True, False:
                options = {"skip_special_tokens": skips}
                assert ours.decode(ids, **options) == theirs.decode(ids, **options)
    for last in "It is", "It is \n", "", "EndOfFinalMessage a":
        chat = [*QUESTION, {"role": "assistant", "content": last}]
        for key in "continue_final_message", "add_generation_prompt", "unused":
            expected = theirs.apply_chat_template(chat, return_dict=False, **{key: True})
            assert ours.apply_chat_template(chat, **{key: True}) == expected


def test_what_cannot_be_continued_is_named(tmp_path):
    template = "{% for part in messages[0].content %}{{ part.text }}.{% endfor %}"
    tokenizer = fata.Tokenizer(write_puppet(tmp_path, template, {}))
    resume = functools.partial(tokenizer.apply_chat_template, continue_final_message=True)
    parts = {"role": "assistant", "content": [{"text": "a"}, {"text": "b"}, {"type": "image"}]}
    assert bytes(resume([parts])) == b"a.b"
    for chat, options, message in [
        ([parts, QUESTION[1]], {}, "does not show it"),
        ([{"role": "assistant"}], {}, "has no text"),
        ([], {}, "has no text"),
        ([parts], {"add_generation_prompt": True}, "both true"),
        ([parts], {"continue_final_message": "content"}, "must be true or false"),
    ]:
        with pytest.raises(fata.InvalidError, match=message):
            resume(chat, **options)


def test_chats_are_batched_and_continued(smollm2):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    with open_cpu(smollm2) as llm:
        each = [{}, {"continue_final_message": True, "max_tokens": 1}]
        fresh, continued = llm.chat([QUESTION, begun], each, max_tokens=2)
        assert fresh == llm.chat(QUESTION, max_tokens=2)
        tokenizer = llm.tokenizer
    assert continued.text == " Paris"
    assert tokenizer.decode(continued.prompt_tokens).endswith("assistant\nThe capital of France is")
