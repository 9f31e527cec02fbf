"""fata.LLM on a loaded transformers model, against that model's own greedy decoding."""

import copy
import functools

import fata
import pytest
import torch
from gpu_marks import needs_gpu
from huggingface_hub import constants, hf_hub_download
from mock_hub import REPO
from model_cases import TIED, decoder, gpt2, some_tokens, write_byte_tokenizer, write_json
from test_llm import run_script
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
FAMILIES = {
    "llama": decoder("llama", 64, 4, 2, 96, 263),
    "qwen2": decoder("qwen2", 64, 4, 1, 75, 263, **TIED),
    "qwen3": decoder("qwen3", 48, 2, 1, 64, 263, head_dim=16),
    "gpt2": gpt2(64, 4, 263),
}
PROMPT = some_tokens(256, 9)
COUNT = 8
# Logits this close may swap, since keys and values are rounded to bf16.
NEAR_TIE = 0.06


def make(family="llama", dtype=torch.float32, device="cpu", auto=AutoModelForCausalLM, **more):
    model = auto.from_config(AutoConfig.for_model(**FAMILIES[family] | more))
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        gain = not name.endswith("bias")
        weight.data = values * 0.15 if weight.ndim == 2 else values * 0.2 + gain
    return model.to(device, dtype).eval()


def open_llm(*arguments, **options):
    return fata.LLM(*arguments, threads=1, **options)


def check_greedy(llm, model):
    """Returns the tokens, which are transformers' own up to a near tie."""
    tokens = llm.generate(PROMPT, max_tokens=COUNT).tokens
    output = model.generate(
        torch.tensor([PROMPT], device=model.device),
        do_sample=False,
        max_new_tokens=COUNT,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = output.sequences[0, len(PROMPT) :].tolist()
    for ours, theirs, logits in zip(tokens, expected, output.logits, strict=True):
        if ours != theirs:
            assert logits[0, theirs] - logits[0, ours] < NEAR_TIE
            break
    return tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_follows_its_weights_in_place(family, device):
    model = make(family, device=device)
    original = copy.deepcopy(model.state_dict())
    changed = "wpe" if family == "gpt2" else "layers.0.self_attn.o_proj"
    with open_llm(model) as llm:
        replies = [check_greedy(llm, model)]
        for module in [model.base_model.get_submodule(changed), model.lm_head]:
            module.weight.data.neg_()
            replies.append(check_greedy(llm, model))
        assert len(set(map(tuple, replies))) == 3
        model.load_state_dict(original)
        assert check_greedy(llm, model) == replies[0]
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype, device):
    model = make("qwen3", dtype, device)
    exact = make("qwen3", device=device)
    exact.load_state_dict(model.state_dict())
    check_greedy(open_llm(model, device=device), exact)


@pytest.mark.parametrize("device", DEVICES)
def test_strided_and_misaligned_weights(device):
    model = make(device=device)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data = mlp.up_proj.weight.data.T.contiguous().T
    gate = mlp.gate_proj.weight
    gate.data = torch.cat([gate.new_zeros(1), gate.data.flatten()])[1:].view_as(gate)
    check_greedy(open_llm(model), model)


def test_a_head_that_was_untied_is_its_own():
    model = make("qwen2")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    llm = open_llm(model)
    before = check_greedy(llm, model)
    model.lm_head.weight.data.neg_()
    assert check_greedy(llm, model) != before


def test_memory_that_was_freed_is_not_read():
    model = make()
    llm = open_llm(model)
    model.lm_head.weight.untyped_storage().resize_(0)
    with pytest.raises(fata.InvalidError, match="memory of lm_head.weight has been freed"):
        llm.generate(PROMPT)


@pytest.mark.parametrize("form", [int, lambda token: [262, token]], ids=["one", "list"])
def test_the_generation_config_ends_a_reply(form):
    model = make()
    tokens = check_greedy(open_llm(model), model)
    model.generation_config.eos_token_id = form(tokens[3])
    llm = open_llm(model)
    assert check_greedy(llm, model) == tokens[: tokens.index(tokens[3]) + 1]
    assert llm.generate(PROMPT).finish_reason == "stop"


