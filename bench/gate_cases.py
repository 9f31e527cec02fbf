"""What the speed gate times: fixed cases, and fresh shapes from a seed."""

import random
from typing import Any, NamedTuple

from shapes import read_config


class ModelCase(NamedTuple):
    shape: str
    weights: str = "stored"
    batch: int = 1
    context: int = 512
    prompt: int = 0  # Unless 0, its first token is timed too.
    changes: tuple[tuple[str, Any], ...] = ()  # To the shape's config.

    @property
    def name(self) -> str:
        words = [self.shape, self.weights, f"batch={self.batch}", f"context={self.context}"]
        return " ".join([*words, *(f"{key}={value}" for key, value in self.changes)])

    def config(self, **more: int) -> dict[str, Any]:
        return read_config(self.shape) | dict(self.changes) | more


MODELS = [
    ModelCase("qwen3-8b", prompt=512),
    ModelCase("qwen3-8b", "packed"),
    ModelCase("qwen3-8b", "int4"),
    ModelCase("qwen3-8b", batch=16),
    ModelCase("qwen3-8b", "packed", batch=64),
    ModelCase("qwen3-30b-a3b"),
    ModelCase("llama-3.2-1b"),
    ModelCase("llama-3.2-1b", "fp8", context=8192),
    ModelCase("qwen3-0.6b"),
    ModelCase("qwen3-0.6b", batch=16),
    ModelCase("qwen3-0.6b", changes=(("dtype", "float16"),)),
    ModelCase("gemma-3-1b"),
]
# Of examples/, with the default fuser's kernels.
PROGRAMS = ["rmsnorm_linear", "ffn", "lora", "gqa"]


def fresh_models(seed: int, count: int) -> list[ModelCase]:
    """Decoders of about 1 GB, whose sizes nobody has tuned for."""
    draw = random.Random(seed)
    cases = []
    for _ in range(count):
        hidden, kv_heads = 64 * draw.randint(14, 56), draw.choice([1, 2, 4, 6, 8])
        sizes = {
            "hidden_size": hidden,
            "intermediate_size": 32 * draw.randint(hidden // 16, hidden // 7),
            "num_attention_heads": kv_heads * draw.randint(2, 7),
            "num_key_value_heads": kv_heads,
            "head_dim": draw.choice([64, 80, 96, 128]),
            "num_hidden_layers": max(4, 40_000_000 // hidden**2),
            "vocab_size": draw.randint(30_000, 100_000),
        }
        shape = draw.choice(["llama-3.2-1b", "qwen3-0.6b", "qwen2.5-0.5b"])
        batch, context = draw.randint(1, 16), draw.randint(200, 3000)
        cases.append(ModelCase(shape, batch=batch, context=context, changes=tuple(sizes.items())))
    return cases
