"""Caches and downloads under a kill at any point, a full disk, other processes and damage."""

import os
import signal
import subprocess
from itertools import count

import pytest
from fata_cli import TIMEOUT_S, TINY_LLAMA, Fata, random_model
from mock_hub import REPO, MockHub
from program_cases import shrunken

FILES = {"config.json": b'{"a": 1}', "tokenizer.json": b"{}", "model.safetensors": bytes(range(99))}
KEPT = ["tuning", "cuda"]


@pytest.fixture
def fata(build_dir):
    return Fata(build_dir)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def finished(folder):
    return {name: data for name, data in contents(folder).items() if not name.endswith(".partial")}


@pytest.fixture(params=["KILL", "FULL"])
def mishaps(request, build_dir, tmp_path):
    """Runs a command once for each change that it makes to the disk, in a new home each time.
    Yields that home, its environment and the result."""
    library = build_dir / "libfailing_disk.so"
    if not library.exists():
        pytest.skip("this build has no failing disk")

    def run(command, **settings):
        for change in count():
            home = tmp_path / str(change)
            env = {"XDG_CACHE_HOME": str(home)} | settings
            fault = {"LD_PRELOAD": str(library), f"FATA_DISK_{request.param}": str(change)}
            result = subprocess.run(
                command, env=env | fault, capture_output=True, timeout=TIMEOUT_S, check=False
            )
            if result.returncode != -signal.SIGKILL and b"[full]" not in result.stderr:
                assert result.returncode == 0 and change > 4, result.stderr
                return
            if request.param == "FULL":
                assert not list(home.rglob("*.partial"))
                assert result.returncode in (0, 1)
                assert result.returncode == 0 or b"No space left on device" in result.stderr
            yield home, env, result

    return run


def test_a_download_survives(fata, mishaps):
    with MockHub() as hub:
        hub.commit(FILES)
        command = fata.command("pull", REPO)
        for home, env, _ in mishaps(command, HF_ENDPOINT=hub.url):
            for snapshot in home.glob("huggingface/hub/*/snapshots/*"):
                assert finished(snapshot).items() <= FILES.items()
            subprocess.run(command, env=env, capture_output=True, timeout=TIMEOUT_S, check=True)
            (snapshot,) = home.glob("huggingface/hub/*/snapshots/*")
            assert finished(snapshot) == FILES
            assert (snapshot.parents[1] / "refs/main").read_text() == snapshot.name


@pytest.fixture
def generate(tmp_path):
    """The words of a command that fills the cache."""
    model = random_model(tmp_path / "model", TINY_LLAMA | {"num_hidden_layers": 1})
    return "run", model, "--device=cpu", "--threads=1", "--raw", "-p", "x", "-n", 4


def test_the_cache_survives(fata, mishaps, generate, tmp_path):
    expected = fata(*generate, env={"XDG_CACHE_HOME": str(tmp_path / "clean")}).stdout
    for home, env, result in mishaps(fata.command(*generate)):
        assert result.returncode == -signal.SIGKILL or result.stdout == expected
        assert fata(*generate, env=env).stdout == expected
        assert finished(home) == contents(tmp_path / "clean")


def test_a_stored_result_survives(fata, mishaps, tmp_path):
    path = tmp_path / "program.fata"
    path.write_text("fata 1\ninput x: f32[4, 8]\noutput y = x * x\n")
    words = "optimize", path, "--arch=sm_90", "--threads=1"
    for home, env, _ in mishaps(fata.command(*words)):
        fata(*words, env=env)
        assert len(finished(home / "fata/tuning")) == 1


def test_processes_share_an_empty_cache(fata, generate, tmp_path):
    expected = fata(*generate, env={"XDG_CACHE_HOME": str(tmp_path / "alone")}).stdout
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "shared")}
    command = fata.command(*generate)
    processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(4)]
    assert [process.communicate(timeout=TIMEOUT_S)[0] for process in processes] == [expected] * 4
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


@pytest.mark.parametrize("kind", ["proofs", "cubins"])
def test_a_damaged_entry_is_made_again(build_dir, emulate, tmp_path, kind):
    program = tmp_path / "program.fata"
    program.write_text(shrunken("rmsnorm_linear", rows=1, width=64, outputs=8))
    words = build_dir / "fata", "compile", program, "--emit=cubin", "-o", tmp_path / "out"
    report = emulate(*words).stderr
    (entry,) = (tmp_path / "fata" / kind).iterdir()
    whole = entry.read_bytes()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]

    # Each field of the header, and the body. Kernels take long to compile, and share the code.
    others = [b"", whole[:-1], whole + b"!", bytes(len(whole)), *map(flipped, range(0, 40, 8))]
    for damaged in [flipped(41), *(others if kind == "proofs" else [])]:
        entry.write_bytes(damaged)
        result = emulate(*words)
        assert (result.returncode, result.stderr) == (0, report)
        assert entry.read_bytes() != damaged
        assert kind == "proofs" or (tmp_path / "out").read_bytes() in entry.read_bytes()


@pytest.mark.parametrize(("count", "size"), [(4100, 1), (6, 100 << 20)])
def test_the_cache_drops_what_was_used_longest_ago(fata, generate, tmp_path, count, size):
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    proofs = tmp_path / "fata/proofs"
    fata(*generate, env=env)
    used = set(proofs.iterdir())
    foreign = [proofs / "notes", *(tmp_path / "fata" / kind / ("a" * 32) for kind in KEPT)]
    old = [proofs / f"{i:032x}" for i in range(count)]
    for age, path in enumerate([*used, *foreign, *old]):
        if path not in used:
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                file.truncate(size)
        os.utime(path, (age, age))
    fata(*generate, env=env)
    assert all(path.exists() for path in old)
    fata(*generate, "--threads=2", env=env)
    assert all(path.exists() for path in [*used, *foreign])
    left = [path for path in old if path.exists()]
    assert left == old[-len(left) :]
    entries = set(proofs.iterdir()) - set(foreign)
    assert len(entries) == 4096 if size == 1 else len(left) == 5
