"""Times `fata serve` under load, over loopback. It needs only the standard library.

python bench/serving.py --build build random:qwen3-8b --device cuda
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
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path

PATIENCE_S = 600
# `fata bench` times this many steps around its context, and takes the median of as many runs.
BENCH_STEPS = 128
RUNS = 5
TOKEN_EVENT = b'"finish_reason": null'
LAST_EVENT = b"data: [DONE]"

draw = random.Random(0)


class Stream:
    """One request. No two prompts begin alike, so the prefix cache saves nothing."""

    def __init__(self, port: int, prompt_tokens: int, reply_tokens: int) -> None:
        body = json.dumps(
            {
                "prompt": [draw.randrange(256) for _ in range(prompt_tokens)],
                "max_tokens": reply_tokens,
                "temperature": 0,
                "repetition_penalty": 1,
                "ignore_eos": True,
                "stream": True,
            }
        )
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        self.reply_tokens = reply_tokens
        self.times: list[float] = []
        self.unread = b""
        self.has_ended = False
        self.sent = time.perf_counter()
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
        self.socket.sendall((head + body).encode())

    def read(self) -> None:
        data = self.socket.recv(1 << 16)
        now = time.perf_counter()
        if not data or b'{"error"' in data:
            sys.exit(f"a request failed: {(self.unread + data).decode(errors='replace')}")
        whole, _, self.unread = (self.unread + data).rpartition(b"\n\n")
        # Text that was held back may follow the last token, in an event of its own.
        self.times += [now] * min(whole.count(TOKEN_EVENT), self.reply_tokens - len(self.times))
        self.has_ended = LAST_EVENT in whole


class Clients:
    """All streams share one thread, so that none waits for Python's lock."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.selector = selectors.DefaultSelector()

    def start(self, prompt_tokens: int, reply_tokens: int) -> Stream:
        stream = Stream(self.port, prompt_tokens, reply_tokens)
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


def is_ready(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


@contextmanager
def serving(command: list[str]) -> Iterator[Clients]:
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            deadline = time.monotonic() + PATIENCE_S
            while True:
                text = Path(log.name).read_text()
                found = re.search(r"listening on \S+:(\d+)\n", text)
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server did not start:\n{text}")
                if found and is_ready(int(found[1])):
                    break
                time.sleep(0.1)
            yield Clients(int(found[1]))
        finally:
            server.kill()


def spread(seconds: list[float]) -> str:
    """The median and the 99th percentile by nearest rank, in ms."""
    p99 = sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]
    return f"{1e3 * statistics.median(seconds):10.2f} {1e3 * p99:10.2f}"


def time_one_stream(clients: Clients, context: int, bench_ms: float) -> None:
    half = min(BENCH_STEPS // 2, context - 1)
    streams = clients.run(1, 1 + RUNS, context - half, 1 + 2 * half)[1:]
    ms = statistics.median(1e3 * (s.times[-1] - s.times[0]) / (2 * half) for s in streams)
    print(f"\nA token at context {context}: {ms:.4f} ms over HTTP, {bench_ms:.4f} in `fata bench`")
    print(f"HTTP costs {100 * (ms / bench_ms - 1):+.2f}%")


def time_loads(clients: Clients, args: argparse.Namespace) -> None:
    print(f"\nPrompts of {args.prompt} tokens and replies of {args.reply}; times in ms")
    print(f"{'':16} {'to the first token':>21} {'between tokens':>21}")
    print(f"clients requests {'median':>10} {'p99':>10} {'median':>10} {'p99':>10} {'tokens/s':>9}")
    for count in args.clients:
        requests = max(args.rounds * count, RUNS)
        streams = clients.run(count, requests, args.prompt, args.reply)
        firsts = [s.times[0] - s.sent for s in streams]
        gaps = [b - a for s in streams for a, b in pairwise(s.times)]
        rate = sum(len(s.times) for s in streams) / (time.perf_counter() - streams[0].sent)
        print(f"{count:7} {requests:8} {spread(firsts)} {spread(gaps)} {rate:9.0f}")


def time_long_prompts(clients: Clients, args: argparse.Namespace) -> None:
    others = [clients.start(args.prompt, args.long_prompt) for _ in range(args.others)]
    clients.read_until(lambda: all(len(s.times) > 1 for s in others))
    firsts, gaps = [], []
    for _ in range(args.rounds + 1):
        long = clients.start(args.long_prompt, 1)
        clients.read_to_end(long)
        if any(s.has_ended for s in others):
            sys.exit("the other streams ended too early; raise --long-prompt")
        firsts.append(long.times[0] - long.sent)
        gaps += [b - a for s in others for a, b in pairwise(s.times) if b > long.sent]
    for stream in others:
        clients.leave(stream)
    print(f"\nWhile a prompt of {args.long_prompt} is read, {len(firsts)} times; in ms")
    print(f"{'':32} {'median':>10} {'p99':>10}")
    print(f"{f'Gaps of {args.others} other streams':32} {spread(gaps)}")
    print(f"{'Its own first token':32} {spread(firsts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int, help="of the CPU")
    parser.add_argument("--context", type=int, default=512, help="of the single stream")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=2, help="requests a client")
    parser.add_argument("--prompt", type=int, default=128, help="tokens, under load")
    parser.add_argument("--reply", type=int, default=128, help="tokens, under load")
    parser.add_argument("--long-prompt", type=int, default=8192)
    parser.add_argument("--others", type=int, default=8, help="streams beside the long prompt")
    args = parser.parse_args()

    fata = str(args.build / "fata")
    flags = [args.model, "--device", args.device, "--weights", args.weights]
    flags += ["--threads", str(args.threads)] if args.threads else []
    command = [fata, "bench", *flags, "--context", str(args.context), "--prompt", "0", "--json"]
    bench = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    begun = time.perf_counter()
    with serving([fata, "serve", *flags, "--port", "0"]) as clients:
        print(f"{args.model} ({bench['weight_format']}) on {bench['device']}")
        print(f"Ready after {time.perf_counter() - begun:.1f} s")
        time_one_stream(clients, args.context, bench["ms_per_token"])
        time_loads(clients, args)
        time_long_prompts(clients, args)


if __name__ == "__main__":
    main()
