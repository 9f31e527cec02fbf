"""Compares Fata with vLLM on one GPU: decode steps, first tokens and throughput over HTTP.

python -m venv build/vllm && build/vllm/bin/pip install vllm
python bench/against_vllm.py qwen3-8b --vllm-python build/vllm/bin/python

Both get random weights of the same shape, and run one after the other. Nothing is downloaded.
Without --vllm-python, it measures Fata alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from load import add_load_flags, first_token_ms, serving, time_loads
from shapes import read_config

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}

Figures = dict[str, float]


def write_model(shape: str, folder: Path) -> None:
    """A config, and a tokenizer with a word for each id, which vLLM's server needs."""
    config = read_config(shape)
    if "architectures" not in config:
        if config["model_type"] not in ARCHITECTURES:
            sys.exit(f"give a config.json with `architectures`, or one of {list(ARCHITECTURES)}")
        config["architectures"] = [ARCHITECTURES[config["model_type"]]]
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    files = {
        "config.json": {"dtype": "bfloat16"} | config,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": words, "merges": []},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def time_server(command: list[str], args: argparse.Namespace) -> Figures:
    began = time.perf_counter()
    with serving(command) as clients:
        figures = {"Ready after, s": time.perf_counter() - began}
        for length in args.first_tokens:
            figures[f"First token after {length}, ms"] = first_token_ms(clients, length)
        # A server's first large batch may set things up.
        most = max(args.clients, default=1)
        clients.run(most, most, args.prompt, 2)
        for count, rate in time_loads(clients, args).items():
            figures[f"Tokens/s at {count} clients"] = rate
    return figures


def name_steps(args: argparse.Namespace, times: list[float]) -> Figures:
    return {
        f"Decode step at batch {rows}, ms": ms for rows, ms in zip(args.rows, times, strict=True)
    }


def time_fata(folder: Path, args: argparse.Namespace) -> Figures:
    fata = str(args.build / "fata")
    flags = [f"random:{folder}", "--device", args.device, "--weights", args.weights]
    flags += ["--threads", str(args.threads)] if args.threads else []
    times = []
    for rows in args.rows:
        sizes = ["--batch", str(rows), "--context", str(args.context), "--prompt", "0"]
        output = subprocess.check_output([fata, "bench", *flags, *sizes, "--json"])
        times.append(json.loads(output)["ms_per_token"])
    return name_steps(args, times) | time_server([fata, "serve", *flags], args)


def time_vllm(folder: Path, args: argparse.Namespace) -> Figures:
    longest = max(args.context + 128, args.prompt + args.reply, *args.first_tokens, 1)
    options: dict[str, Any] = {
        "model": str(folder),
        "load_format": "dummy",
        "max_model_len": longest + 1,
        "max_num_seqs": max(*args.rows, *args.clients, 256),
    } | args.vllm_options
    times = []
    if args.rows:
        # The timed runs repeat their prompts.
        in_process = json.dumps(options | {"enable_prefix_caching": False})
        child = [args.vllm_python, str(Path(__file__).with_name("vllm_steps.py")), in_process]
        child += [str(folder / "steps"), "--context", str(args.context), "--rows"]
        child += map(str, args.rows)
        subprocess.run(child, stdout=sys.stderr, check=True)
        times = [float(line) for line in (folder / "steps").read_text().split()]
    command = [args.vllm_python, "-m", "vllm.entrypoints.openai.api_server"]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command += [f"--{flag}" if value else f"--no-{flag}"]
        else:
            command += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return name_steps(args, times) | time_server(command, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="such as qwen3-8b, or a config.json")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--device", default="cuda", help="Fata's")
    parser.add_argument("--weights", default="auto", help="Fata's")
    parser.add_argument("--threads", type=int, help="Fata's, on the CPU")
    parser.add_argument("--vllm-python", help="a Python that has vLLM")
    parser.add_argument(
        "--vllm-options", type=json.loads, default={}, help='such as {"quantization": "fp8"}'
    )
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 16, 32, 64, 128, 256])
    parser.add_argument("--context", type=int, default=512, help="of the decode steps")
    parser.add_argument("--first-tokens", type=int, nargs="*", default=[24, 64, 512, 8192])
    add_load_flags(parser, [64, 256])
    args = parser.parse_args()

    os.environ.update(OFFLINE)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(args.shape, Path(folder))
        for name, measure in [("Fata", time_fata), ("vLLM", time_vllm)]:
            if name == "Fata" or args.vllm_python:
                print(f"\n{name}", flush=True)
                results[name] = measure(Path(folder), args)
    print(f"\n| {args.shape} | {' | '.join(results)} |\n|---|{'---|' * len(results)}")
    for figure in results["Fata"]:
        print(f"| {figure} | {' | '.join(f'{own[figure]:,.2f}' for own in results.values())} |")


if __name__ == "__main__":
    main()
