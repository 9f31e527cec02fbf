"""How the CPU time and peak memory of each reader grow when its input is ten times as large.

python bench/growth.py --build build
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from string import ascii_lowercase

ROOT = Path(__file__).resolve().parents[1]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3
# A program in the build folder with its arguments, and its input.
Job = tuple[list[str], str]


def prose(_: Path, size: int) -> Job:
    words = (ROOT / "LICENSE").read_text().split()
    text = " ".join(random.Random(0).choices(words, k=size))
    return ["fata", "tokenize", TOKENIZER], text[:size]


def one_word(_: Path, size: int) -> Job:
    text = "".join(random.Random(0).choices(ascii_lowercase, k=size))
    return ["fata", "tokenize", TOKENIZER], text


def vocabulary(folder: Path, size: int) -> Job:
    tokens = [
        "".join(word) for n in range(1, 6) for word in product(ascii_lowercase[:18], repeat=n)
    ]
    vocab = {token: i for i, token in enumerate(tokens[:size])}
    merges = [[token[:-1], token[-1]] for token in vocab if len(token) > 1]
    added = [{"id": size + i, "content": f"<{i}>", "special": True} for i in range(size // 25)]
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    return ["fata", "tokenize", str(folder)], "abc"


def chat(_: Path, size: int) -> Job:
    template = """{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] | trim }}
        {% if not loop.last and messages[loop.index0 + 1].role == 'user' %}<end>{% endif %}
        {{ m | tojson }}{% endfor %}"""
    messages = [{"role": ["user", "assistant"][i % 2], "content": "é " * 200} for i in range(size)]
    request = {"template": template, "variables": {"messages": messages}}
    return ["template_tool"], json.dumps(request) + "\n"


def template(_: Path, size: int) -> Job:
    line = "{%% set v%d = x ~ 'a' %%}{%% if x is string %%}{{ x | upper }}{%% endif %%}\n"
    request = {"template": "".join(line % (i % 100) for i in range(size)), "variables": {"x": "b"}}
    return ["template_tool"], json.dumps(request) + "\n"


def layers(folder: Path, size: int) -> Job:
    config = {"model_type": "qwen3", "intermediate_size": 12288, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": size}))
    return ["fata", "compile", f"random:{folder}", "--emit", "cuda", "--arch", "sm_90"], ""


def program(folder: Path, size: int) -> Job:
    lines = ["fata 1", "input x0: bf16[8,256]"]
    for i in range(size):
        lines += [f"input w{i}: bf16[256,256]", f"x{i + 1} = silu(matmul(x{i}, w{i})) + x{i}"]
    (folder / "chain.fata").write_text("\n".join([*lines, f"output y = x{size}\n"]))
    return ["fata", "compile", str(folder / "chain.fata"), "--emit", "cuda", "--arch", "sm_90"], ""


CASES: list[tuple[str, Callable[[Path, int], Job], int]] = [
    ("Tokenizer, bytes of prose", prose, 500_000),
    ("Tokenizer, bytes of one word", one_word, 500_000),
    ("Tokenizer, vocabulary", vocabulary, 150_000),
    ("Template, messages", chat, 1000),
    ("Template, lines", template, 1000),
    ("Compiler, layers of qwen3-8b", layers, 36),
    ("Compiler, matmuls of a program", program, 100),
]


def measure(build: Path, folder: Path, job: Job) -> tuple[float, float]:
    """Seconds and MB. GNU time forks from a small process, whose peak the child starts with."""
    (name, *arguments), text = job
    report = folder / "usage"
    command = ["time", "-f", "%M", "-o", str(report), str(build / name), *arguments]
    (folder / "input").write_text(text)
    # A stored proof would spare the later runs a part of the work.
    env = os.environ | ({"XDG_CACHE_HOME": os.devnull} if "compile" in arguments else {})
    with (folder / "input").open() as stdin:
        process = subprocess.Popen(command, stdin=stdin, stdout=subprocess.DEVNULL, env=env)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, int(report.read_text()) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    build = parser.parse_args().build
    print("| Input | Size | CPU seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        for title, make, usual in CASES:
            results = []
            for size in (usual, 10 * usual):
                job = make(Path(name), size)
                results.append(min(measure(build, Path(name), job) for _ in range(REPEATS)))
            (seconds, mb), (more_seconds, more_mb) = results
            sizes = f"{usual:,} → {10 * usual:,}"
            times = f"{seconds:.3f} → {more_seconds:.3f}"
            print(f"| {title} | {sizes} | {times} | {mb:.0f} → {more_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main()
