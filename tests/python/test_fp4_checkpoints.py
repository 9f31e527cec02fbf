"""FP4 and FP8 as ModelOpt and compressed-tensors write them. `-k cuda` selects the GPU's half."""

import re

import pytest
import torch
from fata_cli import random_model
from libfata import INVALID, UNSUPPORTED, Model
from model_cases import Case, Reference, decoder, some_tokens, write_checkpoint, write_json
from quantized_cases import E4M3, WHOLE, Scheme, quantize, read_folder, write_folder
from test_engine_inputs import refused

TOKENS = some_tokens(99, 40)
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIG = decoder("qwen3_moe", 160, 2, 1, 96, 99, head_dim=16, mlp_only_layers=[0], **EXPERTS)
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp4_codes(weight, steps):
    """Pairs of codes, and their values."""
    steps = steps.repeat_interleave(weight.shape[1] // steps.shape[1], 1)
    nearest = ((weight / steps).abs()[..., None] - LEVELS).abs().argmin(-1)
    codes = (nearest + 8 * ((weight < 0) & (nearest > 0))).byte()
    return codes[:, ::2] | codes[:, 1::2] << 4, LEVELS[nearest] * weight.sign() * steps


def nvfp4(weight):
    factor = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / factor).clamp(max=448).to(E4M3)
    codes, values = fp4_codes(weight, scales.float() * factor)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}, values


def mxfp4(weight):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil()
    codes, values = fp4_codes(weight, exponents.exp2())
    return {"weight": codes, "weight_scale": (exponents + 127).byte()}, values


def fp8(block, shaped, scale_type=torch.float32):
    def run(weight):
        q = quantize(weight, Scheme("fp8", None, block, scale_type=scale_type))
        return {"weight": q.codes, "weight_scale": shaped(q.scales)}, q.values

    return run


