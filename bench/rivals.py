"""Measures PyTorch and transformers on one shape. It is a child process of record.py.

It compiles on a model of one layer, prints READY and waits for a line, so that all shapes can
compile at once and then take turns. Each result is a line of JSON.
"""

import argparse
import copy
import gc
import json
import statistics
import sys
import time
import traceback
from typing import Any

import torch
import transformers
from energy import Decode, joules_a_token
from figures import CONTEXT, READY
from shapes import read_config
from torch_step import Step
from transformers.initialization import no_init_weights

GRAPH_STEPS, GENERATE_STEPS = 32, 16


def random_model(config: dict[str, Any], device: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    factory: Any = transformers.AutoModelForCausalLM
    with torch.device(device), no_init_weights():
        model = factory.from_config(transformers.AutoConfig.for_model(**config), dtype=dtype)
    model.tie_weights()
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(mean=1 if weight.dim() == 1 else 0, std=0.02)
    return model.eval()


def graph_decoder(model: Any) -> Decode:
    step = Step(model, CONTEXT)
    # Compiling and autotuning cannot be captured.
    for _ in range(2):
        step()
    graph = None
    if step.token.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()

    def decode() -> int:
        for _ in range(GRAPH_STEPS):
            (graph.replay if graph else step)()
        step.token.item()
        return GRAPH_STEPS

    return decode


def generate_decoder(model: Any) -> Decode:
    """The prompt is read once, so that `generate` only decodes."""
    length = CONTEXT - GENERATE_STEPS // 2
    prompt = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    cache = model(prompt[:, :-1], use_cache=True, logits_to_keep=1).past_key_values

    def decode() -> int:
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            past_key_values=copy.deepcopy(cache),
            max_new_tokens=GENERATE_STEPS,
            do_sample=False,
            eos_token_id=None,
        )
        return len(tokens[0].tolist()) - length

    return decode


# With the runs to take a median of. Those of transformers are long.
DECODERS = {"pytorch": (graph_decoder, 5), "transformers": (generate_decoder, 3)}


def median_ms(decode: Decode, runs: int) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        tokens = decode()
        times.append((time.perf_counter() - began) * 1e3 / tokens)
    return statistics.median(times)


def warm(config: dict[str, Any], device: str) -> list[str]:
    """Returns the systems that work. cuDNN plans for each length, so this decodes the same ones."""
    model = random_model(config | {"num_hidden_layers": 1}, device)
    working = []
    for system, (decoder, _) in DECODERS.items():
        try:
            decoder(model)()
            working.append(system)
        except Exception:
            traceback.print_exc()
    return working


def measure(system: str, model: Any) -> None:
    decoder, runs = DECODERS[system]
    decode = decoder(model)
    # The median also leaves out the first run's start-up.
    ms = median_ms(decode, runs)
    joules = joules_a_token(decode) if model.device.type == "cuda" else None
    version = (torch if system == "pytorch" else transformers).__version__
    print(
        json.dumps({"system": system, "version": version, "ms": ms, "joules": joules}), flush=True
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()

    config = read_config(options.shape)
    systems = warm(config, options.device)
    gc.collect()
    # Sweeps of a million lasting objects would count as transformers' time.
    gc.freeze()
    torch.cuda.empty_cache()
    print(READY, flush=True)
    if not sys.stdin.readline():
        return
    model = random_model(config, options.device)
    for system in systems:
        try:
            measure(system, model)
        except Exception:
            traceback.print_exc()


if __name__ == "__main__":
    main()
