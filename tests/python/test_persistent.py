"""PersistentKernel, against transformers and PyTorch. `-k cuda` selects the GPU's half."""

import copy
import importlib.util
import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import fata as mi
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from fata_cli import Fata
from libfata import Model
from model_cases import (
    Case,
    Reference,
    decoder,
    some_tokens,
    write_byte_tokenizer,
    write_checkpoint,
)
from transformers import AutoModelForCausalLM

EXAMPLE = ROOT / "examples/persistent_qwen3.py"
example = importlib.util.module_from_spec(importlib.util.spec_from_file_location("qwen3", EXAMPLE))
example.__spec__.loader.exec_module(example)

VOCABULARY = 263
QWEN3 = decoder("qwen3", 72, 6, 2, 104, VOCABULARY, head_dim=16)
PROMPT = 5
HINTS = {"grid_dim": (96, 1, 1), "block_dim": (128, 1, 1)}


@pytest.fixture(autouse=True)
def fresh_start(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "persistent"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("qwen3"), Case(QWEN3))
    write_byte_tokenizer(folder, end_id=0)
    return folder


@pytest.fixture(scope="module")
def model(folder, device):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)


def meta_tensors(device="cpu", requests=1, length=8, step=0):
    tokens = [some_tokens(VOCABULARY, length, seed) for seed in range(requests)]
    return [
        torch.tensor([step], dtype=torch.int32, device=device),
        torch.tensor(tokens, device=device),
    ]


class Run:
    """The example's kernel after a prompt. What the caller has not filled of the caches is NaN."""

    def __init__(self, model, requests=1, length=30, positions=None, **options):
        self.step, self.tokens = meta_tensors(model.device, requests, length, PROMPT - 1)
        self.tokens[:, PROMPT:] = -7
        self.caches = example.new_caches(model, requests, positions or length).fill_(torch.nan)
        example.prefill(model, self.tokens[:, : PROMPT - 1], self.caches)
        self.kernel = example.build(model, self.step, self.tokens, self.caches, **options)

    def __call__(self):
        self.kernel()
        return self.tokens.tolist()


def assert_greedy(model, tokens):
    """Each token after the prompt is transformers' choice, or within rounding of it."""
    with torch.no_grad():
        logits = copy.deepcopy(model).float()(tokens[:, :-1]).logits[:, PROMPT - 1 :]
    chosen = logits.gather(-1, tokens[:, PROMPT:, None])[..., 0]
    assert (logits.amax(-1) - chosen).max() < 0.1


def test_logits_are_as_near_as_a_models(library, folder, model, device):
    step, tokens = meta_tensors(device, length=100)
    logits = torch.empty(1, VOCABULARY, device=device)
    kernel = mi.PersistentKernel(meta_tensors=[step, tokens])
    example.add_decoder(
        kernel, model, example.new_caches(model, 1, 100), kernel.attach_input(logits)
    )
    given, rows = tokens[0].tolist(), []
    for _ in given:
        kernel()
        rows.append(logits.cpu().clone())
    assert (step.item(), tokens[0].tolist()) == (100, given)
    found, reference = torch.cat(rows).numpy(), Reference(folder, given)
    with Model(library, folder, device=device) as own:
        # The largest error varies more from kernel to kernel than the mean square does.
        assert (reference.errors(found) <= [1.5, 1.1] * reference.errors(own.logits(given))).all()
    assert reference.accepts(found)


def test_requests_decode_as_in_transformers_and_as_alone(model):
    batch = Run(model, requests=3, length=80)
    assert batch()[0] == Run(model, length=80)()[0]
    assert batch.step.item() == 79
    assert_greedy(model, batch.tokens)
    assert batch.caches[:, :, :, :79].isfinite().all() and batch.caches[:, :, :, 79].isnan().all()


def test_a_call_ends_with_the_cache_and_then_does_nothing(model):
    run = Run(model, positions=12)
    (tokens,) = run()
    assert run.step.item() == 12 and min(tokens[:13]) >= 0 and set(tokens[13:]) == {-7}
    assert run() == [tokens] and run.step.item() == 12


def test_a_call_ends_at_the_id_and_the_next_resumes(model):
    (whole,) = Run(model)()
    end = whole[PROMPT + 6]
    run, stops = Run(model, eos_token_id=end), []
    while run.step.item() < len(whole) - 1:
        (tokens,) = run()
        stops.append(run.step.item())
        assert tokens == whole[: stops[-1] + 1] + [-7] * (len(whole) - 1 - stops[-1])
    ends = [at for at in range(PROMPT, len(whole) - 1) if whole[at] == end]
    assert stops == [*ends, len(whole) - 1]
    run.step.fill_(PROMPT - 1)
    assert run() == [whole] and run.step.item() == stops[0]


