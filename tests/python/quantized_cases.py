"""Writes checkpoints in the published quantised layouts, without the packages that define them.

test_quantized_layouts.py compares each layout here with its own project's packer.
"""

import json
import zlib
from dataclasses import dataclass, field

import torch
from model_cases import write_json
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
WHOLE = 1 << 20
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass
class Scheme:
    layout: str  # fp8, awq, gptq, gptq_v2, or a format of compressed-tensors.
    bits: int | None = None  # None is e4m3.
    block: tuple[int, int] = (1, WHOLE)
    symmetric: bool = True
    reorders: bool = False
    scale_type: torch.dtype = torch.float16
    scale_name: str = "weight_scale"


@dataclass
class Quantized:
    """Integer codes and zero points count from 0. Scales and zero points are [blocks, groups]."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    groups: torch.Tensor  # Of each column.
    values: torch.Tensor


def quantize(weight, scheme: Scheme, seed=0) -> Quantized:
    weight = weight.float()
    outputs, inputs = weight.shape
    blocks, groups = (
        torch.arange(outputs) // scheme.block[0],
        torch.arange(inputs) // scheme.block[1],
    )
    if scheme.reorders:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    shape = (int(blocks.max()) + 1, int(groups.max()) + 1)
    places = blocks[:, None] * shape[1] + groups
    low, high = (
        torch.zeros(shape).flatten().scatter_reduce(0, places.flatten(), weight.flatten(), bound)
        for bound in ("amin", "amax")
    )
    if scheme.symmetric:
        high = torch.maximum(high, -low)
        low = -high
    top = 2**scheme.bits - 1 if scheme.bits else 2 * 448
    scales = (high - low) / top
    if scheme.scale_type == torch.float8_e8m0fnu:
        scales = scales.log2().ceil().exp2()
    scales = scales.to(scheme.scale_type)
    steps = scales.float()[places]
    if scheme.bits:
        middle = torch.full_like(low, (top + 1) // 2)
        zeros = (middle if scheme.symmetric else -low / scales.float()).round().clamp(0, top).long()
        codes = ((weight / steps).round().long() + zeros[places]).clamp(0, top)
    else:
        zeros = torch.zeros_like(low)
        codes = (weight / steps).clamp(-448, 448).to(E4M3)
    values = (codes.float() - zeros[places]) * steps
    return Quantized(codes, scales.view(shape), zeros.view(shape), groups.int(), values)


def words(fields, bits, order=None):
    """Packs each row's fields, the first lowest. A negative field borrows from the next."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % count)).unflatten(
        1, (-1, count)
    )
    return (fields[..., order or slice(None)] * 2 ** torch.arange(0, 32, bits)).sum(-1).int()


def pack_compressed(q: Quantized, scheme: Scheme):
    middle = 2 ** (scheme.bits - 1) if scheme.bits else 0
    tensors = {"weight_scale": q.scales.flatten() if scheme.block[0] == WHOLE else q.scales}
    if scheme.layout == "pack-quantized":
        tensors["weight_packed"] = words(q.codes, scheme.bits)
        tensors["weight_shape"] = torch.tensor(q.codes.shape)
        zeros = words(q.zeros.T, scheme.bits).T
    else:
        tensors["weight"] = (q.codes - middle).char() if scheme.bits else q.codes
        zeros = (q.zeros - middle).char()
    if not scheme.symmetric:
        tensors["weight_zero_point"] = zeros
    if scheme.reorders:
        tensors["weight_g_idx"] = q.groups
    return tensors


def pack(q: Quantized, scheme: Scheme) -> dict[str, torch.Tensor]:
    if scheme.layout == "fp8":
        scales = q.scales.squeeze() if scheme.block[0] == WHOLE else q.scales
        tensors = {"weight": q.codes, scheme.scale_name: scales}
    elif scheme.layout == "awq":
        codes, zeros = (words(x.T, 4, AWQ_ORDER) for x in (q.codes, q.zeros))
        tensors = {"qweight": codes, "qzeros": zeros, "scales": q.scales.T}
    elif scheme.layout.startswith("gptq"):
        tensors = {
            "qweight": words(q.codes, scheme.bits).T,
            "qzeros": words(q.zeros.T - int(scheme.layout == "gptq"), scheme.bits),
            "scales": q.scales.T,
            "g_idx": q.groups,
        }
    else:
        tensors = pack_compressed(q, scheme)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def compressed_weights(scheme: Scheme):
    rows, columns = scheme.block
    if rows == 1 and columns != WHOLE:
        blocks = {"strategy": "group", "group_size": columns}
    elif columns != WHOLE:
        blocks = {"strategy": "block", "block_structure": [rows, columns]}
    else:
        blocks = {"strategy": "channel" if rows == 1 else "tensor"}
    return {
        "num_bits": scheme.bits or 8,
        "type": "int" if scheme.bits else "float",
        "symmetric": scheme.symmetric,
        "actorder": "group" if scheme.reorders else None,
        **blocks,
    }


def compressed_group(scheme: Scheme, *targets):
    return {"targets": targets, "weights": compressed_weights(scheme), "format": scheme.layout}


