"""emulated_rows.py BUILD MODEL TOKEN ...: steps of 16 rows must give the logits of steps of one."""

import sys
from pathlib import Path

import numpy as np
from libfata import Library, Model

tokens = list(map(int, sys.argv[3:]))
with Model(Library(Path(sys.argv[1])), sys.argv[2], "cuda", kv_tokens=64) as model:
    scores = model.generate(tokens, 1, top_logprobs=0, score_prompt=True).scores
    logits = model.logits(tokens[:-1]).astype(np.float64)
expected = logits[range(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)
np.testing.assert_allclose([score.logprob for score in scores[:-1]], expected, atol=1e-4)