def test_requests_end_one_by_one(model):
    whole = Run(model, requests=2)()
    ids = [whole[0][PROMPT + 2], whole[1][PROMPT + 9]]
    ends = [next(at for at in range(PROMPT, 30) if row[at] in ids) for row in whole]
    assert ends[0] != ends[1]
    run, last = Run(model, requests=2, eos_token_id=ids), max(ends)
    for found, row, end in zip(run(), whole, ends, strict=True):
        assert found == row[:end] + [row[end]] * (last + 1 - end) + [-7] * (29 - last)
    assert run.step.item() == last


def test_a_profiler_gets_one_iteration_and_a_trace(model):
    run = Run(model, profiler_tensor=torch.zeros(8, dtype=torch.uint64))
    assert run()[0][PROMPT : PROMPT + 2] == [Run(model)()[0][PROMPT], -7]
    assert run.step.item() == PROMPT
    events = json.loads(Path("fata_trace_0.json").read_text())["traceEvents"]
    names = {event["name"] for event in events if event.get("cat") == "task"}
    assert {"embed", "layers.1.self_attn.q_proj", "attention.1", "lm_head"} <= names


def test_ctrl_c_stops_a_call_and_the_next_resumes(model, ctrl_c):
    def interrupt_at(position):
        while run.caches[0, 0, 0, position, 0, 0].isnan():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    run = Run(model, length=200_000)
    run.kernel.compile()
    for _ in range(2):
        begin = run.step.item()
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt_at, args=[begin + 3], daemon=True).start()
            run.kernel()
        step = run.step.item()
        assert begin < step < 199_999
        assert run.tokens[0, : step + 1].min() >= 0 and run.tokens[0, step + 1] == -7
        written = run.caches[0, 0, 0, :, 0, 0].isfinite()
        assert written[:step].all() and not written[step]
    assert_greedy(model, run.tokens[:, : min(step, 300)])


def test_pending_work_comes_first(model, device):
    if device == "cpu":
        pytest.skip("the CPU has no streams")
    expected, run = Run(model)(), Run(model)
    run.kernel.compile()
    filled = run.caches.clone()
    run.caches.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        run.caches.copy_(filled)
        assert run() == expected


def test_the_plan_is_a_models(build_dir, folder):
    run = Run(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))
    results = run.kernel.kn_graph.generate_task_graph(num_gpus=1)
    plan = json.loads(results["json_file"])
    own_plan, own_code = (
        Fata(build_dir)("compile", folder, "--emit", level).stdout.decode()
        for level in ("plan", "cuda")
    )
    assert sum(task["block"] == 0 for task in plan["tasks"]) == own_plan.count('" block 0')
    for mark in ("// Block graph", "typedef Contraction<", "typedef Attention<"):
        assert results["cuda_code"].count(mark) == own_code.count(mark)
    assert [task["id"] for task in plan["tasks"]] == list(range(len(plan["tasks"])))
    waits = [(task, plan["events"][event]) for task in plan["tasks"] for event in task["waits"]]
    assert waits and all(max(event["tasks"]) < task["id"] for task, event in waits)


def test_example(folder, model, device, monkeypatch, capsys):
    words = [folder, "--prompt", "Hello", "--max-tokens", 9, "--device", device]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, words)])
    example.main()
    tokenizer = example.AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode("Hello")], device=device)
    reply = copy.deepcopy(model).float().generate(prompt, max_new_tokens=9, do_sample=False)
    assert (
        capsys.readouterr().out == tokenizer.decode(reply[0, 5:], skip_special_tokens=True) + "\n"
    )


def test_the_loop_runs_on_the_emulated_gpu(build_dir, emulate):
    result = emulate(build_dir / "test_loop", "cuda", FATA_EMULATOR_SMS="2")
    assert result.returncode == 0, result.stderr


