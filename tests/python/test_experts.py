"""Mixtures of experts against transformers, on each device. `-k cuda` selects the GPU's half."""

import json
import re

import numpy as np
import pytest
import torch
from expert_cases import (
    CASES,
    CONFIG_CASES,
    ROUTER,
    TINY,
    VOCABULARY,
    favourite_count,
    fuse_experts,
    mixtral,
    qwen,
    write_routed,
)
from fata._export.check import describe
from fata_cli import Fata
from libfata import FAILED, INVALID, UNSUPPORTED, Ask, Model
from model_cases import Reference, some_tokens, write_json
from quantized_cases import (
    PUBLISHED,
    Published,
    Scheme,
    read_folder,
    write_folder,
    write_published,
)
from safetensors.torch import save_file
from test_engine_inputs import refused
from test_formats import EVERY_BUCKET, PREFILL_ENDS, TOKENS, check, check_rows, write_rounded  # noqa: F401
from test_llm_loaded import DEVICES, check_greedy, open_llm
from test_models import check_logits, check_prefill, prefill_logits
from transformers import AutoConfig, AutoModelForCausalLM


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folders = {}

    def get(name):
        if name not in folders:
            folders[name] = write_routed(tmp_path_factory.mktemp(name), CASES[name])
        return folders[name]

    return get


@pytest.mark.parametrize("name", CASES)
def test_random_checkpoint(build_dir, open_model, device, source, name):
    folder, tokens = source(name), some_tokens(VOCABULARY, 140)
    assert favourite_count(folder, tokens[20:131]) > 64
    with open_model(folder) as model:
        reference = check_logits(model, folder, tokens)
        assert reference.own[0] < 0.2, "an expert that flips in bf16 would widen the tolerance"
        check_rows(model, EVERY_BUCKET if name in ("qwen", "mixtral") else (16,))
    check_prefill(build_dir, device, folder, tokens, reference, [20, 131])


def test_whole_chunks(build_dir, device, source):
    folder, tokens = source("qwen"), some_tokens(VOCABULARY, 560)
    check_prefill(build_dir, device, folder, tokens, Reference(folder, tokens), [512, 550])


def test_separate_launches_change_nothing(open_model, source):
    asks = [Ask(some_tokens(VOCABULARY, 1 + i % 4, seed=i), 4, top_logprobs=2) for i in range(9)]
    replies = []
    for cut in (False, True):
        with open_model(source("qwen"), no_megakernel=cut) as model:
            replies.append(model.batch(asks))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("name", CONFIG_CASES)
def test_config_is_read_as_transformers_does(library, name, tmp_path):
    with Model(library, write_routed(tmp_path, CONFIG_CASES[name])) as model:
        check_logits(model, tmp_path, TOKENS)


def test_absent_sizes_are_those_of_transformers(library, tmp_path):
    for family in ("qwen3_moe", "mixtral"):
        graphs = [
            library.emit(f"random:{write_json(tmp_path, 'config.json', config)}", "graph")
            for config in ({"model_type": family}, AutoConfig.for_model(family).to_dict())
        ]
        assert graphs[0] == graphs[1]


@pytest.mark.parametrize(
    ("name", "weights"), [("qwen", "packed"), ("qwen", "int4"), ("mixtral", "stored")]
)
def test_fused_tensors_change_no_bit(
    build_dir, open_model, device, source, name, weights, tmp_path
):
    results = []
    for folder in (source(name), fuse_experts(source(name), tmp_path / "fused")):
        with open_model(folder, weight_format=weights.encode()) as model:
            results.append(model.logits(TOKENS[:8]))
        results.append(prefill_logits(build_dir, device, folder, TOKENS, PREFILL_ENDS, weights))
    assert np.array_equal(results[0], results[2])
    assert np.array_equal(results[1], results[3])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen", "mixtral"])
def test_external_experts_serve_in_place(source, name, device):
    model = AutoModelForCausalLM.from_pretrained(
        source(name), dtype=torch.float32, experts_implementation="eager"
    ).to(device)
    experts = model.model.layers[1].mlp.experts
    with open_llm(model) as llm:
        replies = [check_greedy(llm, model)]
        # The GPU has its own copy of a matrix whose rows are not aligned.
        for stack in (experts.gate_up_proj, experts.down_proj):
            if device == "cpu" or stack.shape[-1] % 8 == 0:
                stack.data.mul_(-3)
                replies.append(check_greedy(llm, model))
    assert len(set(map(tuple, replies))) == len(replies) > 1


