"""`fata optimize`, its stored results, and called programs against PyTorch, on the CPU."""

import ctypes as c
import json
import re
import shutil
from pathlib import Path

import libfata
import numpy as np
import pytest
import torch
from conftest import ROOT
from fata._abi import LineFn, ProgramOptions, Stop, Verdict
from fata_cli import TINY_LLAMA, Fata, Terminal, random_model
from libfata import Ask, FataError, Layout, Model, Program
from program_cases import EXAMPLES, FUNCTIONS, attention, rms, shrunken
from tolerance import assert_as_good_as_eager

GOLDEN = ROOT / "tests/golden/tuning"
ATTENTION = GOLDEN / "attention.fata"
MODEL = f"random:{GOLDEN / 'config.json'}"
# Users have files like these, so they are never renamed or written again. The model's has a recipe
# for every piece, with split sums, whether or not those would win.
STORED_FOR_CPU = "e2a10dbd8ff122283d382250d2d5036b.json"
STORED_FOR_SM_90 = "4a269abf491d237952f1808df586b478.json"
STORED_FOR_MODEL = "4ca4f8a64e1360157345d5305ea4d04e.json"
STORED_FOR_F16_MODEL = "acbebae6008b1e922f8ca976ece0cb88.json"
STORED_FOR_ROUNDING = "74f4967d60da44a89efb8e5663eb5ca4.json"

# A result is found by the number of threads too.
THREADS = 2
CPU = ("--device", "cpu", "--threads", THREADS)
SM_90 = ("--arch", "sm_90")
FIX = "delete the file, or optimize again with --again"
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "i32": torch.int32}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch) -> Path:
    """The folder of stored results, which does not exist yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("FATA_CUDA_TARGET", raising=False)
    return tmp_path / "cache/fata/tuning"


@pytest.fixture
def exact_products(monkeypatch):
    """With AVX-512 BF16, a softmax's weights are rounded to bf16, which a result in f32 shows."""
    monkeypatch.setenv("FATA_CPU_ROUTINES", "portable")


@pytest.fixture
def fata(build_dir):
    return Fata(build_dir)


@pytest.fixture
def write(tmp_path):
    def write_program(text, name="program"):
        path = tmp_path / f"{name}.fata"
        path.write_text(text)
        return path

    return write_program


def only_file(store):
    (path,) = store.iterdir()
    return path


def install(store, name):
    store.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(GOLDEN / name, store / name))


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def refusal(status, function, *args, **options):
    with pytest.raises(FataError) as caught:
        function(*args, **options)
    assert caught.value.status == status, caught.value
    return str(caught.value)


def random_tensors(program, deviation=0.5):
    """Outputs start as NaN, so that an element that is not written shows."""
    torch.manual_seed(0)
    return [
        (torch.randn(t.dims) * (torch.nan if t.role == "output" else deviation)).to(TYPES[t.type])
        for t in program.layouts
    ]


def launch(program, tensors):
    program.launch([t.data_ptr() for t in tensors])


def assert_near(found, function, *inputs):
    """The CPU computes in f32, and rounds only its results."""
    eager, exact = (function(*(x.to(t) for x in inputs)) for t in (torch.float32, torch.float64))
    assert_as_good_as_eager(found, eager.to(found.dtype).view(found.shape), exact)


def checked_call(library, path, function, deviation=0.5, **options):
    with Program(library, path, threads=THREADS, **options) as program:
        *inputs, y = tensors = random_tensors(program, deviation)
        launch(program, tensors)
    assert_near(y, function, *inputs)
    return y


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "layer"])
def test_optimized_example_matches_pytorch(fata, library, store, write, name):
    path = write(shrunken(name, width=70, positions=150))
    checked_call(library, path, FUNCTIONS[name])
    result = fata.json("optimize", path, *CPU, "--no-default", "--json")
    assert (result["verdict"], result["stop"], result["timed"]) == ("equal", "exhausted", True)
    assert json.loads(only_file(store).read_text())["pieces"]
    checked_call(library, path, FUNCTIONS[name])