class Layers:
    """A kernel of two requests, for trying layers on tensors of the test's own."""

    def __init__(self, device="cpu", **options):
        self.device = device
        self.step, self.tokens = meta_tensors(device, requests=2, **options)
        self.kernel = mi.PersistentKernel(1, 0, 96, 48, 0, [self.step, self.tokens], None)

    def random(self, *dims, name=None, dtype=torch.bfloat16):
        """A tensor of the kernel, and its values."""
        values = (torch.randn(dims) / dims[-1] ** 0.25).to(self.device, dtype)
        return self.kernel.attach_input(values, name), values.float()

    def result(self, *dims, dtype=torch.float32):
        values = torch.full(dims, -1, dtype=dtype, device=self.device)
        return self.kernel.attach_input(values, "result"), values

    def fused(self, widths, depth, groups, beforehand):
        parts = [self.random(width, depth) for width in widths]
        whole = torch.cat([w.view(groups, -1, depth) for _, w in parts], 1).view(-1, depth)
        if beforehand:
            return self.kernel.attach_input(whole.bfloat16()), whole
        return self.kernel.fuse_tensors([handle for handle, _ in parts], 0, groups), whole

    def kernel_count(self):
        """Kernels of one name are told apart by their first blocks."""
        plan = json.loads(self.kernel.kn_graph.generate_task_graph(1)["json_file"])
        return sum(task["block"] == 0 for task in plan["tasks"])


def assert_near(found, expected):
    assert (found - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("groups", "beforehand", "extras"), [(2, False, False), (2, True, True), (4, False, True)]
)
def test_attention_takes_any_fusion(device, groups, beforehand, extras):
    t = Layers(device, step=3)
    (X, x), (W, w) = t.random(2, 24), t.fused([64, 32, 32], 24, groups, beforehand)
    (K, keys), (V, values) = t.random(3, 6, 2, 16), t.random(3, 6, 2, 16)
    norms, tables = [t.random(16), t.random(16)], [t.random(5, 16), t.random(4, 16)]
    qkv, (Y, y) = t.kernel.new_tensor((2, 128)), t.result(2, 64)
    t.kernel.linear_layer(X, W, qkv, **HINTS)
    given = [handle if extras else None for handle, _ in norms + tables]
    t.kernel.attention_layer(qkv, K, V, *given, Y, **HINTS)
    t.kernel()

    q, k, v = (x @ w.T).view(2, 2, 4, 16).split([2, 1, 1], 2)
    if extras:
        q, k = (F.rms_norm(z, [16], gain, 1e-6) for z, (_, gain) in zip((q, k), norms, strict=True))
        cos, sin = (table[3] for _, table in tables)
        q, k = (z * cos + torch.cat([-z[..., 8:], z[..., :8]], -1) * sin for z in (q, k))
    keys[:2, 3], values[:2, 3] = k[:, :, 0], v[:, :, 0]
    seen = [cache[:2, :4].transpose(1, 2) for cache in (keys, values)]
    assert_near(y, F.scaled_dot_product_attention(q, *seen).reshape(2, 64))
    assert_near(K._memory, keys)
    assert_near(V._memory, values)
    # The shorter RoPE table has now ended.
    t.kernel()
    assert t.step.item() == (4 if extras else 5)


@pytest.mark.parametrize(("groups", "beforehand"), [(1, False), (1, True), (4, False)])
@pytest.mark.parametrize("shown", [False, True])
def test_the_mlp_takes_any_fusion(device, groups, beforehand, shown):
    t = Layers(device)
    (X, x), (G, gain), (D, down) = t.random(2, 24), t.random(24), t.random(24, 40)
    W, w = t.fused([40, 40], 24, groups, beforehand)
    H, h = t.result(2, 80) if shown else (t.kernel.new_tensor((2, 80)), None)
    (Y, y), scratch = t.result(2, 24, dtype=torch.bfloat16), t.kernel.new_tensor((2, 24))
    t.kernel.rmsnorm_layer(X, G, Y, **HINTS)
    t.kernel.linear_layer(Y, W, H, **HINTS)
    t.kernel.silu_mul_linear_with_residual_layer(H, D, X, scratch, **HINTS)
    buffer = t.kernel.new_tensor((1, 2, 24), io_category="nvshmem_tensor")
    t.kernel.allreduce_layer(scratch, buffer, Y, **HINTS)
    t.kernel()
    gate_up = F.rms_norm(x, [24], gain, 1e-6) @ w.T
    assert_near(y, x + (F.silu(gate_up[:, :40]) * gate_up[:, 40:]) @ down.T)
    if shown:
        assert_near(h, gate_up)
    elif groups == 1:
        # The two products, and `next`.
        assert t.kernel_count() == 3


