"""What `fata serve` keeps from strangers and from other clients, and what reaches its log."""

import json
import os
import pty
import random
import re
import subprocess
from contextlib import suppress
from http.client import HTTPConnection

import pytest
from fata_cli import TIMEOUT_S, Fata
from fata_server import CHAT, COMPLETIONS, Server, response_of, wire
from puppet import write_puppet

SHORT = {"prompt": "Hello", "max_tokens": 1}
KEY = "Authorization: Bearer sesame\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_puppet(tmp_path_factory.mktemp("model"), "{{ messages[0].content }}", {})


@pytest.fixture(scope="module")
def server(build_dir, model):
    with Server(build_dir, model, model, "--allow-host", "Models.test:8443") as served:
        yield served


@pytest.fixture(scope="module")
def locked(build_dir, tmp_path_factory, model):
    with Server(build_dir, tmp_path_factory.mktemp("locked"), model, "--api-key=sesame") as served:
        yield served


def test_only_local_and_allowed_names_are_answered(server, locked):
    local = ["localhost", "LOCALHOST.:80", "app.localhost", "127.0.0.1", "127.1.2.3:9", "[::1]:8"]
    foreign = ["other.test", "localhost.test", "127.0.0.1.test:80", "xlocalhost", "192.0.2.1"]
    for host in [*local, "models.test", "models.test:443"]:
        assert server.fetch("/v1/models", headers={"Host": host}).status == 200, host
    for host in [*foreign, "a.models.test"]:
        for path in "/api/tags", "/health", "//localhost/v1/models":
            assert "--allow-host" in server.refusal(path, status=403, headers={"Host": host})
    assert locked.fetch("/", headers={"Host": "models.test"}).status == 403


def test_clients_share_cached_prompts_only_with_themselves(server):
    # Pairs that would be equal if they were only joined, or cut at a NUL.
    clients = [("", ""), ("a", ""), ("b", ""), ("", "a"), ("a", "b"), ("ab", ""), ('a"b"', "")]
    clients += [("", "a\0b"), ("", "a\0c")]

    def cached_tokens(path, body, token, salt):
        before = server.metrics()["cached_tokens_total"]
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        assert (
            server.fetch(path, body | {"cache_salt": salt or None}, headers=headers).status == 200
        )
        return server.metrics()["cached_tokens_total"] - before

    for letter, path in zip("wxyz", [CHAT, COMPLETIONS, "/api/chat", "/api/generate"], strict=True):
        text = letter * 200
        body = (
            {"messages": [{"role": "user", "content": text}]}
            if "chat" in path
            else {"prompt": text}
        )
        assert {cached_tokens(path, body, *client) for client in clients} == {0}
        assert {cached_tokens(path, body, *client) for client in clients} == {199}


@pytest.mark.parametrize(
    "headers",
    [
        "Content-Length: 4000000\r\n",
        "content-length: 4000000\r\nAuthorization: Bearer sesam\r\nConnection: keep-alive\r\n",
        "Expect: 100-continue\r\nContent-Length: 4000000\r\n",
        "Transfer-Encoding: chunked\n",
    ],
    ids=["none", "wrong", "expect", "chunked"],
)
def test_an_upload_without_the_key_is_refused_at_its_headers(locked, headers):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n".encode()
    # A request with the key opens the way for no other.
    for before in b"", wire(COMPLETIONS, SHORT, headers=KEY):
        with locked.connect(before + head) as connection:
            statuses = re.findall(rb"HTTP/1.1 (\d+)", text := connection.makefile("rb").read())
        assert statuses == [b"200"] * bool(before) + [b"401"]
        assert b"invalid_api_key" in text


def test_a_client_that_sends_before_it_reads_gets_its_refusal(locked):
    assert "is needed" in locked.refusal(COMPLETIONS, b" " * 12_000_000, 401)


def test_requests_with_the_key_may_come_in_any_pieces(locked):
    draw = random.Random(0)
    body = json.dumps(SHORT).encode()
    late_key = f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{KEY}\r\n".encode()
    data = (late_key + body) * 20 + wire("/", b"", "GET", KEY + "Connection: close\r\n")
    with locked.connect() as connection:
        while data:
            size = draw.choice([1, 2, 30, 300])
            connection.sendall(data[:size])
            data = data[size:]
            # The server has had a turn by the time that it answers another client.
            locked.fetch("/")
        assert re.findall(rb"HTTP/1.1 (\d+)", connection.makefile("rb").read()) == [b"200"] * 21
    with locked.connect(b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 11000) as connection:
        assert response_of(connection).status == 400


def test_the_log_shows_control_characters_escaped(server):
    key = "\x1b[2J\x7f\x9b\u202e\u2028é"
    escaped = re.escape(r"\u001b[2J\u007f\u009b\u202e\u2028é")
    assert key in server.refusal(COMPLETIONS, SHORT | {"logit_bias": {key: 1}})
    server.wait_for_log("error=.*" + escaped)
    server.json(COMPLETIONS, SHORT | {key + "\n": 1})
    server.wait_for_log(f'unknown key "{escaped}\\\\n"\n')


@pytest.mark.parametrize("open_pair", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_a_log_that_nobody_reads_holds_nothing_up(build_dir, model, open_pair):
    ours, theirs = open_pair()
    command = Fata(build_dir).command("serve", model, "--port=0", "--device=cpu", "--threads=1")
    environment = {key: value for key, value in os.environ.items() if key != "FATA_API_KEY"}
    process = subprocess.Popen(command, stderr=theirs, env=environment)
    try:
        seen = b""
        while b"ready: " not in seen:
            seen += os.read(ours, 4096)
        connection = HTTPConnection("127.0.0.1", int(re.search(rb":(\d+)\s", seen)[1]), TIMEOUT_S)

        def log_lines(count):
            for _ in range(count):
                connection.request("GET", "/" + "a" * 200)
                assert b"no endpoint" in connection.getresponse().read()

        log_lines(400)
        os.set_blocking(ours, False)
        seen = b""
        while not re.search(rb"fata: \d+ lines were dropped", seen):
            with suppress(BlockingIOError):
                seen += os.read(ours, 1 << 20)
            log_lines(1)
            assert len(seen) < 1 << 20
        log_lines(400)
        # Whoever shares stderr, as a shell does, must find it as it was.
        assert os.get_blocking(theirs)
        process.terminate()
        assert process.wait(TIMEOUT_S) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
