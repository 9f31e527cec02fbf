"""Weight formats, published or made while loading, on each device. `-k cuda` selects the GPU's."""

import json
import re
import shutil
import subprocess

import fata
import numpy as np
import pytest
import torch
from fata_cli import Fata
from libfata import INVALID, UNSUPPORTED, Ask, Model
from model_cases import (
    TIED,
    Case,
    Reference,
    decoder,
    gpt2,
    some_tokens,
    write_checkpoint,
    write_json,
)
from quantized_cases import (
    PUBLISHED,
    Published,
    Scheme,
    compressed_group,
    read_folder,
    write_folder,
    write_published,
)
from test_engine_inputs import refused
from test_llm_loaded import make
from test_models import prefill_logits

# No size is a multiple of 8, and the last qblock of each row is partly filled.
AWKWARD = decoder("llama", 140, 7, 1, 1100, 301)
SOURCES = {
    "bf16": Case(AWKWARD),
    "f16-tied": Case(decoder("qwen2", 1060, 2, 1, 75, 301, head_dim=20, **TIED), torch.float16),
    "bf16-tied": Case(AWKWARD | TIED),
    "fused": Case(decoder("phi3", 140, 7, 1, 75, 301, pad_token_id=None)),
    "gpt2-f32": Case(gpt2(60, 3, 301, n_inner=1027), torch.float32),
    "gpt2-bf16": Case(gpt2(150, 3, 301, n_inner=99)),
}
TOKENS = some_tokens(301, 48)
PREFILL_ENDS = [37]
EVERY_BUCKET = (2, 3, 7, 16)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folders = {}

    def get(name):
        if name not in folders:
            folder = write_checkpoint(tmp_path_factory.mktemp(name), SOURCES[name])
            config, tensors = read_folder(folder)
            for matrix in (tensors[name] for name in tensors if "_proj.weight" in name):
                # Groups of one sign have the outermost zero points.
                matrix[3], matrix[9] = matrix[3].abs() / 4, matrix[9].abs() / -4
            folders[name] = write_folder(tmp_path_factory.mktemp(name), config, tensors)
        return folders[name]

    return get


def check_rows(model, counts):
    """Steps of many rows give the bits of steps of one."""
    tokens = [token % model.info.vocabulary for token in TOKENS[: max(counts)]]
    asks = [Ask([token], 3, top_logprobs=2) for token in tokens]
    alone = [model.batch([ask])[0] for ask in asks]
    for count in counts:
        assert model.batch(asks[:count]) == alone[:count]


@pytest.fixture
def check(build_dir, open_model, device):
    """Compares a model with transformers' answers for `values`. Returns its description."""

    def run(folder, values, weights="auto", counts=(16,), exact=True):
        reference = Reference(values, TOKENS, torch.bfloat16)
        with open_model(folder, weight_format=weights.encode()) as model:
            logits = model.logits(TOKENS)
            assert reference.accepts(logits)
            check_rows(model, counts)
            description = model.info.weight_format.decode()
        assert reference.accepts(
            prefill_logits(build_dir, device, folder, TOKENS, PREFILL_ENDS, weights)
        )
        if exact and device == "cpu":
            # The tolerance would hide a few wrong codes. The CPU sums in one order for all formats.
            with open_model(values) as model:
                assert np.array_equal(model.logits(TOKENS), logits)
        return description

    return run


@pytest.mark.parametrize("name", PUBLISHED)
def test_published(check, source, name, tmp_path):
    case = PUBLISHED[name]
    counts = EVERY_BUCKET if name == "gptq-order" else (16,)
    folders = write_published(source("bf16"), tmp_path, case)
    description = check(*folders, counts=counts, exact=not case.scheme.reorders)
    assert case.others or description.startswith(f"int{case.scheme.bits}".replace("intNone", "fp8"))


def test_fused_projections(check, source, tmp_path):
    """Their parts begin within a tile."""
    folders = write_published(source("fused"), tmp_path, PUBLISHED["w4a16-order"])
    assert check(*folders, exact=False).startswith("int4")


def round_to_nearest(matrix, weights):
    """Each run of 128 weights of a row gets levels from its least, or 0, to its largest, or 0."""
    inputs = matrix.shape[1]
    x = torch.nn.functional.pad(matrix.float(), (0, -inputs % 128)).unflatten(1, (-1, 128))
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    if weights == "fp8":
        scale = torch.maximum(high, -low) / 448
        levels = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    else:
        top = 255 if weights == "int8" else 15
        # The scale keeps 16 bits.
        scale = (((high / top - low / top).view(torch.int32) + 128) & -256).view(torch.float32)
        zero = (-low / scale).round()
        levels = ((x / scale).round() + zero).clamp(0, top) - zero
    return (levels * scale).flatten(1)[:, :inputs]


