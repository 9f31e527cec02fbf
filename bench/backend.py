"""Times torch.compile(backend="fata") against Inductor on a GPU, and a call's time on the host.

FATA_BUILD=build PYTHONPATH=python python bench/backend.py attention|decode|call|block [NAME ...]
FATA_BUILD=build PYTHONPATH=python python bench/backend.py problems KERNELBENCH_FILE ...
"""

import argparse
import functools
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
COMPARISON = (
    "| Case | Eager, µs | Inductor, µs | Fata, µs | Gain | Left to PyTorch |\n" + "|---" * 6 + "|"
)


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


def random_model(name: str, **changes: int) -> Any:
    config = transformers.AutoConfig.for_model(**read_config(name) | changes)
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


def compare(name: str, model: Any, run: Callable[..., torch.Tensor], inputs: list[Any]) -> float:
    """Prints a row, and returns the gain over the better of eager and Inductor."""
    torch.compiler.reset()
    rival, own = (torch.compile(model, backend=b) for b in ("inductor", backend))
    disable: Any = torch.compiler.disable
    explanation = fata.explain(disable(run, recursive=False), own, *inputs)
    left = ", ".join(sorted({step.operator for step in explanation.left}))
    if "dropout" not in left:
        check_close(name, explanation.result, run(model, *inputs).float(), 5e-2)
    eager, theirs, ours = (
        time_us(functools.partial(run, function), [inputs] * 4) for function in (model, rival, own)
    )
    gain = min(eager, theirs) / ours
    print(f"| {name} | {eager:.0f} | {theirs:.0f} | {ours:.0f} | {gain:.2f} | {left} |", flush=True)
    return gain


@torch.no_grad()
def problems(paths: list[str]) -> None:
    """KernelBench's files, in bf16. Their tensors are larger than L2."""
    print(COMPARISON)
    gains = []
    torch.set_default_dtype(torch.bfloat16)
    for path in paths:
        with torch.device("cuda"):
            problem = runpy.run_path(path)
            model, inputs = problem["Model"](*problem["get_init_inputs"]()), problem["get_inputs"]()
        gains.append(compare(Path(path).stem, model, lambda f, *given: f(*given), inputs))
    print(f"geometric mean {statistics.geometric_mean(gains):.2f}")


def block(names: list[str]) -> None:
    """One layer's forward and backward pass on 2,048 tokens, with its final norm."""
    print(COMPARISON)
    for name in names or ["llama-3.1-8b"]:
        model = random_model(name, num_hidden_layers=1, vocab_size=1024).model
        weights = list(model.layers.parameters())

        def run(function: Any, x: torch.Tensor, weights: list[Any] = weights) -> torch.Tensor:
            y = function(inputs_embeds=x, use_cache=False).last_hidden_state
            return torch.autograd.grad(y, [x, *weights], x.detach().flip(1))[0]

        shape = 1, 2048, model.config.hidden_size
        x = torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        compare(name, model, run, [x])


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
    measures: dict[str, Callable[[list[str]], None]] = {
        "attention": attention,
        "decode": decode,
        "call": call,
    }
    measures |= {"block": block, "problems": problems}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=list(measures))
    parser.add_argument("names", nargs="*", metavar="NAME")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    measures[arguments.measure](arguments.names)


if __name__ == "__main__":
    main()
