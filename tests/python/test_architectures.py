"""Kernels compile for every supported GPU, with no GPU present, and are cached."""

import re

import pytest
from fata_cli import TINY_LLAMA, Fata, random_model
from program_cases import shrunken

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
FAMILIES = ["mistral-7b", "gemma-3-1b", "phi-3-mini"]
SPILLS = pytest.mark.xfail(
    strict=True, reason="a wide step's attention needs over 168 registers, which only sm_90a gives"
)
KERNELS = [
    *[("qwen3-8b", arch, 1) for arch in ARCHITECTURES],
    ("qwen3-8b", "sm_86", 8),
    pytest.param("qwen3-8b", "sm_86", 16, marks=SPILLS),
    ("qwen3-8b", "sm_90", 16),
    ("smollm2-135m", "sm_90", 1),
    ("gpt2", "sm_90", 1),
    ("qwen3-8b --weights packed", "sm_90", 1),
    ("qwen3-8b --weights int4", "sm_86", 1),
    ("qwen3-30b-a3b", "sm_90", 1),
]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def compile_model(build_dir, cache):
    env = {"XDG_CACHE_HOME": str(cache)}
    return lambda *words: Fata(build_dir)("compile", *words, env=env)


def entries(cache):
    """An entry arrives by a rename, so a new inode shows that it was compiled again."""
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("model", "arch", "rows"), KERNELS)
def test_no_spills(compile_model, model, arch, rows):
    words = f"random:{model}".split()
    result = compile_model(*words, "--emit", "cubin", "--arch", arch, "--rows", rows)
    assert result.stdout.startswith(b"\x7fELF")
    assert b"__cuda_syscall" not in result.stdout
    assert arch in result.stderr
    assert "stages: equal" in result.stderr
    assert set(re.findall(r"(\d+) bytes spill stores", result.stderr)) == {"0"}, result.stderr


@pytest.mark.parametrize("shape", FAMILIES)
def test_families_take_the_primitives(compile_model, shape):
    source = compile_model(f"random:{shape}", "--emit", "cuda").stdout.decode()
    found = {}
    for code in source.split("\n// Block graph ")[1:]:
        name = re.search(r"first used by (?:layers\.\d+\.)?(\S+)\.", code)[1]
        found.setdefault(name, set()).update(re.findall(r"typedef (\w+)<.*> P;", code))
    wanted = {"attention": {"Attention"}}
    wanted |= {name: {"Contraction"} for name in ["q", "k", "o", "gate_up", "down", "head"]}
    assert {name: found[name] for name in wanted} == wanted


@pytest.mark.parametrize("shape", FAMILIES)
def test_prefill_attends_on_tensor_cores_and_skips_what_is_masked(compile_model, shape):
    tiles = compile_model(f"random:{shape}", "--emit", "tiles", "--rows", 512).stdout.decode()
    codes = [code for code in tiles.split("\nblock ") if " : state " in code]
    attentions = [code for code in codes if " = weigh[" in code]
    assert attentions
    for code in attentions:
        assert code.count('atom="wgmma.') == 2
        assert re.search(r"loop over=\w+ (start=.* )?limit=", code)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_prefill_step_sums_alike(compile_model, tmp_path, dtype):
    """The bits follow from the summed axes' layouts and the atoms; in f32 also from their sides."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "dtype": dtype}
    model = random_model(tmp_path, TINY_LLAMA | sizes)

    def orders(rows):
        tiles = compile_model(model, "--emit", "tiles", "--rows", rows, "--prefill").stdout.decode()
        for code in tiles.split("\nblock ")[1:]:
            for index in sorted(set(re.findall(r"= (?:sum|softmax){(i\d+)", code))):
                yield re.sub(r" by \d+", "", re.search(f"axis {index} .*", code)[0])
            yield from re.findall(r'atom="\S+', code)
            yield from re.findall(r"rows=i\d+", code) if "tf32" in code else ()

    first, *others = (list(orders(rows)) for rows in (128, 256, 512, 4096))
    assert first and others == [first] * 3


def test_wide_attention_fits_a_card_with_little_shared_memory(compile_model, tmp_path):
    path = tmp_path / "wide.fata"
    path.write_text(shrunken("mha", heads=32, queries=16, positions=4096, head_dim=128))
    tiles = compile_model(path, "--emit", "tiles", "--arch", "sm_89").stdout.decode()
    (attention,) = [code for code in tiles.split("\nblock ") if 'atom="mma.bf16"' in code]
    assert attention.count('atom="mma.bf16"') == 2 and " = weigh[" in attention
    assert int(re.search(r"resources .*shared_bytes=(\d+)", attention)[1]) <= 99 * 1024


def test_cache(compile_model, cache, tmp_path):
    (tmp_path / "small.fata").write_text("fata 1\ninput x: f32[4]\noutput y = -x")
    words = [tmp_path / "small.fata", "--emit", "cubin"]
    first = compile_model(*words)
    before = entries(cache)
    second = compile_model(*words)
    assert (second.stdout, second.stderr) == (first.stdout, first.stderr)
    assert entries(cache) == before != {}

    entry = max(before, key=lambda path: path.stat().st_size)
    whole = entry.read_bytes()
    half = len(whole) // 2
    for damaged in [whole[:half], whole[:half] + bytes([whole[half] ^ 1]) + whole[half + 1 :]]:
        entry.write_bytes(damaged)
        assert compile_model(*words).stdout == first.stdout
        assert entry.read_bytes() != damaged


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_code_does_not_depend_on_depth(compile_model, tmp_path, arch):
    def source(layers):
        model = random_model(tmp_path, TINY_LLAMA | {"num_hidden_layers": layers})
        return compile_model(model, "--emit", "cuda", "--arch", arch).stdout.decode()

    assert source(4) == source(40)
