"""A request whose logits give no token fails by itself, and says why."""

import math
import os
import sys

import fata
import pytest
from conftest import ROOT
from fata_cli import Fata
from fata_server import COMPLETIONS, Server
from libfata import FAILED, INVALID, LENGTH, Ask, FataError
from model_cases import SMALL, Case, some_tokens, write_byte_tokenizer, write_checkpoint
from quantized_cases import read_folder, write_folder

VOCABULARY = SMALL["vocab_size"]
POISON = 0
NOT_FINITE = "the logits for position {} are not finite"


@pytest.fixture(scope="module")
def spoil(tmp_path_factory):
    source = write_checkpoint(tmp_path_factory.mktemp("whole"), Case(SMALL))

    def spoilt(name, place, value):
        config, tensors = read_folder(source)
        tensors[name][place] = value
        return write_folder(tmp_path_factory.mktemp("spoilt"), config, tensors)

    return spoilt


@pytest.fixture(scope="module")
def poisoned(spoil):
    return spoil("model.embed_tokens.weight", POISON, math.nan)


def clean_tokens(count, seed=0):
    return [token or 1 for token in some_tokens(VOCABULARY, count, seed)]


def shunning(**more):
    return {"biases": {POISON: -math.inf}, **more}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("token", [0, 131, VOCABULARY - 1])
def test_one_nan_among_the_logits_is_found(open_model, device_of, spoil, token, ranks):
    asks = [Ask([5, 6], 3), Ask([5, 6], 3, sampling={"temperature": 1, "top_p": 0.5})]
    asks.append(Ask([5, 6], 3, top_logprobs=1, score_prompt=True))
    folder = spoil("lm_head.weight", (token, 7), math.nan)
    with open_model(folder, device=device_of(ranks), ranks=ranks, threads=2) as model:
        for reply, position in zip(model.drain(asks), [2, 2, 1], strict=True):
            assert (reply.finish, reply.request.status) == (FAILED, INVALID)
            assert (reply.tokens, reply.scores) == ([], [])
            assert reply.request.error.message.decode().startswith(NOT_FINITE.format(position))
        with pytest.raises(FataError, match="are not finite"):
            model.bench(context=20)


def test_infinite_logits_are_found(open_model, spoil):
    folder = spoil("model.norm.weight", slice(None), 3e38)
    with open_model(folder) as model, pytest.raises(FataError, match=NOT_FINITE.format(1)):
        model.generate([5], 3)


def test_only_that_request_fails_and_its_tokens_so_far_stand(open_model, poisoned):
    sound = [Ask(clean_tokens(5 + i, i), 40, sampling=shunning(), top_logprobs=0) for i in range(2)]
    doomed = Ask([7, 8, 9], 40, sampling={"biases": {POISON: 1000.0}})
    with open_model(poisoned) as model:
        alone = [model.batch([ask])[0] for ask in sound]
        first, failed, last = model.drain([sound[0], doomed, sound[1]])
        assert [first, last] == alone
        assert (failed.finish, failed.tokens) == (FAILED, [POISON])
        with pytest.raises(FataError, match="request 1: " + NOT_FINITE.format(4)):
            model.batch([sound[0], doomed, sound[1]])
        assert model.batch(sound) == alone


@pytest.mark.parametrize("clean", [64, 200, 500])
def test_a_nan_in_a_chunk_leaves_the_cached_prefix_whole(open_model, poisoned, clean):
    prefix = clean_tokens(clean + 3)
    ask = Ask(prefix, 5, sampling=shunning(), top_logprobs=0)
    replies = []
    for token in (1, POISON):
        with open_model(poisoned, prefix_cache=True) as model:
            first = model.drain([Ask([*prefix, token, *clean_tokens(60, 1)], 1)])[0]
            assert first.finish == (FAILED if token == POISON else LENGTH)
            replies += model.batch([ask])
            assert replies[-1].request.cached_tokens >= clean // 64 * 64
    assert replies[0] == replies[1]


def test_a_nan_in_a_chunk_on_the_emulated_gpu(emulate, poisoned):
    script = f"""if True:
        import sys
        sys.path.append({str(ROOT / "python")!r})
        import fata
        with fata.LLM({str(poisoned)!r}, device="cuda", kv_tokens=256) as llm:
            try:
                llm.generate([5] * 70 + [{POISON}] * 9, max_tokens=1)
            except fata.InvalidError as error:
                print(error)
            print(llm.generate([5] * 66, max_tokens=1).cached_tokens)
    """
    settings = {"FATA_BUILD": os.environ["FATA_BUILD"], "FATA_EMULATOR_SMS": "1"}
    result = emulate(sys.executable, "-c", script, FATA_CUDA_TARGET="jitter_ns=100", **settings)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(NOT_FINITE.format(79))
    assert result.stdout.endswith("\n65\n")


@pytest.mark.parametrize("temperature", [0, 1])
def test_banning_every_token_is_an_error(open_model, poisoned, temperature):
    sampling = {"biases": dict.fromkeys(range(VOCABULARY), -math.inf), "temperature": temperature}
    with open_model(poisoned) as model, pytest.raises(FataError, match="leave no token"):
        model.generate([5], 3, sampling=sampling, top_logprobs=0)


def test_every_front_end_tells_of_it(build_dir, poisoned, tmp_path):
    write_byte_tokenizer(poisoned, 2)
    refused = pytest.raises(fata.InvalidError, match=r"prompt\[1\]: " + NOT_FINITE.format(2))
    with fata.LLM(poisoned, device="cpu", threads=1) as llm, refused:
        llm.generate([[5], [5, POISON]], max_tokens=1)
    words = "run", poisoned, "--device=cpu", "--raw", "-p", "a", f"--logit-bias={POISON}=100"
    assert "are not finite" in Fata(build_dir)(*words, status=1).stderr
    with Server(build_dir, tmp_path, poisoned) as server:
        message = server.refusal(COMPLETIONS, {"prompt": [5, POISON], "max_tokens": 1}, 500)
        assert message.startswith(NOT_FINITE.format(2))
        assert server.json(COMPLETIONS, {"prompt": [5], "max_tokens": 1})["choices"]
