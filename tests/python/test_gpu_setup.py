"""What a user is told of a GPU that is too small, or of a driver or NVRTC that will not do."""

import json
import re
import shutil

import pytest
from fata_cli import TINY_LLAMA, random_model

# About 20 MB of matrices, and 33 KB a page.
SHAPE = TINY_LLAMA | {
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


@pytest.fixture
def fata(build_dir, emulate):
    def run(*words, status=0, **settings):
        result = emulate(build_dir / "fata", *words, FATA_EMULATOR_SMS="1", **settings)
        assert result.returncode == status, result.stderr
        return result

    return run


def test_the_options_that_are_said_to_fit_do(fata, tmp_path):
    words = "run", random_model(tmp_path, SHAPE), "--device=cuda", "--raw", "-p", "x"

    def refusal(memory_mb):
        settings = {"FATA_EMULATOR_MEMORY_MB": str(memory_mb)}
        message = fata(*words, "--kv-tokens", 32768, status=1, **settings).stderr
        assert re.search(rf"\d+ MB are needed, and the GPU has {memory_mb} MB free", message)
        return message

    def advice(memory_mb):
        choices = refusal(memory_mb).split("it would fit with ")[1].split(", or ")
        return [choice.split() for choice in choices]

    assert [choice[:-2] for choice in advice(26)] == [
        [],
        ["--weights", "int8"],
        ["--weights", "int4"],
    ]
    assert "free the GPU's memory, or use --device cpu" in refusal(4)
    for memory_mb in 26, 10:
        choice = advice(memory_mb)[0]
        assert ("int4" in choice) == (memory_mb == 10)
        fata(*words, "-n", 1, *choice, FATA_EMULATOR_MEMORY_MB=str(memory_mb))


def test_no_cache_is_longer_than_a_tensor_map_reaches(fata, tmp_path):
    shape = SHAPE | {"num_hidden_layers": 1, "num_key_value_heads": 16}
    shape["max_position_embeddings"] = 2**18
    words = "run", random_model(tmp_path, shape), "--device=cuda", "--raw", "-p", "x"
    message = fata(*words, "--kv-tokens", 2**26, status=1).stderr
    assert f"{2 * 2**35 / 1e9:.2f} GB for its KV cache" in message


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"libcuda.so.1": None}, {}, "no NVIDIA driver was found .*libcuda.so.1.*install"),
        ({"libcuda.so.1": "libnvrtc.so.13"}, {}, "libcuda.so.1 is not a working NVIDIA driver"),
        ({}, {"DRIVER": 11080}, "too old: it is for CUDA 11.8; install one for CUDA 12"),
        ({}, {"SMS": -1}, "cannot start the NVIDIA driver .*nvidia-smi"),
        ({}, {"ARCH": 75}, "the GPU is sm_75; Fata needs sm_80"),
        ({"libnvrtc.so.12": "libnccl.so.2"}, {"DRIVER": 12080}, "is not a working NVRTC"),
        (
            {"libnvrtc.so.12": "libnvrtc.so.13"},
            {"DRIVER": 12080, "ARCH": 120, "NVRTC": 12040},
            "libnvrtc.so.12 is NVRTC 12.4, which does not know sm_120; for another, install",
        ),
        ({}, {"DRIVER": 12080}, r"no NVRTC was found \(libnvrtc.so.12.*FATA_CUDA_LIB"),
    ],
    ids=range(8),
)
def test_an_unusable_gpu_is_explained(build_dir, emulate, tmp_path, files, settings, message):
    """`files` come first on the loader's path, each as an empty file or as another library."""
    for name, other in files.items():
        if other:
            (tmp_path / name).write_bytes((build_dir / "emulator" / other).read_bytes())
        else:
            (tmp_path / name).touch()
    env = {f"FATA_EMULATOR_{name}": str(value) for name, value in settings.items()}
    env["LD_LIBRARY_PATH"] = f"{tmp_path}:{build_dir / 'emulator'}"
    report = emulate(build_dir / "fata", "doctor", **env).stdout
    if "NVRTC" in message and re.search("compiled as .*, /usr/", report):
        pytest.skip("this machine has an NVRTC for CUDA 12")
    assert re.search(message, report)
    words = (
        build_dir / "fata",
        "run",
        random_model(tmp_path, TINY_LLAMA),
        "--json",
        "-n",
        1,
        "-p",
        "x",
    )
    refused = emulate(*words, "--device=cuda", **env)
    assert refused.returncode == 1 and re.search(message, refused.stderr)
    moved = emulate(*words, "--threads=1", **env)
    assert moved.returncode == 0 and re.search(f"running on the CPU: .*{message}", moved.stderr)


@pytest.mark.parametrize(
    ("card", "toolkit", "wheels", "arch", "taken"),
    [
        (90, 12040, [12090], 90, 12040),
        (103, 12080, [], 100, 12080),
        (121, 12040, [12080], 120, 12080),
        (121, 12080, [12040, 12090], 121, 12090),
        (120, "broken", [12080], 120, 12080),
    ],
)
def test_an_nvrtc_that_serves_the_card_is_taken(
    fata, build_dir, tmp_path, card, toolkit, wheels, arch, taken
):
    """The emulator's NVRTC takes its version from its folder's name."""
    emulator = build_dir / "emulator"
    for version in toolkit, *wheels:
        (tmp_path / str(version)).mkdir()
        name = "libnccl.so.2" if version == "broken" else "libnvrtc.so.13"
        shutil.copyfile(emulator / name, tmp_path / str(version) / "libnvrtc.so.12")
    env = {
        "FATA_EMULATOR_DRIVER": "12090",
        "FATA_EMULATOR_ARCH": str(card),
        "LD_LIBRARY_PATH": f"{tmp_path / str(toolkit)}:{emulator}",
        "FATA_CUDA_WHEELS": ":".join(str(tmp_path / str(version)) for version in wheels),
    }
    line = re.search(r"compiled as sm_(\d+) by NVRTC .*?, (.*)", fata("doctor", **env).stdout)
    if line[2].startswith("/usr/local/cuda"):
        pytest.skip("this machine's toolkit comes before the wheels")
    assert line.groups() == (str(arch), str(tmp_path / str(taken) / "libnvrtc.so.12"))
    model = random_model(tmp_path, TINY_LLAMA | {"num_hidden_layers": 1})
    words = "run", model, "--kv-tokens=64", "--raw", "-p", "x", "-n", 3, "--json"
    tokens = [
        json.loads(fata(*words, "--device", device, **env).stdout)["tokens"]
        for device in ("cuda", "cpu")
    ]
    assert tokens[0] == tokens[1]
