"""Sliding windows, partial rotary, longrope and Gemma's norms against transformers, on each device.

`-k cuda` selects the GPU's half.
"""

import numpy as np
import pytest
import torch
from libfata import Ask, Model
from model_cases import TIED, Case, Reference, decoder, some_tokens, write_checkpoint
from test_models import check_greedy, check_logits, check_prefill

SLIDING, FULL = "sliding_attention", "full_attention"


def longrope(pairs, name="longrope"):
    return {
        "type": name,
        "short_factor": np.linspace(1, 3, pairs).tolist(),
        "long_factor": np.linspace(1.5, 30, pairs).tolist(),
    }


def phi3(*sizes, **more):
    return decoder("phi3", *sizes, pad_token_id=None, **more)


def gemma3(*sizes, **more):
    return decoder("gemma3_text", *sizes, **more)


# The windows are shorter than a run of keys, between a run and a page, and longer than a page.
CASES = {
    "mistral": Case(decoder("mistral", 120, 6, 2, 300, 401, sliding_window=7)),
    "gemma3": Case(
        gemma3(
            *(136, 4, 1, 520, 333),
            num_hidden_layers=3,
            head_dim=32,
            sliding_window=40,
            sliding_window_pattern=2,
            query_pre_attn_scalar=24,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            rope_local_base_freq=300.0,
        )
    ),
    "phi3": Case(
        phi3(
            *(192, 6, 2, 333, 257),
            sliding_window=70,
            partial_rotary_factor=0.75,
            rope_scaling=longrope(12),
            original_max_position_embeddings=100,
            **TIED,
        )
    ),
}

TINY = (48, 2, 1, 50, 99)
BY_TYPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    FULL: {"rope_type": "linear", "factor": 2.0, "rope_theta": 4000.0},
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20}
# These differ from the above in what the host reads, and not in what a device runs.
CONFIG_CASES = {
    "mistral-no-window": Case(decoder("mistral", *TINY, sliding_window=None), torch.float16),
    "ministral": Case(decoder("ministral", *TINY, head_dim=16, sliding_window=9)),
    "mistral-layer-types": Case(
        decoder("mistral", *TINY, head_dim=16, sliding_window=9, layer_types=[FULL, SLIDING])
    ),
    "qwen2-later-layers": Case(decoder("qwen2", *TINY, max_window_layers=1, **QWEN_WINDOW)),
    "qwen3-layer-types": Case(decoder("qwen3", *TINY, layer_types=[SLIDING, FULL], **QWEN_WINDOW)),
    "gemma3-defaults": Case(gemma3(*TINY, num_hidden_layers=6, head_dim=16, sliding_window=30)),
    "gemma3-newer-keys": Case(
        gemma3(
            *TINY,
            head_dim=16,
            sliding_window=30,
            layer_types=[FULL, SLIDING],
            rope_parameters=BY_TYPE,
        )
    ),
    "gemma3-with-vision": Case(
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": gemma3(*TINY, head_dim=16, sliding_window=30, sliding_window_pattern=2),
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "tie_word_embeddings": False,
        }
    ),
    "phi3-defaults": Case(phi3(48, 2, None, 50, 99, partial_rotary_factor=0.5), torch.float32),
}


@pytest.mark.parametrize("name", CASES)
def test_random_checkpoint(build_dir, open_model, device, name, tmp_path):
    asks = [Ask(some_tokens(99, length, seed=length), 12) for length in (1, 15, 60, 100, 135)]
    with open_model(write_checkpoint(tmp_path, CASES[name]), max_context=300) as model:
        tokens = some_tokens(model.info.vocabulary)
        check_prefill(build_dir, device, tmp_path, tokens, check_logits(model, tmp_path), [37, 131])
        check_greedy(model, tokens[:120], 10)
        assert model.batch(asks) == [model.batch([ask])[0] for ask in asks]


def test_window_in_whole_chunks(build_dir, device, tmp_path):
    config = decoder("mistral", *TINY, sliding_window=90, max_position_embeddings=700)
    tokens = some_tokens(99, 650)
    reference = Reference(write_checkpoint(tmp_path, Case(config)), tokens)
    check_prefill(build_dir, device, tmp_path, tokens, reference, [512, 620])


@pytest.mark.parametrize("name", CONFIG_CASES)
def test_config_is_read_as_transformers_does(library, name, tmp_path):
    with Model(library, write_checkpoint(tmp_path, CONFIG_CASES[name])) as model:
        check_logits(model, tmp_path)


def test_longrope_keeps_to_the_original_context_unless_asked(library, tmp_path):
    config = phi3(*TINY, rope_scaling=longrope(12, "yarn"), original_max_position_embeddings=100)
    tokens = some_tokens(99, 101)
    write_checkpoint(tmp_path, Case(config))
    for options, context, count in [
        ({}, 100, 100),
        ({"kv_tokens": 1000}, 100, 100),
        ({"max_context": 100}, 100, 100),
        ({"max_context": 200}, 200, 101),
        ({"max_context": 300, "kv_tokens": 128}, 128, 101),
    ]:
        with Model(library, tmp_path, **options) as model:
            assert model.info.context == context
            check_logits(model, tmp_path, tokens[:count])


def test_keys_outside_the_window_on_the_emulated_gpu(build_dir, emulate, tmp_path):
    """Whole runs of keys are skipped, and others masked for some queries, in chunks and steps."""
    folder = write_checkpoint(tmp_path, Case(gemma3(*TINY, head_dim=16, sliding_window=7)))
    tokens = some_tokens(99, 200)
    reference = Reference(folder, tokens)
    check_prefill(build_dir, "cuda", folder, tokens, reference, [140, 196], emulate)
