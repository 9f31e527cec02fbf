"""Times vLLM's decode steps in its own process. It is a child of against_vllm.py.

The arguments of vllm.LLM come as JSON. Each result is a line of the output file.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import vllm

STEPS = 128
# Both replies are long enough that the last prompt has been read before the timed steps.
LEAD = 32
RUNS = 3


def seconds_for(llm: Any, prompts: list[Any], tokens: int) -> float:
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
    )
    times = []
    for _ in range(RUNS):
        began = time.perf_counter()
        llm.generate(prompts, settings, use_tqdm=False)
        times.append(time.perf_counter() - began)
    return min(times)


def step_ms(llm: Any, rows: int, context: int) -> float:
    """A longer reply's extra steps have all rows, around the context."""
    length = max(context - STEPS // 2 - LEAD, 1)
    prompts = [{"prompt_token_ids": list(random.randbytes(length))} for _ in range(rows)]
    extra = seconds_for(llm, prompts, LEAD + STEPS) - seconds_for(llm, prompts, LEAD)
    return 1e3 * extra / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", type=json.loads)
    parser.add_argument("output", type=Path)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    args = parser.parse_args()

    llm = vllm.LLM(**args.options)
    with args.output.open("w") as output:
        for rows in args.rows:
            print(step_ms(llm, rows, args.context), file=output, flush=True)


if __name__ == "__main__":
    main()
