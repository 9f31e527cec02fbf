"""A loaded model that changes under its fata.LLM: each call follows the change, or names it."""

import copy
import functools
import gc
import types

import fata
import fata._llm.loaded.model
import pytest
import torch
from gpu_marks import needs_gpu
from model_cases import some_tokens
from test_llm_loaded import COUNT, DEVICES, PROMPT, check_greedy, make, open_llm
from torch.nn import Identity
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from transformers import AttentionInterface, Gemma3Config, Gemma3ForConditionalGeneration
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


def set_attention(model, patch):
    patch.setitem(AttentionInterface._global_mapping, "own", lambda *_, **__: None)
    patch.setattr(model.config, "_attn_implementation", "own")


REFUSALS = {
    r"layers.1.mlp has a forward hook \(double\)": lambda m, _: mlp(m).register_forward_hook(
        double
    ),
    "the model has a forward pre-hook": lambda m, _: m.register_forward_pre_hook(print),
    "global forward hook": lambda *_: register_module_forward_hook(double),
    "global forward pre-hook": lambda *_: register_module_forward_pre_hook(print),
    "layers.1.mlp.forward has been replaced": lambda m, patch: patch.setattr(
        mlp(m), "forward", doubled(mlp(m).forward)
    ),
    "mlp.forward has been replaced": lambda m, patch: patch.setattr(
        mlp(m), "forward", m.model.layers[0].mlp.forward
    ),
    "LlamaForCausalLM.forward has been replaced": lambda m, patch: patch.setattr(
        m, "forward", types.MethodType(lambda *_: None, m)
    ),
    "Doubling.forward is overridden": lambda m, patch: patch.setitem(
        m.model.layers[1]._modules, "mlp", Doubling(m.config)
    ),
    "LlamaMLP.forward is overridden or patched": lambda m, patch: patch.setattr(
        type(mlp(m)), "forward", doubled(type(mlp(m)).forward)
    ),
    "modeling_llama.rotate_half is overridden or patched": lambda _, patch: patch.setattr(
        modeling_llama, "rotate_half", lambda x: x
    ),
    "mlp.act_fn is a torch.*ReLU, not a SiLU": lambda m, patch: patch.setitem(
        mlp(m)._modules, "act_fn", torch.nn.ReLU()
    ),
    "model.layers.2 has been added": lambda m, patch: patch.setitem(
        m.model.layers._modules, "2", torch.nn.Identity()
    ),
    "norm.variance_epsilon is 0.5 where the config gives 1e-06": lambda m, patch: patch.setattr(
        m.model.norm, "variance_epsilon", 0.5
    ),
    "rotary_emb.inv_freq has other values": lambda m, patch: patch.setitem(
        m.model.rotary_emb._buffers, "inv_freq", m.model.rotary_emb.inv_freq * 1.001
    ),
    "config's rms_norm_eps changed": lambda m, patch: patch.setattr(m.config, "rms_norm_eps", 0.5),
    "config's rope_parameters changed": lambda m, patch: patch.setitem(
        m.config.rope_parameters, "rope_theta", 500.0
    ),
    "model.config differs from the model's config in rope_parameters": lambda m, patch: (
        patch.setattr(m, "config", make(rope_theta=9.0).config)
    ),
    "attention implementation 'own'": set_attention,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_other_code_is_refused_by_name(message):
    model = make()
    llm = open_llm(model, prefix_cache=False)
    expected = answer(llm)
    with pytest.MonkeyPatch.context() as patch:
        hook = REFUSALS[message](model, patch)
        try:
            with pytest.raises(fata.UnsupportedError, match=message):
                answer(llm)
            with pytest.raises(fata.UnsupportedError, match="only what the model's config"):
                open_llm(model)
        finally:
            if hook:
                hook.remove()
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
def test_a_patch_that_changes_transformers_logits_is_refused(family, message, change):
    model = make(family)
    llm, ids = open_llm(model), torch.tensor([PROMPT])
    logits = model(ids).logits
    with pytest.MonkeyPatch.context() as patch:
        change(model, patch)
        assert not torch.allclose(model(ids).logits, logits, atol=0.01)
        with pytest.raises(fata.UnsupportedError, match=message):
            answer(llm)
    check_greedy(llm, model)


def test_a_layer_with_another_config_is_refused():
    model = make(model_type="mistral")
    llm, attention = open_llm(model), model.model.layers[0].self_attn
    attention.config = copy.deepcopy(model.config)
    check_greedy(llm, model)
    attention.config.sliding_window = 3
    with pytest.raises(fata.UnsupportedError, match="0.self_attn.config differs .* sliding_window"):
        answer(llm)


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_unchanged_family_is_refused(model_type, attention):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    more = sizes if model_type == "qwen3_moe" else {}
    model = make(model_type=model_type, head_dim=16, pad_token_id=None, **more)
    model.config._attn_implementation = attention
    assert open_llm(model).generate(PROMPT, max_tokens=1).tokens


def test_what_changes_no_token_is_not_refused():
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
