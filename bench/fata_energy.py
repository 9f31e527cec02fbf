"""Prints the joules of one of Fata's tokens as JSON. It is a child process of record.py."""

import argparse
import json
import threading

from energy import joules_a_token
from fata._abi import ModelOptions
from fata._llm.engine import Delta, Engine
from fata._llm.options import Settings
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
    engine, never = Engine(None, model_options), threading.Event()
    engine.open(f"random:{options.shape}".encode(), never)
    vocabulary = engine.library.fata_info(engine.model).contents.vocabulary
    prompt = [position % vocabulary for position in range(CACHED + 1)]

    def generate(count: int) -> list[Delta]:
        deltas: list[Delta] = []
        settings = Settings({"max_tokens": count, "ignore_eos": True})
        engine.generate([prompt], settings, deltas.append, never)
        return deltas

    def decode() -> int:
        deltas = generate(STEPS)
        if deltas[-1].reply.cached_tokens != CACHED:
            raise RuntimeError("the prompt was read again, which would count as decoding")
        return sum(len(delta.reply.tokens) for delta in deltas)

    generate(1)
    print(json.dumps(joules_a_token(decode)))
    engine.close()


if __name__ == "__main__":
    main()
