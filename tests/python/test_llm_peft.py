"""fata.LLM on a model with peft's adapters, against peft's own logits."""

import fata
import fata._llm.loaded.model
import peft
import pytest
import torch
from model_cases import some_tokens
from test_llm_loaded import DEVICES, make, open_llm

PROMPT = some_tokens(256, 70)


def lora(**options):
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapted(family="llama", dtype=torch.float32, device="cpu", **options):
    torch.manual_seed(0)
    config = lora(task_type="CAUSAL_LM", **options)
    fused = {"model_type": "phi3", "pad_token_id": 0, "eos_token_id": 1}
    base = (
        make("llama", dtype, device, **fused) if family == "phi3" else make(family, dtype, device)
    )
    return peft.get_peft_model(base, config).eval()


def check(llm, model, tolerance=1e-3):
    """Compares the reply's log-probabilities, which come through prefill and the prefix cache."""
    reply = llm.generate(PROMPT, max_tokens=3, ignore_eos=True, logprobs=5)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + reply.tokens], device=model.device)).logits
    expected = logits[0, len(PROMPT) - 1 : -1].float().log_softmax(-1)
    for row, found in zip(expected, reply.logprobs, strict=True):
        assert list(found.top.values()) == pytest.approx(row[[*found.top]].tolist(), abs=tolerance)
    return reply.logprobs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 9}, "lora_dropout": 0.5}),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
        ("phi3", {}),
        ("gpt2", {}),
    ],
)
def test_training_shows_in_the_next_call(family, options, device):
    model = adapted(family, device=device, **options)
    with open_llm(model) as llm:
        before = check(llm, model)
        ids = torch.tensor([PROMPT], device=device)
        model(ids, labels=ids).loss.backward()
        torch.optim.Adam(model.parameters(), lr=0.01).step()
        assert check(llm, model) != before
        with model.disable_adapter():
            assert check(llm, model) != before


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_adapters_are_switched_and_merged(prefix_cache, monkeypatch):
    calls, call = [], fata._llm.loaded.model.call
    model = adapted()
    with open_llm(model, prefix_cache=prefix_cache) as llm:
        monkeypatch.setattr(
            fata._llm.loaded.model, "call", lambda *words: calls.append(words[0]) or call(*words)
        )
        seen = [check(llm, model)]
        model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").lora_B[
            "default"
        ].weight.data.neg_()
        seen.append(check(llm, model))
        with model.disable_adapter():
            seen.append(check(llm, model))
        assert calls == ["fata_update_weights"] * 2
        model.add_adapter("other", lora(r=2, target_modules=["q_proj", "down_proj"]))
        for names in "other", ["default", "other"]:
            model.base_model.set_adapter(names)
            seen.append(check(llm, model))
        assert all(seen.count(each) == 1 for each in seen)
        model.merge_adapter()
        check(llm, model)
        model.unmerge_adapter()
        check(llm, model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_float32_adapter_on_a_bfloat16_model():
    model = adapted(dtype=torch.bfloat16)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16, torch.float32}
    exact = adapted(dtype=torch.bfloat16).float()
    check(open_llm(torch.compile(model)), exact, tolerance=0.1)


def test_an_adapter_that_is_added_later_is_followed():
    model = make()
    with open_llm(model) as llm:
        before = check(llm, model)
        model.add_adapter(lora())
        assert check(llm, model) != before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora(use_dora=True), "q_proj has a DoraLinearVariant"),
        (lora(lora_bias=True, init_lora_weights=True), "q_proj is not two linear layers"),
        (lora(target_modules=["embed_tokens"]), "embed_tokens is a peft.*Embedding"),
        (peft.IA3Config(task_type="CAUSAL_LM"), "is a peft.tuners.ia3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuning"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_adapters_are_refused_by_name(config, message):
    with pytest.raises(fata.UnsupportedError, match=message):
        open_llm(peft.get_peft_model(make(), config))


def test_changed_code_around_an_adapter_is_followed():
    model = adapted()
    llm, layer = open_llm(model), model.get_submodule("base_model.model.model.layers.1.mlp.up_proj")
    before = check(llm, model)
    for module in layer.base_layer, layer.lora_A["default"]:
        with module.register_forward_hook(lambda _, __, output: output * 2):
            assert check(llm, model) != before
    with model.register_forward_hook(print), pytest.raises(fata.UnsupportedError, match="hook"):
        llm.generate(PROMPT)
    layer.forward = layer.base_layer.forward
    assert check(llm, model) != before
