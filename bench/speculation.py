"""Times speculation by prompt lookup where it helps and where it cannot, through `fata run`.

python bench/speculation.py --device cuda
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = '''\
def summarize(records):
    """Returns the count, the mean and the largest price of the records."""
    prices = [record["price"] for record in records if record["price"] is not None]
    if not prices:
        return {"count": 0, "mean": None, "largest": None}
    total = 0.0
    for price in prices:
        total += price
    return {"count": len(prices), "mean": total / len(prices), "largest": max(prices)}
'''
PROSE = (
    "The lighthouse keeper climbed the 212 steps every evening, trimmed the wick, and wrote the "
    "weather in a green ledger. In 1903 a storm took the roof, and he kept teh lamp lit for three "
    "nights with a blanket and a bucket of oil. The village below sent bread and candles as soon "
    "as the road was open. When asked why he stayed, the keeper said that somebody had to, and "
    "went up again. His ledger is now in the town museum, next to the bucket."
)


@dataclass
class Task:
    name: str
    prompt: str
    flags: tuple[str, ...] = ("--temperature", "0")


TASKS = [
    Task("edit code", f"Rename the function to `describe`, and change nothing else:\n\n{CODE}"),
    Task("edit prose", f"Fix the typos in this text, and change nothing else:\n\n{PROSE}"),
    # So hot that the tokens are nearly uniform, and no guess is right.
    Task("noise", PROSE, ("--temperature", "100", "--seed", "1", "--ignore-eos")),
    Task("story", "Write a story about a fox.", ("--temperature", "1", "--seed", "1")),
]


def run(args: argparse.Namespace, task: Task, *flags: str) -> Any:
    command = [str(args.build / "fata"), "run", args.model, "--device", args.device, "--json"]
    command += ["-p", task.prompt, "-n", str(args.tokens), *task.flags, *flags]
    command += ["--threads", str(args.threads)] if args.threads else []
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def measure(args: argparse.Namespace, task: Task) -> str:
    """The two take turns, and each one's fastest run counts."""
    pairs = [(run(args, task), run(args, task, "--speculate")) for _ in range(args.runs)]
    tokens = pairs[0][0]["tokens"]
    if any(reply["tokens"] != tokens for pair in pairs for reply in pair):
        sys.exit(f"{task.name}: speculation changed the tokens")
    plain, drafting = (max(pair[i]["timings"]["tokens_per_s"] for pair in pairs) for i in (0, 1))
    last = pairs[-1][1]
    return (
        f"| {task.name} | {len(tokens)} | {last['accepted_tokens']} of {last['drafted_tokens']} "
        f"| {plain:.1f} | {drafting:.1f} | {drafting / plain:.2f}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a folder or a hub id")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=256, help="the longest reply")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    args = parser.parse_args()
    print("| Task | Tokens | Drafts accepted | Tokens/s | With speculation | Speed-up |")
    print("|---|---|---|---|---|---|")
    for task in TASKS:
        print(measure(args, task), flush=True)


if __name__ == "__main__":
    main()
