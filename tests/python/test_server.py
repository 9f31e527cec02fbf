"""`fata serve` with a tiny random model: HTTP, limits, errors, and clients that misbehave."""

import json
import random
import re
import resource
import signal
import socket
import struct
from collections import Counter
from pathlib import Path

import pytest
from fata_cli import TINY_LLAMA, Fata, random_model
from fata_server import CHAT, COMPLETIONS, Server, events, response_of, wait_for, wire
from puppet import write_puppet

# Every id has text, and none ends a reply.
SHAPE = TINY_LLAMA | {"num_hidden_layers": 1, "vocab_size": 256, "eos_token_id": None}
MOST_REQUESTS = 20
SHORT = {"prompt": "Hello", "max_tokens": 3}
ENDLESS = {"prompt": "Hello", "max_tokens": 30000}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("tiny"), SHAPE)


@pytest.fixture(scope="module")
def server(build_dir, tmp_path_factory, tiny, device):
    folder = tmp_path_factory.mktemp("server")
    flags = "--no-prefix-cache", "--max-requests", MOST_REQUESTS, "--max-body-kb", 256
    with Server(
        build_dir, folder, tiny, *flags, "--kv-tokens", 1 << 19, "--max-batch", 16, device=device
    ) as served:
        yield served


def text_of(server, **request):
    return server.json(COMPLETIONS, request)["choices"][0]["text"]


SAMPLINGS = {
    "": {},
    "--top-k 20 --seed 3": {"top_k": 20, "seed": 3},
    "--temperature 2 --top-p 0.8 --min-p 0.01 --seed 4 --repetition-penalty 1.5 "
    "--presence-penalty 0.5 --frequency-penalty 0.2 --logit-bias 65=3": {
        "temperature": 2,
        "top_p": 0.8,
        "min_p": 0.01,
        "seed": 4,
        "repetition_penalty": 1.5,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.2,
        "logit_bias": {"65": 3},
    },
}


@pytest.mark.parametrize("flags", SAMPLINGS, ids=["greedy", "filter", "all"])
def test_a_reply_is_the_command_lines(server, build_dir, tiny, device, flags):
    words = "run", tiny, "--json", "-n", 40, "-p", "Hello", "--threads=1", "--device", device
    expected = Fata(build_dir).json(*words, *flags.split())["text"]
    request = {"prompt": "Hello", "max_tokens": 40} | SAMPLINGS[flags]
    assert text_of(server, **request) == expected
    pieces = [event["choices"][0] for event in server.stream(COMPLETIONS, request)]
    assert "".join(piece["text"] for piece in pieces) == expected
    # Each token has an event, even one that completes no character.
    assert len(pieces) > 40
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_prompts_and_copies_are_choices(server):
    request = {"max_tokens": 8, "temperature": 1, "seed": 7}
    asked = request | {"prompt": ["ab", [99, 100, 101]], "n": 10}
    whole = server.json(COMPLETIONS, asked)
    texts = [choice["text"] for choice in whole["choices"]]
    assert [choice["index"] for choice in whole["choices"]] == list(range(20))
    assert (texts[0], texts[12]) == (
        text_of(server, prompt="ab", **request),
        text_of(server, prompt="cde", **request | {"seed": 19}),
    )
    assert len(set(texts)) == 20
    *pieces, last = server.stream(COMPLETIONS, asked | {"stream_options": {"include_usage": True}})
    streamed = [""] * 20
    for (choice,) in (piece["choices"] for piece in pieces):
        streamed[choice["index"]] += choice["text"]
    assert (streamed, last["choices"], last["usage"]) == (texts, [], whole["usage"])
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (5, 160)


def test_several_replies_are_samples_unless_the_client_asks_for_greedy_ones(server):
    def distinct(**request):
        choices = server.json(COMPLETIONS, SHORT | {"max_tokens": 12, "seed": 1} | request)[
            "choices"
        ]
        return len({choice["text"] for choice in choices})

    assert distinct(n=3) == distinct(prompt=["a"] * 3, temperature=1) == 3
    assert distinct(n=3, temperature=0) == distinct(prompt=["a"] * 3) == 1


