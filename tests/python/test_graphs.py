"""Kernel graphs of the Python package, against PyTorch. `-k cuda` selects the GPU's tests."""

import copy
import gc
import json
import math
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import fata as mi
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from fata._graph import compiler
from fata._graph.program import Program
from gpu_marks import needs_gpu
from graph_cases import declare, fresh_start, graph_of  # noqa: F401
from tolerance import assert_computes, same

GOLDEN = ROOT / "tests/golden/graph.json"

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="there is no Graphviz")


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert same(found, expected).all(), f"{found} is not {expected}"


def assert_product(found, x, w):
    assert_computes(found, torch.matmul, x, w)


def product(x, w):
    return graph_of(lambda g, a, b: a @ b, x, w)


@pytest.fixture
def launches(monkeypatch):
    """The program and the addresses of each launch."""
    seen = []
    launch = Program.launch

    def record(self, addresses, *rest):
        seen.append((self, addresses))
        launch(self, addresses, *rest)

    monkeypatch.setattr(Program, "launch", record)
    return seen


def like(name, oracle):
    return (lambda g, a, b: getattr(g, name)(a), lambda a, b: oracle(a))


def both(function):
    return (lambda g, a, b: function(a, b), function)


# Each takes `a`, of either sign, and `b`, which is positive.
REAL_CASES = {
    **{n: like(n, getattr(torch, n)) for n in ("neg", "exp", "tanh", "sin", "cos", "sigmoid")},
    **{n: like(n, getattr(torch, n)) for n in ("relu", "square", "sqrt", "rsqrt", "log")},
    **{n: like(n, getattr(torch, n)) for n in ("abs", "erf")},
    **{n: like(n, getattr(F, n)) for n in ("silu", "gelu")},
    "gelu_tanh": like("gelu_tanh", lambda a: F.gelu(a, approximate="tanh")),
    "transpose": like("transpose", torch.t),
    **{
        name: (lambda g, a, b, name=name: getattr(g, name)(a, b), getattr(torch, name))
        for name in ("add", "sub", "mul", "div", "minimum", "maximum", "pow")
    },
    "arithmetic": both(lambda a, b: (1 - a) * 0.5 + 2 / b - abs(-a) / 3 + np.float32(2) * +b),
    "large integer": both(lambda a, b: a / 2**40),
    "powers": both(lambda a, b: a**3 + b**-2 + a**0 + b**0.5 + b**-0.5 + b**1.7 + 2**a),
    "comparisons": both(lambda a, b: (a < b) * a + (a >= 0.5) * b + (a > 0) * a + (b <= 1) * b),
    "less": (lambda g, a, b: g.less(a, b) * a, lambda a, b: (a < b) * a),
    "less_equal": (lambda g, a, b: g.less_equal(a, a) * a, lambda a, b: a),
    "equal": (lambda g, a, b: g.equal(g.relu(a), a) * a, lambda a, b: a.relu()),
    "clamp": (lambda g, a, b: g.clamp(a, -1, math.inf), lambda a, b: a.clamp(-1)),
    "select": (
        lambda g, a, b: g.select(g.iota(8) < g.constant(2.5), a, -math.inf),
        lambda a, b: torch.where(torch.arange(8) < 2.5, a, -math.inf),
    ),
    "matmul": (lambda g, a, b: g.matmul(a, g.transpose(b, (1, 0))), lambda a, b: a @ b.T),
    "linear": (lambda g, a, b: g.linear(a, b), F.linear),
    "reduction": (lambda g, a, b: g.reduction(a, 0), lambda a, b: a.sum(0, True)),
    "mean": (lambda g, a, b: g.mean(a, -1), lambda a, b: a.mean(-1, True)),
    "max": (lambda g, a, b: g.max(a, 1), lambda a, b: a.amax(1, True)),
    "argmax": (lambda g, a, b: g.argmax(a, 1), lambda a, b: a.argmax(1, True).int()),
    "softmax": (lambda g, a, b: g.softmax(a, 1), lambda a, b: a.softmax(1)),
    "rms_norm": (lambda g, a, b: g.rms_norm(a, (8,)), lambda a, b: F.rms_norm(a, (8,), eps=0)),
    "rms_norm of all": (
        lambda g, a, b: g.rms_norm(a, (4, 8), b, 0.5),
        lambda a, b: F.rms_norm(a, (4, 8), b, 0.5),
    ),
    "scalar": (lambda g, a, b: g.reshape(g.sum(g.sum(a, 0), 1), ()), lambda a, b: a.sum()),
    "slice": (lambda g, a, b: g.slice(a, 1, 2, 3), lambda a, b: a[:, 2:5]),
    "repeat": (lambda g, a, b: g.repeat(a, 0, 2), lambda a, b: a.repeat_interleave(2, 0)),
    "concat": (lambda g, a, b: g.concat(a, b, 1), lambda a, b: torch.cat([a, b], 1)),
    "gather": (lambda g, a, b: g.gather(a, 1, g.iota(3) * 2), lambda a, b: a[:, 0:6:2]),
    "widening": (lambda g, a, b: g.cast(a, mi.float32) + b, lambda a, b: a.float() + b),
    "truncation": (lambda g, a, b: g.cast(a, mi.int64), lambda a, b: a.long()),
    "identity": both(lambda a, b: a),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_operators_have_pytorchs_values_and_types(dtype):
    a, b = torch.randn(4, 8).to(dtype), (torch.rand(4, 8) + 0.5).to(dtype)
    for name, (function, oracle) in REAL_CASES.items():
        try:
            assert_computes(graph_of(function, a, b)([a, b])[0], oracle, a, b)
        except Exception as error:
            pytest.fail(f"{name}: {error}")


def run(function, *tensors):
    return graph_of(function, *tensors)(list(tensors))[0]


def special_pairs(dtype=torch.float32):
    values = [-math.inf, -3, -2, -1, -0.5, -0.0, 0, 1, 2, 2.5, math.inf, math.nan]
    return torch.cartesian_prod(*2 * [torch.tensor(values, dtype=dtype)]).T


def test_a_power_keeps_its_sign_and_its_limits():
    a, b = special_pairs()
    for power in (
        lambda x, y: x**y,
        lambda x, y: (-2) ** y,
        lambda x, y: 1**y,
        lambda x, y: x**1.5,
    ):
        assert_computes(run(lambda g, x, y, f=power: f(x, y), a, b), power, a, b, each=True)


def test_nan_and_zeros_are_pytorchs():
    a, b = special_pairs()
    assert_same(run(lambda g, x, y: g.maximum(x, y), a, b), a.maximum(b))
    assert_same(run(lambda g, x: g.minimum(x, 0.0), a), a.clamp(max=0))
    assert_same(run(lambda g, x: g.clamp(x, -1.0, 1.0), a), a.clamp(-1, 1))
    assert_same(run(lambda g, x: 1 / abs(x), a), 1 / a.abs())


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_casts_and_comparisons_round(name):
    narrow, dtype = getattr(mi, name), getattr(torch, name)
    x = torch.tensor([1.0001, 70000.0, 0.1, -0.3, 3e-8, 65519.9, 3.4e38, 1e-40, 1 + 2**-8])
    assert_same(run(lambda g, a: g.cast(g.cast(a, narrow), mi.float32), x), x.to(dtype).float())
    assert_same(run(lambda g, a: a - g.cast(a, narrow), x), x - x.to(dtype))
    assert [narrow.nearest(number) for number in x.tolist()] == x.to(dtype).tolist()
    y = torch.tensor([0.0999, 0.1, 0.1001], dtype=dtype)
    for test in (lambda a: a <= 0.1, lambda a: a >= 0.1, lambda a: a * 3 <= 0.3):
        assert_same(run(lambda g, a, f=test: f(a), y), test(y).to(dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_are_exact_up_to_their_width(dtype):
    limits = torch.iinfo(dtype)
    values = [limits.min, limits.min + 1, -(limits.max // 5), -7, -2, 1, 7, 150000, limits.max]
    a, b = torch.cartesian_prod(*2 * [torch.tensor(values, dtype=dtype)]).T
    for function in (
        lambda x, y: x + y,
        lambda x, y: x * 1000003 - y,
        lambda x, y: x % 1000,
        lambda x, y: x // -3,
        lambda x, y: x // y,
        lambda x, y: x % y,
        lambda x, y: abs(x) + y**13,
    ):
        assert_same(run(lambda g, x, y, f=function: f(x, y), a, b), function(a, b))
    real = torch.randn(len(a))
    assert_same(run(lambda g, r, x, y: g.select(r < 0, x, y), real, a, b), a.where(real < 0, b))


def test_int64_has_literals_casts_and_six_dimensions():
    a = torch.tensor([1_700_000_000_000, 2**31, 2**32 + 5]).view(1, 1, 1, 1, 1, 3)
    assert_same(run(lambda g, x: x + (2**62 + 1), a), a + (2**62 + 1))
    assert_same(run(lambda g, x: g.cast(x, mi.int32), a), a.int())
    assert_same(run(lambda g, x: g.cast(x, mi.int64), a.float()), a.float().long())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers(dtype):
    a = torch.randint(-50, 50, (5, 3), dtype=dtype).T
    for function in (lambda x: x // 7, lambda x: x % 7, lambda x: x**2 - x, lambda x: x / 2):
        assert_same(graph_of(lambda g, x, f=function: f(x), a)([a])[0], function(a))
    truncated = graph_of(lambda g, x: g.quotient(x, 7) * 10 + g.remainder(x, 7), a)
    assert_same(truncated([a])[0], a.div(7, rounding_mode="trunc") * 10 + a.fmod(7))
    table, ids = torch.randn(50, 4).half(), a.abs() % 50
    assert_same(
        graph_of(lambda g, t, i: g.gather(t, 0, i), table, ids)([table, ids])[0], table[ids]
    )


def test_append_writes_the_callers_memory():
    rows = [torch.tensor([1, 0]), torch.tensor([2, 3]), torch.randn(2, 8)]
    cache = torch.zeros(2, 4, 8)
    graph = graph_of(lambda g, *tensors: g.sum(g.append(*tensors), 1), cache, *rows)
    (total,) = graph([cache, *rows])
    assert_same(cache[rows[0], rows[1]], rows[2])
    assert_computes(total, lambda c: c.sum(1, True), cache)
    for other in (torch.zeros(2, 4, 16)[..., :8], torch.zeros(2, 8, 4).mT):
        with pytest.raises(mi.InvalidError, match="input 0 is appended to"):
            graph([other, *rows])


def test_a_tensor_tells_its_shape_and_type():
    graph = mi.new_kernel_graph()
    y = graph.rms_norm(graph.new_input((2, 3, 4), dtype=mi.bfloat16), 4) * 2.0
    assert (y.num_dims, y.dim(0), y.dim(-1), y.dtype) == (3, 2, 4, mi.bfloat16)
    assert mi.convert_dtype_to_torch_type(y.dtype) is torch.bfloat16
    with pytest.raises(IndexError, match="no dimension 3"):
        y.dim(3)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda g, x: x @ x, mi.InvalidError, r"^matmul: the inner extents are 3 and 2; given f16"),
        (lambda g, x: g.sum(x, 2), mi.InvalidError, "^no axis 2 in a tensor of rank 2"),
        (lambda g, x: g.reshape(x, (7,)), mi.InvalidError, "6 elements cannot become 7"),
        (lambda g, x: g.rms_norm(x, (2,)), mi.InvalidError, r"normalized_shape is \[2\]"),
        (lambda g, x: x + math.nan, mi.InvalidError, "argument 2 is NaN"),
        (lambda g, x: g.iota(3) % 0, mi.InvalidError, "divided by 0"),
        (lambda g, x: x + "1", TypeError, "of type str"),
        (lambda g, x: bool(x < 1), TypeError, "use select"),
        (lambda g, x: mi.new_kernel_graph().exp(x), mi.InvalidError, "another graph"),
        (lambda g, x: g.new_input((2, 0)), mi.InvalidError, "axis 1 has extent 0"),
        (lambda g, x: g.new_input((2,), (1, 1)), mi.InvalidError, "do not fit the shape"),
        (lambda g, x: g.new_input((2,), dtype=torch.half), TypeError, "expected one of fata"),
        (lambda g, x: g.mark_output(x, (4, 1)), mi.UnsupportedError, "leave gaps"),
        (lambda g, x: g([torch.ones(2, 3).half()]), mi.InvalidError, "call mark_output"),
        (lambda g, x: g.superoptimize(backend="nki"), mi.UnsupportedError, "'nki'"),
        (lambda g, x: mi.set_gpu_device_id(-1), mi.InvalidError, "is -1"),
    ],
)
def test_a_refused_step_names_its_fault_and_leaves_the_graph_usable(step, error, message):
    graph = mi.new_kernel_graph()
    x = graph.new_input((2, 3))
    with pytest.raises(error, match=message):
        step(graph, x)
    graph.mark_output(x + 1)
    assert_same(graph([torch.ones(2, 3).half()])[0], torch.full((2, 3), 2).half())


def test_bad_inputs_are_named():
    x, w = torch.randn(2, 4), torch.randn(4, 3)
    graph = product(x, w)
    graph([x, w])
    for inputs, error, message in [
        ([x], mi.InvalidError, "there are 1 inputs, but the graph has 2"),
        ([], mi.InvalidError, "there are 0 inputs"),
        ([x, w.T], mi.InvalidError, r"input 1 has the shape \[3, 4\], expected \[4, 3\]"),
        ([x.double(), w], mi.InvalidError, "input 0 has the dtype float64, expected float32"),
        ([x.numpy().astype(">f4"), w.numpy()], mi.InvalidError, "the dtype >f4"),
        ([x, w.to("meta")], mi.InvalidError, "input 1 is on meta, but input 0 is on cpu"),
        ([x.to("meta"), w.to("meta")], mi.InvalidError, "on meta, expected cpu or cuda"),
        ([x, [1.0]], TypeError, "input 1 is of type list"),
        (x, TypeError, "expected a list"),
    ]:
        with pytest.raises(error, match=message):
            graph(inputs)
    with pytest.raises(mi.InvalidError, match="not on a GPU"):
        graph([x, w], stream=0)


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_only_gapped_and_misaligned_tensors_are_copied(launches, kind):
    graph = graph_of(lambda g, a: a * 2, torch.empty(2, 3, 4))
    for x, copied in [
        (torch.randn(2, 3, 4), False),
        (torch.randn(4, 2, 3).permute(1, 2, 0), False),
        (torch.randn(3, 3, 4)[1:], False),
        (torch.randn(25)[1:].view(2, 3, 4), True),
        (torch.randn(25)[1:].view(4, 2, 3).permute(1, 2, 0), True),
        (torch.randn(2, 3, 8)[..., ::2], True),
        (torch.randn(4).expand(2, 3, 4), True),
    ]:
        (y,) = graph([kind(x)])
        assert type(y) is type(kind(x))
        assert_same(torch.as_tensor(y), x * 2)
        assert (launches[-1][1][0] != x.data_ptr()) == copied
    assert len({program for program, _ in launches}) == 2


def test_a_negated_view_is_read_as_pytorch_reads_it():
    x = torch._neg_view(torch.randn(4))
    assert_same(run(lambda g, a: a * 2, x), x * 2)


def test_numpy_may_run_backwards():
    x = np.arange(8, dtype=np.float16)[::-1]
    assert (graph_of(lambda g, a: a + 1, torch.empty(8).half())([x])[0] == x + 1).all()


def test_outputs_have_their_strides_and_the_graph_may_grow():
    x = torch.randn(2, 3, 4, requires_grad=True)
    graph = mi.new_kernel_graph()
    (a,) = declare(graph, [x])
    graph.mark_output(a + 1, strides=(3, 1, 6))
    assert graph([x])[0].stride() == (3, 1, 6)
    graph.mark_output(graph.cast(a * 9, mi.int64), strides=(1, 8, 2))
    for y, expected in zip(graph([x]), [x + 1, (x * 9).long()], strict=True):
        assert_same(y, expected)


class Foreign:
    """A tensor of a library that offers nothing but DLPack."""

    def __init__(self, inner):
        self.inner = inner
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(tensor):
        return Foreign(torch.from_dlpack(tensor))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dlpack_passes_without_copies(launches, dtype):
    x, w = torch.randn(2, 8).to(dtype), torch.randn(3, 8).to(dtype).T
    graph = product(x, w)
    (y,) = graph([Foreign(x), Foreign(w)])
    assert_product(y.inner, x, w)
    assert launches[-1][1] == [x.data_ptr(), w.data_ptr(), y.inner.data_ptr()]
    assert_product(graph([x, Foreign(w)])[0], x, w)


def test_threads_may_share_a_graph():
    xs, w = torch.randn(64, 8, 64), torch.randn(64, 64)
    graph = product(xs[0], w)
    with ThreadPoolExecutor(4) as pool:
        assert_product(torch.stack(list(pool.map(lambda x: graph([x, w])[0], xs))), xs, w)


@pytest.fixture
def compiles(monkeypatch):
    """The programs that are opened. Each is slow enough for other threads to come by."""
    seen = []
    begin = Program.__init__

    def record(self, *rest):
        seen.append(self)
        time.sleep(0.2)
        begin(self, *rest)

    monkeypatch.setattr(Program, "__init__", record)
    return seen


def test_threads_compile_a_first_call_once(compiles):
    x = torch.randn(4, 4)
    graph = product(x, x)
    with ThreadPoolExecutor(4) as pool:
        for (y,) in pool.map(graph, [[x, x], [x.numpy(), x.numpy()]] * 2):
            assert_product(torch.as_tensor(y), x, x)
    assert len(compiles) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_does_not_wait_for_its_parents_compiler(monkeypatch):
    x = np.eye(4, dtype=np.float32)
    graph = product(*map(torch.from_numpy, (x, x)))
    entered, forked = threading.Event(), threading.Event()
    begin = Program.__init__

    def stall(self, *rest):
        if not entered.is_set():
            entered.set()
            forked.wait()
        begin(self, *rest)

    monkeypatch.setattr(Program, "__init__", stall)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(graph, [x, x])
        assert entered.wait(60)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(int((graph([x, x])[0] != x).any()))
            finally:
                os._exit(1)
        forked.set()
        assert (first.result()[0] == x).all()
    assert os.waitpid(child, 0)[1] == 0


def test_a_graph_can_be_copied_after_a_refused_call():
    x = torch.randn(4, 4)
    graph = product(x, x)
    with pytest.raises(mi.InvalidError, match="there are 1 inputs"):
        graph([x])
    assert_product(copy.deepcopy(graph)([x, x])[0], x, x)


def test_pickles_of_release_0_1_0_load():
    """That release wrote the file, with the graph relu(x @ x) after a refused call."""
    stored = pickle.loads(GOLDEN.with_name("objects.pickle").read_bytes())
    graph, x = stored["graph"], torch.randn(4, 4)
    graph.mark_output(stored["input"] * 2)
    for each in graph, pickle.loads(pickle.dumps(graph)):
        y, doubled = each([x])
        assert_computes(y, lambda x: (x @ x).relu(), x)
        assert_same(doubled, x * 2)
    logprobs = [mi.Logprobs(token=1, logprob=-0.5, top={1: -0.5})]
    assert stored["reply"] == mi.Reply(text="a", tokens=[1], prompt_tokens=[2], logprobs=logprobs)
    assert stored["verdict"].verdict == "equal"
    assert isinstance(stored["error"], mi.InvalidError)


def test_a_graphs_programs_end_with_it(launches):
    x = torch.randn(4, 4)
    product(x, x)([x, x])
    program = weakref.ref(launches.pop()[0])
    gc.collect()
    assert program() is None


def test_neither_pytorch_nor_numpy_is_needed():
    script = (
        "import sys; sys.modules.update(torch=None, numpy=None); import fata\n"
        "g = fata.new_kernel_graph(); g.mark_output(g.new_input([4]) + 1)\n"
        "assert fata.equivalent(g, g)"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


def test_equivalent_gives_the_bound_or_the_element():
    x, w = torch.empty(2, 4), torch.empty(4, 3)
    plain = graph_of(lambda g, a, b: (a * 2) @ b, x, w)
    other = mi.new_kernel_graph()
    y = other.new_input((2, 4)) @ other.new_input((4, 3), strides=(1, 4))
    other.mark_output(y + y, strides=(1, 2))
    same = mi.equivalent(plain, other)
    assert same and same.verdict == "equal" and "probability" in same.detail
    differs = mi.equivalent(plain, product(x, w))
    assert not differs and differs.verdict == "different" and "y0[0, 0]" in differs.detail
    odd = graph_of(lambda g, a: g.sin(-a), x), graph_of(lambda g, a: -g.sin(a), x)
    assert not mi.equivalent(*odd) and mi.equivalent(*odd).verdict == "not proved"


def test_the_optimized_graph_is_the_program_that_was_searched(capsys):
    x, w = torch.randn(2, 32), torch.randn(16, 32).T
    graph = mi.new_kernel_graph()
    a = graph.exp(graph.new_input(x.shape, dtype=mi.float32))
    graph.sin(a)
    graph.mark_output(a @ graph.new_input(w.shape, w.stride(), mi.float32))
    optimized = graph.superoptimize(config="mlp", backend="cpu", imaps=[(0, -1, -1)])
    assert_computes(optimized(inputs=[x, w])[0], lambda a, b: a.exp() @ b, x, w)
    assert not capsys.readouterr().out
    for cached in (True, False):
        optimized.superoptimize(backend="cpu", verbose=True, use_cached_graphs=cached)
        assert ("optimized before" in capsys.readouterr().out) == cached


def test_ctrl_c_stops_a_search(monkeypatch, tmp_path, ctrl_c):
    """The search is held at its first report until the interrupt has been noticed."""
    wrap = compiler.LineFn

    def interrupting(callback):
        def on_line(*arguments):
            if callback(*arguments):
                os.kill(os.getpid(), signal.SIGINT)
            deadline = time.monotonic() + 30
            while callback(*arguments) and time.monotonic() < deadline:
                pass
            return False

        return wrap(on_line)

    monkeypatch.setattr(compiler, "LineFn", interrupting)
    x, w = torch.empty(8, 256), torch.empty(256, 256)
    graph = graph_of(lambda g, a, b, c: g.silu(g.rms_norm(a, 256) @ b) @ c, x, w, w)
    with pytest.raises(KeyboardInterrupt):
        graph.superoptimize(backend="cpu")
    assert not list(tmp_path.glob("cache/fata/tuning/*.json"))


def test_source_is_generated_for_a_target_and_a_layout():
    graph = product(torch.empty(8, 64).half(), torch.empty(64, 64).half())
    codes = {
        mi.generate_cuda_program(graph.cygraph, target_cc=cc, input_strides=strides)["code"]
        for cc, strides in [(90, None), (90, [(64, 1)] * 2), (90, [(64, 1), (1, 64)]), (80, None)]
    }
    assert len(codes) == 3 and all("__global__" in code for code in codes)
    with pytest.raises(mi.FataError, match="sm_35"):
        mi.generate_cuda_program(graph, target_cc=35)


def test_json_matches_its_golden_file(tmp_path):
    graph = mi.new_kernel_graph()
    w = graph.new_input((6, 4), strides=(1, 6), dtype=mi.bfloat16)
    rows = graph.gather(w, 0, graph.new_input((3,), dtype=mi.int64))
    scores = graph.clamp(rows @ graph.transpose(w, (1, 0)) * 0.5, -math.inf, 2)
    graph.mark_output(scores, strides=(1, 3))
    graph.to_json(GOLDEN if os.environ.get("FATA_UPDATE_GOLDEN") else tmp_path / "graph.json")
    loaded = mi.new_kernel_graph()
    loaded.from_json(GOLDEN)
    for each in (graph, loaded):
        each.to_json(tmp_path / "again.json")
        assert (tmp_path / "again.json").read_text() == GOLDEN.read_text()
    table, ids = torch.randn(6, 4).bfloat16(), torch.tensor([5, 0, 2])
    (y,) = loaded([table, ids])
    assert_computes(y, lambda t: (t[ids] @ t.T * 0.5).clamp(max=2), table)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": 2}, mi.UnsupportedError, "the format is 2"),
        ({"inputs": [{"dims": [2]}]}, mi.InvalidError, "'order' is missing"),
        ({"inputs": 3}, mi.InvalidError, "not a saved graph"),
        ({"statements": [["exp", "v7"]]}, mi.InvalidError, "'v7' is missing"),
        ({"statements": [["frob", "x0"]]}, mi.InvalidError, "unknown function frob"),
        ({"statements": [["exp(1)\n", "x0"]]}, mi.InvalidError, "is no operator"),
        ({"outputs": [{"value": "x0", "order": [0, 0]}]}, mi.InvalidError, "not a permutation"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, error, message):
    path = tmp_path / "damaged.json"
    path.write_text(json.dumps(json.loads(GOLDEN.read_text()) | change))
    with pytest.raises(error, match=f"damaged.json: .*{message}"):
        mi.new_kernel_graph().from_json(path)


def test_dot_needs_no_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = product(torch.empty(8, 64), torch.empty(64, 64))
    graph.visualize(tmp_path / "plain.v1")
    dot = (tmp_path / "plain.v1.dot").read_text()
    for word in ("kernel graph", "block graph", "thread graph", "imap", "fmap", "omap"):
        assert word in dot
    with pytest.raises(mi.UnsupportedError, match="needs Graphviz"):
        graph.visualize(tmp_path / "plain.svg")


@needs_graphviz
def test_graphviz_draws(tmp_path):
    graph = product(torch.empty(8, 64), torch.empty(64, 64))
    graph.visualize(tmp_path / "a.svg")
    graph.visualize(str(tmp_path / "b"))
    assert "thread graph" in (tmp_path / "a.svg").read_text()
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


@needs_graphviz
def test_names_stay_text_in_a_picture():
    name = '<b>"]; \\N &lt; é\\'
    quoted = json.dumps(name, ensure_ascii=False)
    text = f"fata 1\ninput {quoted}: f32[4] as x\nscope {quoted}\noutput y = exp(x)\n"
    dot = compiler.emit(text, "dot").encode()
    svg = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg"], input=dot))
    assert sum(name in line for line in svg.itertext()) == 3


@pytest.mark.parametrize(("name", "first"), [("rmsnorm_linear", "error"), ("block_graph", "equal")])
def test_examples(capsys, name, first):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    words = capsys.readouterr().out.split()
    assert words[0] == first and float(words[-1]) < 1e-2


def gpu_product():
    x, w = torch.randn(8, 256).bfloat16().cuda(), (torch.randn(64, 256) / 16).bfloat16().cuda().T
    return product(x, w), x, w


@needs_gpu
def test_cuda_runs_on_the_callers_stream(launches):
    graph, x, w = gpu_product()
    assert_product(graph([x, w])[0], x, w)
    assert launches[-1][1][:2] == [x.data_ptr(), w.data_ptr()]
    stream = torch.cuda.Stream()
    for given in (None, stream, stream.cuda_stream):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            x.neg_()
        with torch.cuda.stream(stream if given is None else None):
            (y,) = graph([x, w], stream=given)
        stream.synchronize()
        assert_product(y, x, w)
    with pytest.raises(mi.InvalidError, match="input 1 is on cpu"):
        graph([x, w.cpu()])


@needs_gpu
def test_cuda_graphs_capture_a_call():
    graph, x, w = gpu_product()
    graph([x, w])
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        (y,) = graph([x, w])
    x.neg_()
    captured.replay()
    assert_product(y, x, w)


@needs_gpu
def test_cuda_takes_dlpack():
    graph, x, w = gpu_product()
    assert_product(graph([Foreign(x), Foreign(w)])[0].inner, x, w)


def test_a_call_takes_what_mirages_scripts_pass():
    graph = mi.new_kernel_graph()
    x, gain = graph.new_input((1, 6)), graph.new_input((1, 6))
    w = graph.new_input((6, 4), strides=(1, 6))
    assert graph.cygraph.get_input_dtensor_shape_and_stride(graph.get_input_dtensors()[2]) == (
        (6, 4),
        (1, 6),
    )
    tensors = [torch.randint(4, shape).half() for shape in ((1, 1, 6), (12,), (6, 4))]
    tensors[1] = tensors[1][::2]
    (y,) = graph(inputs=tensors, outputs=[x * gain @ w], num_warp_groups=2, pipeline_stages=4)
    assert torch.equal(y, tensors[0][0] * tensors[1] @ tensors[2])
    with pytest.raises(TypeError, match="num_warps"):
        graph(inputs=tensors, num_warps=2)
