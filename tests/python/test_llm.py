"""fata.LLM against transformers and the command line, and its promises on cancelling."""

import _thread
import dataclasses
import functools
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fata
import numpy as np
import pytest
import torch
from fata._llm.engine import Engine
from fata_cli import TIMEOUT_S, TINY_LLAMA, Fata, random_model
from mock_hub import REPO
from model_cases import SMALL, Case, some_tokens, write_byte_tokenizer, write_checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

open_cpu = functools.partial(fata.LLM, device="cpu", threads=2, prefix_cache=False)
QUESTION = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "What is the capital of France?"},
]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A reply with no limit takes hours, so a test ends only if cancelling works."""
    config = TINY_LLAMA | {"max_position_embeddings": 1 << 20, "num_hidden_layers": 1}
    return random_model(tmp_path_factory.mktemp("endless"), config)


@pytest.fixture
def llm(endless):
    with open_cpu(endless, kv_tokens=1 << 20) as llm:
        yield llm


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("bare"), Case(SMALL, torch.float32))


@pytest.fixture
def generating(monkeypatch):
    """Set once the library works on a request."""
    event, advance = threading.Event(), Engine.advance
    monkeypatch.setattr(Engine, "advance", lambda engine: event.set() or advance(engine))
    return event


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(ids, do_sample=False, max_new_tokens=count)
    return output[0, len(prompt) :].tolist()


def assert_falls_idle(llm):
    assert llm._engine.running.acquire(timeout=TIMEOUT_S)
    llm._engine.running.release()


def joined(deltas):
    *others, last = deltas = list(deltas)
    assert all(delta.finish_reason is None for delta in others)
    return dataclasses.replace(
        last,
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        logprobs=[each for delta in deltas for each in delta.logprobs],
        tool_calls=tuple(call for delta in deltas for call in delta.tool_calls),
        **{
            part: "".join(getattr(delta, part) for delta in deltas)
            for part in ("content", "reasoning")
            if getattr(last, part) is not None
        },
    )


def test_a_real_model_answers_as_in_transformers(smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    with open_cpu(smollm2) as llm:
        reply = llm.chat(QUESTION, max_tokens=30)
        assert joined(llm.stream_chat(QUESTION)) == reply
        counted = llm.generate("1, 2, 3, 4,", max_tokens=6)
        unprompted = llm.chat(QUESTION, max_tokens=1, variables={"add_generation_prompt": False})
        longer = llm.chat(QUESTION, max_tokens=len(reply.tokens) + 2, ignore_eos=True)
    template = functools.partial(tokenizer.apply_chat_template, QUESTION, return_dict=False)
    assert reply.prompt_tokens == template(add_generation_prompt=True)
    assert unprompted.prompt_tokens == template()
    assert reply.tokens == greedy(model, reply.prompt_tokens, 30) == longer.tokens[:-2]
    assert reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True)
    assert (reply.finish_reason, longer.finish_reason) == ("stop", "length")
    assert counted.prompt_tokens == tokenizer("1, 2, 3, 4,").input_ids
    assert counted.tokens == greedy(model, counted.prompt_tokens, 6)


def test_a_folder_without_a_tokenizer_takes_ids(checkpoint):
    model, prompt = AutoModelForCausalLM.from_pretrained(checkpoint), some_tokens(256, 20)
    with open_cpu(checkpoint) as llm:
        assert llm.context == SMALL["max_position_embeddings"]
        assert llm.generate(prompt, max_tokens=5).tokens == greedy(model, prompt, 5)
        with pytest.raises(fata.InvalidError, match="has no tokenizer.*; pass token ids"):
            llm.generate("Hello")


def test_replies_equal_the_command_lines(llm, endless, build_dir):
    # Random bytes leave characters unfinished, whose text comes late.
    prompt = "Grüße from 東京, in more than sixteen tokens"
    expected = Fata(build_dir).json(
        "run", endless, "-p", prompt, "-n", 40, "--json", "--device=cpu"
    )
    del expected["timings"]
    assert llm.generate(prompt, max_tokens=40) == fata.Reply(**expected)
    assert joined(llm.stream(prompt, max_tokens=40)) == fata.Reply(**expected)


def test_a_batch_of_any_size_equals_its_prompts_alone(endless):
    llm = open_cpu(endless)
    prompts = ["text", (1, 2), np.array([3]), torch.tensor([4, 5])]
    prompts += [some_tokens(300, count, seed=count) for count in range(1, 32)]
    generate = functools.partial(llm.generate, max_tokens=4)
    assert generate(prompts) == [generate(prompt) for prompt in prompts]
    assert generate(torch.tensor([[1, 2], [4, 5]])) == generate([[1, 2], [4, 5]])
    assert generate([]) == []


@pytest.mark.parametrize(
    "prompt, options, error, message",
    [
        (None, {}, TypeError, "prompt is of type NoneType, expected a str or a list of token ids"),
        (b"bytes", {}, TypeError, "prompt is of type bytes"),
        ([1, 2.0], {}, TypeError, r"prompt\[1\] is of type float, expected an int"),
        ([True], {}, TypeError, "bool"),
        (["text", 1], {}, TypeError, r"prompt\[1\] is of type int"),
        (QUESTION, {}, TypeError, "of type dict"),
        ([2**32 + 1], {}, fata.InvalidError, r"prompt\[0\] is 4294967297"),
        ([300], {}, fata.InvalidError, "ids 0 to 299"),
        ("", {}, fata.InvalidError, "no tokens"),
        (["a"] * 17 + [""], {}, ValueError, r"prompt\[17\]: .*no tokens"),
        ("a", {"max_tokens": 0}, fata.InvalidError, "max_tokens is 0"),
        ("a", {"max_tokens": "3"}, TypeError, "max_tokens is of type str"),
        ("a", {"ignore_eos": "no"}, TypeError, "ignore_eos is of type str"),
        ("a", {"top_a": 1}, TypeError, "unexpected keyword argument 'top_a'"),
        ("a", {"temperature": "1"}, TypeError, "temperature is of type str, expected a float"),
        ("a", {"temperature": float("nan")}, fata.InvalidError, "temperature is nan"),
        ("a", {"top_p": 0}, fata.InvalidError, "top_p is 0"),
        ("a", {"top_k": -1}, fata.InvalidError, "top_k is -1"),
        ("a", {"seed": 2**64}, fata.InvalidError, "seed is"),
        ("a", {"logprobs": True}, TypeError, "logprobs is of type bool"),
        ("a", {"logit_bias": {300: 1}}, fata.InvalidError, "logit_bias is 300, expected 0 to 299"),
        ("a", {"logit_bias": {3: 1e39}}, fata.InvalidError, r"logit_bias\[3\] is 1e\+39"),
        ("a", {"stop": ["a", ""]}, fata.InvalidError, "stop has an empty string"),
        ("a", {"stop": [1]}, TypeError, "stop is of type int"),
        ("a", {"stop_token_ids": 5}, TypeError, "stop_token_ids is of type int"),
        ("a", {"stop_token_ids": [300]}, fata.InvalidError, "a stop token is 300"),
        ("a", {"min_tokens": 3, "max_tokens": 2}, fata.InvalidError, "min_tokens is 3"),
        ("a", {"prompt_logprobs": 21}, fata.InvalidError, "prompt_logprobs is 21"),
        ("a", {"n": 0}, fata.InvalidError, "n is 0"),
        ("a", {"each": [{}]}, fata.InvalidError, "not in a list"),
        (["a"], {"each": {"seed": 1}}, TypeError, "each is of type dict"),
        (["a"], {"each": [{}, {}]}, fata.InvalidError, "each has 2 entries, but there are 1"),
        (["a"] * 2, {"each": [{}, {"top_p": 2}]}, fata.InvalidError, r"prompt\[1\]: top_p is 2"),
    ],
)
def test_a_wrong_call_is_named_and_harmless(llm, prompt, options, error, message):
    with pytest.raises(error, match=message):
        llm.generate(prompt, **options)
    assert llm.generate("a", max_tokens=1).finish_reason == "length"


def test_a_wrong_chat_is_named(llm):
    with pytest.raises(TypeError, match="messages is of type str"):
        llm.stream_chat("Hello")
    with pytest.raises(TypeError, match=r"messages\[0\] is of type str"):
        llm.chat(["Hello"])
    with pytest.raises(TypeError, match="variables is of type list"):
        llm.chat(QUESTION, variables=[])
    with pytest.raises(fata.InvalidError, match="no chat template"):
        llm.chat(QUESTION)


@pytest.mark.parametrize(
    "model, options, error, message",
    [
        (3, {}, TypeError, "model is of type int"),
        ("random:gpt2\0", {}, fata.InvalidError, "NUL"),
        ("random:nothing", {}, fata.FataError, "nothing"),
        ("random:gpt2", {"device": 0}, TypeError, "device is of type int"),
        ("random:gpt2", {"device": "tpu"}, fata.InvalidError, "tpu"),
        ("random:gpt2", {"threads": -1}, fata.InvalidError, "threads is -1"),
        ("random:gpt2", {"kv_tokens": 2**40}, fata.InvalidError, "kv_tokens"),
    ],
)
def test_a_wrong_model_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        open_cpu(model, **options)


def test_auto_warns_when_it_takes_the_cpu(endless):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with fata.LLM(endless) as llm:
            on_cpu = "sm_" not in llm.device
    assert ["running on the CPU: " in str(each.message) for each in seen] == [True] * on_cpu


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_stream_runs_beside_other_calls_until_it_is_cancelled(llm, how):
    expected = llm.generate("a", max_tokens=3)
    stream = llm.stream("b")
    next(stream)
    assert llm.generate("a", max_tokens=3) == expected
    if how == "close":
        stream.close()
    else:
        del stream
    assert_falls_idle(llm)


def test_closing_ends_a_stream_and_all_later_use(llm):
    stream = llm.stream("a")
    next(stream)
    llm.close()
    llm.close()
    uses = [stream.__next__, llm.__enter__, lambda: llm.stream([1]), lambda: llm.chat(QUESTION)]
    for use in [*uses, lambda: llm.generate([])]:
        with pytest.raises(fata.InvalidError, match="the model is closed"):
            use()


def test_a_second_thread_joins_in_and_may_close(llm, generating):
    with ThreadPoolExecutor() as pool, llm:
        first = pool.submit(llm.generate, "a")
        assert generating.wait(TIMEOUT_S)
        with pytest.raises(fata.InvalidError, match="no tokens"):
            llm.generate(["b", ""])
        assert len(llm.generate("b", max_tokens=2).tokens) == 2
    assert "closed" in str(first.exception())


def interrupt_when(event):
    threading.Thread(target=lambda: event.wait(TIMEOUT_S) and _thread.interrupt_main()).start()


@pytest.mark.parametrize("prompt", ["a", ["a"] * 40, "a" * 500_000], ids=["one", "batch", "long"])
def test_ctrl_c_leaves_the_model_usable(llm, generating, ctrl_c, prompt):
    expected = llm.generate("b", max_tokens=3)
    generating.clear()
    interrupt_when(generating)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompt)
    assert_falls_idle(llm)
    assert llm.generate("b", max_tokens=3) == expected


def test_ctrl_c_while_the_worker_starts_stops_it(monkeypatch):
    start, begun, stopped = threading.Thread.start, threading.Event(), []

    def interrupted_start(thread):
        start(thread)
        assert begun.wait(30)
        raise KeyboardInterrupt

    def work(stop):
        begun.set()
        stopped.append(stop.wait(30))

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        fata._library.interruptible(work)
    assert stopped == [True]


def test_ctrl_c_stops_a_download_which_then_resumes(checkpoint, tmp_path, own_hub, ctrl_c):
    write_byte_tokenizer(tmp_path, end_id=0)
    files = {path.name: path.read_bytes() for path in [*checkpoint.iterdir(), *tmp_path.iterdir()]}
    own_hub.commit(files)
    own_hub.fail("GET", "model.safetensors", cut_after=1000, stall=True)
    interrupt_when(own_hub.stalled)
    with pytest.raises(KeyboardInterrupt):
        open_cpu(REPO)
    assert len(own_hub.downloads("model.safetensors")) == 1
    with open_cpu(REPO) as llm:
        assert llm.generate("Hello", max_tokens=2, ignore_eos=True).finish_reason == "length"


def run_script(script, *words, **env):
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, *words],
        env=os.environ | {"PYTHONPATH": str(Path(fata.__file__).parents[1])} | env,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_process_forks_and_exits_with_a_stream_open(endless):
    script = """
import os, sys, fata
llm = fata.LLM(sys.argv[1], device="cpu", kv_tokens=1 << 20)
stream = llm.stream("a")
next(stream)
if os.fork() == 0:
    try:
        llm.generate("a")
    except fata.FataError as error:
        print(error)
else:
    assert os.wait()[1] == 0
"""
    assert "does not survive a fork" in run_script(script, endless)


def test_dropping_a_model_frees_it(endless):
    llm = open_cpu(endless)
    engine = llm._engine
    del llm
    assert not engine.model and not engine.tokenizer
