"""The hub client against loopback mocks, with huggingface_hub as the oracle for the cache."""

import hashlib
import json
import os
import random
import resource
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import pytest
from fata_cli import Fata
from huggingface_hub.utils import WeakFileLock
from mock_hub import REPO, MockHub, etag_of

OK, INVALID, UNSUPPORTED, IO, CANCELLED = 0, 1, 2, 3, 6
CONFIG, TOKENIZER, WEIGHTS, REFRESH = 1, 2, 4, 8
ALL = CONFIG | TOKENIZER | WEIGHTS
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DATA = random.Random(0).randbytes(300_000)
ETAG = etag_of(SINGLE, DATA)
FILES = {
    "config.json": b'{"a": 1}',
    "generation_config.json": b"",
    "tokenizer.json": b'{"b": 2}',
    "tokenizer_config.json": b'{"c": 3}',
    SINGLE: DATA,
}
EXTRAS = {
    "hf_quant_config.json": b"0",
    "special_tokens_map.json": b"1",
    "added_tokens.json": b"2",
    "chat_template.jinja": b"3",
    "chat_template.json": b"4",
    "additional_chat_templates/default.jinja": b"5",
    "additional_chat_templates/tool_use.jinja": b"6",
}
SHARDED = {
    "config.json": b"{}",
    INDEX: json.dumps(
        {"weight_map": {"a": "1.safetensors", "b": "sub/é #2.safetensors", "c": "1.safetensors"}}
    ).encode(),
    "1.safetensors": b"one",
    "sub/é #2.safetensors": b"two",
}


class Client:
    """Runs hub_tool in an environment that leads only to the mock and a scratch folder."""

    def __init__(self, tool, hub, home):
        self.tool = tool
        self.home = home
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}
        self.cache = home / ".cache/huggingface/hub"
        self.model = self.cache / "models--org--model"
        self.blob = self.model / "blobs" / ETAG
        self.partial = self.blob.with_suffix(".incomplete")

    def start(self, parts=ALL, name=REPO, cancel_at=None, preexec_fn=None, **env):
        command = [self.tool, name, str(parts), *([] if cancel_at is None else [str(cancel_at)])]
        return subprocess.Popen(
            command,
            env=self.env | env,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=preexec_fn,
        )

    def finish(self, process, status):
        with process:
            try:
                output, message = process.communicate(timeout=60)
            finally:
                process.kill()
        assert "Sanitizer" not in message and "runtime error" not in message, message
        assert process.returncode == status, message
        self.lines = output.splitlines()
        return Path(self.lines[-1]) if status == OK else message

    def get(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options), OK)

    def refusal(self, *arguments, status=IO, **options):
        return self.finish(self.start(*arguments, **options), status)


@pytest.fixture
def hub():
    with MockHub() as server:
        server.commit(FILES | {"README.md": b"never needed"})
        yield server


@pytest.fixture
def storage(hub):
    with MockHub() as server:
        server.commits, server.refs = hub.commits, hub.refs
        yield server


@pytest.fixture
def client(build_dir, hub, tmp_path):
    home = tmp_path / "chez moi é"
    home.mkdir()
    return Client(build_dir / "hub_tool", hub, home)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def oracle_download(hub, client, name, **options):
    return huggingface_hub.hf_hub_download(
        REPO, name, endpoint=hub.url, cache_dir=client.cache, token=False, **options
    )


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_download_is_then_cached(hub, client, is_mirror):
    hub.is_mirror = is_mirror
    folder = client.get()
    assert contents(folder) == FILES
    assert {r.revision for r in hub.requests[1:]} == {hub.refs["main"]}
    reports = [line for line in client.lines if line.startswith(SINGLE)]
    assert (reports[0], reports[-1]) == (f"{SINGLE} 0 300000", f"{SINGLE} 300000 300000")
    hub.requests.clear()
    assert client.get() == folder
    assert not hub.requests and len(client.lines) == 1


def test_huggingface_hub_reads_our_cache(hub, client):
    folder = client.get()
    hub.requests.clear()
    for name in FILES:
        assert oracle_download(hub, client, name) == str(folder / name)
        assert oracle_download(hub, client, name, local_files_only=True) == str(folder / name)
    assert not hub.downloads()
    absent = huggingface_hub.try_to_load_from_cache(REPO, "chat_template.jinja", client.cache)
    assert absent is huggingface_hub._CACHED_NO_EXIST
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert not scan.warnings and [repo.nb_files for repo in scan.repos] == [len(FILES)]


