"""Builds the wheel, and uses it from a new virtual environment outside the checkout."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT
from fata_cli import TIMEOUT_S, TINY_LLAMA, Fata, random_model

PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
HIDDEN = ["FATA_BUILD", "FATA_CUDA_LIB", "FATA_CUDA_WHEELS", "PYTHONPATH"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("scikit_build_core")
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--no-build-isolation", "--no-index", "--wheel-dir", folder]
    # With no optimisation and no debug information, it compiles several times as fast.
    env = os.environ | {
        "SKBUILD_CMAKE_BUILD_TYPE": "Debug",
        "SKBUILD_CMAKE_DEFINE": "CMAKE_C_FLAGS_DEBUG=-O0",
    }
    subprocess.run([sys.executable, *PIP, "wheel", *options, ROOT], env=env, check=True)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    install = ["--python", folder / "bin/python", "install", "--no-index", wheel]
    subprocess.run([sys.executable, "-I", *PIP, *install], check=True)
    return folder / "bin"


@pytest.fixture(autouse=True)
def elsewhere(wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in HIDDEN:
        monkeypatch.delenv(name, raising=False)


def output(*command):
    return subprocess.check_output(command, text=True, timeout=TIMEOUT_S)


def test_one_wheel_serves_every_python(wheel, programs, build_dir):
    version = Fata(build_dir)("--version").stdout.decode()
    assert wheel.name.startswith(f"fata-{version.split()[-1]}-py3-none-linux_")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if not name.endswith((".py", "/"))}
    others = {name for name in names if ".dist-info/" not in name}
    sources = {str(path.relative_to(ROOT / "python")) for path in ROOT.glob("python/**/*.py")}
    assert sources <= set(zipfile.ZipFile(wheel).namelist())
    assert others == {"fata/native/fata", "fata/native/libfata.so", "fata/py.typed"}
    assert output(programs / "python", "-m", "fata", "--version") == version


def test_the_command_and_the_package_generate(programs, build_dir, tmp_path):
    model = random_model(tmp_path, TINY_LLAMA)
    words = "run", model, "--device=cpu", "-p", "Hello", "-n", 8, "--json"
    expected = Fata(build_dir).json(*words)["tokens"]
    assert Fata(programs).json(*words)["tokens"] == expected
    call = f"fata.LLM({model!r}, device='cpu').generate('Hello', max_tokens=8)"
    script = f"import fata; print({call}.tokens)"
    assert json.loads(output(programs / "python", "-c", script)) == expected


def test_torch_compile_finds_the_back_end(programs, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("purelib"))
    printed = output(programs / "python", ROOT / "examples/new_layer.py")
    assert printed.startswith("launches: 1; operators left to PyTorch: 0")
    assert float(printed.split()[-1]) < 1e-2


def test_the_command_keeps_statuses_and_signals(programs):
    Fata(programs)("nonsense", status=2)
    Fata(programs)("verify", "missing.fata", "missing.fata", status=1)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as unread:
        Fata(programs)("--help", stdout=unread, status=-signal.SIGPIPE)


def test_nvrtc_comes_from_a_wheel_only_as_a_last_resort(programs, monkeypatch):
    wheels = [Path(entry, "nvidia") for entry in sys.path if Path(entry, "nvidia").is_dir()]
    if not wheels or not any(wheels[0].glob("*/lib/libnvrtc.so.*")):
        pytest.skip("PyTorch came without NVIDIA's wheels")
    script = """
import fata._library as own
print(own.take_bytes(own.library().fata_doctor()).decode())
"""

    def found():
        reports = output(programs / "fata", "doctor"), output(programs / "python", "-c", script)
        (path,) = {tuple(re.findall(r"^NVRTC: [\d.]+, (.*)", text, re.M)) for text in reports}
        return path

    toolkit = found()
    Path("site").mkdir()
    Path("site/nvidia").symlink_to(wheels[0])
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    (path,) = found()
    assert (path,) == toolkit if toolkit else "/site/nvidia/" in path
    Fata(programs)("compile", ROOT / "examples/lora.fata", "--emit=cubin", "-o", "lora.cubin")
    assert Path("lora.cubin").read_bytes().startswith(b"\x7fELF")