def test_echo_scores_the_prompt_as_it_was_generated(server):
    letters = {"logit_bias": dict.fromkeys(map(str, range(97, 123)), 50), "logprobs": 2}
    made = server.json(COMPLETIONS, {"prompt": "é", "max_tokens": 6} | letters)["choices"][0]
    text = "é" + made["text"]
    whole = server.json(COMPLETIONS, {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 2})
    (echoed,) = whole["choices"]
    scores = echoed["logprobs"]
    assert (echoed["text"], whole["usage"]["completion_tokens"]) == (text, 0)
    assert scores["tokens"] == [r"bytes:\xc3", r"bytes:\xa9", *made["text"]]
    assert scores["text_offset"] == [0, 1, 1, 2, 3, 4, 5, 6]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][2:] == made["logprobs"]["token_logprobs"]
    assert scores["top_logprobs"][2:] == made["logprobs"]["top_logprobs"]
    assert scores["top_logprobs"][3][scores["tokens"][3]] == scores["token_logprobs"][3]
    assert text_of(server, prompt=[104, 0xFF, 105], max_tokens=0, echo=True) == "h\ufffdi"


def test_masked_and_free_replies_share_a_batch(server):
    schema = {"type": "array", "items": {"enum": ["é", 12, None]}, "minItems": 9, "maxItems": 9}
    form = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}
    free = {"prompt": "Hi", "max_tokens": 300, "temperature": 1, "seed": 1}
    masked = free | {"max_tokens": 500, "response_format": form, "top_k": 40, "n": 3}
    alone = [server.json(COMPLETIONS, request)["choices"] for request in (free, masked)]
    connections = [server.connect(wire(COMPLETIONS, request)) for request in (free, masked)]
    assert [json.load(response_of(c))["choices"] for c in connections] == alone
    for choice in alone[1]:
        items = json.loads(choice["text"])
        assert (len(items), choice["finish_reason"]) == (9, "stop")
        assert set(items) <= {"é", 12, None}


def nested(depth):
    return b'{"prompt": "a", "metadata": ' + b"[" * depth + b"]" * depth + b"}"