def test_we_read_the_cache_of_huggingface_hub(hub, client):
    for name in FILES:
        oracle_download(hub, client, name)
    assert contents(client.get(HF_HUB_OFFLINE="1")) == FILES
    for name in EXTRAS:
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            oracle_download(hub, client, name)
    hub.requests.clear()
    assert contents(client.get()) == FILES
    assert not hub.requests


def test_required_files_are_enough_when_the_hub_is_down(hub, client):
    oracle_download(hub, client, "config.json")
    hub.stop()
    assert list(contents(client.get(CONFIG))) == ["config.json"]
    assert hub.url in client.refusal(ALL)
    assert hub.url in client.refusal(CONFIG | REFRESH)


def test_parts_come_from_one_commit_until_a_refresh(hub, client):
    old = client.get(CONFIG)
    assert set(contents(old)) == {"config.json", "generation_config.json"}
    newer = FILES | {"config.json": b"{}"}
    hub.commit(newer)
    assert client.get() == old and contents(old) == FILES
    hub.requests.clear()
    new = client.get(ALL | REFRESH)
    assert contents(new) == newer and client.get() == new
    assert [r.name for r in hub.downloads()] == ["config.json"]


def test_a_failed_refresh_keeps_the_old_commit(hub, client):
    old = client.get()
    hub.commit(FILES | {SINGLE: b"new"})
    hub.fail("GET", SINGLE, status=403)
    client.refusal(ALL | REFRESH)
    assert client.get() == old


def test_a_commit_that_left_the_hub_is_replaced(hub, client):
    hub.is_mirror = True
    client.get(CONFIG)
    hub.commits.clear()
    hub.commit(FILES)
    assert contents(client.get()) == FILES


def test_damage_in_the_cache_is_mended(client):
    folder = client.get()
    client.blob.write_bytes(bytes(len(DATA)))
    assert contents(client.get(ALL | REFRESH)) == FILES
    client.blob.unlink()
    assert contents(client.get()) == FILES
    (client.model / "refs/main").write_text("../nonsense")
    assert client.get() == folder


def test_revisions(hub, client):
    commit = hub.commit({"config.json": b"{}"}, ref="refs/pr/1")
    assert client.get(CONFIG, f"{REPO}@refs/pr/1").name == commit
    assert (client.model / "refs/refs/pr/1").read_text() == commit
    assert client.get(CONFIG, f"{REPO}@{commit}", HF_HUB_OFFLINE="true").name == commit
    assert "revision (v9)" in client.refusal(CONFIG, f"{REPO}@v9")


def test_shards(hub, client):
    hub.commit(SHARDED)
    assert contents(client.get(CONFIG | WEIGHTS)) == SHARDED
    hub.requests.clear()
    client.get(CONFIG | WEIGHTS)
    assert not hub.requests


@pytest.mark.parametrize(
    ("files", "status", "cause"),
    [
        ({"pytorch_model.bin": b"x"}, UNSUPPORTED, "pickle"),
        ({"model.gguf": b"x"}, UNSUPPORTED, "GGUF"),
        ({INDEX: SHARDED[INDEX]}, IO, "1.safetensors is not in the repository"),
        ({INDEX: b'{"weight_map": {"a": "../../x"}}'}, INVALID, "inside the folder"),
    ],
)
def test_unusable_weights(hub, client, files, status, cause):
    hub.commit({"config.json": b"{}"} | files)
    assert cause in client.refusal(WEIGHTS, status=status)


@pytest.mark.parametrize(
    "name",
    ["", "model", "./gone", "/gone/x", "a/b/c", "a/..", "a--b/c", "a/b?", "a/b@", "a/b@../c"],
)
def test_bad_names_cause_no_request(hub, client, name):
    client.refusal(ALL, name, status=INVALID)
    assert not hub.requests and not client.cache.exists()


def test_local_paths(hub, client):
    (client.home / REPO).mkdir(parents=True)
    assert client.get() == Path(REPO) and not hub.requests
    (client.home / SINGLE).touch()
    assert "is a file" in client.refusal(ALL, SINGLE, status=INVALID)


