"""Fixtures shared by all tests."""

import os
from pathlib import Path

import pytest
from libfata import Library

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build_dir() -> Path:
    """The CMake build folder under test."""
    return Path(os.environ.get("FATA_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def library(build_dir) -> Library:
    return Library(build_dir)