@pytest.mark.parametrize(
    "result", ["matmul(softmax(s, -1), v)", "matmul(exp(s), v) / sum(exp(s), -1)"]
)
def test_attention_is_right_with_scores_in_the_hundreds(fata, library, write, result):
    path = write(
        "fata 1\ninput q: f32[2, 3, 16]\ninput k: f32[2, 300, 16]\ninput v: f32[2, 300, 16]\n"
        f"s = matmul(q, transpose(k)) / 4\noutput y = {result}"
    )

    def oracle(q, k, v):
        assert (q @ k.mT / 4).amax(-1).min() > 200
        return attention(q, k, v)

    fata("optimize", path, *CPU, "--no-default")
    checked_call(library, path, oracle, deviation=14)


@pytest.mark.parametrize(
    ("where", "source"), [(CPU, "timed on CPU, 2 threads.*"), (SM_90, "by the cost model alone")]
)
def test_report(fata, store, where, source):
    result = fata("optimize", ATTENTION, *where)
    searched, *rows, winner, times, stored = result.stdout.decode().splitlines()
    assert re.fullmatch(
        r"searched 1 distinct piece in [\d.]+ s: \d+ states visited, \d+ kept, \d+ kernels priced; "
        "stopped because nothing was left to try",
        searched,
    )
    labels = dict(re.fullmatch(r" *(\d+) +[\d.]+ us  (.+?): .+", row).groups() for row in rows)
    assert labels["0"] == "default" and "formula 1" in labels.values()
    assert re.fullmatch(r"winner (\d+): equal: .*; error against float64 .*", winner)[1] in labels
    assert re.fullmatch(rf"before [\d.]+ us, after [\d.]+ us \([\d.]+x\), {source}", times)
    assert stored == f"stored in {only_file(store)}"
    assert result.stderr == ""


def test_a_default_of_separate_launches_is_checked_and_stored(fata, store, write):
    path = write(
        "fata 1\ninput x: bf16[300, 512]\nweight w: bf16[512, 512]\nweight v: bf16[512, 512]\n"
        "output y = bf16(linear(bf16(relu(linear(x, w))), v))"
    )
    default = fata("compile", path, "--emit", "mugraph").stdout
    report = fata("optimize", path, *SM_90).stdout.decode()
    assert "default: tiles, tiles; separate launches\n" in report
    error = re.search(r"winner 0: equal: .*; error against float64 (\S+?),? ", report)[1]
    assert 0 < float(error) < 2**-7
    assert json.loads(only_file(store).read_text())["pieces"] == []
    assert fata("compile", path, "--emit", "mugraph").stdout == default


def test_json_has_the_figures_and_the_report_moves_to_stderr(fata):
    result = fata("optimize", ATTENTION, *SM_90, "--json")
    figures = json.loads(result.stdout)
    assert list(figures) == [
        *["reused", "timed", "stop", "verdict", "states", "search_seconds"],
        *["before_us", "after_us"],
    ]
    assert list(figures.values())[:4] == [False, False, "exhausted", "equal"]
    assert f" {figures['states']} states visited" in result.stderr
    times = re.search(r"before (\S+) us, after (\S+) us", result.stderr).groups()
    expected = [figures["before_us"], figures["after_us"]]
    assert [float(us) for us in times] == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("where", [CPU, SM_90])
def test_a_result_is_reused_until_again(fata, store, write, where):
    first = fata.json("optimize", ATTENTION, *where, "--json")
    stored = only_file(store).read_bytes()
    # It is found by the graph, and not by the file's name or text.
    copy = write(ATTENTION.read_text() + "# A comment.\n")
    second = fata.json("optimize", copy, *where, "--json")
    assert (first["reused"], second["reused"], second["states"]) == (False, True, 0)
    assert second["after_us"] == pytest.approx(first["after_us"], abs=0.002)
    report = fata("optimize", copy, *where).stdout.decode()
    assert report.startswith("optimized before, with the verdict equal\n")
    assert only_file(store).read_bytes() == stored
    third = fata.json("optimize", copy, *where, "--again", "--json")
    assert (third["reused"], third["states"]) == (False, first["states"])