def test_cache_variables(client):
    env = {}
    for variable, leaf in [
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HF_HOME", "hub"),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HUB_CACHE", ""),
    ]:
        env[variable] = str(client.home / variable)
        assert client.get(CONFIG, **env).parents[2] == client.home / variable / leaf
    assert client.get(CONFIG, HF_HOME="~/hf").parents[2] == client.home / "hf/hub"
    assert "set HOME or HF_HOME" in client.refusal(HOME="")
    (client.home / "file").touch()
    assert "cannot create" in client.refusal(HF_HOME="~/file")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_HOME", "$HOME/$PART.x"),
        ("HF_HUB_CACHE", "~/${PART}s/$UNSET/${PART/$"),
        ("XDG_CACHE_HOME", "~/$PART"),
    ],
)
def test_paths_expand_as_in_huggingface_hub(client, variable, value):
    env = {variable: value, "PART": "part"}
    script = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    expected = subprocess.check_output(
        [sys.executable, "-c", script], env=client.env | env, encoding="utf-8"
    )
    assert client.get(CONFIG, **env).parents[2] == Path(expected.strip())


def test_offline(hub, client):
    assert "HF_HUB_OFFLINE" in client.refusal(HF_HUB_OFFLINE="1")
    client.refusal(TRANSFORMERS_OFFLINE="1")
    assert not hub.requests
    client.get(CONFIG, HF_HUB_OFFLINE="0")
    assert f"{SINGLE} is not in the cache" in client.refusal(WEIGHTS, HF_HUB_OFFLINE="1")
    assert "HF_HUB_OFFLINE" in client.refusal(CONFIG | REFRESH, HF_HUB_OFFLINE="1")


def test_the_token_stays_with_the_hub(hub, storage, client):
    hub.storage = storage
    storage.fail("GET", SINGLE, cut_after=1000, headers={"ETag": '"not-a-checksum"'})
    assert contents(client.get(ALL, "org/renamed", HF_TOKEN="secret")) == FILES
    assert {r.token for r in hub.requests} == {"Bearer secret"}
    seen = [(r.method, r.token, r.range) for r in storage.requests]
    assert seen == [("GET", None, None), ("GET", None, "bytes=1000-")]


def test_metadata_from_another_host(hub, storage, client):
    location = f"{storage.url}/{REPO}/resolve/main/config.json"
    hub.fail("HEAD", "config.json", status=308, headers={"Location": location})
    client.get(CONFIG, HF_TOKEN="secret")
    assert [r.token for r in storage.requests] == [None]


def test_the_token_file(hub, client):
    client.cache.mkdir(parents=True)
    (client.cache.parent / "token").write_text("saved\r\n")
    client.get(CONFIG)
    assert {r.token for r in hub.requests} == {"Bearer saved"}


@pytest.mark.parametrize(("withheld", "sent"), [("", "Bearer old"), ("1", None)])
def test_other_variables_of_the_token(hub, client, withheld, sent):
    client.get(CONFIG, HUGGING_FACE_HUB_TOKEN="old", HF_HUB_DISABLE_IMPLICIT_TOKEN=withheld)
    assert {r.token for r in hub.requests} == {sent}


def test_a_proxy(hub, storage, client):
    client.refusal(CONFIG, http_proxy=storage.url)
    assert storage.requests and not hub.requests


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("status", "cause", "tries"),
    [(401, "HF_TOKEN", 1), (403, "gated", 1), (429, "HTTP 429", 5), (503, "HTTP 503", 5)],
)
def test_lasting_errors(hub, client, method, status, cause, tries):
    hub.fail(method, SINGLE, times=99, status=status, headers={"Retry-After": 0})
    message = client.refusal()
    assert cause in message and SINGLE in message and REPO in message
    assert hub.faults[0].times == 99 - tries
    hub.faults.clear()
    assert contents(client.get()) == FILES


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {"X-Error-Code": "GatedRepo"}, "ask for access"),
        (401, {"X-Error-Message": "Invalid credentials"}, '(HTTP 401: "Invalid credentials")'),
        (400, {"X-Error-Message": "No\x1b[2J"}, 'HTTP 400: "No"'),
        (403, {"X-Error-Message": "long " * 1000}, "HF_TOKEN"),
    ],
    ids=["gated", "token", "escape", "long"],
)
def test_the_reason_for_a_refusal_is_passed_on(hub, client, status, headers, cause):
    hub.fail("HEAD", SINGLE, status=status, headers=headers)
    assert cause in client.refusal()


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 401},
        {"status": 404, "headers": {"X-Error-Code": "RevisionNotFound"}},
        {"status": 307, "headers": {"X-Linked-Etag": '"a"', "Location": "lost"}},
    ],
    ids=["denied", "revision", "storage"],
)
def test_an_error_is_not_taken_for_an_absent_file(hub, client, fault):
    hub.fail("HEAD", "tokenizer_config.json", **fault)
    client.refusal()
    assert contents(client.get()) == FILES


