"""The formats of GGUF files and FP4 checkpoints, against the `gguf` package and PyTorch."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from fata_cli import random_model
from libfata import INVALID, Model
from model_cases import Reference, decoder, transformers_logits
from test_engine_inputs import refused
from test_formats import check_rows
from test_gguf import CASES, K_MIX, TOKENS, write_case
from test_models import check_prefill, prefill_logits

TYPES = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
ROWS = 21


def imported(build_dir, name, columns, data, *factor):
    """The weights, and the bits that each takes."""
    command = [build_dir / "import_tool", name.lower(), str(ROWS), str(columns), *factor]
    output = subprocess.run(command, input=data, capture_output=True, check=True).stdout
    values = np.frombuffer(output, np.float32)
    padded = values[1:].reshape(24, -1)
    assert not padded[ROWS:].any() and not padded[:, columns:].any()
    return padded[:ROWS, :columns][::-1], values[0] * 8 / 1024


@pytest.mark.parametrize("name", TYPES)
def test_gguf_blocks_keep_their_values_and_size(build_dir, name):
    kind = gguf.GGMLQuantizationType[name]
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    # The byte 255 is a NaN as an FP4 scale, which the package reads as a number.
    blocks = np.random.default_rng(1).integers(0, 256 - ("FP4" in name), (ROWS, 7 * block_bytes))
    blocks = blocks.astype(np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind)
    found, bits = imported(build_dir, name, 7 * block_columns, blocks.tobytes())
    np.testing.assert_array_equal(found, expected)
    assert bits <= 1.03 * block_bytes * 8 / block_columns


@pytest.mark.parametrize(
    ("name", "group", "scale_type", "factor"),
    [("MXFP4", 32, torch.float8_e8m0fnu, 1), ("NVFP4", 16, torch.float8_e4m3fn, 3.1e-4)],
)
def test_fp4_tensors_keep_their_values(build_dir, name, group, scale_type, factor):
    random = np.random.default_rng(2)
    codes = random.integers(0, 16, (ROWS, 11 * group)).astype(np.uint8)
    scales = random.integers(0, 256, (ROWS, 11)).astype(np.uint8)
    data = (codes[:, ::2] | codes[:, 1::2] << 4).tobytes() + scales.tobytes()
    reals = torch.from_numpy(scales).view(scale_type).float() * factor
    expected = torch.from_numpy(E2M1[codes]) * reals.repeat_interleave(group, 1)
    found, _ = imported(build_dir, name, 11 * group, data, str(factor))
    np.testing.assert_array_equal(found, expected.numpy())


class RoundedLinears(torch.overrides.TorchFunctionMode):
    """Rounds what linear layers get to 8 bits, with a scale for each 32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            x = args[0].unflatten(-1, (-1, 32))
            scale = x.abs().amax(-1, keepdim=True).clamp(min=2**-100) / 127
            args = (((x / scale).round() * scale).flatten(-2), *args[1:])
        return function(*args, **(kwargs or {}))


def distance(logits, exact):
    return np.sqrt(np.mean((logits - exact[-len(logits) :]) ** 2))


@pytest.mark.parametrize("name", ["llama-k-quants", "qwen3-moe", "phi3"])
def test_the_cpu_rounds_activations_by_block(build_dir, library, name, tmp_path):
    path, values = write_case(tmp_path, *CASES[name])
    exact = transformers_logits(values, TOKENS, torch.float32)
    with RoundedLinears():
        allowed = 1.5 * distance(transformers_logits(values, TOKENS, torch.float32), exact)
    with Model(library, path, threads=3) as model:
        logits = model.logits(TOKENS)
        check_rows(model, (2, 7, 30))
    assert distance(logits, exact) < allowed
    assert distance(prefill_logits(build_dir, "cpu", path, TOKENS, [37]), exact) < allowed
    for activations in (b"rounded", b"exact"):
        with Model(library, path, threads=1, activations=activations) as model:
            found = model.logits(TOKENS)
        if activations == b"exact":
            assert distance(found, exact) < distance(logits, exact)
        else:
            np.testing.assert_array_equal(found, logits)


def test_only_the_types_of_gguf_round_by_default(library, tmp_path):
    name = random_model(tmp_path, decoder("llama", 128, 2, 1, 256, 99))

    def logits(**options):
        with Model(library, name, threads=1, weight_format=b"nvfp4", **options) as model:
            return model.logits(TOKENS[:3]).tobytes()

    assert logits() == logits(activations=b"exact") != logits(activations=b"rounded")
    refused(INVALID, '"int8", expected auto, exact or rounded', logits, activations=b"int8")


def test_a_mix_of_types_on_the_emulated_gpu(build_dir, emulate, tmp_path):
    """Gate and up differ in their types."""
    config = decoder("llama", 256, 4, 2, 160, 99, num_hidden_layers=1)
    path, values = write_case(tmp_path, config, K_MIX)
    result = emulate(sys.executable, Path(__file__).with_name("same_bits.py"), build_dir, path, 20)
    assert (result.returncode, result.stderr) == (0, "")
    reference = Reference(values, TOKENS, torch.bfloat16)
    check_prefill(build_dir, "cuda", path, TOKENS, reference, [37], run=emulate)
