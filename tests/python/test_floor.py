"""A kernel that the cost model puts far above its floor is reported, with the reason."""

import re

import pytest
from compile_cases import emulated  # noqa: F401
from fata_cli import Fata
from program_cases import EXAMPLES

WARNING = r"warning: kernel b\d+ \(y\) takes about (\d+) us against a floor of ([\d.]+) us: (.*)\n"
PRODUCT = "input a: bf16[1024,1024]\ninput b: bf16[1024,1024]\noutput y = bf16(matmul(a, b))"
COLUMNS = "input x: bf16[4096,4096]\ninput i: i32[4096]\noutput y = bf16(gather(x, 1, i))"
LONG_ROWS = "input x: bf16[2,30000000]\noutput y = argmax(x, 1)"
NORMED = "input x: f32[1,8000000]\noutput y = x / sum(sin(x) * cos(x), 1)"


@pytest.fixture
def report(build_dir, tmp_path):
    def compile_text(text, level="mugraph", target=""):
        (tmp_path / "p.fata").write_text(f"fata 1\n{text}")
        env = {"FATA_CUDA_TARGET": target, "XDG_CACHE_HOME": str(tmp_path)}
        return Fata(build_dir)("compile", tmp_path / "p.fata", "--emit", level, env=env).stderr

    return compile_text


@pytest.mark.parametrize(
    ("text", "target", "reason"),
    [
        (PRODUCT, "calls=megakernel", "without tensor cores, since a megakernel"),
        (COLUMNS, "", "reads bf16[4096,4096] in scattered pieces of 2 bytes"),
        (LONG_ROWS, "", "tiles for only 2 of 132 SMs"),
        (NORMED, "calls=megakernel", "times over"),
    ],
)
def test_the_reason_is_named(report, text, target, reason):
    estimate, floor, why = re.fullmatch(WARNING, report(text, target=target)).groups()
    assert int(estimate) > max(19, 4 * float(floor) - 1)
    assert reason in why


def test_the_floor_is_near_what_the_card_allows(report):
    """An H100 moves 3.35 TB/s and does 989 TFLOP/s on paper. A launch adds about 1 us."""
    for text, target, least_us in [
        (COLUMNS, "", 2 * 2 * 4096**2 / 3.35e6),
        (PRODUCT, "calls=megakernel", 2 * 1024**3 / 989e6),
    ]:
        floor = float(re.fullmatch(WARNING, report(text, target=target))[2])
        assert least_us < floor < 1.5 * least_us + 2


def test_each_level_from_the_mugraph_on_reports(report):
    assert report(COLUMNS, "graph") == report(COLUMNS, "canonical") == ""
    (first,) = {report(COLUMNS, level) for level in ("mugraph", "dot", "tiles", "plan", "cuda")}
    assert first and report(COLUMNS, "cubin").startswith(first + "stages: equal")


def test_fast_and_short_kernels_are_not_reported(report, build_dir):
    assert report(PRODUCT) == report(COLUMNS.replace("4096", "256")) == ""
    for path in EXAMPLES.values():
        assert Fata(build_dir)("compile", path, "--emit", "mugraph").stderr == ""


def test_python_warns_once_at_the_callers_line(emulated):  # noqa: F811
    emulated("slow_kernels")
