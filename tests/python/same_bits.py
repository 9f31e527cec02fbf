"""same_bits.py BUILD MODEL TOKENS [OPTIONS]: steps of any width give the bits of steps of one row.

OPTIONS are those of the model, as JSON; `max_batch` sets the widest step. It is a program, since
the emulator needs its own process.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
from libfata import Ask, Library, Model


def bits(scores):
    return [(score.token, score.logprob, score.tops) for score in scores]


def check(model, count):
    def ask(prompt, new_tokens, **more):
        return Ask(prompt, new_tokens, True, top_logprobs=2, **more)

    sampling = {"temperature": 1.0, "seed": 1}
    (alone,) = model.batch([ask([5], count, sampling=sampling)])
    tokens = [5, *alone.tokens[:-1]]
    (scored,) = model.batch([ask(tokens, 1, score_prompt=True)])
    assert bits(scored.scores[:-1]) == bits(alone.scores[:-1]), "scored prompt"

    draw = random.Random(0)
    crowd = model.info.max_batch * 5 // 8
    others = [ask([draw.randrange(50)], draw.randint(1, 3)) for _ in range(crowd)]
    among, *_ = model.batch([ask([5], 3, sampling=sampling), *others])
    assert bits(among.scores) == bits(alone.scores[:3]), "among others"

    # Prefill has its own order of sums, which is the same in every chunk.
    (filled,) = model.batch([ask(tokens, 1)])
    tops = [sorted(reply.scores[-1].tops.values()) for reply in (filled, alone)]
    np.testing.assert_allclose(*tops, atol=0.05)
    _, second = model.batch([ask(tokens[::-1][: count - 3], 2), ask(tokens, 1)])
    assert bits(second.scores) == bits(filled.scores), "prefill behind another"


def main(build, name, count, options="{}"):
    given = {k: v.encode() if isinstance(v, str) else v for k, v in json.loads(options).items()}
    device = "cuda:" + ",".join("0" * given.get("ranks", 1))
    given.setdefault("max_batch", 32)
    room = 48 * given["max_batch"] + 3 * int(count)
    with Model(Library(Path(build)), name, device, kv_tokens=room, **given) as model:
        check(model, int(count))


if __name__ == "__main__":
    main(*sys.argv[1:])
