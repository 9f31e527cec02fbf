"""Models spread over ranks, against transformers. They take the GPUs in turn."""

import numpy as np
import pytest
from expert_cases import CASES as EXPERT_CASES
from expert_cases import write_routed
from fata_cli import TINY_LLAMA, Fata, random_model
from libfata import INVALID, UNSUPPORTED, Ask, FataError, Model
from model_cases import CASES, Case, decoder, some_tokens, write_checkpoint
from test_formats import check_rows
from test_models import check_greedy, check_logits, check_prefill

DENSE = {
    # Two key heads and six query heads: three ranks divide neither, and four repeat the keys.
    "grouped": Case(decoder("qwen2", 120, 6, 2, 203, 301)),
    "gpt2": CASES["gpt2-head20"],
}


@pytest.fixture
def spread(library, device_of, monkeypatch):
    """Opens a model on so many ranks, and gives the device's name to prefill_logits."""

    def run(name, ranks, **options):
        monkeypatch.setenv("RANKS", str(ranks))
        run.device = device_of(ranks)
        return Model(library, name, run.device, threads=ranks, ranks=ranks, **options)

    return run


@pytest.mark.parametrize(("name", "ranks"), [("grouped", 2), ("grouped", 4), ("gpt2", 2)])
def test_dense(build_dir, spread, tmp_path, name, ranks):
    folder = write_checkpoint(tmp_path, DENSE[name])
    with spread(folder, ranks) as model:
        tokens = some_tokens(model.info.vocabulary)
        reference = check_logits(model, folder, tokens)
        check_greedy(model, tokens[:20], 12)
    check_prefill(build_dir, spread.device, folder, tokens, reference, [37, 131])


@pytest.mark.parametrize("ranks", [2, 4])
def test_experts(build_dir, spread, tmp_path, ranks):
    folder = write_routed(tmp_path, EXPERT_CASES["qwen"])
    with spread(folder, ranks) as model:
        tokens = some_tokens(model.info.vocabulary, 140)
        reference = check_logits(model, folder, tokens)
        check_rows(model, (16,))
    check_prefill(build_dir, spread.device, folder, tokens, reference, [20, 131])


@pytest.mark.parametrize("cut", [False, True])
def test_sampling_draws_what_one_rank_does(spread, tmp_path, cut):
    """So hot that rounding moves no draw."""
    name = random_model(tmp_path, TINY_LLAMA)
    replies = []
    for ranks in (1, 2):
        with spread(name, ranks, no_megakernel=cut) as model:
            ask = Ask([5, 6], 20, sampling={"temperature": 1000, "seed": 3})
            replies.append(model.batch([ask])[0].tokens)
    assert replies[0] == replies[1] and len(set(replies[0])) > 10


@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_each_rank_loads_only_its_share(library, tmp_path, family):
    config = {**TINY_LLAMA, "model_type": family, "hidden_size": 256, "intermediate_size": 768}
    name = random_model(tmp_path, {**config, "head_dim": 128, "pad_token_id": 0})
    found = {}
    for ranks in (1, 2):
        options = {"weight_format": b"int4", "lora": b"random:4", "kv_tokens": 64}
        with Model(library, name, threads=2, ranks=ranks, **options) as model:
            found[ranks] = model.logits([1, 299, 150]), model.info.weight_bytes, model.info.kv_bytes
    np.testing.assert_allclose(found[2][0], found[1][0], atol=1e-4)
    # Norms and half of each adapter are on both.
    assert found[1][1] < found[2][1] < 1.15 * found[1][1]
    assert found[2][2] == found[1][2]


def test_the_verifier_proves_the_parts(build_dir, tmp_path):
    name = random_model(tmp_path, TINY_LLAMA)
    output = tmp_path / "cubin"
    report = Fata(build_dir)("compile", name, "--tp", 3, "--emit", "cubin", "-o", output).stderr
    assert report.startswith("shards: equal") and "stages: equal" in report


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"ranks": 5}, UNSUPPORTED, "has 4 heads, too few for 5 ranks"),
        ({"ranks": 9}, INVALID, "ranks is 9, expected 1 to 8"),
        ({"ranks": 3, "device": "cuda:0,1"}, INVALID, 'the device "cuda:0,1" names 2'),
        ({"device": "cuda:0,"}, INVALID, 'the device is "cuda:0,"'),
    ],
)
def test_refusals(library, tmp_path, options, status, message):
    with pytest.raises(FataError, match=message) as error:
        Model(library, random_model(tmp_path, TINY_LLAMA), **options)
    assert error.value.status == status