# The tensors of a matrix, as ModelOpt names them, and its values.
ALGORITHMS = {
    "NVFP4": nvfp4,
    "W4A16_NVFP4": nvfp4,
    "MXFP4": mxfp4,
    "FP8": fp8((WHOLE, WHOLE), torch.squeeze),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8((1, WHOLE), torch.flatten),
    "FP8_PB_WO": fp8((128, 128), lambda x: x[:, None, :, None]),
    "MXFP8": fp8((1, 32), lambda x: x.view(torch.uint8), torch.float8_e8m0fnu),
}
FLOATS = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
GROUPS = {
    "NVFP4": (
        "nvfp4-pack-quantized",
        {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    ),
    "MXFP4": ("mxfp4-pack-quantized", FLOATS | {"num_bits": 4}),
    "MXFP8": ("mxfp8-quantized", FLOATS | {"num_bits": 8}),
}


def as_compressed(tensors):
    if tensors["weight"].dtype == torch.uint8:
        tensors["weight_packed"] = tensors.pop("weight")
    if "weight_scale_2" in tensors:
        tensors["weight_global_scale"] = 1 / tensors.pop("weight_scale_2")[None]
    return tensors


def modelopt(algorithm, **more):
    excluded = ["lm_head", "model.layers.*.mlp.gate"]
    settings = {"quant_algo": algorithm, "ignore": excluded, "kv_cache_scheme": {"num_bits": 8}}
    return {"quant_method": "modelopt"} | settings | more


def compressed(**targets):
    groups = {
        name: {"format": GROUPS[name][0], "weights": GROUPS[name][1], "targets": [target]}
        for name, target in targets.items()
    }
    settings = {"config_groups": groups, "kv_cache_scheme": {"num_bits": 8}}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision"} | settings


MIXED = {"self_attn": "FP8", "0.mlp": "W4A16_NVFP4", "experts": "NVFP4", "lm_head": "NVFP4"}
MODULES = [f"model.layers.{i}.self_attn.{x}_proj" for i in range(2) for x in "qkvo"]
MODULES += [f"model.layers.0.mlp.{x}_proj" for x in ["gate", "up", "down"]]
MODULES += ["model.layers.1.mlp.experts", "lm_head"]


def pick(choices, module):
    return next((algorithm for part, algorithm in choices.items() if part in module), None)


BY_LAYER = {module: {"quant_algo": pick(MIXED, module)} for module in MODULES}
# Each module's algorithm by a part of its name, and the quantization_config.
CASES = {
    **{name: ({"_proj": name}, modelopt(name)) for name in ALGORITHMS if "W4" not in name},
    "mixed": (MIXED, modelopt("MIXED_PRECISION", quantized_layers=BY_LAYER)),
    "compressed": (
        {"self_attn": "MXFP8", "down": "MXFP4", "_proj": "NVFP4"},
        compressed(MXFP8="re:.*self_attn", MXFP4="re:.*down", NVFP4="re:.*mlp.*(gate|up)_proj"),
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return read_folder(write_checkpoint(tmp_path_factory.mktemp("fp4"), Case(CONFIG)))[1]


def write_case(source, folder, name):
    """Returns the quantised checkpoint's config and tensors, and a folder with its values."""
    choices, settings = CASES[name]
    tensors, values = dict(source), dict(source)
    for key, weight in source.items():
        module = key.removesuffix(".weight")
        if weight.ndim == 2 and (algorithm := pick(choices, module)):
            own, values[key] = ALGORITHMS[algorithm](tensors.pop(key).float())
            own = as_compressed(own) if name == "compressed" else own
            own |= {"input_scale": torch.tensor(3.0), "k_scale": torch.tensor(5.0)}
            tensors |= {f"{module}.{part}": x.contiguous() for part, x in own.items()}
    return CONFIG | {"quantization_config": settings}, tensors, write_folder(folder, CONFIG, values)


def formats_of(library, name):
    return re.findall(r'"(.*)" : weight .* format=(\w+)', library.emit(name, "mugraph"))


@pytest.mark.parametrize("name", CASES)
def test_logits(open_model, source, name, tmp_path):
    config, tensors, values = write_case(source, tmp_path / "values", name)
    folder = write_folder(tmp_path / "published", config, tensors)
    with open_model(folder) as model, open_model(f"random:{folder}") as random:
        assert Reference(values, TOKENS, torch.bfloat16).accepts(model.logits(TOKENS))
        # The config alone gives the same formats.
        assert model.info.weight_bytes == random.info.weight_bytes


def test_compressed_tensors_writes_these_layouts():
    pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    weight = torch.randn(24, 96, generator=torch.Generator().manual_seed(0))
    for name, (layout, weights) in GROUPS.items():
        tensors, values = ALGORITHMS[name](weight)
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        theirs = BaseCompressor.get_value_from_registry(layout).decompress(
            as_compressed(tensors), scheme
        )
        torch.testing.assert_close(theirs["weight"].bfloat16(), values.bfloat16())


def test_the_settings_may_lie_elsewhere(library, own_hub, source, tmp_path):
    config, tensors, _ = write_case(source, tmp_path / "values", "NVFP4")
    expected = formats_of(library, write_folder(tmp_path / "usual", config, tensors))
    assert len(expected) == 14 and {kind for _, kind in expected} == {"nvfp4"}
    settings = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}
    own = {"producer": {"name": "modelopt"}, "quantization": settings}
    folder = write_folder(tmp_path / "apart", CONFIG, tensors)
    write_json(folder, "hf_quant_config.json", own)
    own_hub.commit({path.name: path.read_bytes() for path in folder.iterdir()})
    assert formats_of(library, folder) == formats_of(library, "org/model") == expected
    with Model(library, "org/model") as apart, Model(library, tmp_path / "usual") as usual:
        assert (apart.logits([5]) == usual.logits([5])).all()
    for more in [
        {"quantization_config": own},
        {"quantization_config": settings},
        {"text_config": {"quantization_config": config["quantization_config"]}},
    ]:
        assert formats_of(library, random_model(tmp_path, CONFIG | more)) == expected

    write_json(folder, "hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}})
    words = 'hf_quant_config.json: quantization.quant_algo is "W4A16_AWQ"'
    refused(UNSUPPORTED, words, library.emit, folder, "graph")
    write_json(folder, "hf_quant_config.json", {"quantization": settings | {"quant_algo": None}})
    assert formats_of(library, folder) == []


def by_layer(layers):
    return modelopt("MIXED_PRECISION", quantized_layers=layers)


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        (modelopt("NVFP4_AWQ"), UNSUPPORTED, 'quant_algo is "NVFP4_AWQ"'),
        (modelopt("NVFP4", group_size=32), UNSUPPORTED, "group_size is 32"),
        ({"quant_method": "modelopt"}, UNSUPPORTED, 'quant_algo is ""'),
        (by_layer(None), INVALID, "quantized_layers is missing"),
        (by_layer({"lm_head": {"quant_algo": "W8A16"}}), UNSUPPORTED, "lm_head.quant_algo is"),
        (by_layer({"backbone.0": {"quant_algo": "FP8"}}), UNSUPPORTED, "names no matrix"),
        (compressed(NVFP4="re:backbone"), UNSUPPORTED, "names no matrix"),
    ],
)
def test_no_config_is_planned_as_unquantised(library, tmp_path, settings, status, words):
    random_model(tmp_path, CONFIG | {"quantization_config": settings})
    refused(status, words, library.emit, tmp_path, "plan")


def test_damaged_tensors_are_named(library, source, tmp_path):
    config, tensors, _ = write_case(source, tmp_path / "values", "NVFP4")
    module = "model.layers.0.mlp.up_proj"
    for part, tensor, status, words in [
        ("weight_scale_2", None, INVALID, "has no tensor {}"),
        ("weight_scale_2", torch.ones(2), INVALID, "{} has shape"),
        ("weight_scale_2", torch.tensor(torch.inf), INVALID, "{} is inf"),
        ("weight_scale", torch.ones(96, 10), UNSUPPORTED, "{} has dtype F32, expected F8_E4M3"),
        ("weight", torch.ones(96, 160).byte(), INVALID, r"{} has shape \[96, 160\]"),
        ("pre_quant_scale", torch.ones(160), UNSUPPORTED, "{} has no place"),
    ]:
        name = f"{module}.{part}"
        damaged = {key: x for key, x in (tensors | {name: tensor}).items() if x is not None}
        folder = write_folder(tmp_path / "damaged", config, damaged)
        refused(status, words.format(name), Model, library, folder)
