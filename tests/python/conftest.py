"""Fixtures shared by all tests."""

import os
import signal
from pathlib import Path

import pytest
from libfata import Library

ROOT = Path(__file__).resolve().parents[2]

# Tests that move the cache folder would else hide the NVRTC that scripts/test keeps there.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("FATA_CUDA_LIB", str(CACHE / "fata/cuda/lib"))
# Where the package finds the library.
os.environ.setdefault("FATA_BUILD", str(ROOT / "build"))


@pytest.fixture(scope="session")
def build_dir() -> Path:
    """The CMake build folder under test."""
    return Path(os.environ["FATA_BUILD"]).resolve()


@pytest.fixture(scope="session")
def library(build_dir) -> Library:
    return Library(build_dir)


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