def write_rounded(source, folder, weights, dtype=torch.float32):
    config, tensors = read_folder(source)
    for name, tensor in tensors.items():
        if re.search(r"\.c_\w+\.weight", name):
            tensor = round_to_nearest(tensor.T, weights).T
        elif name.endswith("_proj.weight"):
            tensor = round_to_nearest(tensor.to(dtype), weights)
        tensors[name] = tensor.contiguous()
    return write_folder(folder / "rounded", config, tensors)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("bf16", "fp8"),
        ("bf16", "int8"),
        ("bf16", "int4"),
        ("bf16-tied", "int4"),
        ("f16-tied", "fp8"),
        ("gpt2-f32", "int8"),
        ("gpt2-bf16", "int4"),
    ],
)
def test_quantised_while_loading(check, source, name, weights, tmp_path):
    values = write_rounded(source(name), tmp_path, weights)
    counts = EVERY_BUCKET if name == "bf16" else (16,)
    description = check(source(name), values, weights, counts, exact="gpt2" not in name)
    assert description.startswith(weights)
    assert ("the head is packed" in description) == ("bf16" in name)


def test_published_is_quantised_again(check, open_model, source, tmp_path):
    folder, values = write_published(source("bf16"), tmp_path, PUBLISHED["w8a16"])
    rounded = write_rounded(values, tmp_path, "int4", torch.bfloat16)
    assert check(folder, rounded, "int4").startswith("int4,")
    with open_model(folder, weight_format=b"int8") as model:
        assert model.info.weight_format.startswith(b"int8/32,")


def test_layers_share_their_order(library, source, tmp_path):
    sizes, tasks = [], []
    for reorders in (False, True):
        case = Published(Scheme("gptq", 4, (1, 128), reorders=reorders))
        with Model(library, write_published(source("bf16"), tmp_path, case)[0], profile=True) as m:
            m.generate([5], 2)
            sizes.append(m.info.weight_bytes)
            tasks.append(len(json.loads(m.profile()[0])["traceEvents"]))
    assert sizes[1] - sizes[0] == 2 * 4 * (3 * 140 + 1100)
    assert tasks[0] == tasks[1]


@pytest.mark.parametrize("spoilt", [False, True], ids=["patches-and-spills", "packs-badly"])
def test_packing_changes_no_bit(build_dir, open_model, device, source, spoilt, tmp_path):
    config, tensors = read_folder(source("bf16-tied" if spoilt else "bf16"))
    for matrix in (tensor for tensor in tensors.values() if tensor.ndim == 2):
        matrix.view(-1)[::1021] = 0
        matrix.view(-1)[5::3001] *= 2**-30
        matrix[8:16, 20:22] = -0.0
    if spoilt:
        tensors["model.layers.0.mlp.gate_proj.weight"][:, ::2] = 0
    else:
        tensors["lm_head.weight"][:220] *= torch.arange(-110.0, 110).exp2()[:, None].bfloat16()
    folder = write_folder(tmp_path / "model", config, tensors)
    results = []
    for weights in ("stored", "packed"):
        with open_model(folder, weight_format=weights.encode()) as model:
            results.append(model.logits(TOKENS).tobytes())
            if weights == "packed":
                check_rows(model, (16,) if spoilt else EVERY_BUCKET)
            description = model.info.weight_format
        results.append(
            prefill_logits(build_dir, device, folder, TOKENS, PREFILL_ENDS, weights).tobytes()
        )
    assert results[:2] == results[2:]
    assert re.match(b"packed.*; the head is packed", description)
    assert description.endswith(b"stay as stored: 2") == spoilt


def test_packed_gpt2(check, source):
    assert check(source("gpt2-bf16"), source("gpt2-bf16"), "packed", exact=False).startswith(
        "packed"
    )


def test_packed_smollm2(library, device, smollm2):
    logits, sizes = [], []
    for weights in (b"stored", b"packed"):
        with Model(library, smollm2, device, weight_format=weights, kv_tokens=64) as model:
            logits.append(model.logits(TOKENS[:4]).tobytes())
            sizes.append(model.info.weight_bytes)
            description = model.info.weight_format
    assert logits[0] == logits[1]
    assert b"the head is packed" in description
    assert sizes[1] < 0.85 * sizes[0]


def test_external_weights_are_repacked_only_on_request(device):
    model = make("llama", torch.bfloat16, device)
    with (
        fata.LLM(model, threads=1) as lent,
        fata.LLM(model, threads=1, weights="packed") as packed,
        fata.LLM(model, threads=1, weights="int8") as rounded,
    ):
        llms = [lent, packed, rounded]
        assert [llm.weights.split(",")[0] for llm in llms] == ["stored", "packed", "int8"]
        before = [llm.generate([5, 6], max_tokens=8).tokens for llm in llms]
        model.lm_head.weight.data.neg_()
        after = [llm.generate([5, 6], max_tokens=8).tokens for llm in llms]
    assert before[0] == before[1] != after[0] == after[1]
    assert before[2] != after[2]


