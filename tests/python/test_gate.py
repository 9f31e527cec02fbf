"""The parts of bench/gate.py that need no GPU."""

import json
import sys

from conftest import ROOT
from fata_cli import TINY_LLAMA, Fata, random_model

sys.path.append(str(ROOT / "bench"))

import gate  # noqa: E402
from gate_cases import MODELS, PROGRAMS, ModelCase, fresh_models  # noqa: E402


def test_a_drop_or_a_missing_figure_fails():
    stored = {"same": 0.9, "slower": 0.9, "faster": 0.5}
    faults = gate.judge({"same": 0.88, "slower": 0.87, "faster": 0.9, "new": 0.9}, stored)
    assert [fault.split()[0] for fault in faults] == ["slower", "new"]


def test_every_case_has_a_stored_share():
    cards = json.loads(gate.STORED.read_text())["cards"]
    assert cards
    for shares in cards.values():
        assert {case.name for case in MODELS} | set(PROGRAMS) <= shares.keys()


def test_fresh_shapes_follow_their_seed_and_compile(build_dir, tmp_path):
    assert fresh_models(1, 3) == fresh_models(1, 3) != fresh_models(2, 3)
    for case in fresh_models(1, 3):
        assert Fata(build_dir)("compile", random_model(tmp_path, case.config()), "--emit", "plan")


def test_the_check_finds_no_error_between_equal_devices(tmp_path):
    name = random_model(tmp_path, TINY_LLAMA | {"vocab_size": gate.CHECKED_VOCABULARY})
    assert gate.logit_error(name, ModelCase("", batch=3), "cpu") == 0