def test_an_unknown_model(client):
    assert "HTTP 404" in client.refusal(ALL, "org/other")
    assert not client.cache.exists()


@pytest.mark.parametrize("headers", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=0'}])
def test_a_pause_that_is_asked_for_is_made(hub, client, headers):
    hub.fail("HEAD", SINGLE, status=429, headers=headers)
    hub.fail("GET", SINGLE, status=500)
    start = time.monotonic()
    assert contents(client.get()) == FILES
    assert time.monotonic() - start > 1


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_long_pause_is_left_to_the_user(hub, client, method):
    hub.fail(method, SINGLE, status=429, headers={"RateLimit": '"resolvers";r=0;t=280'})
    assert "try again in 281 s" in client.refusal()


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("HEAD", {"headers": {"ETag": '"../x"'}}, "ETag"),
        ("HEAD", {"headers": {"ETag": None}}, "ETag"),
        ("HEAD", {"headers": {"X-Repo-Commit": "../x"}}, "X-Repo-Commit"),
        ("HEAD", {"headers": {"X-Repo-Commit": None}}, "X-Repo-Commit"),
        ("HEAD", {"headers": {"X-Repo-Commit": "0" * 40}}, "expected"),
        ("HEAD", {"status": 302, "headers": {"Location": SINGLE}}, "redirects"),
        ("GET", {"status": 302, "headers": {"Location": "file:///gone"}}, "neither http"),
        ("GET", {"status": 404}, "HTTP 404"),
        ("GET", {"body": DATA + b"!"}, "more than"),
        ("GET", {"body": DATA[::-1]}, "wrong checksum"),
    ],
    ids=range(10),
)
def test_bad_replies(hub, client, method, fault, cause):
    hub.fail(method, SINGLE, times=99, **fault)
    assert cause in client.refusal()
    assert not client.blob.exists()
    hub.faults.clear()
    assert contents(client.get()) == FILES


def test_small_files_are_verified_too(hub, client):
    hub.fail("GET", "config.json", body=b'{"a": 2}')
    assert "config.json arrived with a wrong checksum" in client.refusal()


def test_an_etag_that_is_no_checksum(hub, client):
    hub.fail("HEAD", SINGLE, headers={"ETag": 'W/"5f-abc"'})
    assert contents(client.get()) == FILES


def test_cut_connections_resume_while_they_bring_bytes(hub, client):
    hub.fail("GET", SINGLE, times=6, cut_after=1000, headers={"Retry-After": 0})
    assert contents(client.get()) == FILES
    assert [r.range for r in hub.downloads(SINGLE)[1:]] == [f"bytes={i}000-" for i in range(1, 7)]


def test_a_server_that_ignores_ranges(hub, client):
    hub.fail("GET", SINGLE, 99, cut_after=1000, ignore_range=True, headers={"Retry-After": 0})
    client.refusal()
    hub.faults[0].cut_after = None
    hub.requests.clear()
    assert contents(client.get()) == FILES and len(hub.downloads(SINGLE)) == 1


def test_a_wrong_range(hub, client):
    hub.fail("GET", SINGLE, cut_after=1000)
    hub.fail("GET", SINGLE, headers={"Content-Range": "bytes 10000-299999/300000"})
    assert "another range" in client.refusal()


def test_a_silent_server_times_out(hub, client):
    hub.fail("GET", SINGLE, cut_after=0, stall=True)
    assert contents(client.get(HF_HUB_DOWNLOAD_TIMEOUT="1")) == FILES
    assert len(hub.downloads(SINGLE)) == 2


@pytest.mark.parametrize("how", ["kill", "cancel"])
def test_the_next_run_resumes(hub, client, how):
    hub.fail("GET", SINGLE, cut_after=5000, stall=True)
    process = client.start(cancel_at=5000 if how == "cancel" else None)
    wait_for(lambda: client.partial.exists() and client.partial.stat().st_size == 5000)
    if how == "kill":
        process.kill()
    client.finish(process, CANCELLED if how == "cancel" else -signal.SIGKILL)
    assert contents(client.get()) == FILES
    assert hub.downloads(SINGLE)[-1].range == "bytes=5000-"