def test_other_programs_and_targets_have_their_own_results(fata, store, write):
    longer = write(ATTENTION.read_text().replace("520", "521"))
    one_thread = ("--device", "cpu", "--threads", 1)
    runs = [(ATTENTION, *where) for where in (CPU, one_thread, SM_90, ("--arch", "sm_80"))]
    for words in [*runs, (longer, *CPU)]:
        assert not fata.json("optimize", *words, "--json")["reused"]
    assert len(list(store.iterdir())) == 5


def test_a_result_from_another_device_is_timed_again(fata, store):
    fata("optimize", ATTENTION, *CPU)
    edit(only_file(store), timed_on="Another CPU")
    assert not fata.json("optimize", ATTENTION, *CPU, "--json")["reused"]
    assert "Another CPU" not in only_file(store).read_text()


def test_an_experiment_does_not_stand_for_a_whole_search(fata, write):
    path = write(shrunken("gated_mlp"))

    def optimize(*flags):
        return fata.json("optimize", path, *CPU, "--json", *flags)

    pruned = optimize()
    unpruned = optimize("--no-pruning")
    assert (unpruned["reused"], unpruned["stop"], unpruned["verdict"]) == (False, "states", "equal")
    assert unpruned["states"] > 100 * pruned["states"]
    assert not optimize()["reused"]
    assert not optimize("--no-default")["reused"]
    assert not optimize()["reused"]
    assert optimize()["reused"]


def test_an_estimate_never_replaces_a_timed_result(fata, store):
    path = install(store, STORED_FOR_SM_90)
    edit(path, timed_on="Some H100")
    stored = path.read_bytes()
    result = fata.json("optimize", ATTENTION, *SM_90, "--json")
    assert result["reused"] and result["timed"]
    for flag in ("--again", "--no-default", "--no-pruning"):
        message = fata("optimize", ATTENTION, *SM_90, flag, status=1).stderr
        assert f"{path} was timed on Some H100, and an estimate would replace it" in message
    assert path.read_bytes() == stored


@pytest.mark.parametrize("no_default", [False, True])
@pytest.mark.usefixtures("exact_products")
def test_a_spent_budget_still_gives_a_right_result(library, no_default):
    result, report = library.optimize(
        ATTENTION, device=b"cpu", threads=THREADS, budget_seconds=1e-9, no_default=no_default
    )
    assert (result.stop, result.verdict) == (Stop.BUDGET, Verdict.EQUAL)
    assert "stopped because the time budget ended" in report
    assert ("winner 0:" in report) != no_default
    checked_call(library, ATTENTION, attention)


def test_a_search_that_its_budget_cut_goes_on_under_a_larger_one(library):
    def optimize(seconds):
        options = {"device": b"cpu", "threads": THREADS, "budget_seconds": seconds}
        return library.optimize(ATTENTION, **options)[0]

    assert optimize(1e-9).stop == Stop.BUDGET
    assert optimize(1e-9).reused
    longer = optimize(500)
    assert not longer.reused and longer.stop != Stop.BUDGET
    assert optimize(1000).reused


@pytest.mark.parametrize("name", [ATTENTION, MODEL], ids=["program", "model"])
def test_the_callback_cancels_and_nothing_is_stored(library, store, name):
    calls = []
    on_line = LineFn(lambda user, line: bool(calls.append((user, line))))
    message = refusal(
        libfata.CALL_CANCELLED, library.optimize, name, device=b"cpu", on_line=on_line, user=7
    )
    assert message == "the optimization was cancelled"
    assert calls == [(7, b"searching: 0 states visited")]
    assert not store.exists()


