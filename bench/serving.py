"""Times `fata serve` under load, over loopback. It needs only the standard library.

python bench/serving.py --build build random:qwen3-8b --device cuda
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from load import RUNS, Clients, add_load_flags, serving, spread, time_loads

# `fata bench` times this many steps around its context.
BENCH_STEPS = 128


def time_one_stream(clients: Clients, context: int, bench_ms: float) -> None:
    half = min(BENCH_STEPS // 2, context - 1)
    streams = clients.run(1, 1 + RUNS, context - half, 1 + 2 * half)[1:]
    ms = statistics.median(1e3 * (s.times[-1] - s.times[0]) / (2 * half) for s in streams)
    print(f"\nA token at context {context}: {ms:.4f} ms over HTTP, {bench_ms:.4f} in `fata bench`")
    print(f"HTTP costs {100 * (ms / bench_ms - 1):+.2f}%")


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
    add_load_flags(parser, [1, 8, 64, 256])
    parser.add_argument("--long-prompt", type=int, default=8192)
    parser.add_argument("--others", type=int, default=8, help="streams beside the long prompt")
    args = parser.parse_args()

    fata = str(args.build / "fata")
    flags = [args.model, "--device", args.device, "--weights", args.weights]
    flags += ["--threads", str(args.threads)] if args.threads else []
    command = [fata, "bench", *flags, "--context", str(args.context), "--prompt", "0", "--json"]
    bench = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    begun = time.perf_counter()
    with serving([fata, "serve", *flags]) as clients:
        print(f"{args.model} ({bench['weight_format']}) on {bench['device']}")
        print(f"Ready after {time.perf_counter() - begun:.1f} s")
        time_one_stream(clients, args.context, bench["ms_per_token"])
        time_loads(clients, args)
        time_long_prompts(clients, args)


if __name__ == "__main__":
    main()
