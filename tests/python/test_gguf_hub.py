"""GGUF files on a mock hub, by their label."""

import shutil

import huggingface_hub
import numpy as np
import pytest
from gguf_cases import File
from mock_hub import REPO, MockHub
from test_hub import ALL, INVALID, IO, REFRESH, UNSUPPORTED, Client

NAMES = [
    "README.md",
    "M-7B-Q4_K_M.gguf",
    "M-7B-Q4_K_S.gguf",
    "M-7B-UD-Q4_K_XL.gguf",
    "M-7B-Q6_K.gguf",
    "M-7B-UD-Q6_K.gguf",
    "M-7B-BF16.gguf",
    "m-7b.f16.gguf",
    "mmproj-M-7B-F16.gguf",
    "M-7B-Q5_0.gguf",
    "M-7B-Q5_0-00001-of-00002.gguf",
    "M-7B-Q5_0-00002-of-00002.gguf",
    "Q8_0/M-7B-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-7B-Q8_0-00001-of-00002.gguf",
    "M-7B-Q4_0.gguf",
    "M-7B-base-Q4_0.gguf",
    "../M-7B-IQ4_NL.gguf",
]
LLAMA = File({"general.architecture": "llama"}, {"weights": np.zeros(1 << 16, np.float32)})


def bytes_of(file, folder):
    return file.write(folder / "file.gguf").read_bytes()


@pytest.fixture
def hub(tmp_path):
    with MockHub() as server:
        server.commit({name: bytes_of(LLAMA.changed({"name": name}), tmp_path) for name in NAMES})
        yield server


@pytest.fixture
def client(build_dir, hub, tmp_path):
    return Client(build_dir / "hub_tool", hub, tmp_path)


@pytest.mark.parametrize(
    ("label", "files"),
    [
        ("q4_k_m@main", ["M-7B-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-7B-UD-Q4_K_XL.gguf"]),
        ("Q6_K", ["M-7B-Q6_K.gguf"]),
        ("UD-Q6_K", ["M-7B-UD-Q6_K.gguf"]),
        ("F16", ["m-7b.f16.gguf"]),
        ("Q5_0", ["M-7B-Q5_0.gguf"]),
        ("Q8_0", [f"Q8_0/M-7B-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]),
        ("M-7B-Q4_0.gguf", ["M-7B-Q4_0.gguf"]),
    ],
)
def test_a_label_picks_its_files(hub, client, label, files):
    path = client.get(ALL, f"{REPO}:{label}")
    commit = hub.refs["main"]
    assert path == client.model / "snapshots" / commit / files[0]
    assert {request.name for request in hub.downloads()} == {"", *files}
    for name in files:
        cached = huggingface_hub.try_to_load_from_cache(REPO, name, client.cache)
        with open(cached, "rb") as file:
            assert file.read() == hub.commits[commit][name]
    assert not huggingface_hub.scan_cache_dir(client.cache).warnings
    hub.requests.clear()
    assert client.get(ALL, f"{REPO}:{label}") == path and not hub.requests


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        (f"{REPO}:Q4_K", INVALID, "no GGUF file has the label Q4_K; there are"),
        (f"{REPO}:IQ4_NL", INVALID, "no GGUF file has"),
        (f"{REPO}:Q4_0", INVALID, "M-7B-Q4_0.gguf, M-7B-base-Q4_0.gguf"),
        (f"{REPO}:", INVALID, "the label is empty"),
        (f"{REPO}@v2:Q6_K", IO, "no such model or revision (v2)"),
        ("org/other:Q6_K", IO, "not found"),
        (REPO, IO, "as in ORG/NAME:Q4_K_M"),
    ],
)
def test_refusals(client, name, status, words):
    assert words in client.refusal(ALL, name, status=status)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (LLAMA.changed({"general.architecture": "mamba", "long": 300_000 * "x"}), '"mamba"'),
        (LLAMA.changed(tensors={"odd": ("Q2_K", np.zeros(84, np.uint8))}), "has type Q2_K"),
    ],
)
def test_the_header_refuses_a_file_before_its_download(hub, client, tmp_path, file, words):
    hub.commit({"a-Q2_K.gguf": bytes_of(file, tmp_path)})
    hub.fail("GET", "a-Q2_K.gguf", cut_after=100)
    assert words in client.refusal(ALL, f"{REPO}:Q2_K", status=UNSUPPORTED)
    assert not (client.model / "blobs").exists()


def test_a_cached_file_does_not_hide_a_better_fit(client):
    client.get(ALL, f"{REPO}:UD-Q6_K")
    assert client.get(ALL, f"{REPO}:Q6_K").name == "M-7B-Q6_K.gguf"


def test_files_that_another_client_cached_serve_offline(hub, client):
    path = client.get(ALL, f"{REPO}:Q8_0")
    shutil.rmtree(client.model / ".fata-listings-1")
    assert client.get(ALL, f"{REPO}:Q8_0", HF_HUB_OFFLINE="1") == path
    hub.stop()
    assert client.get(ALL, f"{REPO}:Q8_0") == path


def test_only_a_pull_takes_a_new_commit(hub, client, tmp_path):
    old = client.get(ALL, f"{REPO}:Q6_K")
    new = hub.commit({"N-Q6_K.gguf": bytes_of(LLAMA, tmp_path)})
    assert client.get(ALL, f"{REPO}:Q6_K") == old
    assert client.get(ALL | REFRESH, f"{REPO}:Q6_K").parts[-2:] == (new, "N-Q6_K.gguf")


def test_a_listing_is_asked_for_again_and_checked(hub, client):
    hub.fail("GET", "", status=503)
    hub.fail("GET", "", body=b"<html>")
    assert "no list of files" in client.refusal(ALL, f"{REPO}:Q6_K")
    hub.fail("GET", "", cut_after=50)
    assert client.get(ALL, f"{REPO}:Q6_K").name == "M-7B-Q6_K.gguf"