def test_a_terminal_gets_a_progress_line_that_is_erased(fata):
    with Terminal(fata.command("optimize", ATTENTION, *CPU)) as terminal:
        assert re.fullmatch(
            r"searching: 0 states visited(\r\x1b\[K[^\r\n]*)*\r\x1b\[K", terminal.read_until()
        )
        assert terminal.process.stdout.read().startswith(b"searched 1 distinct piece")
        assert terminal.process.wait() == 0


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (ATTENTION, {"budget_seconds": -1}, "the budget is -1 s, expected 0 to 1000000"),
        (ATTENTION, {"budget_seconds": np.nan}, "the budget is nan s"),
        (ATTENTION, {"threads": 257}, "257 threads; expected 1 to 256"),
        (ATTENTION, {"device": b"cpu", "arch": b"sm_90"}, "both a device and an architecture"),
        (MODEL, {"arch": b"sm_90"}, "an architecture is only for programs"),
        (MODEL, {"no_default": True}, "leaving out the default is only for programs"),
    ],
)
def test_bad_options_are_refused(library, store, name, options, cause):
    assert cause in refusal(libfata.INVALID, library.optimize, name, **options)
    assert not store.exists()


def test_the_command_names_what_is_wrong(fata, tmp_path, write):
    def message(*words, status=1, **options):
        return fata("optimize", *words, status=status, **options).stderr

    assert "unknown architecture sm_70" in message(ATTENTION, "--arch", "sm_70")
    assert "--budget" in message(ATTENTION, "--budget", 0, status=2)
    assert str(tmp_path / "absent.fata") in message(tmp_path / "absent.fata")
    assert "line 2, column 12: x is not defined" in message(write("fata 1\noutput y = x"))
    no_folder = write("")
    assert str(no_folder) in message(ATTENTION, *CPU, env={"XDG_CACHE_HOME": str(no_folder)})


@pytest.mark.parametrize("level", ["mugraph", "dot", "cuda"])
def test_compile_uses_the_stored_result(fata, store, write, level):
    path = write(shrunken("lora", width=256, outputs=512))

    def emitted(arch="sm_90"):
        return fata("compile", path, "--emit", level, "--arch", arch).stdout

    default, other_card = emitted(), emitted("sm_80")
    fata("optimize", path, *SM_90, "--no-default")
    assert emitted() != default
    assert emitted("sm_80") == other_card
    only_file(store).unlink()
    assert emitted() == default


def test_a_program_describes_its_tensors(library, write):
    path = write(
        "fata 1\nweight w: f16[5, 3]\ninput x: bf16[2, 3]\n"
        "output y = linear(x, w)\ninput n: i32[4]\noutput m = n + 1"
    )
    with Program(library, path) as program:
        assert program.layouts == [
            Layout("w", "weight", "f16", 0, [5, 3], [3, 1]),
            Layout("x", "input", "bf16", 0, [2, 3], [3, 1]),
            Layout("n", "input", "i32", 0, [4], [1]),
            Layout("y", "output", "f32", 0, [2, 5], [5, 1]),
            Layout("m", "output", "i32", 0, [4], [1]),
        ]
        # Each launch has other addresses and values.
        launches = [random_tensors(program, deviation) for deviation in (5, 50)]
        for tensors in launches:
            launch(program, tensors)
    for w, x, n, y, m in launches:
        assert_near(y, torch.nn.functional.linear, x, w)
        assert m.equal(n + 1)


class Pages:
    """A cache's memory, laid out as its description says."""

    def __init__(self, layout, table, values):
        self.table = table.long()
        self.memory = torch.zeros(table.numel() * layout.strides[0], dtype=values.dtype)
        extents = [table.numel(), layout.page_length, *layout.dims[2:]]
        self.pages = self.memory.as_strided(extents, layout.strides)
        self.pages[self.table] = values.unflatten(1, (-1, layout.page_length))

    def values(self):
        return self.pages[self.table].flatten(1, 2)