USER = {"messages": [{"role": "user", "content": "Hi"}]}
REFUSALS = [
    (COMPLETIONS, b"", "the body is not JSON"),
    (COMPLETIONS, b'{"prompt": "a"', "ends too early"),
    (COMPLETIONS, b"[]", "not one JSON object"),
    (COMPLETIONS, b'{"prompt": "\xed\xa0\x80"}', "not UTF-8"),
    (COMPLETIONS, b'{"prompt": "a", "user": NaN}', "not finite"),
    (COMPLETIONS, b'{"prompt": "a", "top_p": 1.}', "malformed"),
    (COMPLETIONS, nested(64), "deeper than the limit of 64"),
    (COMPLETIONS, {}, "prompt is missing"),
    (COMPLETIONS, {"prompt": ""}, "the prompt has no tokens"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "an array of token ids"),
    (COMPLETIONS, {"prompt": [[1], [256]], "stream": True}, "vocabulary has ids 0 to 255"),
    (COMPLETIONS, {"prompt": ["a", "b" * 32768]}, "has 32768 tokens, but the context holds 32768"),
    (COMPLETIONS, {"prompt": ["a", "b"], "n": 65}, "130 replies; the limit is 128"),
    (COMPLETIONS, SHORT | {"max_tokens": 1.5}, "max_tokens is 1.5; expected a whole number"),
    (COMPLETIONS, SHORT | {"top_p": 2}, "top_p is 2; expected a number from 0 to 1"),
    (COMPLETIONS, SHORT | {"stream": "yes"}, "expected true or false"),
    (COMPLETIONS, SHORT | {"stop": ["a", 1]}, "stop is"),
    (COMPLETIONS, SHORT | {"stop": "a" * 1025}, "the limit is 1024"),
    (COMPLETIONS, SHORT | {"logit_bias": {"a": 1}}, "expected a token's id"),
    (COMPLETIONS, SHORT | {"logit_bias": {"256": 1}}, "for token 256"),
    (COMPLETIONS, {"prompt": ["a"] * 99 + [[256]], "stream": True}, "vocabulary has ids 0 to 255"),
    (COMPLETIONS, SHORT | {"cache_salt": 1}, "cache_salt is 1; expected a string"),
    (COMPLETIONS, SHORT | {"cache_salt": "a" * 1025}, "cache_salt has 1025 bytes"),
    ("/api/generate", {"prompt": "a", "context": [1, 256]}, "context is [1,256]; expected"),
    ("/api/generate", {"prompt": "a", "context": [-1]}, "context is [-1]; expected"),
    (COMPLETIONS, SHORT | {"logprobs": 21}, "from 0 to 20"),
    (COMPLETIONS, SHORT | {"best_of": 2}, "best_of is not supported, unless it is 1"),
    (COMPLETIONS, SHORT | {"logit_bias": {'a"\n' + "é" * 200: 1}}, 'a"\né'),
    (COMPLETIONS, SHORT | {"guided_regex": "a"}, "guided_regex is not supported"),
    (COMPLETIONS, SHORT | {"stop_token_ids": [256]}, "stop_token_ids is [256]; expected"),
    (COMPLETIONS, SHORT | {"min_tokens": 4}, "min_tokens is 4, but max_tokens is 3"),
    (COMPLETIONS, SHORT | {"suffix": "a"}, "suffix needs a model with tokens for filling"),
    (CHAT, USER, "no chat template"),
    (CHAT, {"messages": []}, "messages is empty"),
    (CHAT, {"messages": [3]}, "messages[0] is 3; expected an object"),
    (CHAT, {"messages": [{"role": "bot"}]}, 'messages[0].role is "bot"'),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        'messages[0].content[0].type is "image_url"',
    ),
    (CHAT, USER | {"top_logprobs": 1}, "needs logprobs"),
    (CHAT, USER | {"reasoning_effort": "huge"}, "expected none, minimal, low, medium, high,"),
    (CHAT, USER | {"tool_choice": "required"}, "there are no tools"),
    (CHAT, USER | {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (CHAT, USER | {"chat_template_kwargs": USER}, "belongs at the top"),
    ("/api/generate", {"prompt": "a", "options": {"mirostat": 2}}, "options.mirostat is not"),
    ("/api/generate", {"prompt": "a", "format": "xml"}, 'expected "json" or a JSON schema'),
    ("/api/generate", {"prompt": "a", "system": "b"}, "needs a chat template"),
    ("/api/chat", {"messages": [{"role": "user", "images": ["a"]}]}, "images is not supported"),
    ("/api/show", b"{", "not JSON"),
]


def test_bad_requests_are_refused_by_cause(server):
    for path, body, cause in REFUSALS:
        assert cause in server.refusal(path, body)
    server.wait_until_idle()
    error = server.json(COMPLETIONS, {"prompt": "b" * 32768}, 400)["error"]
    assert (error["type"], error["code"]) == ("invalid_request_error", "context_length_exceeded")
    harmless = {"model": "any", "user": "me", "best_of": 1.0, "unknown": None, "stop": ""}
    assert text_of(server, **SHORT | harmless) == text_of(server, **SHORT)
    assert server.fetch(COMPLETIONS, nested(63)).status == 200


def test_paths_methods_and_sizes(server):
    assert "no endpoint /api/push" in server.refusal("/api/push", {}, 404)
    assert "takes POST, not GET" in server.refusal(CHAT, status=405)
    assert "may not use" in server.refusal(COMPLETIONS, SHORT, 403, headers={"Origin": "null"})
    for path in COMPLETIONS, "/api/chat":
        assert "the limit is 262144" in server.refusal(path, b" " * 262145, 413)
    with server.connect(b"POST / HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n") as connection:
        assert response_of(connection).status == 413
    with server.connect(b"nonsense\r\n\r\n") as connection:
        assert response_of(connection).status == 400
    with server.connect(b"HEAD / HTTP/1.0\r\n\r\n") as connection:
        assert re.fullmatch(rb"HTTP/1.0 200 .*\r\n\r\n", connection.makefile("rb").read(), re.S)
    old = wire(COMPLETIONS, SHORT | {"stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0")
    with server.connect(old) as connection:
        assert events(response_of(connection).read())[-1]["choices"][0]["finish_reason"]


def test_requests_sent_ahead_are_answered_in_order(server):
    first = wire(COMPLETIONS, SHORT | {"max_tokens": 400, "stream": True})
    with server.connect(first) as connection:
        reader = connection.makefile("rb")
        assert reader.readline() == b"HTTP/1.1 200 OK\r\n"
        connection.sendall(wire("/api/version", b"", "GET", "Connection: close\r\n"))
        assert re.search(rb'\[DONE\].*200 OK.*{"version"', reader.read(), re.S)


def test_the_log_and_the_metrics_count_each_request(server):
    server.wait_for_log("ready: ")
    assert server.json("/health") == {"status": "ok"}
    server.wait_until_idle()
    before = Counter(server.metrics())
    server.json(COMPLETIONS + "?key=secret", {"prompt": "1234567", "max_tokens": 11})
    server.refusal(COMPLETIONS, SHORT | {"logit_bias": {"a\nb": 1}})
    after = server.metrics()
    assert {
        'requests_total{route="/v1/completions",status="200"}': 1,
        'requests_total{route="/v1/completions",status="400"}': 1,
        "prompt_tokens_total": 7,
        "generated_tokens_total": 11,
        "first_token_seconds_count": 1,
        'between_tokens_seconds_bucket{le="+Inf"}': 10,
    }.items() <= {name: after[name] - before[name] for name in after}.items()
    line = r'\n\S+Z 127\.0\.0\.1 POST "/v1/completions" '
    assert re.search(line + r"200 \S+ ms prompt=7 cached=0 generated=11\n", server.log())
    assert re.search(
        line + r'400 \S+ ms error="logit_bias has the key .a\\nb.; .*"\n', server.log()
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(server, stream):
    before = server.metrics()["generated_tokens_total"]
    request = wire(COMPLETIONS, ENDLESS | {"stream": stream})
    connections = [server.connect(request) for _ in range(MOST_REQUESTS)]
    server.wait_for_metrics(replies_running=16, replies_waiting=MOST_REQUESTS - 16)
    assert "holds 20 requests" in server.refusal("/api/generate", {"prompt": "a"}, 429)
    assert server.fetch(COMPLETIONS, SHORT).getheader("Retry-After") == "1"
    assert server.json("/tokenize", {"prompt": "ab"})["count"] == 2
    for connection in reversed(connections):
        connection.close()
    server.wait_until_idle()
    assert server.metrics()["generated_tokens_total"] - before < 16 * ENDLESS["max_tokens"]
    assert server.json(COMPLETIONS, SHORT)["usage"]["completion_tokens"] == 3


def test_the_limit_counts_replies(server):
    with server.connect(wire(COMPLETIONS, ENDLESS | {"n": MOST_REQUESTS - 2})):
        server.wait_for_metrics(replies_held=MOST_REQUESTS - 2)
        for more in {"n": 3}, {"prompt": ["a"] * 3}:
            assert "no room for 3 more" in server.refusal(COMPLETIONS, SHORT | more, 429)
    server.wait_until_idle()
    assert len(server.json(COMPLETIONS, SHORT | {"n": 128})["choices"]) == 128


def test_replies_that_wait_take_no_memory(build_dir, tmp_path, tiny):
    """Each would have a copy of the stop strings, 64 KB."""
    request = ENDLESS | {"n": 128, "stop": [f"{i:02}" * 512 for i in range(64)]}
    with Server(build_dir, tmp_path, tiny, "--max-requests", 65536, "--kv-tokens", 2048) as server:
        connections = [server.connect(wire(COMPLETIONS, request))]
        server.wait_for_metrics(replies_running=16, replies_waiting=112)
        before = server.resident_kilobytes()
        connections += [server.connect(wire(COMPLETIONS, request)) for _ in range(20)]
        server.wait_for_metrics(replies_held=21 * 128)
        assert server.resident_kilobytes() - before < 20 * 128 * 16
        for connection in connections:
            connection.close()
        server.wait_for_metrics(replies_held=0, replies_waiting=0, replies_running=0)


def stall(server, request):
    """A client that reads nothing, and whose socket holds little."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(wire(COMPLETIONS, request))
    return connection


# About 10 MB, which is more than the kernel buffers.
BULKY = {"prompt": "a", "max_tokens": 100, "n": 100, "logprobs": 20, "stream": True}


def test_a_slow_reader_stalls_no_one_and_loses_nothing(server):
    before = server.metrics()["generated_tokens_total"]
    with stall(server, BULKY) as connection:
        server.wait_for_metrics(generated_tokens_total=before + 10000)
        assert server.json(COMPLETIONS, SHORT)["usage"]["completion_tokens"] == 3
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        pieces = events(response_of(connection).read())
    assert sum(len(piece["choices"][0]["logprobs"]["tokens"]) for piece in pieces) == 10000


def test_a_reader_that_falls_far_behind_gets_an_error(build_dir, tmp_path, tiny):
    """Each event has the model's name, so a long one makes them large."""
    with (
        Server(build_dir, tmp_path, tiny, "--name", "n" * 100000) as server,
        server.connect(wire(COMPLETIONS, SHORT | {"max_tokens": 900, "stream": True})) as slow,
    ):
        response = response_of(slow)
        server.wait_until_idle()
        last = json.loads(response.read().rpartition(b"data: ")[2])
        assert "more than 64 MB" in last["error"]["message"]


def test_running_out_of_descriptors_only_delays_clients(build_dir, tmp_path, tiny):
    with Server(build_dir, tmp_path, tiny) as server:
        server.wait_for_log("ready: ")
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (32, 32))
        connections = [server.connect(wire(COMPLETIONS, SHORT)) for _ in range(40)]
        server.wait_for_log("cannot accept a connection: Too many open files")
        for connection in connections:
            with connection:
                assert json.load(response_of(connection))["usage"]["completion_tokens"] == 3


def test_idle_clients_are_dropped_but_waiting_ones_are_not(build_dir, tmp_path, tiny):
    with Server(build_dir, tmp_path, tiny, "--idle-seconds", 1, "--max-batch", 16) as server:
        waiting = server.connect(wire(COMPLETIONS, ENDLESS | {"n": 16}))
        server.wait_for_metrics(replies_running=16)
        queued = server.connect(wire(COMPLETIONS, SHORT))
        stream = response_of(server.connect(wire(COMPLETIONS, SHORT | {"stream": True})))
        lines = response_of(
            server.connect(wire("/api/generate", {"prompt": "a", "options": {"num_predict": 2}}))
        )
        # These come later, so they are dropped only after the others have waited as long.
        for _ in range(2):
            assert server.connect(wire(COMPLETIONS, SHORT)[:-1]).recv(1) == b""
        waiting.close()
        assert response_of(queued).status == 200
        assert events(stream.read())[-1]["choices"][0]["finish_reason"] == "length"
        assert json.loads(lines.read().splitlines()[-1])["done"]
        with stall(server, BULKY):
            wait_for(lambda: server.log().count('completions" 499 ') == 2)
        server.wait_until_idle()


def test_a_key_a_name_and_origins(build_dir, tmp_path, tiny):
    flags = "--name", "org/small", "--cors", "http://a.test", "--cors", "http://b.test"
    with Server(build_dir, tmp_path, tiny, *flags, env={"FATA_API_KEY": "sesame"}) as server:
        key = {"Authorization": "Bearer sesame"}
        assert "is needed" in server.refusal("/api/tags", status=401)
        for wrong in "Bearer sesam", "Bearer sesamesesame", "Bearer ", "sesame":
            assert server.fetch("/metrics", headers={"Authorization": wrong}).status == 401
        wait_for(lambda: server.fetch("/health").status == 200)
        assert server.json("/v1/models/org%2Fsmall", headers=key)["id"] == "org/small"
        assert server.json(COMPLETIONS, SHORT, headers=key)["model"] == "org/small"
        for path, body in (COMPLETIONS, SHORT), ("/api/show", {}):
            message = server.refusal(path, body | {"model": "big"}, 404, headers=key)
            assert message == "the model 'big' is not found; this server has 'org/small'"

        asked = {"Origin": "http://b.test", "Access-Control-Request-Headers": "authorization"}
        preflight = server.fetch(CHAT, method="OPTIONS", headers=asked)
        assert preflight.status == 204
        assert preflight.getheader("Access-Control-Allow-Headers") == "authorization"
        for response in preflight, server.fetch(COMPLETIONS, SHORT, headers=asked):
            assert response.getheader("Access-Control-Allow-Origin") == "http://b.test"
        other = server.fetch(COMPLETIONS, SHORT, headers=key | {"Origin": "http://b.test.c"})
        assert (other.status, other.getheader("Access-Control-Allow-Origin")) == (403, None)
        assert "sesam" not in server.log()

        busy = Fata(build_dir)("serve", tiny, "--port", server.port, status=1)
        assert f"port {server.port}: Address already in use" in busy.stderr


def test_a_signal_lets_running_replies_end(build_dir, tmp_path, tiny):
    with Server(build_dir, tmp_path, tiny, "--max-batch", 16) as server:
        kept = server.connect(wire("/", b"", "GET"))
        response_of(kept).read()
        endless = server.connect(wire(COMPLETIONS, ENDLESS | {"n": 16}))
        server.wait_for_metrics(replies_running=16)
        queued = response_of(server.connect(wire(COMPLETIONS, SHORT | {"stream": True})))
        server.process.send_signal(signal.SIGINT)
        server.wait_for_log("stopping once 2 ")
        kept.sendall(wire(COMPLETIONS, SHORT))
        assert response_of(kept).status == 503
        with pytest.raises(ConnectionError):
            server.connect()
        endless.close()
        assert events(queued.read())[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0


def test_a_second_signal_stops_at_once(build_dir, tmp_path, tiny):
    server = Server(build_dir, tmp_path, tiny)
    with server.process, server.connect(wire(COMPLETIONS, ENDLESS | {"n": 16})):
        server.wait_for_metrics(replies_running=16)
        server.process.terminate()
        server.wait_for_log("stopping once 1 ")
        server.process.terminate()
    assert server.process.returncode == -signal.SIGTERM


@pytest.mark.usefixtures("emulate")
def test_health_waits_for_the_kernels_and_their_failure_is_reported(build_dir, tmp_path):
    """The emulated GPU's compiler is one that fails, once the test lets it."""
    gate, compiler = tmp_path / "gate", tmp_path / "g++"
    compiler.write_text(
        f"#!/bin/sh\ntimeout 60 sh -c 'until [ -e {gate} ]; do sleep 0.02; done'\n"
        "echo a fault of the test >&2\nexit 1\n"
    )
    compiler.chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "LD_LIBRARY_PATH": str(build_dir / "emulator")}
    env |= {"FATA_CUDA_LIB": "", "XDG_CACHE_HOME": str(tmp_path)}
    model = write_puppet(tmp_path, "", {})
    server = Server(build_dir, tmp_path, model, "--kv-tokens", 64, device="cuda", env=env)
    with server.process:
        try:
            waiting = server.connect(wire(COMPLETIONS, SHORT))
            server.wait_for_metrics(requests_held=1)
            assert "being compiled" in server.refusal("/health", status=503)
        finally:
            gate.touch()
        response = response_of(waiting)
        assert response.status == 500
        assert "a fault of the test" in json.load(response)["error"]["message"]
    assert server.process.returncode == 1


GOOD = [
    (COMPLETIONS, {"max_tokens": 2}, b'"completion_tokens": 2'),
    (COMPLETIONS, {"max_tokens": 2, "stream": True, "temperature": 1, "n": 2}, b"[DONE]"),
    (COMPLETIONS, {"max_tokens": 1, "logprobs": 1, "echo": True, "stop": "zz"}, b"text_offset"),
    ("/api/generate", {"options": {"num_predict": 2}}, b'"done": true'),
    ("/api/generate", {"format": {"enum": [7]}, "stream": False}, b'"response": "7"'),
]


def soak_round(server, draw, kept):
    """Each kept connection gets a request that must be answered. Four other clients leave."""
    expected = []
    for connection in kept:
        if draw.random() < 0.2:
            path, body, _ = draw.choice([r for r in REFUSALS if len(str(r[1])) < 1000])
            expected.append((400, b'"error"'))
        else:
            path, options, mark = draw.choice(GOOD)
            body = options | {"prompt": str(draw.random())[: draw.randint(1, 6)]}
            expected.append((200, mark))
        connection.sendall(wire(path, body))
    for way in range(4):
        request = wire(COMPLETIONS, ENDLESS | {"stream": way > 1 or draw.random() < 0.5})
        with server.connect(request[: draw.randrange(len(request))] if way == 0 else request) as c:
            if way > 1:
                c.recv(1)
            if draw.random() < 0.5:
                c.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    for connection, (status, mark) in zip(kept, expected, strict=True):
        response = response_of(connection)
        assert (response.status, mark in response.read()) == (status, True)


def test_a_soak_leaves_memory_and_pages_level(build_dir, tmp_path):
    model = random_model(tmp_path, SHAPE | {"hidden_size": 16, "intermediate_size": 16})
    draw = random.Random(0)
    with Server(build_dir, tmp_path, model, "--kv-tokens", 2048) as server:
        kept = [server.connect() for _ in range(16)]
        own = Path(f"/proc/{server.process.pid}")

        def soak(requests):
            for _ in range(requests // 20):
                soak_round(server, draw, kept)
            server.wait_until_idle()
            return server.resident_kilobytes()

        warm_kilobytes = soak(2000)
        warm_files = len(list((own / "fd").iterdir()))
        assert soak(8000) - warm_kilobytes < 1024
        wait_for(lambda: len(list((own / "fd").iterdir())) <= warm_files)
