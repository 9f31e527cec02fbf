"""Checkpoints, with the safetensors package as the oracle."""

import json
import random
import struct
import subprocess

import pytest
import safetensors
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

OK, INVALID, UNSUPPORTED, IO = range(4)
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "mon modèle"
    path.mkdir()
    return path


@pytest.fixture
def read(build_dir, folder):
    def run(*arguments):
        command = [build_dir / "checkpoint_tool", folder, *arguments]
        result = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
        assert "Sanitizer" not in result.stderr and "runtime error" not in result.stderr
        return result

    return run


def assert_refused(result, status, *phrases):
    assert result.returncode == status, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def assert_reads(read, tensors):
    arguments, expected = [], []
    for name, tensor in tensors.items():
        arguments += [name, ",".join(map(str, tensor.shape))]
        data = bytes(tensor.flatten().view(torch.uint8).tolist())
        expected.append(f"present {TYPE_NAMES[tensor.dtype]} {data.hex()}")
    result = read(*arguments)
    assert result.returncode == OK, result.stderr
    assert result.stdout.splitlines() == expected


def sample_tensors():
    torch.manual_seed(0)
    shapes = [(), (1,), (3, 5), (0, 4), (2, 3, 7)]
    return {
        f"layers.{i}.é.{name}": torch.randn(shape).to(dtype)
        for i, shape in enumerate(shapes)
        for dtype, name in TYPE_NAMES.items()
    }


def pack(header, data_bytes=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_bytes)