@pytest.mark.parametrize("optimized", [False, True])
def test_a_layer_keeps_its_paged_state_from_call_to_call(fata, library, write, optimized):
    path = write(shrunken("layer"))
    if optimized:
        fata("optimize", path, *CPU, "--no-default")
    with Program(library, path, threads=THREADS) as program:
        layouts = {t.name: t for t in program.layouts}
        assert [layouts[name].role for name in ("position", "keys")] == ["step", "state"]
        tensors = dict(zip(layouts, random_tensors(program), strict=True))
        tensors["request"] = torch.tensor([2, 0, 1], dtype=torch.int32)
        tensors["pages"] = torch.tensor([[4, 1], [0, 5], [3, 2]], dtype=torch.int32)
        caches = {n: Pages(layouts[n], tensors["pages"], tensors[n]) for n in ("keys", "values")}
        # The last row crosses into its second page.
        for positions in ([16, 0, 8], [17, 1, 9]):
            tensors["position"] = torch.tensor(positions, dtype=torch.int32)
            tensors |= {name: cache.values() for name, cache in caches.items()}
            launch(program, (tensors | {n: cache.memory for n, cache in caches.items()}).values())
            *inputs, y = tensors.values()
            exact = FUNCTIONS["layer"](*(x.double() for x in inputs))
            assert_as_good_as_eager(y, exact.to(y.dtype), exact)
            for name, cache in caches.items():
                changed = (cache.values() != tensors[name]).flatten(2).any(-1).nonzero().tolist()
                assert changed == [[0, positions[1]], [1, positions[2]], [2, positions[0]]]
            x, gain, wv = (tensors[name] for name in ("x", "attention_gain", "wv"))
            appended = caches["values"].values()[[2, 0, 1], positions]
            assert_near(appended, lambda x, gain, wv: rms(x, gain) @ wv.T, x, gain, wv)


def test_opening_refuses_with_a_reason(library, tmp_path, write):
    def message(path, status=libfata.INVALID, **options):
        return refusal(status, Program, library, path, **options)

    for device in (None, b"auto"):
        assert (
            message(ATTENTION, device=device) == "a program needs its device: cpu, cuda or cuda:N"
        )
    assert "tpu" in message(ATTENTION, device=b"tpu")
    assert "-1" in message(ATTENTION, threads=-1)
    assert str(tmp_path / "absent.fata") in message(tmp_path / "absent.fata", libfata.IO)
    assert "line 2, column 12: x is not defined" in message(write("fata 1\noutput y = x"))
    unsized, handle = ProgramOptions(size=0, device=b"cpu"), c.c_void_p(1)
    arguments = bytes(ATTENTION), c.byref(unsized), c.byref(handle)
    cause = refusal(libfata.INVALID, library.call, "fata_program_open", *arguments)
    assert cause.startswith("fata_program_options.size is 0") and not handle


@pytest.mark.usefixtures("exact_products")
def test_launching_refuses_with_a_reason_and_the_program_works_on(library):
    with Program(library, ATTENTION) as program:
        tensors = random_tensors(program)
        q, k, v, y = (t.data_ptr() for t in tensors)
        for addresses, cause in [
            ([q, k, v], "there are 3 addresses, but the program has 4 tensors"),
            ([q, k, v, y, y], "there are 5 addresses, but the program has 4 tensors"),
            ([q, None, v, y], "the address of k is NULL"),
            ([q, k, v, y + 4], "the address of y is no multiple of 16"),
        ]:
            assert refusal(libfata.INVALID, program.launch, addresses) == cause
        nothing = "fata_program_launch", None, c.c_size_t(4), None
        assert "addresses" in refusal(libfata.INVALID, program.call, *nothing)
        assert tensors[-1].isnan().all()
        launch(program, tensors)
    assert_near(tensors[-1], attention, *tensors[:-1])
    assert "NULL" in refusal(libfata.INVALID, library.call, "fata_program_wait", None, None)
    assert not library.dll.fata_program_tensor(None, c.c_size_t(0))
    library.dll.fata_program_close(None)