def test_the_configs_end_id_does_not_end_a_reply():
    model = make()
    tokens = check_greedy(open_llm(model), model)
    model.config.eos_token_id = tokens[0]
    llm = open_llm(model)
    assert check_greedy(llm, model) == tokens
    model.generation_config.eos_token_id = tokens[1]
    assert check_greedy(llm, model) == tokens[:2]


def test_the_generation_config_gives_the_sampling():
    model, settings = make(), {"temperature": 1.5, "top_k": 9, "repetition_penalty": 1.3}
    ask = {"prompt": PROMPT, "max_tokens": COUNT, "seed": 1}
    greedy, expected = (open_llm(model).generate(**ask, **more) for more in ({}, settings))
    model.generation_config.update(do_sample=True, **settings)
    assert open_llm(model).generate(**ask) == expected != greedy


def test_weights_that_change_under_a_long_prompt_are_not_cached():
    model, prompt = make(), some_tokens(256, 290)
    llm = open_llm(model)
    llm.generate(prompt, max_tokens=1)
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert llm.generate(prompt, logprobs=0) == open_llm(model).generate(prompt, logprobs=0)


def test_a_bare_model_with_a_tied_head():
    model = make("qwen2")
    check_greedy(open_llm(model.model), model)


def check_text(llm, tokenizer):
    reply = llm.generate("Grüße", max_tokens=4)
    assert reply.prompt_tokens == tokenizer.encode("Grüße").ids
    assert reply.text == tokenizer.decode(reply.tokens) != ""


def test_a_tokenizer_is_given_or_found(tmp_path):
    model = make()
    with pytest.raises(fata.InvalidError, match="no tokenizer; pass token ids, or .* tokenizer="):
        open_llm(model).generate("Hello")
    model.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    check_greedy(open_llm(model), model)

    tokenizer = write_byte_tokenizer(tmp_path, end_id=0)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    loaded.chat_template = "{{ messages[0].content }}!"
    for arguments in [(model,), (make(), tmp_path), (make(), loaded), (tmp_path, loaded)]:
        llm = open_llm(*arguments, device="cpu")
        check_text(llm, tokenizer)
    reply = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=1)
    assert reply.prompt_tokens == tokenizer.encode("Hi!").ids

    (tmp_path / "tokenizer.json").write_text("{")
    llm = open_llm(model)
    check_greedy(llm, model)
    with pytest.raises(fata.InvalidError, match="tokenizer did not open.*tokenizer.json"):
        llm.generate("Hello")
    with pytest.raises(fata.InvalidError, match="tokenizer.json"):
        open_llm(model, tmp_path)
    with pytest.raises(TypeError, match="tokenizer is of type LlamaForCausalLM"):
        open_llm(model, model)


def test_a_tokenizer_may_be_a_vocabulary_and_merges(tmp_path):
    make().save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path, end_id=0).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    settings = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<end>")
    write_json(tmp_path, "tokenizer_config.json", settings | {"tokenizer_class": "GPT2Tokenizer"})
    expected = AutoTokenizer.from_pretrained(tmp_path)("Hello").input_ids
    for model in tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path):
        llm = open_llm(model, device="cpu")
        assert llm.generate("Hello", max_tokens=1).prompt_tokens == expected

    (tmp_path / "vocab.json").rename(tmp_path / "tokenizer.model")
    llm = open_llm(tmp_path, device="cpu")
    assert llm.generate(PROMPT, max_tokens=1).tokens
    with pytest.raises(fata.InvalidError, match="only as tokenizer.model.*pass token ids"):
        llm.generate("Hello")


def test_a_hub_models_tokenizer_is_that_of_its_commit(tmp_path, own_hub):
    tokenizer = write_byte_tokenizer(tmp_path, end_id=0)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()} | {"config.json": b"{}"}
    model = make()
    model.name_or_path, model.config._commit_hash = REPO, own_hub.commit(files)
    own_hub.commit(files | {"tokenizer.json": b"{"})
    check_text(open_llm(model), tokenizer)


