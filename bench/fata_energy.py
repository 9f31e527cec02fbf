"""Prints the joules of one of Fata's tokens as JSON. It is a child process of record.py."""

import argparse
import json
import threading

from energy import joules_a_token
from fata._abi import ModelOptions
from fata._llm.engine import Engine
from fata._llm.job import Job
from fata._llm.options import Settings
from fata._llm.reply import Reply
from fata._llm.start import Start
from fata._llm.worker import Worker
from figures import CONTEXT

# The positions that `fata bench` times. The prompt's whole pages stay in the prefix cache.
STEPS = 128
CACHED = CONTEXT - STEPS // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--no-megakernel", action="store_true")
    options = parser.parse_args()

    # fata.LLM has no switch for the megakernel.
    model_options = ModelOptions(
        device=options.device.encode(),
        kv_tokens=2 * CONTEXT,
        no_megakernel=options.no_megakernel,
        weight_format=options.weights.encode(),
    )
    engine = Engine(None, model_options)
    engine.open(f"random:{options.shape}".encode(), threading.Event())
    vocabulary = engine.info.vocabulary
    prompt = [position % vocabulary for position in range(CACHED + 1)]

    def generate(count: int) -> Reply:
        job = Job(Start(prompt), Settings({"max_tokens": count, "ignore_eos": True}))
        [(_, reply)] = Worker(engine).run([job], engine)
        return reply

    def decode() -> int:
        reply = generate(STEPS)
        if reply.cached_tokens != CACHED:
            raise RuntimeError("the prompt was read again, which would count as decoding")
        return len(reply.tokens)

    generate(1)
    print(json.dumps(joules_a_token(decode)))
    engine.close()


if __name__ == "__main__":
    main()