def logits_of(library, name):
    with Model(library, name, threads=THREADS) as model:
        return model.logits([7 * i % 300 for i in range(21)])


def check_tuned_model(library, name, untuned):
    logits = logits_of(library, name)
    assert np.linalg.norm(logits - untuned) <= 2**-8 * np.linalg.norm(untuned)
    asks = [Ask([(11 * i + j) % 300 for j in range(1 + 3 * i % 7)], 9 + i, True) for i in range(16)]
    with Model(library, name, threads=THREADS, kv_tokens=2048) as model:
        alone = [model.batch([ask])[0] for ask in asks]
        for count in (2, 3, 7, 16):
            assert model.batch(asks[:count]) == alone[:count]
    return logits


def test_an_optimized_model_keeps_its_logits_and_ignores_batch_mates(fata, library, tmp_path):
    name = random_model(tmp_path, TINY_LLAMA | {"max_position_embeddings": 128})
    untuned = logits_of(library, name)
    result = fata("optimize", name, *CPU, "--json")
    assert result.stderr.startswith("1 row, kernels\nsearched ")
    figures = json.loads(result.stdout)
    assert (figures["reused"], figures["timed"], figures["verdict"]) == (False, True, "equal")
    assert fata.json("optimize", name, *CPU, "--json")["reused"]
    check_tuned_model(library, name, untuned)


@pytest.mark.usefixtures("exact_products")
def test_format_1_of_a_program_on_the_cpu(library, store):
    """The stored kernels add in another order than the default's, which shows in the last bits. In
    format 1 they give way to a default that is now far faster, and in a later one they do not."""
    default = checked_call(library, ATTENTION, attention)
    path = install(store, STORED_FOR_CPU)
    assert checked_call(library, ATTENTION, attention).equal(default)
    assert path.read_bytes() == (GOLDEN / STORED_FOR_CPU).read_bytes()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2, "cut_at_seconds": 0}))
    assert not checked_call(library, ATTENTION, attention).equal(default)
    assert checked_call(library, ATTENTION, attention, no_tuning=True).equal(default)


def test_format_1_of_a_program_for_an_h100(fata, store):
    path = install(store, STORED_FOR_SM_90)
    assert fata("optimize", ATTENTION, *SM_90).stdout.decode().endswith(f"stored in {path}\n")
    assert fata("compile", ATTENTION, "--emit", "mugraph").stdout.startswith(
        b"mugraph 1 called cluster=8"
    )
    # Emitting verifies each stage.
    assert b"CLUSTER" in fata("compile", ATTENTION, "--emit", "cuda").stdout
    assert path.read_bytes() == (GOLDEN / STORED_FOR_SM_90).read_bytes()


def test_format_1_of_a_model(library, store):
    untuned = logits_of(library, MODEL)
    path = install(store, STORED_FOR_MODEL)
    assert not np.array_equal(check_tuned_model(library, MODEL, untuned), untuned)
    assert path.read_bytes() == (GOLDEN / STORED_FOR_MODEL).read_bytes()


def test_format_1_of_a_model_whose_cache_was_bf16(fata, store):
    path = install(store, STORED_FOR_F16_MODEL)
    edit(path, launches=[])
    assert str(path) in fata("bench", f"random:{GOLDEN / 'config_f16.json'}", *CPU, status=1).stderr
    install(store, STORED_FOR_F16_MODEL)
    assert fata(
        "bench", f"random:{GOLDEN / 'config_f16.json'}", *CPU, "--context", 9, "--prompt", 0
    )