def test_external_experts_may_be_a_tensor_each(library, source):
    """As transformers 4 has them."""
    config, tensors = read_folder(source("qwen"))

    def external():
        weights, text = describe(tensors), json.dumps(config).encode()
        return Model(library, "qwen", config_json=text, weights=weights, weight_count=len(weights))

    with Model(library, source("qwen")) as stored, external() as model:
        assert np.array_equal(model.logits(TOKENS[:8]), stored.logits(TOKENS[:8]))
    tensors["model.layers.0.mlp.experts.99.up_proj.weight"] = torch.ones(2, 2)
    refused(UNSUPPORTED, r"experts\.99\.up_proj\.weight has no place", external)


GPTQ = Scheme("gptq", 4, (1, 32), False)
AWQ = PUBLISHED["awq"].scheme
QUANTISED = {
    "fp8-blocks": ("qwen", PUBLISHED["fp8-blocks"]),
    "gptq-with-router": ("qwen", Published(GPTQ, others={"mlp.gate": GPTQ})),
    "awq": ("mixtral", Published(AWQ, {"modules_to_not_convert": ["gate"]}, {"experts": AWQ})),
    "w8a16": ("qwen", PUBLISHED["w8a16"]),
    "gate-unlike-up": ("qwen", Published(GPTQ, others={"gate_proj": None})),
}


@pytest.mark.parametrize("name", QUANTISED)
def test_published(check, source, name, tmp_path):  # noqa: F811
    model, case = QUANTISED[name]
    description = check(*write_published(source(model), tmp_path, case), exact="unlike" not in name)
    assert description.startswith(f"int{case.scheme.bits}" if case.scheme.bits else "fp8")


@pytest.mark.parametrize(("name", "weights"), [("qwen", "fp8"), ("qwen", "int8"), ("deep", "int4")])
def test_quantised_while_loading(check, source, name, weights, tmp_path):  # noqa: F811
    values = write_rounded(source(name), tmp_path, weights)
    counts = EVERY_BUCKET if weights == "int4" else (16,)
    assert check(source(name), values, weights, counts).startswith(weights)


def test_packed(check, source):  # noqa: F811
    assert check(source("qwen"), source("qwen"), "packed").startswith("packed")


def with_router_weight(source, folder, value):
    """One logit of the first layer is then `value`, since the routing's columns are positive."""
    config, tensors = read_folder(source)
    next(tensors[name] for name in sorted(tensors) if re.search(ROUTER, name))[2, 0] = value
    return write_folder(folder / "spoilt", config, tensors)


@pytest.mark.parametrize("name", ["qwen", "mixtral"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_router_gives_nan(build_dir, open_model, device, source, name, value, tmp_path):
    folder = with_router_weight(source(name), tmp_path, value)
    with open_model(folder) as model:
        assert np.isnan(model.logits(TOKENS[:2])).all()
        replies = model.drain([Ask([token], 2) for token in TOKENS[:16]])
    assert all((reply.finish, reply.tokens) == (FAILED, []) for reply in replies)
    tokens = some_tokens(VOCABULARY, 301)
    assert np.isnan(prefill_logits(build_dir, device, folder, tokens, [300])).all()


def test_an_expert_at_minus_infinity_is_never_chosen(open_model, source, tmp_path):
    logits = []
    for value in (-np.inf, -1e4):
        with open_model(with_router_weight(source("qwen"), tmp_path, value)) as model:
            logits.append(model.logits(TOKENS))
    assert np.array_equal(*logits)


def test_a_row_of_nan_leaves_its_batch_mates_alone(open_model, source, tmp_path):
    """It picks one expert for each of its choices, so that expert gets more pairs than rows."""
    config, tensors = read_folder(source("qwen"))
    tensors["model.embed_tokens.weight"][0] = np.nan
    asks = [Ask([token * (token % 3 == 0)], 1, top_logprobs=2) for token in range(1, 17)]
    with open_model(write_folder(tmp_path / "spoilt", config, tensors)) as model:
        alone = [model.batch([ask])[0] for ask in asks[2::3]]
        assert model.drain(asks)[2::3] == alone
    assert all(np.isfinite(reply.scores[0].logprob) for reply in alone)


@pytest.mark.parametrize("batch", [1, 2])
def test_bench_counts_the_chosen_experts(open_model, batch, tmp_path):
    config = write_json(tmp_path, "config.json", mixtral(*TINY, 8, 2))
    with open_model(f"random:{config}") as model:
        counted = model.bench(batch=batch, context=8).step_bytes
    hidden, head_dim, intermediate = 48, 24, 50
    experts = {1: 2, 2: 3.5}[batch]
    layer = hidden * (2 * hidden + 2 * head_dim + 2 + 8 + experts * 3 * intermediate)
    cache, rope_tables = batch * 8 * 2 * head_dim, 2 * 4 * head_dim
    assert counted == 2 * (2 * (layer + cache) + hidden * (VOCABULARY + 1 + batch)) + rope_tables


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "mixtral-8x7b"])
@pytest.mark.parametrize(
    ("rows", "arch", "weights"), [(1, "sm_90", "stored"), (8, "sm_86", "int4")]
)
def test_experts_take_the_primitives(build_dir, shape, rows, arch, weights):
    flags = ["--emit", "cuda", "--rows", rows, "--arch", arch, "--weights", weights]
    source = Fata(build_dir)("compile", f"random:{shape}", *flags).stdout.decode()
    codes = [code for code in source.split("\n// Block graph ") if "typedef Routes<" in code]
    assert [re.search(r"layers\.0\.(\w+)", code)[1] for code in codes] == ["gate_up", "down"]


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "mixtral-8x7b"])
def test_prefill_groups_the_rows_of_each_expert(build_dir, shape):
    """A table deals each expert's rows to the tiles, which decode and multiply."""
    flags = ["--emit", "tiles", "--rows", 512, "--weights", "int4"]
    codes = Fata(build_dir)("compile", f"random:{shape}", *flags).stdout.decode().split("\nblock ")
    products = [code for code in codes if " = decode[" in code and 'atom="wgmma.' in code]
    dealt = [code for code in products if re.search(r"machine .* dealt", code)]
    assert [re.search(r"layers\.0\.(\w+)", code)[1] for code in dealt] == ["gate_up", "down"]