@pytest.mark.parametrize("shown", [False, True])
def test_a_padded_head_is_ranked_in_splits(device, shown):
    t = Layers(device, length=2)
    # Every real logit is below the padding's zeros.
    embedding = torch.rand(VOCABULARY, 16, device=device).bfloat16()
    head = F.pad(-torch.rand(VOCABULARY, 16, device=device), (0, 0, 0, 37)).bfloat16()
    k, x = t.kernel, t.kernel.new_tensor((2, 16))
    if shown:
        (L, logits), (V, tops) = t.result(2, 300), t.result(2, 7)
        (P, indices), (B, best) = (t.result(2, n, dtype=torch.int64) for n in (7, 1))
    else:
        L, V = k.new_tensor((2, 300)), k.new_tensor((2, 7))
        P, B = (k.new_tensor((2, n), dtype=mi.int64) for n in (7, 1))
    k.embed_layer(k.attach_input(t.tokens[:, :1]), k.attach_input(embedding), x, **HINTS)
    k.linear_layer(x, k.attach_input(head), L, **HINTS)
    k.argmax_partial_layer(L, (V, P), **HINTS)
    k.argmax_reduce_layer((V, P), B, **HINTS)
    k()
    expected = embedding[t.tokens[:, 0]].float() @ head.float().T
    assert t.tokens[:, 1].tolist() == expected[:, :VOCABULARY].argmax(1).tolist()
    if shown:
        splits = F.pad(expected, (0, 1), value=-torch.inf).view(2, 7, 43)
        assert_near(logits, expected)
        assert_near(tops, splits.amax(2))
        assert indices.equal(splits.argmax(2)) and best.equal(t.tokens[:, 1:])
    else:
        assert t.kernel_count() == 2


def test_a_fused_table_and_odd_names(device):
    t = Layers(device)
    parts = [t.random(rows, 8, name=name) for rows, name in [(200, "next"), (100, 'é"\n#')]]
    y = torch.empty(2, 8, device=device)
    table = t.kernel.fuse_tensors([handle for handle, _ in parts], 0, 10)
    t.kernel.embed_layer(None, table, t.kernel.attach_input(y, "next"))
    t.kernel()
    whole = torch.cat([w.view(10, -1, 8) for _, w in parts], 1).view(300, 8)
    assert y.equal(whole[t.tokens[:, 0]])


def test_bad_constructor_arguments():
    step, tokens = meta_tensors()
    for arguments, error, message in [
        ({"world_size": 9}, mi.UnsupportedError, "world_size is 9"),
        ({"mpi_rank": 1}, mi.InvalidError, "mpi_rank is 1 and world_size is 1"),
        ({"meta_tensors": [step]}, TypeError, r"\[step, tokens\]"),
        ({"meta_tensors": [step.long(), tokens]}, mi.InvalidError, r"step is int64\[1\]"),
        ({"meta_tensors": [step, tokens[0]]}, mi.InvalidError, r"tokens is int64\[8\]"),
        ({"meta_tensors": [step, tokens.to("meta")]}, mi.InvalidError, "tokens is on meta"),
        ({"meta_tensors": [step, tokens.repeat(17, 1)]}, mi.UnsupportedError, "17 requests"),
        ({"eos_token_id": range(15)}, mi.UnsupportedError, "15 ids"),
    ]:
        with pytest.raises(error, match=message):
            mi.PersistentKernel(**{"meta_tensors": [step, tokens]} | arguments)


