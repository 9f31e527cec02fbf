"""PersistentKernel in Mirage's offline mode, and its loader of shards, against transformers."""

import copy

import fata as mi
import pytest
import torch
from fata.mpk.base_dynamic_shard_loader import BaseDynamicShardLoader, ShardType
from model_cases import some_tokens
from test_persistent import VOCABULARY, device, folder, fresh_start, model  # noqa: F401
from transformers import AutoModelForCausalLM

ROWS, LENGTH, PAGE = 8, 24, 16


def add_layers(kernel, model, pages):  # noqa: F811
    c, attach = model.config, kernel.attach_input
    width, heads = c.head_dim, c.num_key_value_heads
    sizes = c.hidden_size, c.hidden_size, (c.num_attention_heads + 2 * heads) * width
    sizes += c.num_attention_heads * width, 2 * c.intermediate_size, c.intermediate_size, VOCABULARY
    x, normed, qkv, mixed, gate_up, gated, logits = (kernel.new_tensor((ROWS, n)) for n in sizes)
    positions = torch.arange(LENGTH, device=model.device)[None]
    tables = [attach(table[0]) for table in model.model.rotary_emb(positions.float(), positions)]

    def weights(*modules):
        return [attach(module.weight) for module in modules]

    kernel.embed_layer(None, *weights(model.model.embed_tokens), x, input_source=1)
    for layer in model.model.layers:
        a, mlp = layer.self_attn, layer.mlp
        pools = model.lm_head.weight.new_full((2, pages, PAGE, heads, width), torch.nan)
        kernel.rmsnorm_layer(x, *weights(layer.input_layernorm), normed)
        fused = kernel.shuffle_tensors(weights(a.q_proj, a.k_proj, a.v_proj), 0, heads)
        kernel.linear_layer(normed, fused, qkv)
        norms = weights(a.q_norm, a.k_norm)
        kernel.paged_attention_layer(qkv, *map(attach, pools), *norms, *tables, mixed)
        kernel.linear_with_residual_layer(mixed, *weights(a.o_proj), x, x)
        kernel.rmsnorm_layer(x, *weights(layer.post_attention_layernorm), normed)
        fused = kernel.shuffle_tensors(weights(mlp.gate_proj, mlp.up_proj), 0, 4)
        kernel.linear_layer(normed, fused, gate_up)
        kernel.silu_mul_layer(gate_up, gated, (4, 1, 1))
        kernel.linear_with_residual_layer(gated, *weights(mlp.down_proj), x, x)
    kernel.rmsnorm_linear_layer(x, *weights(model.model.norm, model.lm_head), logits)
    kernel.argmax_layer(logits, attach(positions.new_zeros(ROWS, 1)))


def decoded(model, lengths, pages=6, **options):  # noqa: F811
    tokens = torch.tensor([some_tokens(VOCABULARY, LENGTH, seed) for seed in range(len(lengths))])
    counts = torch.tensor(lengths, dtype=torch.int32)
    given = {"tokens": tokens, "prompt_lengths": counts, "step": torch.zeros_like(counts)}
    meta = {name: tensor.to(model.device, copy=True) for name, tensor in given.items()}
    kernel = mi.PersistentKernel(
        mode="offline", max_num_batched_tokens=ROWS, meta_tensors=meta, **options
    )
    add_layers(kernel, model, pages)
    kernel()
    for row, count in enumerate(lengths):
        assert meta["tokens"][row, :count].tolist() == tokens[row, :count].tolist()
    return meta["tokens"], meta["step"].tolist()


def test_each_request_goes_on_from_its_own_prompt(model):  # noqa: F811
    lengths = [3, 9, 1]
    tokens, steps = decoded(model, lengths)
    assert steps == [LENGTH - 1] * 3
    with torch.no_grad():
        logits = copy.deepcopy(model).float()(tokens[:, :-1]).logits
    shortfalls = logits.amax(-1) - logits.gather(-1, tokens[:, 1:, None])[..., 0]
    assert max(row[count - 1 :].max() for row, count in zip(shortfalls, lengths, strict=True)) < 0.1

    # An end id within a prompt ends nothing.
    ends = [tokens[0, 5].item(), tokens[1, 4].item()]
    ended, steps = decoded(model, lengths, eos_token_id=ends)
    for row, count in enumerate(lengths):
        stops = (at for at in range(count, LENGTH) if tokens[row, at].item() in ends)
        assert steps[row] == next(stops, LENGTH - 1)
        assert torch.equal(ended[row, : steps[row] + 1], tokens[row, : steps[row] + 1])


@pytest.mark.parametrize(
    ("lengths", "options", "cause"),
    [
        ([3, 3], {"pages": 3}, "need 4 pages"),
        ([3, 0], {}, r"prompt_lengths\[1\] is 0"),
        ([3] * 9, {}, "max_num_batched_tokens is 8"),
        ([3], {"spec_decode_config": object()}, "no drafts"),
    ],
)
def test_a_refusal_names_its_cause(model, lengths, options, cause):  # noqa: F811
    with pytest.raises(mi.FataError, match=cause):
        decoded(model, lengths, **options)


def test_a_rank_loads_its_shards(folder, model):  # noqa: F811
    whole = model.state_dict()
    mapping = {name.split(".")[-2]: {"shard_type": [ShardType.NONE]} for name in whole}
    mapping["q_proj"] = {"shard_type": [(ShardType.COL_PARALLEL,)]}
    mapping["o_proj"] = {"shard_type": [(ShardType.ROW_PARALLEL, 2)]}
    with torch.device("meta"):
        own = AutoModelForCausalLM.from_config(model.config, dtype=torch.bfloat16)
    BaseDynamicShardLoader(own, str(folder), mapping, 3, 4, model.device).load()
    for name, shard in own.state_dict().items():
        expected = whole[name].chunk(4)[3] if "q_proj" in name else whole[name]
        assert torch.equal(shard, expected.chunk(2, 1)[1] if "o_proj" in name else expected)
    assert not any(buffer.is_meta for buffer in own.buffers())
