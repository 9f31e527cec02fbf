"""Times Ctrl-C: from the signal until the next request has its first token.

PYTHONPATH=python python bench/interrupt.py [random:qwen3-8b] [--device cuda]
"""

import argparse
import os
import random
import signal
import sys
import threading
import time

import fata

TRIES = 10
LIMIT_MS = 100


def interrupt_ms(llm: fata.LLM, prompt: list[int], after_seconds: float) -> float:
    sent: list[float] = []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(after_seconds, interrupt).start()
    try:
        llm.generate(prompt, max_tokens=8000, ignore_eos=True)
    except KeyboardInterrupt:
        llm.generate([1], max_tokens=1)
        return (time.perf_counter() - sent[0]) * 1e3
    raise RuntimeError("the reply ended before the signal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="random:qwen3-8b")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    draw = random.Random(0)
    worst = 0.0
    with fata.LLM(options.model, device=options.device, kv_tokens=16384) as llm:
        for doing, length in [("decoding", 1), ("reading a prompt of 8,192", 8192)]:
            prompts = [draw.choices(range(256), k=length) for _ in range(TRIES + 1)]
            llm.generate(prompts.pop(), max_tokens=2)
            times = [interrupt_ms(llm, prompt, draw.uniform(0.05, 0.28)) for prompt in prompts]
            print(f"{doing}: at most {max(times):.0f} ms in {TRIES} tries")
            worst = max(worst, *times)
    if worst > LIMIT_MS:
        sys.exit(f"that is over {LIMIT_MS} ms")


if __name__ == "__main__":
    main()
