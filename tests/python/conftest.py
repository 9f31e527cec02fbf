"""Fixtures shared by all tests."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build_dir() -> Path:
    """The CMake build folder under test."""
    return Path(os.environ.get("FATA_BUILD", ROOT / "build")).resolve()