def entry(begin=0, end=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def test_single_file(read, folder):
    save_file(sample_tensors(), folder / SINGLE, metadata={"format": "pt"})
    assert_reads(read, sample_tensors())


def test_shards(read, folder):
    save_torch_state_dict(sample_tensors(), folder, max_shard_size=200)
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_reads(read, sample_tensors())


def test_the_single_file_wins_over_an_index(read, folder):
    save_file({"w": torch.ones(2)}, folder / SINGLE)
    write_index(folder, {"w": "gone.safetensors"})
    assert_reads(read, {"w": torch.ones(2)})


@pytest.mark.parametrize("padding", range(4))
def test_unaligned_data(read, folder, padding):
    (folder / SINGLE).write_bytes(pack(json.dumps({"w": entry()}).encode() + b" " * padding, 8))
    assert_reads(read, {"w": torch.zeros(2)})


def test_metadata_may_hold_any_text(read, folder):
    save_file({"w": torch.ones(2)}, folder / SINGLE, {"a": '{"\0": "\\', "\\u0000": ":"})
    assert_reads(read, {"w": torch.ones(2)})


def test_other_dtypes_are_refused_only_when_asked_for(read, folder):
    header = {
        "w": entry(),
        "mask": entry(8, 10, dtype="BOOL"),
        "fp8": entry(10, 12, dtype="F8_E4M3"),
        "later": entry(12, 15, dtype="F12"),
    }
    (folder / SINGLE).write_bytes(pack(header, 15))
    assert_reads(read, {"w": torch.zeros(2)})
    for name in ("mask", "fp8", "later"):
        assert_refused(read(name, "2"), UNSUPPORTED, SINGLE, name, header[name]["dtype"])


def test_wrong_shape_and_missing_tensor(read, folder):
    save_file({"w": torch.ones(2, 3)}, folder / SINGLE)
    assert_refused(read("w", "3,2"), INVALID, SINGLE, "w has shape [2, 3], expected [3, 2]")
    assert_refused(read("w", "2"), INVALID, "expected [2]")
    assert_refused(read("v", "2"), INVALID, SINGLE, "no tensor v")
    assert read("v", "2").stdout == "absent "


TWO_PLACES = (json.dumps(entry()).encode(), json.dumps(entry(8, 16)).encode())
DAMAGED = {
    "empty": (b"", "cut off"),
    "cut in the header": (pack({"w": entry()})[:20], "cut off"),
    "cut in the data": (pack({"w": entry()}, 7), "cut off"),
    "huge header": (b"\xff" * 8 + b"{}", "the limit is"),
    "not JSON": (pack(b"{nope}"), "invalid JSON"),
    "not UTF-8": (pack(b'{"\xff": 1}'), "invalid JSON"),
    "array": (pack([]), "expected an object"),
    "overlap": (pack({"a": entry(), "b": entry(4, 12)}, 12), "a and b overlap"),
    "alias": (pack({"a": entry(), "b": entry()}, 8), "a and b overlap"),
    "gap": (pack({"a": entry(), "b": entry(12, 20)}, 20), "4 bytes before tensor b"),
    "tail": (pack({"w": entry()}, 9), "last 1 bytes"),
    "wrong size": (pack({"w": entry(shape=[3])}, 8), "8 bytes do not match 3 elements"),
    "half a byte": (pack({"w": entry(0, 1, [3], "F4")}, 1), "do not match"),
    "reversed": (pack({"w": entry(8, 0)}, 8), "data_offsets"),
    "negative offset": (pack({"w": entry(-8, 0)}, 8), "data_offsets"),
    "far offset": (pack({"w": entry(2**62, 2**62 + 8)}, 8), "cut off"),
    "negative extent": (pack({"w": entry(shape=[-1, -2])}, 8), "extent 0"),
    "real extent": (pack({"w": entry(shape=[2.5])}, 8), "extent 0"),
    "count wraps": (pack({"w": entry(0, 0, [2**32, 2**32])}), "too large"),
    "bytes wrap": (pack({"w": entry(0, 8, [2**62 + 2])}, 8), "too large"),
    "huge extent": (pack({"w": entry(0, 0, [0, 10**30])}), "too large"),
    "no shape": (pack({"w": entry(shape=None)}, 8), "shape"),
    "no dtype": (pack({"w": entry(dtype=None)}, 8), "dtype"),
    "no fields": (pack({"w": 3}), "dtype"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(64), "GGUF"),
    "blank": (bytes(64), "unfinished download"),
    "other FP8": (pack({"w": entry(dtype="F8_E4M3FNUZ")}, 8), "do not match 2 elements"),
    "twice": (pack(b'{"w": %b, "w": %b}' % TWO_PLACES, 16), "8 bytes before tensor w"),
    "two types": (pack(b'{"w": {"dtype": "I32", %b}' % TWO_PLACES[0][1:], 8), "a key twice"),
    "NUL in a key": (pack(b'{"w": %b}' % TWO_PLACES[0].replace(b"pe", b"pe\\u0000"), 8), "a NUL"),
    "page": (b"<!doctype html><title>Sign in</title>", "web page"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_damaged_files(read, folder, case):
    data, cause = DAMAGED[case]
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    (folder / SINGLE).write_bytes(data)
    assert_refused(read(), INVALID, str(folder / SINGLE), cause)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_renamed_pickle(read, folder, zipped):
    torch.save({"w": torch.ones(2)}, folder / SINGLE, _use_new_zipfile_serialization=zipped)
    assert_refused(read(), INVALID, SINGLE, "torch.save")


def test_changed_digits_are_judged_as_the_oracle_does(read, folder):
    good = pack({"a": entry(0, 24, [2, 3]), "b": entry(24, 24, [0, 5]), "c": entry(24, 32)}, 32)
    digits = [
        i for i in range(8, len(good)) if good[i : i + 1].isdigit() and b"F" not in good[i - 2 : i]
    ]
    rng = random.Random(0)
    for _ in range(100):
        data = bytearray(good)
        for place in rng.sample(digits, rng.choice([1, 2])):
            data[place] = rng.choice(b"123456789")
        try:
            safetensors.deserialize(bytes(data))
            expected = OK
        except safetensors.SafetensorError:
            expected = INVALID
        (folder / SINGLE).write_bytes(data)
        assert read().returncode == expected, data


def test_faults_of_shards(read, folder):
    save_file({"v": torch.ones(2)}, folder / "a.safetensors")
    write_index(folder, {"v": "a.safetensors", "w": "b.safetensors"})
    assert_refused(read(), IO, "b.safetensors is missing")
    save_file({"x": torch.ones(2)}, folder / "b.safetensors")
    assert_refused(read(), INVALID, "b.safetensors has no tensor w")
    save_file({"v": torch.zeros(2), "w": torch.zeros(2)}, folder / "b.safetensors")
    assert_reads(read, {"v": torch.ones(2), "w": torch.zeros(2)})
    save_file({"u": torch.ones(2), "v": torch.ones(2)}, folder / "a.safetensors")
    write_index(folder, {"u": "a.safetensors", "w": "b.safetensors"})
    assert_refused(read(), INVALID, "tensor v is in both")


@pytest.mark.parametrize("shard", ["../a.safetensors", "/a", "a/../../b", "", "a\0b", 3, None])
def test_shard_names_stay_inside_the_folder(read, folder, shard):
    save_file({"w": torch.ones(2)}, folder.parent / "a.safetensors")
    write_index(folder, {"w": shard})
    assert_refused(read(), INVALID, INDEX, "is not a")


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("pytorch_model.bin", UNSUPPORTED, "pytorch_model.bin is a pickle"),
        ("model-00001-of-00002.safetensors", IO, f"{INDEX} is missing"),
        ("consolidated.safetensors", INVALID, f"expected the name {SINGLE}"),
        (INDEX, INVALID, "weight_map is missing"),
        ("config.json", IO, "has no weights"),
    ],
)
def test_folders_without_a_checkpoint(read, folder, name, status, cause):
    (folder / name).write_text("{}")
    assert_refused(read(), status, str(folder), cause)


def test_broken_link_and_missing_folder(read, folder):
    (folder / SINGLE).symlink_to("gone")
    assert_refused(read(), IO, f"{SINGLE} is a broken link")
    (folder / SINGLE).unlink()
    folder.rmdir()
    assert_refused(read(), IO, str(folder), "No such file")