def config_of(scheme: Scheme):
    group = {"bits": scheme.bits, "group_size": -1 if scheme.block[1] == WHOLE else scheme.block[1]}
    if scheme.layout == "fp8":
        block = None if scheme.block[1] == WHOLE else scheme.block
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    if scheme.layout == "awq":
        return {"quant_method": "awq", "version": "gemm", "zero_point": True, **group}
    if scheme.layout.startswith("gptq"):
        flags = {"desc_act": scheme.reorders, "sym": scheme.symmetric}
        return {"quant_method": "gptq", "checkpoint_format": scheme.layout, **group, **flags}
    return {
        "quant_method": "compressed-tensors",
        "format": scheme.layout,
        "config_groups": {"group_0": compressed_group(scheme, "Linear") | {"format": None}},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


@dataclass
class Published:
    scheme: Scheme
    settings: dict = field(default_factory=dict)  # Replace those of the scheme's config.
    others: dict[str, Scheme | None] = field(default_factory=dict)  # By a part of a module's name.

    def scheme_of(self, module):
        usual = self.scheme if module.endswith("_proj") else None
        return next((own for part, own in self.others.items() if part in module), usual)

    @property
    def config(self):
        return config_of(self.scheme) | self.settings


def operand_seed(module):
    """An order comes from a layer's inputs, so layers with the same inputs have the same."""
    for own, first in [("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj")]:
        module = module.replace(own, first)
    return zlib.crc32(module.encode())


def write_folder(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    write_json(folder, "config.json", config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def read_folder(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def write_published(source, folder, case: Published):
    """Returns the quantised checkpoint, and one of its matrices' values in float32."""
    config, tensors = read_folder(source)
    values = dict(tensors)
    for name in values:
        module = name.removesuffix(".weight")
        if scheme := case.scheme_of(module):
            q = quantize(tensors.pop(name), scheme, operand_seed(module))
            tensors |= {f"{module}.{part}": tensor for part, tensor in pack(q, scheme).items()}
            values[name] = q.values
    return (
        write_folder(folder / "published", config | {"quantization_config": case.config}, tensors),
        write_folder(folder / "values", config, values),
    )


INVERSE = {"scale_type": torch.float32, "scale_name": "weight_scale_inv"}
HEAD = Scheme("pack-quantized", 8)
FLOAT = Scheme("float-quantized", scale_type=torch.bfloat16)

PUBLISHED = {
    "fp8-blocks": Published(Scheme("fp8", None, (128, 128), **INVERSE)),
    "fp8-exponents": Published(
        Scheme("fp8", None, (128, 128), **INVERSE | {"scale_type": torch.float8_e8m0fnu}),
        {"scale_fmt": "ue8m0"},
    ),
    "fp8-tensor": Published(Scheme("fp8", None, (WHOLE, WHOLE), scale_type=torch.float32)),
    "fbgemm": Published(
        Scheme("fp8", scale_type=torch.float32),
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head", "self_attn"]},
        {"self_attn": None},
    ),
    "awq": Published(Scheme("awq", 4, (1, 128), False)),
    "awq-64": Published(Scheme("awq", 4, (1, 64), False)),
    "gptq-order": Published(Scheme("gptq", 4, (1, 32), False, True)),
    "gptq-8": Published(Scheme("gptq", 8, (1, 256), False, True)),
    "gptq-v2": Published(
        Scheme("gptq_v2", 4, symmetric=False),
        {
            "dynamic": {
                r"-:.*\.1\..*o_proj": {},
                r"+:.*\d\.mlp\.down": {"bits": 8, "group_size": 64},
            }
        },
        {"1.self_attn.o_proj": None, "down": Scheme("gptq_v2", 8, (1, 64), False)},
    ),
    "w4a16": Published(Scheme("pack-quantized", 4, (1, 128), scale_type=torch.bfloat16)),
    "w4a16-order": Published(Scheme("pack-quantized", 4, (1, 128), False, True)),
    "w8a16": Published(Scheme("pack-quantized", 8, (1, 32), False)),
    "w4a8": Published(Scheme("int-quantized", 4, (1, 128), False)),
    "w8a8": Published(Scheme("int-quantized", 8)),
    "int8-tensor": Published(Scheme("naive-quantized", 8, (WHOLE, WHOLE))),
    "float-blocks": Published(Scheme("float-quantized", None, (64, 32), scale_type=torch.float32)),
    # A gate and its up projection then differ in format, and the head is quantised.
    "mixed": Published(
        Scheme("pack-quantized", 4, (1, 128)),
        {
            "format": "mixed-precision",
            "ignore": [r"re:.*\.0\.mlp\.gate"],
            "config_groups": {
                "most": compressed_group(Scheme("pack-quantized", 4, (1, 128)), "Linear"),
                "up": compressed_group(FLOAT, "re:.*up_proj$"),
                "head": compressed_group(HEAD, "lm_head"),
            },
        },
        {"0.mlp.gate": None, "up_proj": FLOAT, "lm_head": HEAD},
    ),
}
