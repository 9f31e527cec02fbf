"""What the engine makes of configs and arguments, and above all what it refuses by name."""

import ctypes as c
import math
import re

import pytest
from fata._abi import ModelOptions
from libfata import (
    CANCELLED,
    INVALID,
    NO_MEMORY,
    UNSUPPORTED,
    Ask,
    FataError,
    Model,
    Tokenizer,
)
from model_cases import SMALL, Case, gpt2, write_byte_tokenizer, write_checkpoint, write_json
from safetensors.torch import load_file, save_file

QWEN = {"model_type": "qwen2"}
PHI = {"model_type": "phi3"}
GEMMA = {"model_type": "gemma3_text"}
SLIDING = {**QWEN, "use_sliding_window": True, "sliding_window": 64}


def refused(status, words, call, *args, **kwargs):
    with pytest.raises(FataError, match=words) as caught:
        call(*args, **kwargs)
    assert caught.value.status == status


@pytest.fixture
def small(tmp_path):
    return f"random:{write_json(tmp_path, 'config.json', SMALL)}"


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"model_type": "mamba"}, UNSUPPORTED, "mamba.*llama, qwen2, qwen3, .*gpt2"),
        ({"model_type": None}, INVALID, "model_type is missing"),
        ({"architectures": ["LlamaForTokenClassification"]}, UNSUPPORTED, "TokenClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, UNSUPPORTED, "quantization_config"),
        ({"num_local_experts": 8}, UNSUPPORTED, "num_local_experts"),
        ({"is_causal": False}, UNSUPPORTED, "is_causal"),
        ({"hidden_act": "mish"}, UNSUPPORTED, "hidden_act.*mish"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, UNSUPPORTED, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, INVALID, "short_factor .* 10 positive"),
        ({**PHI, "partial_rotary_factor": 0.25}, INVALID, "partial_rotary_factor is 0.25"),
        ({**PHI, "partial_rotary_factor": 1.5}, INVALID, "partial_rotary_factor is 1.5"),
        ({**GEMMA, "final_logit_softcapping": 30.0}, UNSUPPORTED, "final_logit_softcapping"),
        ({**GEMMA, "use_bidirectional_attention": True}, UNSUPPORTED, "bidirectional"),
        ({"model_type": "gemma3"}, INVALID, "text_config is missing"),
        ({"rope_parameters": {"full_attention": {}}}, UNSUPPORTED, "layer type"),
        ({"rope_scaling": {"type": "linear"}}, INVALID, "rope_scaling.factor is missing"),
        ({"rope_scaling": "linear"}, INVALID, "rope_scaling is not an object"),
        ({"rope_theta": 0}, INVALID, "rope_theta is 0"),
        ({"partial_rotary_factor": 0.5}, UNSUPPORTED, "partial_rotary_factor"),
        ({"sliding_window": 64}, UNSUPPORTED, "sliding_window is 64 of 1100"),
        ({**SLIDING, "sliding_window": 0}, INVALID, "sliding_window is 0"),
        ({**SLIDING, "layer_types": ["sliding_attention"]}, INVALID, "1 entries, expected 2"),
        ({**QWEN, "layer_types": ["linear_attention"] * 2}, UNSUPPORTED, "linear_attention"),
        ({"head_dim": 21}, INVALID, "head_dim is 21"),
        ({"num_key_value_heads": 2}, INVALID, "multiple of num_key_value_heads"),
        ({"num_attention_heads": 0}, INVALID, "num_attention_heads is 0"),
        ({"hidden_size": "60"}, INVALID, "hidden_size is a string"),
        ({"hidden_size": 60.5}, INVALID, "hidden_size is a real number"),
        ({"vocab_size": 2**70}, INVALID, "vocab_size"),
        ({"num_hidden_layers": 10**6}, INVALID, "num_hidden_layers"),
        ({"rms_norm_eps": -1}, INVALID, "rms_norm_eps"),
        ({"rms_norm_eps": 1e300}, INVALID, "rms_norm_eps is 1e.300"),
        ({"eos_token_id": list(range(1025))}, INVALID, "1025 ids; the limit is 1024"),
        ({"tie_word_embeddings": "yes"}, INVALID, "tie_word_embeddings"),
        ({"eos_token_id": [1, "2"]}, INVALID, "eos_token_id"),
        ({"model_type": "gpt2", "num_attention_heads": 7}, INVALID, "multiple of n_head"),
        ({"model_type": "gpt2", "add_cross_attention": True}, UNSUPPORTED, "cross-attention"),
    ],
)
def test_bad_config_is_refused_before_the_weights(library, tmp_path, changes, status, words):
    write_json(tmp_path, "config.json", {**SMALL, **changes})
    refused(status, f"config.json: .*{words}", Model, library, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {**SLIDING, "max_window_layers": 2},
        {**SLIDING, "max_window_layers": 0, "sliding_window": 1100},
        {**SLIDING, "max_window_layers": 0, "sliding_window": None},
        {"quantization_config": None, "num_experts": 0, "rope_scaling": {}},
    ],
)
def test_setting_that_changes_nothing_is_taken(library, tmp_path, changes):
    write_json(tmp_path, "config.json", {**SMALL, **changes})
    assert library.emit(tmp_path, "graph")


def test_weights_must_all_be_there_and_fit(library, tmp_path):
    write_checkpoint(tmp_path, Case(SMALL))
    weights = load_file(tmp_path / "model.safetensors")
    write_json(tmp_path, "config.json", {**SMALL, "intermediate_size": 101})
    refused(INVALID, "gate_proj.weight", Model, library, tmp_path)
    write_json(tmp_path, "config.json", SMALL)
    for name in ("lm_head.weight", "model.layers.1.post_attention_layernorm.weight"):
        rest = {key: value.clone() for key, value in weights.items() if key != name}
        save_file(rest, tmp_path / "other.safetensors")
        (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
        refused(INVALID, name, Model, library, tmp_path)


@pytest.mark.parametrize(
    ("shape", "gigabytes"),
    [
        ("smollm2-135m", 0.269),
        ("qwen2.5-0.5b", 0.988),
        ("qwen3-0.6b", 1.192),
        ("qwen3-1.7b", 3.441),
        ("qwen3-8b", 16.381),
        ("llama-3.2-1b", 2.472),
        ("llama-3.1-8b", 16.061),
        ("llama-3.1-70b", 141.107),
        ("mistral-7b", 14.496),
        ("gemma-3-1b", 2.0),
        ("phi-3-mini", 7.642),
        ("gpt2", 0.249),
    ],
)
def test_built_in_shape_has_the_real_size(library, shape, gigabytes):
    lines = library.emit(f"random:{shape}", "graph").splitlines()
    weights = [re.search(r"bf16\[(.*?)]", x) for x in lines if re.search(r'\.(weight|bias)":', x)]
    elements = sum(math.prod(map(int, found[1].split(","))) for found in weights)
    assert round(2 * elements / 1e9, 3) == gigabytes


def test_weight_types_follow_the_config(library, tmp_path):
    for key, name, short in (("dtype", "float16", "f16"), ("torch_dtype", "float32", "f32")):
        write_json(tmp_path, "config.json", {**gpt2(60, 3, 311), key: name})
        assert f" {short}[311,60]" in library.emit(tmp_path, "graph")
    write_json(tmp_path, "config.json", {**SMALL, "dtype": "int8"})
    refused(UNSUPPORTED, "int8", library.emit, tmp_path, "graph")


def test_bad_options(library, small):
    refused(INVALID, "qwen9.*qwen3-8b", Model, library, "random:qwen9")
    for device in ("gpu", "cuda:", "cuda:-1", "cuda:1x"):
        refused(INVALID, device, Model, library, small, device)
    refused(INVALID, "kv_tokens", Model, library, small, kv_tokens=-1)
    refused(INVALID, "threads", Model, library, small, threads=-1)
    refused(INVALID, "rows is 3", library.emit, small, "plan", rows=3)
    refused(INVALID, "ptx", library.emit, small, "ptx")
    refused(INVALID, "CPU", library.emit, small, "cubin")


def test_lack_of_memory_names_the_need(library, tmp_path):
    sizes = {"hidden_size": 3 << 22, "intermediate_size": 1 << 24, "head_dim": 2}
    name = f"random:{write_json(tmp_path, 'config.json', {**SMALL, **sizes})}"
    refused(NO_MEMORY, r"needs [\d.]+ GB for weights", Model, library, name)


def test_options_of_other_versions(library, small):
    class Newer(ModelOptions):
        _fields_ = (("added", c.c_int64),)

    def context(size, added=0):
        options = Newer(size=size, device=b"cpu", kv_tokens=70, added=added)
        model = c.c_void_p()
        library.call("fata_model_open", small.encode(), c.byref(options), c.byref(model))
        tokens = library.dll.fata_info(model).contents.context
        library.dll.fata_model_close(model)
        return tokens

    assert context(c.sizeof(Newer)) == 70
    assert context(ModelOptions.threads.offset) == SMALL["max_position_embeddings"]
    refused(UNSUPPORTED, "newer", context, c.sizeof(Newer), added=1)
    refused(INVALID, "size is 0", context, 0)


def test_bad_requests_leave_the_model_usable(library, small):
    with Model(library, small, kv_tokens=100) as model:
        before = model.generate([1, 2], 5)
        refused(INVALID, "no tokens", model.generate, [])
        refused(INVALID, "101 tokens.*100", model.generate, [1] * 101)
        refused(INVALID, "100 tokens.*100", model.generate, [1] * 100)
        refused(INVALID, "token 1 is 263", model.generate, [1, 263])
        refused(INVALID, "request 1: token 0 is -1", model.batch, [Ask([1]), Ask([-1])])
        refused(INVALID, "max_tokens", model.generate, [1], -1)
        refused(INVALID, "101 tokens.*100", model.logits, [1] * 101)
        refused(INVALID, "token 0 is 263", model.logits, [263])
        refused(INVALID, "context holds 100", model.bench)
        refused(INVALID, "cache holds 100", model.bench, batch=4, context=20)
        refused(INVALID, "profile", model.profile)
        assert len(model.generate([1] * 99).tokens) == 1
        assert model.logits([1] * 100).shape == (100, 263)
        assert model.generate([1, 2], 5) == before


def test_bad_sampling_and_stops(library, small):
    with Model(library, small) as model, Tokenizer(library, small) as tokenizer:
        for words, fields in [
            ("temperature is -1", {"sampling": {"temperature": -1}}),
            ("temperature is nan", {"sampling": {"temperature": math.nan}}),
            ("top_k is -2", {"sampling": {"top_k": -2}}),
            ("top_p is 1.5, expected 0 to 1", {"sampling": {"top_p": 1.5}}),
            ("presence_penalty is inf", {"sampling": {"presence_penalty": math.inf}}),
            ("token 263", {"sampling": {"biases": {263: 1}}}),
            ("bias of token 5 is inf", {"sampling": {"biases": {5: math.inf}}}),
            ("top_logprobs is 21", {"top_logprobs": 21}),
            ("on_logprobs is NULL", {"score_prompt": True}),
            ("need a tokenizer", {"stops": (b"a",)}),
            ("stop string 1 is empty", {"stops": (b"a", b""), "tokenizer": tokenizer}),
        ]:
            refused(INVALID, words, model.submit, Ask([1], **fields))
        assert model.advance() == 0
        waiting = model.submit(Ask([1]))
        refused(INVALID, "fata_logits: .* unfinished", model.logits, [1])
        refused(INVALID, "fata_bench: .* unfinished", model.bench)
    assert waiting.finish == CANCELLED


def test_broken_template_fails_only_chats(library, tmp_path):
    theirs = write_byte_tokenizer(tmp_path, 0)
    with Tokenizer(library, tmp_path) as tokenizer:
        assert not library.dll.fata_has_chat_template(tokenizer.handle)
        refused(INVALID, "no chat template", tokenizer.chat, messages=[])
    (tmp_path / "chat_template.jinja").write_text("{% for %}")
    with Tokenizer(library, tmp_path) as tokenizer:
        assert tokenizer.encode("hi") == theirs.encode("hi").ids
        refused(INVALID, "chat_template.jinja", tokenizer.chat, messages=[])
