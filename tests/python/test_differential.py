"""Seeded decoders and random graphs against the reference, through tests/tools/differential.c."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

NO_DEVICE = 77
FIRST_UNPAGED_SEED = 97
OPERATORS_SEED = 99
FIRST_RANDOM_SEED = 100

# Twelve decoders have every pair of head size and group.
RANGES = [
    ("cpu", OPERATORS_SEED, 5),
    ("compile", 0, 3),
    ("compile", OPERATORS_SEED, 6),
    ("cuda", 0, 6),
    ("cuda", 6, 6),
    ("cuda", FIRST_UNPAGED_SEED, 2),
    ("cuda", OPERATORS_SEED, 1),
    ("cuda", FIRST_RANDOM_SEED, 12),
    ("cuda", FIRST_RANDOM_SEED + 12, 12),
    *(("search-cuda", FIRST_RANDOM_SEED + done, 10) for done in range(0, 50, 10)),
]


def check_seeds(build_dir: Path, mode: str, first: int, count: int):
    command = [build_dir / "differential", mode, str(first), str(count)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    if result.returncode == NO_DEVICE:
        pytest.skip(result.stderr.strip())
    assert (result.returncode, result.stdout) == (0, f"0 of {count} seeds failed\n"), result.stderr


@pytest.mark.parametrize(("mode", "first", "count"), RANGES)
def test_seeds(build_dir: Path, mode: str, first: int, count: int):
    check_seeds(build_dir, mode, first, count)


def test_searched_programs_on_the_cpu(build_dir: Path):
    """test_search.c has the first 20 of the 200."""
    firsts = range(FIRST_RANDOM_SEED + 20, FIRST_RANDOM_SEED + 200, 20)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda first: check_seeds(build_dir, "search-cpu", first, 20), firsts))