@pytest.mark.parametrize("left", [b"wrong", DATA, DATA + b"!"], ids=["wrong", "whole", "long"])
def test_any_leftover_is_survived(client, left):
    client.partial.parent.mkdir(parents=True)
    client.partial.write_bytes(left)
    assert contents(client.get()) == FILES and not client.partial.exists()


def test_a_failed_write(client):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "cannot write" in client.refusal(preexec_fn=limit_file_size)
    assert contents(client.get()) == FILES


def test_two_processes_download_once(hub, client):
    hub.fail("GET", SINGLE, cut_after=5000, stall=True)
    first = client.start()
    assert hub.stalled.wait(30)
    second = client.start()
    wait_for(lambda: sum(r.name == SINGLE for r in hub.requests) == 3)
    hub.release.set()
    assert contents(client.finish(first, OK)) == contents(client.finish(second, OK)) == FILES
    assert len(hub.downloads(SINGLE)) == 1


def test_the_lock_of_huggingface_hub_is_respected(hub, client):
    lock = client.cache / ".locks" / client.model.name / f"{ETAG}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        process = client.start()
        wait_for(lambda: any(r.name == SINGLE for r in hub.requests))
        time.sleep(0.3)
        assert not hub.downloads(SINGLE)
    assert contents(client.finish(process, OK)) == FILES


def test_the_group_may_take_our_locks(client):
    client.get(preexec_fn=lambda: os.umask(0o022))
    assert {stat.S_IMODE(p.stat().st_mode) for p in client.cache.rglob("*.lock")} == {0o664}


def test_a_download_by_huggingface_hub_is_followed(client):
    """While its file grows, the wait for its lock must not run out."""
    client.partial.parent.mkdir(parents=True)
    client.partial.write_bytes(DATA[:9000])
    os.utime(client.partial, (1, 1))
    client.blob.with_suffix(".0123abcd.incomplete").write_bytes(DATA[:5000])
    lock = client.cache / ".locks" / client.model.name / f"{ETAG}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock):
        client.refusal(status=CANCELLED, cancel_at=5000)
    assert client.lines[-1] == f"{SINGLE} 5000 300000"


def test_every_file_of_a_tokenizer_is_downloaded(hub, client):
    hub.commit(FILES | EXTRAS)
    assert contents(client.get()) == FILES | EXTRAS


def test_a_cached_model_gets_the_files_that_it_lacks_from_its_own_commit(hub, client):
    hub.commit(FILES | EXTRAS)
    for name in FILES:
        oracle_download(hub, client, name)
    hub.commit(FILES | {"added_tokens.json": b"newer"})
    hub.requests.clear()
    assert contents(client.get()) == FILES | EXTRAS
    assert {r.name for r in hub.downloads()} == set(EXTRAS)


def test_a_cached_model_stays_though_its_commit_has_left_the_hub(hub, client):
    for name in FILES:
        oracle_download(hub, client, name)
    hub.commits.clear()
    hub.commit(FILES | {SINGLE: b"newer"})
    assert contents(client.get()) == FILES


def test_vocab_and_merges_are_downloaded_only_in_place_of_tokenizer_json(hub, client):
    older = {"config.json": b"{}", "vocab.json": b"1", "merges.txt": b"2"}
    hub.commit(FILES | older)
    assert "vocab.json" not in contents(client.get())
    hub.commit(older)
    assert contents(client.get(CONFIG | TOKENIZER | REFRESH)) == older
    assert contents(client.get(CONFIG | TOKENIZER, HF_HUB_OFFLINE="1")) == older
    hub.commit({"config.json": b"{}", "vocab.json": b"1"})
    assert "has no tokenizer" in client.refusal(CONFIG | TOKENIZER | REFRESH)


def test_a_sha256_repository(hub, client):
    hub.git_hash = "sha256"
    commit = hub.commit(FILES)
    hub.fail("GET", "config.json", body=b'{"a": 2}')
    assert "wrong checksum" in client.refusal()
    folder = client.get()
    assert folder.name == commit and len(commit) == 64 and contents(folder) == FILES
    assert client.get(ALL, f"{REPO}@{commit}", HF_HUB_OFFLINE="1") == folder
    hub.requests.clear()
    assert client.get(ALL | REFRESH) == folder and not hub.downloads()
    assert oracle_download(hub, client, SINGLE) == str(folder / SINGLE) and not hub.downloads()


