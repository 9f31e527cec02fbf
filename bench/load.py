"""Times any server that has OpenAI's text completions. It needs only the standard library.

python bench/load.py http://127.0.0.1:8000 --clients 64 256

The server must take a prompt of token ids, and `ignore_eos`. One thread drives all clients, and
parses no event but a reply's last, so that it keeps up with any server.
"""

import argparse
import json
import math
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

PATIENCE_S = 600
RUNS = 5
EVENT = b"data: {"
LAST_EVENT = b"data: [DONE]"

# No run repeats another's prompts, so the prefix cache saves nothing.
draw = random.Random()


@dataclass
class Server:
    host: str
    port: int
    key: str | None = None
    model: str = ""

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def get(self, path: str) -> bytes | None:
        """The body of a reply that is OK."""
        with closing(HTTPConnection(self.host, self.port, timeout=PATIENCE_S)) as connection:
            connection.request("GET", path, headers=self.headers())
            response = connection.getresponse()
            return response.read() if response.status == 200 else None


class Stream:
    """One request. `times` has the arrival of each event with tokens."""

    def __init__(self, server: Server, prompt_tokens: int, reply_tokens: int) -> None:
        body = json.dumps(
            {
                "model": server.model,
                "prompt": list(draw.randbytes(prompt_tokens)),
                "max_tokens": reply_tokens,
                "temperature": 0,
                "repetition_penalty": 1,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )
        headers = server.headers() | {
            "Host": f"{server.host}:{server.port}",
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.reply_tokens = reply_tokens
        self.times: list[float] = []
        self.unread = self.latest = b""
        self.has_ended = False
        self.sent = time.perf_counter()
        self.socket = socket.create_connection((server.host, server.port), PATIENCE_S)
        self.socket.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n{body}".encode())

    def read(self) -> None:
        data = self.socket.recv(1 << 16)
        now = time.perf_counter()
        if not data or b'{"error"' in data or re.match(rb"HTTP/1.. [^2]", data):
            sys.exit(f"a request failed: {(self.unread + data).decode(errors='replace')}")
        whole, _, self.unread = (self.unread + data).rpartition(b"\n\n")
        # Text that was held back, and the usage, follow the last token in events of their own.
        self.times += [now] * min(whole.count(EVENT), self.reply_tokens - len(self.times))
        self.has_ended = LAST_EVENT in whole
        if self.has_ended:
            counts = re.findall(rb'"completion_tokens": ?(\d+)', self.latest + whole)
            if not counts or int(counts[-1]) != self.reply_tokens:
                sys.exit(f"a reply's usage does not show {self.reply_tokens} tokens")
        self.latest = whole or self.latest


class Clients:
    """All streams share one thread, so that none waits for Python's lock."""

    def __init__(self, server: Server) -> None:
        models = server.get("/v1/models")
        if models is None:
            sys.exit("the server lists no models; if it needs a key, give --api-key")
        server.model = json.loads(models)["data"][0]["id"]
        self.server = server
        self.selector = selectors.DefaultSelector()

    def start(self, prompt_tokens: int, reply_tokens: int) -> Stream:
        stream = Stream(self.server, prompt_tokens, reply_tokens)
        self.selector.register(stream.socket, selectors.EVENT_READ, stream)
        return stream

    def leave(self, stream: Stream) -> None:
        if stream.socket.fileno() >= 0:
            self.selector.unregister(stream.socket)
            stream.socket.close()

    def read_until(self, done: Callable[[], object]) -> None:
        while not done():
            ready = self.selector.select(PATIENCE_S)
            if not ready:
                sys.exit(f"the server has sent nothing for {PATIENCE_S} s")
            for key, _ in ready:
                key.data.read()
                if key.data.has_ended:
                    self.leave(key.data)

    def read_to_end(self, stream: Stream) -> None:
        self.read_until(lambda: stream.has_ended)

    def run(self, clients: int, requests: int, prompt: int, reply: int) -> list[Stream]:
        """Each client sends its next request when its last has ended."""
        streams: list[Stream] = []

        def refill() -> bool:
            while len(self.selector.get_map()) < clients and len(streams) < requests:
                streams.append(self.start(prompt, reply))
            return not self.selector.get_map()

        self.read_until(refill)
        return streams


def is_ready(server: Server) -> bool:
    with suppress(ConnectionError):
        return server.get("/health") is not None
    return False


@contextmanager
def serving(command: list[str]) -> Iterator[Clients]:
    """Starts a server on a free port of the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(*probe.getsockname())
    words = [*command, "--host", server.host, "--port", str(server.port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield Clients(server)
        finally:
            # vLLM's workers end only if it ends in order.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def spread(seconds: list[float]) -> str:
    """The median and the 99th percentile by nearest rank, in ms."""
    ordered = sorted(seconds) or [math.nan]
    p99 = ordered[math.ceil(0.99 * len(ordered)) - 1]
    return f"{1e3 * statistics.median(ordered):10.2f} {1e3 * p99:10.2f}"


def first_token_ms(clients: Clients, prompt_tokens: int) -> float:
    streams = clients.run(1, 1 + RUNS, prompt_tokens, 1)[1:]
    return 1e3 * statistics.median(s.times[0] - s.sent for s in streams)


def time_loads(clients: Clients, args: argparse.Namespace) -> dict[int, float]:
    """Prints a row for each number of clients, and returns its tokens a second."""
    print(f"\nPrompts of {args.prompt} tokens and replies of {args.reply}; times in ms")
    print(f"{'':16} {'to the first token':>21} {'between tokens':>21} {'':9} {'load on':>9}")
    columns = f"{'median':>10} {'p99':>10}"
    print(f"clients requests {columns} {columns} {'tokens/s':>9} {'this core':>9}")
    rates = {}
    for count in args.clients:
        requests = max(args.rounds * count, RUNS)
        busy = time.process_time()
        streams = clients.run(count, requests, args.prompt, args.reply)
        seconds = time.perf_counter() - streams[0].sent
        share = (time.process_time() - busy) / seconds
        firsts = [s.times[0] - s.sent for s in streams]
        gaps = [b - a for s in streams for a, b in pairwise(s.times)]
        rates[count] = requests * args.reply / seconds
        times = f"{spread(firsts)} {spread(gaps)}"
        print(f"{count:7} {requests:8} {times} {rates[count]:9.0f} {share:9.0%}")
    return rates


def add_load_flags(parser: argparse.ArgumentParser, clients: list[int]) -> None:
    parser.add_argument("--clients", type=int, nargs="*", default=clients)
    parser.add_argument("--rounds", type=int, default=4, help="requests a client")
    parser.add_argument("--prompt", type=int, default=128, help="tokens, under load")
    parser.add_argument("--reply", type=int, default=128, help="tokens, under load")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", type=urlsplit, help="of plain HTTP")
    parser.add_argument("--api-key")
    parser.add_argument("--first-tokens", type=int, nargs="*", default=[24, 512], help="prompts")
    add_load_flags(parser, [64, 256])
    args = parser.parse_args()
    if args.url.scheme != "http" or not args.url.hostname:
        parser.error("the URL must begin with http:// and a host")

    clients = Clients(Server(args.url.hostname, args.url.port or 80, args.api_key))
    for length in args.first_tokens:
        print(f"The first token after {length}: {first_token_ms(clients, length):.2f} ms")
    time_loads(clients, args)


if __name__ == "__main__":
    main()
