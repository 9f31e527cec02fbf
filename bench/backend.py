"""Times torch.compile(backend="fata") against Inductor on a GPU, and a call's time on the host.

FATA_BUILD=build PYTHONPATH=python python bench/backend.py attention|decode|call [NAME ...]
"""

import argparse
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fata
import torch
import transformers
from fata._torch.backend import backend
from operators import RUNS, TOLERANCE, time_us
from shapes import read_config

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/python"))
CASES = runpy.run_module("compile_cases")
LENGTHS = 1024, 4096
CONTEXT, STEPS = 512, 32


def check_close(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((found.float() - expected).norm() / expected.float().norm())
    if not error < tolerance:
        raise RuntimeError(f"{name} is off eager's result by {error}")


def attention_sets(rows: int, length: int) -> list[list[torch.Tensor]]:
    sets = [CASES["attention_inputs"](rows, length, "cuda", (32, 8), 128) for _ in range(32)]
    for inputs in sets:
        for cache in inputs[1:3]:
            torch._dynamo.maybe_mark_dynamic(cache, 2)
    return sets


def attention(names: list[str]) -> None:
    """32 query heads and 8 key heads of 128. Both compilers take the length as dynamic."""
    print("| Attention | Rows | Keys | Inductor, µs | Fata, µs | Gain |\n|---|---|---|---|---|---|")
    for name in names or ["soft_capped", "alibi", "windowed", "sink"]:
        for rows in (1, 32):
            torch.compiler.reset()
            rival, own = (torch.compile(CASES[name], backend=b) for b in ("inductor", backend))
            for length in LENGTHS:
                sets = attention_sets(rows, length)
                explanation = fata.explain(own, *sets[0])
                if len(explanation.steps) != 1 or explanation.compilations > (length == LENGTHS[0]):
                    raise RuntimeError(f"{name} is not one launch, compiled once:\n{explanation}")
                exact = CASES[name](*(tensor.float() for tensor in sets[0]))
                check_close(name, explanation.result, exact, TOLERANCE)
                theirs, ours = time_us(rival, sets), time_us(own, sets)
                figures = f"{theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}"
                print(f"| {name} | {rows} | {length} | {figures} |", flush=True)


def wall_seconds(call: Callable[[], object], count: int, waits: bool) -> float:
    """The median of a call's share of a run. With `waits`, a run ends when the GPU has."""
    times = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            call()
        if waits:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / count)
    return statistics.median(times)


def random_model(name: str) -> Any:
    config = transformers.AutoConfig.for_model(**read_config(name))
    factory: Any = transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        return factory.from_config(config, dtype=torch.bfloat16).eval()


def decode_ms(model: Any, step: Any, prompt: torch.Tensor) -> tuple[float, torch.Tensor]:
    """A greedy token's time, and the first step's logits."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=2 * CONTEXT)
    model(prompt[:, :-1], past_key_values=cache)
    token = prompt[:, -1:].clone()

    def advance() -> torch.Tensor:
        logits: torch.Tensor = step(token, past_key_values=cache).logits
        torch.argmax(logits, -1, out=token)
        return logits

    first = advance().clone()
    return wall_seconds(advance, STEPS, waits=True) * 1e3, first


@torch.no_grad()
def decode(names: list[str]) -> None:
    """Batch 1, around a context of 512, in a static cache of 1,024."""
    print("| Shape | Eager, ms | reduce-overhead, ms | Fata, ms | Gain |\n|---|---|---|---|---|")
    for name in names or ["llama-3.2-1b"]:
        torch.compiler.reset()
        model = random_model(name)
        prompt = torch.randint(1000, (1, CONTEXT - RUNS * STEPS // 2), device="cuda")
        eager, expected = decode_ms(model, model, prompt)
        ours, logits = decode_ms(model, torch.compile(model, backend=backend), prompt)
        theirs, _ = decode_ms(model, torch.compile(model, mode="reduce-overhead"), prompt)
        print(f"| {name} | {eager:.3f} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.2f} |")
        # Eager rounds to bf16 after every operator.
        check_close(name, logits, expected, 5e-2)


def call(_names: list[str]) -> None:
    graph = fata.new_kernel_graph()
    shapes = (8, 512), (8, 512), (512, 512)
    x, y, w = map(graph.new_input, shapes)
    graph.mark_output(graph.linear(graph.add(x, y), w))
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    graph(inputs=inputs)
    # Fewer than the launch queue holds, so the host never waits for the GPU.
    seconds = wall_seconds(lambda: graph(inputs=inputs), 500, waits=False)
    print(f"a call with three inputs takes {seconds * 1e6:.1f} µs on the host")


def main() -> None:
    measures = {"attention": attention, "decode": decode, "call": call}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=list(measures))
    parser.add_argument("names", nargs="*", metavar="NAME")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    measures[arguments.measure](arguments.names)


if __name__ == "__main__":
    main()
