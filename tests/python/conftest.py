"""Fixtures shared by all tests."""

import functools
import gc
import os
import platform
import signal
import subprocess
from pathlib import Path

import pytest
from fata_cli import Fata
from hub_models import SMOLLM2, download
from libfata import Library, Model
from mock_hub import MockHub

ROOT = Path(__file__).resolve().parents[2]

# Tests that move the cache folder would else hide the NVRTC that scripts/test keeps there.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("FATA_CUDA_LIB", str(CACHE / "fata/cuda/lib"))
# Where the package finds the library.
os.environ["FATA_BUILD"] = str(Path(os.environ.get("FATA_BUILD", ROOT / "build")).resolve())


@pytest.fixture(scope="session")
def build_dir() -> Path:
    """The CMake build folder under test."""
    return Path(os.environ["FATA_BUILD"])


@pytest.fixture(scope="session")
def library(build_dir) -> Library:
    return Library(build_dir)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request, build_dir):
    if request.param == "cuda" and b"\ncuda:0: " not in Fata(build_dir)("doctor").stdout:
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="session")
def device_of(device, build_dir):
    """Names a device for so many ranks. They take the GPUs in turn, as under mpirun."""
    gpus = Fata(build_dir)("doctor").stdout.count(b"\ncuda:")
    if device == "cpu":
        return lambda ranks: device
    return lambda ranks: "cuda:" + ",".join(str(rank % gpus) for rank in range(ranks))


@pytest.fixture(scope="session")
def open_model(library, device):
    # Three workers cut nothing evenly.
    return functools.partial(Model, library, device=device, threads=3)


@pytest.fixture(scope="session")
def smollm2():
    return os.environ.get("FATA_TEST_SMOLLM2") or download(SMOLLM2)


@pytest.fixture(autouse=True)
def one_core(request):
    """Beside another worker, open_model's threads would spin for most of the time, waiting for one
    that has lost its core. On one core they take turns. Other tests run threads side by side."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    cores = sorted(os.sched_getaffinity(0))
    if worker and len(cores) <= 4 and "open_model" in request.fixturenames:
        os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def emulate(build_dir, tmp_path):
    """Runs a command on the emulated GPU."""
    if platform.machine() != "x86_64":
        pytest.skip("the emulator needs x86-64")

    def run(*command, source="", **settings):
        env = {k: v for k, v in os.environ.items() if not k.startswith("FATA_")}
        env |= {"LD_LIBRARY_PATH": str(build_dir / "emulator"), "XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.run(
            [str(word) for word in command],
            input=source,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
            env=env | settings,
        )

    return run


@pytest.fixture
def own_hub(tmp_path, monkeypatch):
    """A mock hub, which this process uses with an empty cache."""
    with MockHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_PROFILE"]:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and transformers are a million lasting objects, which each sweep would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Idle workers take tests from the end, and each that took one would build the wheel."""
    items.sort(key=lambda item: item.path.name != "test_wheel.py")