@pytest.mark.parametrize(
    "headers",
    [
        {"ETag": f'"{hashlib.sha1(DATA).hexdigest()}"'},
        {"ETag": f'"{"ab" * 32}"', "X-Xet-Hash": "ab" * 32},
    ],
    ids=["sha1", "xet"],
)
def test_etags_that_look_like_the_usual_checksums(hub, client, headers):
    hub.fail("HEAD", SINGLE, headers=headers)
    assert contents(client.get()) == FILES


def test_the_etag_of_the_storage_is_no_checksum(hub, storage, client):
    hub.storage = storage
    hub.fail("HEAD", SINGLE, headers={"X-Linked-Etag": None})
    storage.fail("HEAD", SINGLE, headers={"ETag": f'"{"ab" * 32}"', "X-Repo-Commit": None})
    assert contents(client.get()) == FILES


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_expired_token(hub, client, is_mirror):
    hub.expired_token, hub.is_mirror, hub.is_private = "stale", is_mirror, True
    message = client.refusal(HF_TOKEN="stale")
    assert "The token has expired" in message and "hf auth login" in message
    assert "stale" not in message and not client.cache.exists()
    hub.is_private = False
    hub.requests.clear()
    assert contents(client.get(HF_TOKEN="stale")) == FILES
    assert sum(r.token is not None for r in hub.requests) == 1


def test_a_refused_token_does_not_make_private_files_absent(hub, client):
    hub.is_mirror = hub.is_private = True
    hub.fail("HEAD", "tokenizer_config.json", status=401)
    client.refusal(HF_TOKEN="good")
    assert contents(client.get(HF_TOKEN="good")) == FILES


STORED_TOKENS = """[work]
hf_token = not-a-login

[oauth-work-2]
hf_token = second

[oauth-work]
refresh_token = never-sent
hf_token = first
expires_at = 99999999999
"""


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("profile", "sent"),
    [("work", "Bearer first"), ("work-2", "Bearer second"), ("wor", None), ("", "Bearer other")],
)
def test_a_profile_chooses_the_token(hub, client, profile, sent, ending):
    (client.home / "stored_tokens").write_text(STORED_TOKENS, newline=ending)
    env = {"HF_PROFILE": profile, "HF_TOKEN": "other", "HF_TOKEN_PATH": "~/token"}
    client.get(CONFIG, **env)
    assert {r.token for r in hub.requests} == {sent}
    hub.is_private = True
    assert "HF_PROFILE" in client.refusal(**env | {"HF_PROFILE": "none"})


def refusals_of(build_dir, name):
    yield Fata(build_dir)("tokenize", name, status=1).stderr
    yield Fata(build_dir)("bench", name, "--device=cpu", status=1).stderr


def test_an_adapter_is_no_model(build_dir, own_hub, tmp_path):
    config = b'{"base_model_name_or_path": "org/base"}'
    (tmp_path / "adapter_config.json").write_bytes(config)
    for message in refusals_of(build_dir, tmp_path):
        assert "is a LoRA adapter" in message and "org/base" in message and "--lora" in message
    own_hub.commit({"adapter_config.json": config})
    for message in refusals_of(build_dir, REPO):
        assert "is a LoRA adapter" in message


def test_the_tokenizer_beside_an_adapter_may_be_used(client):
    (client.home / "adapter_config.json").write_text("{}")
    (client.home / "tokenizer.json").write_text("{}")
    assert client.get(CONFIG | TOKENIZER, ".") == Path()
    assert "LoRA" in client.refusal(CONFIG, ".", status=INVALID)


def test_a_cache_folder_is_no_model(build_dir, client):
    snapshot = client.get()
    for message in refusals_of(build_dir, f"{client.model}/"):
        assert f"({REPO})" in message and f"snapshots/{snapshot.name}" in message


@pytest.mark.parametrize(("offline", "outcome"), [("0", "Failed"), ("1", "Skipped")])
def test_a_failed_download_skips_tests_only_offline(client, offline, outcome):
    script = "import hub_models; hub_models.download('org/other')"
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=client.env | {"HF_HUB_OFFLINE": offline},
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=False,
        timeout=120,
    )
    assert f"\n{outcome}: " in result.stderr
