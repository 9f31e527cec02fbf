"""Times exported models of 7B to 30B on random weights, and the built-in Qwen3s beside theirs.

    PYTHONPATH=python python bench/exported.py DIR [MODEL...] [--batch 1 64] [--only-export]

A model is exported into DIR unless it is there already, so that can be done beforehand on a machine
with no GPU. Nothing is downloaded."""

import argparse
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import fata
from fata._library import native_file
from shapes import read_config


def sizes(hidden: int, layers: int, heads: int, kv: int, mlp: int, words: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "intermediate_size": mlp,
        "vocab_size": words,
        "max_position_embeddings": 8192,
        "eos_token_id": None,
    }


BUILT_IN = ("qwen3-8b", "qwen3-30b-a3b")
GRANITE = {
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 2**-7,
    "logits_scaling": 16.0,
}
CONFIGS = {
    **{shape: read_config(shape) for shape in BUILT_IN},
    "granite-8b": {"model_type": "granite", **sizes(4096, 40, 32, 8, 12800, 49155), **GRANITE},
    "olmo3-7b": {"model_type": "olmo3", **sizes(4096, 32, 32, 32, 11008, 100278)},
    "gemma2-9b": {"model_type": "gemma2", **sizes(3584, 42, 16, 8, 14336, 256000)},
    "cohere2-7b": {"model_type": "cohere2", **sizes(4096, 32, 32, 8, 14336, 256000)},
    "gpt-neox-7b": {"model_type": "gpt_neox", **sizes(4096, 32, 32, 32, 16384, 50432)},
}


def export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    start = time.perf_counter()
    fata.export(folder, folder)
    print(f"{name}: exported in {time.perf_counter() - start:.0f} s", flush=True)


def measure(model: str, batch: int, device: str) -> str:
    flags = ["--batch", str(batch), "--device", device, "--weights", "stored", "--prompt", "0"]
    command = [str(native_file("fata")), "bench", f"random:{model}", "--json", *flags]
    found = json.loads(subprocess.check_output(command, timeout=600))
    milliseconds, share = found["ms_per_token"], found["bandwidth_share"]
    return f"{milliseconds:.3f} ms a step, {share:.1%} of the read bandwidth"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("models", metavar="MODEL", nargs="*", help=", ".join(CONFIGS))
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only-export", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.models) - CONFIGS.keys():
        parser.error(f"no such model: {', '.join(unknown)}")
    for name in args.models or CONFIGS:
        folder = args.folder / name
        if not (folder / "fata.manifest").exists():
            export(name, folder)
        for batch in () if args.only_export else args.batch:
            print(f"{name}, batch {batch}: {measure(str(folder), batch, args.device)}", flush=True)
            if name in BUILT_IN:
                print(f"  built in: {measure(name, batch, args.device)}", flush=True)


if __name__ == "__main__":
    main()
