"""The formats of GGUF files and FP4 checkpoints, against the `gguf` package and PyTorch."""

import subprocess

import gguf
import numpy as np
import pytest
import torch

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
