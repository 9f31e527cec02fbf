"""Each sampler against its exact distribution, which transformers' processors give."""

import numpy as np
import pytest
import torch
import transformers as hf
from libfata import Ask
from model_cases import Case, decoder, write_checkpoint

VOCABULARY, DRAWS = 37, 3000
PROMPT = [3, 11, 5, 30]
# Standard deviations. The draws are seeded, so a run repeats.
LIMIT = 4

SAMPLERS = {
    "temperature": {"temperature": 1.7},
    "top_k": {"temperature": 1, "top_k": 6},
    "top_p": {"temperature": 0.8, "top_p": 0.7},
    "min_p": {"temperature": 1.3, "min_p": 0.2},
    "repetition": {"temperature": 1, "repetition_penalty": 2.5},
    "presence": {"temperature": 1, "presence_penalty": -1.5, "frequency_penalty": -0.5},
    "biases": {"temperature": 1, "biases": {0: 2.5, 7: -1, 20: -np.inf}},
    "all": {"temperature": 2, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3},
}
PROCESSORS = {
    "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
    "temperature": lambda value: hf.TemperatureLogitsWarper(float(value)),
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
}


@pytest.fixture(scope="module")
def model(open_model, tmp_path_factory):
    case = Case(decoder("llama", 32, 2, 1, 32, VOCABULARY, num_hidden_layers=1))
    with open_model(write_checkpoint(tmp_path_factory.mktemp("tiny"), case), threads=1) as opened:
        yield opened


def exact(model, options, reply):
    scores = torch.tensor(model.logits(PROMPT + reply)[-1:], dtype=torch.float64)
    for token, bias in options.get("biases", {}).items():
        scores[0, token] += bias
    for token in reply:
        scores[0, token] -= options.get("presence_penalty", 0) + options.get("frequency_penalty", 0)
    for name, processor in PROCESSORS.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([PROMPT + reply]), scores)
    return scores.softmax(-1)[0].numpy()


def deviation(tokens, probabilities):
    """Pearson's statistic as a normal deviate. Rare tokens share a cell."""
    counts, expected = np.bincount(tokens, minlength=VOCABULARY), probabilities * len(tokens)
    if counts[expected == 0].any():
        return np.inf
    common = expected >= 5
    cells = [np.append(x[common], x[~common].sum()) for x in (counts, expected)]
    counts, expected = (x[cells[1] > 0] for x in cells)
    freedom = len(counts) - 1
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    return (ratio ** (1 / 3) - 1 + 2 / (9 * freedom)) / (2 / (9 * freedom)) ** 0.5


@pytest.mark.parametrize("name", SAMPLERS)
def test_draws_follow_the_exact_distribution(model, name):
    options = SAMPLERS[name]
    asks = [Ask(PROMPT, 2, sampling=options | {"seed": seed}) for seed in range(DRAWS)]
    first, second = np.array([reply.tokens for reply in model.batch(asks)]).T
    likeliest = int(np.bincount(first).argmax())

    def worst(stated):
        return max(
            deviation(first, exact(model, stated, [])),
            deviation(second[first == likeliest], exact(model, stated, [likeliest])),
        )

    assert worst(options) < LIMIT < worst({"temperature": 1})
