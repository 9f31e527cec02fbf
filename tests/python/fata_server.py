"""Runs `fata serve` on loopback, and speaks HTTP to it with the standard library alone."""

import json
import os
import re
import socket
import subprocess
import time
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

from fata_cli import TIMEOUT_S
from puppet import cue

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
USER = {"role": "user", "content": "Hi"}


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def wire(path, body, method="POST", headers=""):
    """A request as it is sent."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = f"Host: localhost\r\n{headers}Content-Length: {len(data)}\r\n"
    return f"{method} {path} HTTP/1.1\r\n{headers}\r\n".encode() + data


def response_of(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def events(text):
    """The objects of an OpenAI stream, which must be whole."""
    *lines, last, rest = text.decode().split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    assert all(line.startswith("data: ") for line in lines)
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def named_events(text):
    """The objects of a stream whose events have names, which are also their types."""
    found = re.findall(r"event: (.*)\ndata: (.*)\n\n", text.decode())
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in found) == text.decode()
    assert all(json.loads(data)["type"] == name for name, data in found)
    return [json.loads(data) for _, data in found]


def gist(messages, finish):
    """Joins a reply's messages or deltas."""
    calls = []
    for call in (call["function"] for m in messages for call in m.get("tool_calls", [])):
        if "name" in call:
            calls.append(dict(call))
        else:
            calls[-1]["arguments"] += call["arguments"]
    return (
        "".join(message.get("reasoning_content", "") for message in messages),
        "".join(message.get("content") or "" for message in messages),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
        finish,
    )


def recite(server, script, **request):
    """A puppet's reply must not depend on how its text is cut, nor on streaming."""
    results = []
    for name in script, script + "-bytes":
        request |= {"messages": [USER], "chat_template_kwargs": {"cue": cue(name)}}
        (whole,) = server.json(CHAT, request)["choices"]
        results.append(gist([whole["message"]], whole["finish_reason"]))
        pieces = [event["choices"][0] for event in server.stream(CHAT, request)]
        results.append(gist([piece["delta"] for piece in pieces], pieces[-1]["finish_reason"]))
    assert results == results[:1] * 4
    return results[0]


class Server:
    """On leaving a `with` it must stop cleanly."""

    def __init__(self, build_dir, folder, model, *flags, device="cpu", env=None):
        self.log_path = folder / "server.log"
        words = [build_dir / "fata", "serve", model, "--port=0", "--threads=1", "--device", device]
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*words, *flags)],
                stderr=log,
                env={k: v for k, v in os.environ.items() if k != "FATA_API_KEY"} | (env or {}),
            )
        try:
            self.port = int(self.wait_for_log(r"listening on http://127\.0\.0\.1:(\d+)\n")[1])
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            assert self.process.wait(TIMEOUT_S) == 0, self.log()[-2000:]
        finally:
            self.process.kill()

    def log(self):
        return self.log_path.read_text()

    def wait_for_log(self, pattern):
        def look():
            has_ended = self.process.poll() is not None
            found = re.search(pattern, self.log())
            assert found or not has_ended, self.log()[-2000:]
            return found

        return wait_for(look)

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_S)
        connection.sendall(data)
        return connection

    def fetch(self, path, body=None, method=None, headers=None):
        """Returns the response, with its bytes as `data`."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        response.data = response.read()
        connection.close()
        return response

    def json(self, path, body=None, status=200, **options):
        response = self.fetch(path, body, **options)
        assert response.status == status, response.data
        assert response.getheader("Content-Type") == "application/json"
        return json.loads(response.data.decode())

    def stream(self, path, body):
        response = self.fetch(path, body | {"stream": True})
        assert response.getheader("Content-Type") == "text/event-stream", response.data
        return events(response.data)

    def refusal(self, path, body=None, status=400, **options):
        """The message of an error, which must have its API's shape."""
        error = self.json(path, body, status, **options)["error"]
        if path.startswith("/api/"):
            assert isinstance(error, str)
            return error
        more = () if path.startswith(MESSAGES) else ("param", "code")
        assert error.keys() == {"message", "type", *more}
        return error["message"]

    def prompt_of(self, messages, **options):
        """The text of a chat's prompt."""
        tokens = self.json("/tokenize", {"messages": messages} | options)["tokens"]
        return self.json("/detokenize", {"tokens": tokens})["prompt"]

    def metrics(self):
        lines = self.fetch("/metrics").data.decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("fata_"): float(value) for name, value in pairs}

    def resident_kilobytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s+(\d+)", status)[1])

    def wait_for_metrics(self, **values):
        wait_for(lambda: values.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for_metrics(requests_held=0, replies_running=0, kv_pages_held=0)