def test_bad_layers_are_named_and_leave_the_kernel_usable():
    t = Layers()
    k, invalid, unsupported = t.kernel, mi.InvalidError, mi.UnsupportedError
    (X, x), (W, w), (Y, y) = t.random(2, 8, name="x"), t.random(24, 8, name="w"), t.result(2, 24)
    K, V, small, odd = (t.random(n, 4, 1, d)[0] for n, d in [(2, 8), (2, 8), (1, 8), (2, 7)])
    h, ids = k.new_tensor((2, 8), name="h"), k.new_tensor((2, 1), dtype=mi.int64, name="ids")
    square, qkv, none = t.random(8, 8)[0], t.random(2, 24)[0], [None] * 4
    for layer, arguments, error, message in [
        (k.attach_input, [w.numpy()], TypeError, "of type ndarray"),
        (k.attach_input, [w.double(), "d"], invalid, "d is float64[24, 8], expected one of"),
        (k.new_tensor, [(2, 0)], invalid, "an extent below 1"),
        (k.new_tensor, [(2, 8), None, mi.float32, "t", "disk"], invalid, "io_category is 'disk'"),
        (k.fuse_tensors, [[W, W], 1, 1], unsupported, "fused_dim is 1"),
        (k.fuse_tensors, [[], 0, 1], invalid, "0 inputs"),
        (k.fuse_tensors, [[W, X], 0, 4], invalid, "input 1 is 'x' (bfloat16[2, 8]), which has no"),
        (k.fuse_tensors, [[W, Y], 0, 1], invalid, "expected the shape [rows, 8]"),
        (k.linear_layer, [x, W, Y], TypeError, "input is of type Tensor"),
        (k.linear_layer, [Layers().random(2, 8)[0], W, Y], invalid, "belongs to another kernel"),
        (k.linear_layer, [h, W, Y], invalid, "input 'h' (bfloat16[2, 8]) has not been written"),
        (k.linear_layer, [X, W, h], invalid, "is 'h' (bfloat16[2, 8]), expected the shape [2, 24]"),
        (k.linear_layer, [W, W, Y], invalid, "expected the shape [2, features]"),
        (k.linear_layer, [X, k.attach_input(w.int()), Y], invalid, "expected the dtype bfloat16"),
        (k.linear_layer, [X, k.attach_input(w.to("meta")), Y], invalid, "is on meta, but tokens"),
        (k.linear_layer, [X, k.attach_input(w.T.contiguous().T), Y], invalid, "strides [1, 24]"),
        (k.linear_layer, [X, square, X], unsupported, "is read before it is written"),
        (k.rmsnorm_linear_layer, [X, W, W, Y], invalid, "weight_norm is 'w'"),
        (k.silu_mul_linear_with_residual_layer, [X, W, Y, Y], invalid, "the shape [2, 16]"),
        (k.allreduce_layer, [X, h, h], invalid, "expected the shape [1, 2, 8]"),
        (k.attention_layer, [qkv, K, K, *none, h], invalid, "k_cache and v_cache are both"),
        (k.attention_layer, [qkv, K, odd, *none, h], invalid, "the shape [2, 4, 1, 8]"),
        (k.attention_layer, [qkv, small, t.random(1, 4, 1, 8)[0], *none, h], invalid, "2 requests"),
        (k.attention_layer, [X, K, V, *none, h], invalid, "(queries + 2) * 8 features"),
        (k.attention_layer, [qkv, K, V, X, *none[1:], h], invalid, "q_norm and k_norm must both"),
        (k.attention_layer, [qkv, k.new_tensor(K.dims), V, *none, h], invalid, "attach_input"),
        (k.argmax_layer, [X, k.new_tensor((2, 1))], invalid, "expected the dtype int64"),
        (k.argmax_partial_layer, [X, h], TypeError, "expected (values, indices)"),
        (k.argmax_reduce_layer, [(X, k.attach_input(x.long())), ids], invalid, "not from one"),
    ]:
        with pytest.raises(error, match=f"^{layer.__name__}: .*{re.escape(message)}"):
            layer(*arguments)
    with pytest.raises(invalid, match="has no result"):
        k.compile()
    k.attention_layer(qkv, K, V, *none, h)
    with pytest.raises(invalid, match="already used by an earlier layer"):
        k.attention_layer(qkv, K, V, *none, h)
    k.linear_layer(X, W, Y)
    k()
    assert_near(y, x @ w.T)
    with pytest.raises(invalid, match="linear_layer: the kernel is already compiled"):
        k.linear_layer(X, W, Y)


def test_an_output_may_not_overlap_an_input(device):
    t = Layers(device)
    memory, k = torch.zeros(2, 8, device=device), t.kernel
    k.rmsnorm_layer(k.attach_input(memory, "x"), t.random(8)[0], k.attach_input(memory, "y"))
    with pytest.raises(mi.InvalidError, match="y is written, and overlaps x"):
        k.compile()


def test_bad_calls(model):
    run = Run(model)
    for step, message in [(-1, "step is -1"), (30, "expected 0 to 29"), (9, r"\[0, 9\] is -7")]:
        run.step.fill_(step)
        with pytest.raises(mi.InvalidError, match=message):
            run.kernel()
    run.caches.resize_(1 << 20)
    with pytest.raises(mi.InvalidError, match="resized or moved"):
        run.kernel()
    run.kernel.finalize()
    run.kernel.finalize()
    with pytest.raises(mi.InvalidError, match="finalized"):
        run.kernel()