def random_model(folder, **more):
    return f"random:{write_json(folder, 'config.json', AWKWARD | more)}"


def test_bench_counts_whole_qblocks(open_model, tmp_path):
    def qblocks(*shapes):
        return sum(-(-outputs // 8) * -(-inputs // 128) for outputs, inputs in shapes)

    counted = []
    for weights in (b"stored", b"int4"):
        with open_model(random_model(tmp_path), weight_format=weights) as model:
            counted.append(model.bench(batch=1, context=8, prompt_tokens=1).step_bytes)
    shapes = 2 * [*2 * [(140, 140), (20, 140), (1100, 140)], (140, 1100)]
    stored = 2 * sum(outputs * inputs for outputs, inputs in [*shapes, (301, 140)])
    assert counted[1] == counted[0] - stored + 544 * qblocks(*shapes) + 1552 * qblocks((301, 140))


@pytest.mark.parametrize("name", ["awq-64", "gptq-order", "fp8-blocks"])
def test_random_weights_take_the_format_of_the_config(open_model, name, tmp_path):
    case = PUBLISHED[name]
    with open_model(random_model(tmp_path, quantization_config=case.config)) as model:
        logits, kind = model.logits(TOKENS[:4]), model.info.weight_format.split(b",")[0]
    assert kind == {"awq-64": b"int4/64", "gptq-order": b"int4/32", "fp8-blocks": b"fp8"}[name]
    with open_model(random_model(tmp_path), weight_format=kind.split(b"/")[0]) as model:
        same = np.allclose(model.logits(TOKENS[:4]), logits, atol=0.01)
    assert same != case.scheme.reorders


def test_a_random_order_is_made_once_for_each_width(build_dir, tmp_path):
    # An order for each layer would take 512 MiB.
    sizes = {"intermediate_size": 1 << 21, "num_hidden_layers": 64}
    model = random_model(tmp_path, quantization_config=PUBLISHED["gptq-order"].config, **sizes)
    limited = Fata(build_dir, ["prlimit", f"--as={400 << 20}"])
    result = limited("compile", model, "--emit", "graph", "--arch", "sm_90")
    assert len(re.findall(rb"(?m)^weight .*down_proj\.order", result.stdout)) == 1


@pytest.mark.parametrize("name", ["fbgemm", "gptq-v2", "mixed"])
def test_the_config_alone_says_what_is_quantised(library, source, name, tmp_path):
    folder, _ = write_published(source("bf16"), tmp_path, PUBLISHED[name])
    with Model(library, folder) as real, Model(library, f"random:{folder}") as random:
        assert real.info.weight_bytes == random.info.weight_bytes
    assert re.search("fp8" if name == "fbgemm" else "int8", str(library.emit(folder, "mugraph")))


def test_nan_code_is_not_a_number(library, source, tmp_path):
    case = Published(Scheme("fp8"), others={"lm_head": Scheme("fp8")})
    config, tensors = read_folder(write_published(source("bf16"), tmp_path, case)[0])
    tensors["lm_head.weight"].view(torch.uint8)[[7, 300], [139, 0]] = torch.tensor(
        [127, 255]
    ).byte()
    with Model(library, write_folder(tmp_path / "nan", config, tensors)) as model:
        assert np.isnan(model.logits([5])[0]).nonzero()[0].tolist() == [7, 300]


def test_unaligned_tensors(library, source, tmp_path):
    folder, _ = write_published(source("bf16"), tmp_path, PUBLISHED["gptq-order"])
    with Model(library, folder) as model:
        expected = model.logits([5])
    path = folder / "model.safetensors"
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" "
    path.write_bytes(header + data[8 + length :])
    with Model(library, folder) as model:
        assert np.array_equal(model.logits([5]), expected)


def test_damaged_tensors_are_named(library, source, tmp_path):
    config, tensors = read_folder(
        write_published(source("bf16"), tmp_path, PUBLISHED["gptq-order"])[0]
    )
    for part, change, status, words in [
        ("qweight", None, INVALID, "has no tensor {}"),
        ("qzeros", None, INVALID, "has no tensor {}"),
        ("g_idx", None, INVALID, "has no tensor {}"),
        ("qweight", lambda x: x[1:], INVALID, r"{} has shape \[17, 20\], expected \[18, 20\]"),
        ("qweight", lambda x: x.short(), UNSUPPORTED, "{} has dtype I16, expected I32"),
        ("qzeros", lambda x: x[:, 1:], INVALID, "{} has shape"),
        ("scales", lambda x: x.flatten(), INVALID, "{} has shape"),
        ("scales", lambda x: x.double(), UNSUPPORTED, "{} has dtype F64"),
        ("g_idx", lambda x: x[1:], INVALID, "{} has shape"),
        ("g_idx", lambda x: x + 1, INVALID, "{} puts .* in group [45]"),
        ("g_idx", lambda x: x * 0 + 2**30, INVALID, "{} puts column 0 in group 1073741824"),
        ("g_idx", lambda x: x * 0 - 1, INVALID, "{} puts column 0 in group -1, expected 0 to 4"),
        ("g_idx", lambda x: x // 2, INVALID, "{} puts more than 32 columns in group"),
    ]:
        name = f"model.layers.1.self_attn.k_proj.{part}"
        damaged = tensors.copy()
        whole = damaged.pop(name)
        damaged |= {name: change(whole).contiguous()} if change else {}
        folder = write_folder(tmp_path / "damaged", config, damaged)
        refused(status, words.format(name), Model, library, folder)


def with_weights(**changes):
    group = compressed_group(PUBLISHED["w4a16"].scheme, "Linear")
    return {"config_groups": {"own": group | {"weights": group["weights"] | changes}}}


def test_unsupported_configs_are_refused_before_the_weights(library, tmp_path):
    embedding = {"own": compressed_group(PUBLISHED["w4a16"].scheme, "Embedding")}
    for name, changes, status, words in [
        ("awq", {"quant_method": "bitsandbytes"}, UNSUPPORTED, '"bitsandbytes"; Fata supports fp8'),
        ("awq", {"quant_method": None}, UNSUPPORTED, "quant_method is missing"),
        ("awq", {"version": "gemv"}, UNSUPPORTED, 'version is "gemv"'),
        ("awq", {"bits": 8}, UNSUPPORTED, "bits is 8"),
        ("awq", {"zero_point": False}, UNSUPPORTED, "zero_point"),
        ("awq", {"modules_to_not_convert": [1]}, INVALID, "not a list of names"),
        ("gptq-8", {"bits": 3}, UNSUPPORTED, "bits is 3"),
        ("gptq-8", {"group_size": 16}, UNSUPPORTED, "group_size has 16 columns"),
        ("gptq-8", {"group_size": 0}, UNSUPPORTED, "group_size has 0 columns"),
        ("gptq-8", {"checkpoint_format": "marlin"}, UNSUPPORTED, "marlin"),
        ("gptq-8", {"rotation": "hadamard"}, UNSUPPORTED, "rotation"),
        ("gptq-8", {"dynamic": {"+:.*": {"bits": 2}}}, UNSUPPORTED, "dynamic.bits is 2"),
        ("fp8-blocks", {"fmt": "e5m2"}, UNSUPPORTED, "e5m2"),
        ("fp8-blocks", {"weight_block_size": [0, 128]}, INVALID, "weight_block_size"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, UNSUPPORTED, "not that of NVFP4"),
        ("w4a16", {"format": "mxfp6-pack-quantized"}, UNSUPPORTED, "mxfp6"),
        ("w4a16", {"config_groups": None}, INVALID, "config_groups is missing"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, UNSUPPORTED, "sparse-24"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, UNSUPPORTED, "transform_config"),
        ("w4a16", {"ignore": ["re:("]}, INVALID, "no regular expression"),
        ("w4a16", {"config_groups": embedding}, UNSUPPORTED, "quantised embedding"),
        ("w4a16", with_weights(num_bits=2), UNSUPPORTED, "own.weights.num_bits is 2"),
        ("w4a16", with_weights(type="float"), UNSUPPORTED, 'type is "float"'),
        ("w4a16", with_weights(strategy="tensor_group"), UNSUPPORTED, "tensor_group"),
    ]:
        random_model(tmp_path, quantization_config=PUBLISHED[name].config | changes)
        refused(status, f"config.json: quantization_config.*{words}", Model, library, tmp_path)
    random_model(tmp_path, **gpt2(60, 3, 99), quantization_config=PUBLISHED["gptq-8"].config)
    refused(UNSUPPORTED, "inputs, outputs", Model, library, tmp_path)


def test_unknown_format(library, tmp_path):
    words = '"int3", expected auto, stored, packed, fp8, int8, int4, q8_0, .* or nvfp4'
    refused(INVALID, words, Model, library, random_model(tmp_path), weight_format=b"int3")


def test_new_rows_of_the_table_on_the_emulator(build_dir, emulate):
    result = emulate(build_dir / "test_format_table")
    assert (result.returncode, result.stderr) == (0, "[  PASSED  ] 4 test(s).\n")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_quantised_kernel_builds_alone_with_nvcc(build_dir, tmp_path):
    model = random_model(tmp_path)
    Fata(build_dir)("compile", model, "--weights", "int4", "-o", tmp_path / "kernel.cu")
    command = ["nvcc", "-arch=sm_90", "-ptx", "kernel.cu"]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr
