"""A loaded model that changes under its fata.LLM: each call follows the change."""

import copy
import functools
import gc

import fata
import fata._llm.loaded.model
import pytest
import torch
from fata._llm.loaded.code_check import ChangedCodeError, CodeCheck
from fata._llm.loaded.exported import Exporter
from gpu_marks import needs_gpu
from model_cases import some_tokens
from test_llm_loaded import COUNT, DEVICES, PROMPT, check_greedy, make, open_llm
from torch.nn import Identity
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers import AttentionInterface, Gemma3Config, Gemma3ForConditionalGeneration
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

LONG_PROMPT = some_tokens(256, 150)
MODEL_TYPES = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "mistral",
    "ministral",
    "mixtral",
    "gemma3_text",
    "phi3",
]


def answer(llm):
    reply = llm.generate(LONG_PROMPT, max_tokens=3, logprobs=2)
    return reply.tokens, reply.logprobs


def value_matrix(model):
    return model.base_model.layers[0].self_attn.v_proj


def replace_data(model):
    value_matrix(model).weight.data = -value_matrix(model).weight.data


def add_through_data(model):
    value_matrix(model).weight.data.add_(0.05)


def swap_rows(model):
    weight = value_matrix(model).weight.data
    weight[:2] = weight[:2].flip(0)


def assign(model):
    weights = {name: tensor * 1.1 for name, tensor in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)


def new_parameter(model):
    value_matrix(model).weight = torch.nn.Parameter(value_matrix(model).weight.detach() * 2)


def new_module(model):
    old = value_matrix(model)
    model.base_model.layers[0].self_attn.v_proj = copy.deepcopy(old)
    add_through_data(model)


def stride(model):
    value_matrix(model).weight.data = -value_matrix(model).weight.data.T.contiguous().T


def misalign(model):
    weight = value_matrix(model).weight
    weight.data = torch.cat([weight.new_zeros(1), -weight.data.flatten()])[1:].view_as(weight)


def tie(model):
    model.lm_head.weight = model.base_model.embed_tokens.weight


def untie(model):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight.detach())


def to_half(model):
    model.half()


def shrink_vocabulary(model):
    model.resize_token_embeddings(257)


def drop_layer(model):
    del model.base_model.layers[1]
    model.config.num_hidden_layers = 1


CHANGES = [
    *(replace_data, add_through_data, swap_rows, assign, new_parameter, new_module),
    *(stride, add_through_data, misalign, add_through_data, tie, untie),
    *(to_half, misalign, add_through_data, shrink_vocabulary, drop_layer),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [{"prefix_cache": False}, {}, {"weights": "int8", "prefix_cache": False}],
    ids=["in place", "cached", "converted"],
)
def test_each_call_has_the_present_weights(device, options):
    model = make(device=device)
    with open_llm(model, **options) as llm:
        before = answer(llm)
        for change in CHANGES:
            change(model)
            with open_llm(model, **options) as fresh:
                now = answer(llm)
                assert now == answer(fresh) != before, change.__name__
            before = now


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "module", "weights"),
    [("gpt2", "h.0.attn.c_attn", "auto"), ("llama", "layers.0.mlp.up_proj", "packed")],
)
def test_turned_and_packed_matrices_follow_too(device, family, module, weights):
    model = make(family, torch.bfloat16, device)
    with open_llm(model, weights=weights) as llm:
        before = answer(llm)
        model.base_model.get_submodule(module).weight.data.neg_()
        assert answer(llm) == answer(open_llm(model, weights=weights)) != before


def test_only_what_has_changed_is_done_again(monkeypatch):
    calls, call = [], fata._llm.loaded.model.call
    model = make()
    with open_llm(model) as llm:
        llm.generate(LONG_PROMPT, max_tokens=1)
        monkeypatch.setattr(
            fata._llm.loaded.model, "call", lambda *words: calls.append(words[0]) or call(*words)
        )
        model.config.use_cache = False
        assert llm.generate(LONG_PROMPT, max_tokens=1).cached_tokens == len(LONG_PROMPT) - 1
        assert calls == []
        assign(model)
        assert llm.generate(LONG_PROMPT, max_tokens=1).cached_tokens == 0
        assert calls == ["fata_update_weights"]


def test_a_call_after_a_change_waits_for_the_calls_before_it():
    model = make()
    with open_llm(model) as llm:
        expected = llm.generate(PROMPT, max_tokens=200, ignore_eos=True).tokens
        stream = llm.stream(PROMPT, max_tokens=200, ignore_eos=True)
        first = next(stream)
        before = answer(llm)
        replace_data(model)
        assert answer(llm) == answer(open_llm(model)) != before
        assert [token for delta in (first, *stream) for token in delta.tokens] == expected


@needs_gpu
def test_a_model_is_followed_to_another_device():
    model = make()
    with open_llm(model) as llm, open_llm(model, device="cpu") as bound:
        on_cpu = llm.device
        check_greedy(llm, model.cuda())
        assert llm.device != on_cpu
        with pytest.raises(fata.InvalidError, match="the model is on cuda"):
            bound.generate(PROMPT)
        check_greedy(llm, model.cpu())


def test_replaced_weights_are_freed_and_the_model_is_kept():
    model = make()
    llm = open_llm(model)
    expected = answer(llm)
    storage = torch.multiprocessing.reductions.StorageWeakRef(
        model.lm_head.weight.untyped_storage()
    )
    model.lm_head.weight.data = model.lm_head.weight.data.clone()
    del model
    gc.collect()
    assert storage.expired()
    assert answer(llm) == expected


def test_a_call_that_is_refused_leaves_the_llm_usable():
    model = make()
    llm = open_llm(model)
    expected, head = answer(llm), model.lm_head.weight.data
    for data, message in (head[1:], r"has shape \[262"), (head.new_empty(0), "has been freed"):
        model.lm_head.weight.data = data
        with pytest.raises(fata.InvalidError, match=f"lm_head.weight {message}"):
            answer(llm)
    model.lm_head.weight.data = head
    assert answer(llm) == expected


def test_the_generation_config_is_read_at_each_call():
    model = make()
    llm, settings = open_llm(model), model.generation_config
    tokens = check_greedy(llm, model)
    settings.suppress_tokens = tokens[:1]
    settings.sequence_bias = {(7,): 100.0, (7, 7): -200.0}
    assert check_greedy(llm, model)[::2] == [7] * (COUNT // 2)
    settings.max_new_tokens = 3
    assert len(llm.generate(PROMPT).tokens) == 3
    settings.eos_token_id = 7
    assert llm.generate(PROMPT).tokens == [7]
    settings.num_beams = 2
    for _ in range(2):
        with pytest.raises(fata.UnsupportedError, match="num_beams"):
            llm.generate(PROMPT)
    model.generation_config = type(settings)(do_sample=True, temperature=9.0)
    assert llm.generate(PROMPT, max_tokens=COUNT) != llm.generate(PROMPT, max_tokens=COUNT)


def test_a_config_that_the_model_heeds_is_followed():
    model = make(model_type="mistral", sliding_window=None)
    llm = open_llm(model)
    before = check_greedy(llm, model)
    model.config.sliding_window = 2
    assert check_greedy(llm, model) != before


def double(module, arguments, output):
    return output * 2


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(*arguments):
        return forward(*arguments) * 2

    return wrapper


class Doubling(modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) * 2


def mlp(model):
    return model.model.layers[1].mlp


def sharp_attention(module, query, *arguments, **keywords):
    return sdpa_attention_forward(module, query * 3, *arguments, **keywords)


def set_attention(model, patch):
    patch.setitem(AttentionInterface._global_mapping, "own", sharp_attention)
    patch.setattr(model.config, "_attn_implementation", "own")


def replace_mlp(model, patch):
    own = Doubling(model.config)
    own.load_state_dict(mlp(model).state_dict())
    patch.setitem(model.model.layers[1]._modules, "mlp", own)


def check_scores(llm, model):
    """Returns those of a reply, which are the model's own."""
    reply = llm.generate(PROMPT, max_tokens=3, ignore_eos=True, logprobs=5)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + reply.tokens], device=model.device)).logits
    expected = logits[0, len(PROMPT) - 1 : -1].float().log_softmax(-1)
    for row, found in zip(expected, reply.logprobs, strict=True):
        assert list(found.top.values()) == pytest.approx(row[[*found.top]].tolist(), abs=1e-3)
    return reply.logprobs


def on_mlps(hook):
    return lambda module, *rest: hook(module, *rest) if hasattr(module, "up_proj") else None


def halve(module, arguments):
    return arguments[0] // 2 if arguments[0].dtype == torch.int64 else arguments[0] / 2


CODE_CHANGES = {
    "a hook": lambda m, _: mlp(m).register_forward_hook(double),
    "a pre-hook on the model": lambda m, _: m.register_forward_pre_hook(halve),
    "a global hook": lambda *_: register_module_forward_hook(on_mlps(double)),
    "a global pre-hook": lambda *_: register_module_forward_pre_hook(on_mlps(halve)),
    "a wrapped forward": lambda m, patch: patch.setattr(mlp(m), "forward", doubled(mlp(m).forward)),
    "another layer's forward": lambda m, patch: patch.setattr(
        mlp(m), "forward", m.model.layers[0].mlp.forward
    ),
    "a subclass": replace_mlp,
    "a patched class": lambda m, patch: patch.setattr(
        type(mlp(m)), "forward", doubled(type(mlp(m)).forward)
    ),
    "a patched function": lambda _, patch: patch.setattr(
        modeling_llama, "rotate_half", lambda x: x
    ),
    "another module": lambda m, patch: patch.setitem(mlp(m)._modules, "act_fn", torch.nn.ReLU()),
    "an attribute": lambda m, patch: patch.setattr(m.model.norm, "variance_epsilon", 0.5),
    "a buffer": lambda m, patch: patch.setitem(
        m.model.rotary_emb._buffers, "inv_freq", m.model.rotary_emb.inv_freq * 1.1
    ),
    "an attention function": set_attention,
    "a bias": lambda m, patch: patch.setitem(
        m.lm_head._parameters, "bias", torch.nn.Parameter(torch.arange(263.0) / 100)
    ),
}
# The model has read these keys already, so a family would now compute something else.
UNHEEDED = {
    "rms_norm_eps": lambda m, patch: patch.setattr(m.config, "rms_norm_eps", 0.5),
    "rope_theta": lambda m, patch: patch.setitem(m.config.rope_parameters, "rope_theta", 500.0),
    "config": lambda m, patch: patch.setattr(m, "config", make(rope_theta=9.0).config),
}


def tops(scores):
    return [value for each in scores for value in each.top.values()]


@pytest.mark.parametrize("name", CODE_CHANGES | UNHEEDED)
def test_other_code_is_followed(name):
    model = make()
    llm = open_llm(model, prefix_cache=False)
    before = tops(check_scores(llm, model))
    with pytest.MonkeyPatch.context() as patch:
        hook = (CODE_CHANGES | UNHEEDED)[name](model, patch)
        try:
            is_same = tops(check_scores(llm, model)) == pytest.approx(before, abs=1e-3)
        finally:
            if hook:
                hook.remove()
    assert is_same == (name in UNHEEDED)
    assert tops(check_scores(llm, model)) == pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_what_a_hook_reads_is_followed(device):
    model, steering = make(device=device), torch.zeros(64, device=device)
    mlp(model).register_forward_hook(lambda _, __, output: output + steering)
    llm = open_llm(model.train())
    before = check_scores(llm, model)
    steering[3] = 5
    steered = check_scores(llm, model)
    add_through_data(model)
    assert before != steered != check_scores(llm, model)
    assert model.training
    assert model.config._attn_implementation == "sdpa"


def test_code_that_cannot_be_exported_is_refused_by_name():
    model, kept = make(), []
    llm = open_llm(model, prefix_cache=False)
    expected = answer(llm)
    for hook, message in (
        (lambda _, __, x: x.cummax(-1)[0], "layers.1.mlp: cummax: Fata has no such operator"),
        (lambda _, __, x: x if x.sum() > 0 else -x, "layers.1.mlp: item: Python code depends"),
        (lambda _, __, x: x + torch.rand(64), "layers.1.mlp: rand: it is random"),
        (lambda _, __, x: x - x.mean(1, keepdim=True), "its logits differ from the manifest's"),
        (lambda _, __, x: kept.append(x), "mlp.down_proj: its code or a hook keeps a tensor"),
    ):
        refusal = pytest.raises(fata.UnsupportedError, match=f"{message}.*mlp has a forward hook")
        with mlp(model).register_forward_hook(hook), refusal:
            answer(llm)
    assert answer(llm) == expected


def setting(owner, name, value):
    return lambda _, patch: patch.setattr(owner, name, value)


F = torch.nn.functional
PATCHES = [
    ("llama", "LlamaMLP.forward", setting(modeling_llama.LlamaMLP, "forward", Identity.forward)),
    ("gpt2", "LayerNorm.forward", setting(torch.nn.LayerNorm, "forward", Identity.forward)),
    (
        "llama",
        "llama.rotate_half",
        setting(modeling_llama, "rotate_half", modeling_glm.rotate_half),
    ),
    ("llama", "llama.rotate_half", setting(modeling_llama, "rotate_half", torch.neg)),
    ("llama", "functional.silu", setting(F, "silu", lambda x: x.relu())),
    ("llama", "functional.silu", setting(F, "silu", F.relu)),
    ("llama", "functional.linear", setting(F, "linear", doubled(F.linear))),
    ("gpt2", "torch.tanh", setting(torch, "tanh", torch.sin)),
    (
        "llama",
        "functional.scaled_dot_product_attention",
        setting(F, "scaled_dot_product_attention", lambda q, *_, **__: q),
    ),
]


@pytest.mark.parametrize(("family", "message", "change"), PATCHES)
def test_a_patch_that_changes_transformers_logits_is_found(family, message, change):
    model, ids = make(family), torch.tensor([PROMPT])
    logits = model(ids).logits
    with pytest.MonkeyPatch.context() as patch:
        change(model, patch)
        assert not torch.allclose(model(ids).logits, logits, atol=0.01)
        with pytest.raises(ChangedCodeError, match=message):
            CodeCheck().check(model, {"model_type": family})


def test_a_layer_with_another_config_is_found():
    model = make(model_type="mistral")
    attention = model.model.layers[0].self_attn
    attention.config = copy.deepcopy(model.config)
    CodeCheck().check(model, {"model_type": "mistral"})
    attention.config.sliding_window = 3
    with pytest.raises(ChangedCodeError, match="0.self_attn.config differs .* sliding_window"):
        CodeCheck().check(model, {"model_type": "mistral"})


@pytest.fixture
def no_export(monkeypatch):
    monkeypatch.delattr(Exporter, "follow")


@pytest.mark.usefixtures("no_export")
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_unchanged_family_is_exported(model_type, attention):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    more = sizes if model_type == "qwen3_moe" else {}
    model = make(model_type=model_type, head_dim=16, pad_token_id=None, **more)
    model.config._attn_implementation = attention
    assert open_llm(model).generate(PROMPT, max_tokens=1).tokens


@pytest.mark.usefixtures("no_export")
def test_what_changes_no_token_needs_no_export():
    class Policy(modeling_llama.LlamaForCausalLM):
        def reward(self):
            return 0

    model = make()
    llm = open_llm(model, prefix_cache=False)
    expected = answer(llm)
    model(torch.tensor([PROMPT]), output_hidden_states=True)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.lm_head.register_full_backward_hook(lambda *_: None)
    model.model.layers[0].self_attn.config = copy.deepcopy(model.config)
    model.config.pad_token_id = 3
    model.__class__ = Policy
    model.forward = torch.compile(model.forward)
    mlp(model).forward = mlp(model).forward
    assert answer(llm) == answer(open_llm(torch.compile(model.train()))) == expected


@pytest.mark.usefixtures("no_export")
def test_a_multimodal_gemma_runs_without_its_tower():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    text = {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 263, "initializer_range": 0.2}
    config = Gemma3Config(
        text_config=sizes | text | {"num_hidden_layers": 2, "max_position_embeddings": 200},
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    model = Gemma3ForConditionalGeneration(config).eval()
    llm = open_llm(model)
    tokens = check_greedy(llm, model)
    model.model.vision_tower.to("meta").register_forward_hook(double)
    assert llm.generate(PROMPT, max_tokens=COUNT).tokens == tokens