def test_a_commit_that_was_not_recorded_is_found_in_the_cache(tmp_path, own_hub, monkeypatch):
    """As with transformers 5.27. The model is always that of the first commit."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    download = functools.partial(hf_hub_download, endpoint=own_hub.url)
    monkeypatch.setattr("fata._llm.loaded.revision.hf_hub_download", download)
    model, folder = make(), tmp_path / "model"
    model.save_pretrained(folder)
    tokenizer = write_byte_tokenizer(folder, end_id=0)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with_head(lambda weight: frozen(-weight)).save_pretrained(folder)
    other_weights = {"model.safetensors": (folder / "model.safetensors").read_bytes()}
    model.name_or_path = REPO
    vars(model.config).pop("_commit_hash", None)

    def load(changes):
        commit = own_hub.commit(files | changes)
        for name in "config.json", "model.safetensors":
            download(REPO, name, revision=commit)

    with pytest.raises(fata.InvalidError, match="which revision .* none is cached.* tokenizer="):
        open_llm(model).generate("Hello")
    for changes in {}, {"README.md": b"new"}, other_weights | {"tokenizer.json": b"{"}:
        load(changes)
        own_hub.commit(files | {"tokenizer.json": b"["})
        check_text(open_llm(model), tokenizer)
    load({"tokenizer.json": b"{"})
    with pytest.raises(fata.InvalidError, match="which revision .* have other tokenizers"):
        open_llm(model).generate("Hello")


class Packed(torch.nn.Parameter):
    """As a quantizer's weights are."""


def with_head(change):
    model = make()
    model.lm_head.weight = change(model.lm_head.weight.detach())
    return model


def frozen(tensor):
    return torch.nn.Parameter(tensor, requires_grad=False)


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: torch.nn.Linear(2, 2), fata.UnsupportedError, "a Linear, expected one of trans"),
        (
            lambda: make(auto=AutoModelForSequenceClassification),
            fata.UnsupportedError,
            "the architecture is LlamaForSequenceClassification",
        ),
        (lambda: make(auto=AutoModel), fata.InvalidError, "LlamaModel has no tensor lm_head"),
        (lambda: make(device="meta"), fata.InvalidError, "embed_tokens.weight is on the meta"),
        (lambda: make(dtype=torch.float64), fata.UnsupportedError, "weight is torch.float64"),
        (lambda: with_head(lambda w: frozen(w.char())), fata.UnsupportedError, "no quantized"),
        (lambda: with_head(Packed), fata.UnsupportedError, "lm_head.weight is a Packed"),
        (lambda: with_head(lambda w: frozen(w.to_sparse())), fata.UnsupportedError, "a sparse"),
        (lambda: with_head(lambda w: frozen(w[1:])), fata.InvalidError, r"has shape \[262, 64\]"),
        pytest.param(
            lambda: with_head(lambda w: frozen(w.cuda())),
            fata.UnsupportedError,
            "lm_head.weight is on cuda:0 and .* is on cpu",
            marks=needs_gpu,
        ),
    ],
)
def test_a_wrong_model_is_named(build, error, message):
    model = build()
    with pytest.raises(error, match=message):
        open_llm(model)


def test_the_device_is_the_models():
    with pytest.raises(fata.InvalidError, match="device is 'cuda', but the model is on cpu"):
        open_llm(make(), device="cuda")


def test_a_named_model_needs_neither_torch_nor_transformers():
    script = """
import sys, fata
try:
    fata.LLM("random:nothing", device="cpu")
except fata.FataError:
    print({"torch", "transformers"} & set(sys.modules))
"""
    assert run_script(script) == "set()\n"


def test_external_weights_on_the_emulated_gpu(build_dir, emulate):
    result = emulate(build_dir / "test_external_weights")
    assert result.returncode == 0, result.stderr
    assert "SKIPPED" not in result.stdout
