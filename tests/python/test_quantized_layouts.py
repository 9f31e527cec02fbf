"""The tests' packer against the packers and dequantisers of each layout's own project."""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from quantized_cases import PUBLISHED, compressed_weights, pack, quantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

MISSING = "needs `pip install --no-deps -r tests/requirements-corpus.txt`"


def load_file_of(package, path):
    """These packages import much that is not installed, so only one file is run."""
    found = importlib.util.find_spec(package) or pytest.skip(MISSING)
    spec = importlib.util.spec_from_file_location(path, Path(found.origin).parent / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def random_matrix(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))


def linear_of(values):
    layer = torch.nn.Linear(*values.T.shape, bias=False)
    layer.weight.data = values.clone()
    return layer


def assert_same(theirs, ours):
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["awq", "awq-64"])
def test_autoawq(name, monkeypatch):
    packing = load_file_of("awq", "utils/packing_utils.py")
    imports = {
        "awq.utils.packing_utils": packing,
        "awq.utils.module": SimpleNamespace(try_import=lambda _: (None, "")),
        "awq.utils.utils": SimpleNamespace(get_best_device=lambda: "cpu"),
        "awq.modules.triton.gemm": SimpleNamespace(),
    }
    for module, value in imports.items():
        monkeypatch.setitem(sys.modules, module, value)
    gemm = load_file_of("awq", "modules/linear/gemm.py")
    scheme = PUBLISHED[name].scheme
    q, group = quantize(random_matrix(64, 256), scheme), scheme.block[1]
    layer = gemm.WQLinear_GEMM.from_linear(
        linear_of(q.values), 4, group, scales=q.scales.T.float(), zeros=q.zeros.T
    )
    assert_same(layer.state_dict(), pack(q, scheme))
    values = packing.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
    assert_same(values.T, q.values)


@pytest.mark.parametrize("name", ["gptq-order", "gptq-8"])
def test_autogptq(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "autogptq_cuda_64", None)
    layers = load_file_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")
    scheme = dataclasses.replace(PUBLISHED[name].scheme, scale_type=torch.float32)
    q = quantize(random_matrix(64, 288), scheme)
    layer = layers.QuantLinear(scheme.bits, scheme.block[1], 288, 64, bias=False)
    layer.pack(linear_of(q.values), q.scales, q.zeros.float(), q.groups)
    assert_same(layer.state_dict(), pack(q, scheme))
    assert_same(layer(torch.eye(288)).T, q.values)


@pytest.mark.parametrize("name", ["fp8-blocks", "fp8-exponents", "fp8-tensor"])
def test_transformers_fp8(name):
    case = PUBLISHED[name]
    config = SimpleNamespace(**{"scale_fmt": "float"} | case.config)
    quantizer = SimpleNamespace(quantization_config=config)
    weight = random_matrix(256, 384)
    q = quantize(weight, case.scheme)
    codes, scales = pack(q, case.scheme).values()
    theirs = Fp8Quantize(quantizer).convert({"layer.weight": weight})
    torch.testing.assert_close(theirs["layer.weight_scale_inv"].float(), q.scales.float())
    # They multiply by a reciprocal, which moves a rare tie.
    assert (theirs["layer.weight"].float() != codes.float()).sum() <= 2
    assert_same(Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32), q.values)


def test_compressed_tensors():
    pytest.importorskip("compressed_tensors", reason=MISSING)
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    schemes = [case.scheme for case in PUBLISHED.values() if "quantized" in case.scheme.layout]
    for scheme in schemes:
        # Its later versions have dropped activation order.
        scheme = dataclasses.replace(scheme, scale_type=torch.float32, reorders=False)
        theirs = QuantizationScheme(targets=["Linear"], weights=compressed_weights(scheme))
        compressor = BaseCompressor.get_value_from_registry(scheme.layout)
        q = quantize(random_matrix(*(128, 256) if scheme.bits is None else (21, 256)), scheme)
        ours = pack(q, scheme)
        state = {"weight": q.values, "weight_scale": ours["weight_scale"]}
        if not scheme.symmetric:
            state["weight_zero_point"] = (q.zeros - 2 ** (scheme.bits - 1)).char()
        assert_same(compressor.compress(state, theirs), ours)
        assert_same(compressor.decompress(ours, theirs)["weight"], q.values)
    assert len({scheme.layout for scheme in schemes}) == 4