def test_format_1_of_a_program_whose_cast_did_not_round(fata, library, store):
    path, program = install(store, STORED_FOR_ROUNDING), GOLDEN / "rounding.fata"
    checked_call(library, program, lambda x, w: (x - x.half()) @ w.T)
    assert path.read_bytes() == (GOLDEN / STORED_FOR_ROUNDING).read_bytes()
    assert not fata.json("optimize", program, *CPU, "--json")["reused"]
    assert json.loads(only_file(store).read_text())["format"] == 3


@pytest.mark.usefixtures("exact_products")
def test_a_recipe_for_another_canonical_form_gives_way_to_the_default(fata, library, store):
    fata("optimize", ATTENTION, *CPU, "--no-default")
    path = only_file(store)
    stored = json.loads(path.read_text())
    pieces = [piece | {"root": 1} for piece in stored["pieces"]]
    edit(path, pieces=pieces)
    with pytest.raises(FataError, match="the program does not have"):
        Program(library, ATTENTION, threads=THREADS)
    edit(path, form=stored["form"] ^ 1)
    default = checked_call(library, ATTENTION, attention, no_tuning=True)
    assert checked_call(library, ATTENTION, attention).equal(default)


def replacing(old, new):
    def damage(data):
        assert re.search(old, data)
        return re.sub(old, new, data, count=1)

    return damage


UNREADABLE = {
    "empty": (lambda data: b"", ""),
    "truncated": (lambda data: data[: len(data) // 2], ""),
    "zeroed": (lambda data: bytes(len(data)), ""),
    "a_list": (lambda data: b"[]", "found a JSON array, expected an object"),
    "no_pieces": (replacing(rb'"pieces"', b'"bits"'), '"pieces" is missing or out of range'),
    "negative": (replacing(rb'"tile": \d+', b'"tile": -1'), '"tile" is missing or out of range'),
    "newer": (replacing(rb'"format": 1', b'"format": 4'), "has format 4, and this Fata reads"),
    "newer_and_other": (lambda data: b'{"format": 4}', "upgrade Fata"),
}
UNFIT = {
    "other_operator": (replacing(rb'"mul"', b'"add"'), "does not compute it"),
    "unknown_operator": (replacing(rb'"mul"', b'"times"'), "does not compute it"),
    "other_root": (replacing(rb'"root": \d+', b'"root": 1'), "the program does not have"),
    "huge_cluster": (replacing(rb'"cluster": \d+', b'"cluster": 64'), "no clusters of 64"),
}
DAMAGES = UNREADABLE | UNFIT


@pytest.mark.parametrize("kind", DAMAGES)
@pytest.mark.usefixtures("exact_products")
def test_a_bad_file_is_named_and_left_alone(fata, library, store, kind):
    damage, cause = DAMAGES[kind]

    def opening(handle, name):
        with pytest.raises(FataError) as caught:
            handle(library, name, threads=THREADS)
        return str(caught.value)

    readers = [
        (STORED_FOR_CPU, lambda: opening(Program, ATTENTION)),
        (STORED_FOR_MODEL, lambda: opening(Model, MODEL)),
        (STORED_FOR_SM_90, lambda: fata("compile", ATTENTION, status=1).stderr),
    ]
    if kind in UNREADABLE:
        readers.append((STORED_FOR_CPU, lambda: fata("optimize", ATTENTION, *CPU, status=1).stderr))
    for name, read in readers:
        path = install(store, name)
        damaged = damage(path.read_bytes())
        path.write_bytes(damaged)
        message = read()
        assert str(path) in message and cause in message and FIX in message
        assert path.read_bytes() == damaged

    checked_call(library, ATTENTION, attention, no_tuning=True)
    assert fata("optimize", ATTENTION, *CPU, "--again")
    checked_call(library, ATTENTION, attention)


def test_optimize_does_not_vouch_for_a_recipe_that_does_not_fit(fata, store):
    path = install(store, STORED_FOR_SM_90)
    path.write_bytes(UNFIT["other_operator"][0](path.read_bytes()))
    assert FIX in fata("optimize", ATTENTION, *SM_90, status=1).stderr