def test_bad_configs_are_refused_before_the_weights(library, tmp_path):
    usual = qwen(*TINY, 4, 2, 24)
    for config, status, words in [
        (
            qwen(*TINY, 4, 5, 24),
            INVALID,
            "num_experts_per_tok is 5, expected at most num_experts, 4",
        ),
        (mixtral(*TINY, 1, 2), INVALID, "per_tok is 2, expected at most num_local_experts, 1"),
        (qwen(*TINY, 40, 17, 24), INVALID, "num_experts_per_tok is 17, expected 1 to 16"),
        (usual | {"num_local_experts": 5}, INVALID, "num_experts is 4, but num_local_experts is 5"),
        (usual | {"decoder_sparse_step": 0}, INVALID, "decoder_sparse_step is 0"),
        (usual | {"mlp_only_layers": ["0"]}, INVALID, "mlp_only_layers is not a list"),
        (usual | {"model_type": "qwen3"}, UNSUPPORTED, "num_experts is set"),
        (mixtral(*TINY, 4, 2) | {"model_type": "mistral"}, UNSUPPORTED, "num_local_experts is set"),
        (
            usual | {"quantization_config": PUBLISHED["gptq-order"].config},
            UNSUPPORTED,
            r"experts\.0\.gate_proj is quantised in activation order",
        ),
    ]:
        write_json(tmp_path, "config.json", config)
        refused(status, words, Model, library, tmp_path)


def test_an_odd_expert_is_named(library, source, tmp_path):
    config, tensors = read_folder(source("qwen"))
    module = "model.layers.1.mlp.experts.7.up_proj"
    matrix = tensors.pop(f"{module}.weight")
    for change, status, words in [
        (None, INVALID, "has no tensor {}"),
        (matrix[1:], INVALID, "{}.weight has shape"),
        (matrix.half(), UNSUPPORTED, "{} is f16, but that of expert 0 is bf16"),
    ]:
        changed = tensors | ({} if change is None else {f"{module}.weight": change})
        folder = write_folder(tmp_path / "odd", config, changed)
        refused(status, words.format(module), Model, library, folder)
    folder, _ = write_published(source("qwen"), tmp_path, Published(GPTQ, others={module: None}))
    refused(UNSUPPORTED, f"{module} is bf16, but .* is int4/32", Model, library, folder)


@pytest.mark.parametrize(("module", "outputs"), [("gate", 12), ("experts.0.up_proj", 72)])
def test_an_adapter_of_experts_is_refused(library, source, module, outputs, tmp_path):
    name = f"base_model.model.model.layers.0.mlp.{module}"
    pair = {"A": torch.ones(8, 136), "B": torch.ones(outputs, 8)}
    write_json(tmp_path, "adapter_config.json", {"r": 8})
    save_file(
        {f"{name}.lora_{side}.weight": matrix for side, matrix in pair.items()},
        tmp_path / "adapter_model.safetensors",
    )
    words = f"{name}.lora_A.weight has no place"
    refused(UNSUPPORTED, words, Model, library, source("qwen"), lora=bytes(tmp_path))


def test_prefill_on_the_emulated_gpu(build_dir, emulate, source):
    folder, tokens = source("qwen"), some_tokens(VOCABULARY, 114)
    check_prefill(build_dir, "cuda", folder, tokens, Reference(folder, tokens), [110], emulate)
