"""The back end against eager, on PyTorch's OpInfo database and on random compositions.

These take a seeded sample. With FATA_TEST_ALL_OPERATORS=1 they take everything, and `-rP` shows
the counts."""

import math
import os

import pytest
from compile_cases import emulated, fresh_dynamo, on_each_device  # noqa: F401
from fata._torch import partition
from opinfo_cases import Tally, check_operator, database
from random_programs import random_case

EVERYTHING = bool(os.environ.get("FATA_TEST_ALL_OPERATORS"))
# The database is not read while tests are collected, since that takes seconds.
SHARES = 16

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def tally(monkeypatch):
    # On a GPU, slow launches must be right too.
    monkeypatch.setattr(partition, "TOLERATED_RATIO", math.inf)
    return Tally()


@on_each_device
@pytest.mark.parametrize("share", range(0, SHARES, 1 if EVERYTHING else 4))
def test_operators_agree_with_eager(tally, share, device):
    for name in list(database())[share::SHARES]:
        check_operator(tally, name, device, most=math.inf if EVERYTHING else 4)
    tally.assert_right()


@on_each_device
@pytest.mark.parametrize("share", range(SHARES))
def test_compositions_agree_with_eager(tally, share, device):
    count = 100 if EVERYTHING else 4
    for seed in range(share * 100, share * 100 + count):
        tally.check([random_case(seed, device)])
    tally.assert_right()


def test_a_sample_agrees_on_the_emulated_gpu(emulated):  # noqa: F811
    emulated("operators:maximum:matmul:gather", "compositions:0:2:4")
