"""Compares CPU decoding and prefill with llama.cpp's, on the same 16-bit weights and threads.

pip install -r bench/requirements.txt
micromamba create -p ./llama -c conda-forge 'llama.cpp=*=cpu*'
python bench/cpu_vs_llama_cpp.py --llama-bench llama/bin/llama-bench

conda-forge's build 9222 for x86-64 uses no AVX, so it decodes far slower than one built for the
machine. It reads prompts through MKL.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMED_TOKENS = 32


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def read_bf16_tensors(path: Path) -> Iterator[tuple[str, NDArray[np.uint16]]]:
    """NumPy has no bfloat16, so the values come as their bits."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}; expected BF16")
        begin, end = entry["data_offsets"]
        bits = np.frombuffer(data, np.uint16, (end - begin) // 2, start + begin)
        yield name, bits.reshape(entry["shape"])


def interleave_halves(weight: NDArray[np.uint16], head_dim: int) -> NDArray[np.uint16]:
    """llama.cpp's RoPE turns neighbouring pairs, and transformers' the two halves of a head."""
    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def add_config(writer: Any, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    # llama-bench feeds random ids, and so needs no vocabulary.
    writer.add_tokenizer_model("none")


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, "llama")
    add_config(writer, config)
    for name, bits in read_bf16_tensors(folder / "model.safetensors"):
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            bits = interleave_halves(bits, head_dim)
        if bits.ndim == 1:
            # llama.cpp takes a norm's gains only as float32.
            writer.add_tensor(gguf_name, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(gguf_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_run_ms(options: argparse.Namespace, model: Path, prompt: int, generated: int) -> float:
    """The faster of its two kinds of attention."""
    flags = {
        "--model": model,
        "--threads": options.threads,
        "--n-gpu-layers": 0,
        "--n-prompt": prompt,
        "--n-gen": generated,
        # Fata's context is the mean over the timed steps.
        "--n-depth": options.context - generated // 2 if generated else 0,
        "--flash-attn": "0,1",
        "--repetitions": 3,
        "--output": "json",
    }
    words = [word for pair in flags.items() for word in pair]
    tests = json.loads(output_of(options.llama_bench, *words))
    run_ns: float = min(statistics.median(test["samples_ns"]) for test in tests)
    return run_ns / 1e6


def fata_report(options: argparse.Namespace, folder: Path, prompt: int) -> Any:
    flags = ["--device=cpu", f"--threads={options.threads}", f"--context={options.context}"]
    return json.loads(
        output_of(options.fata, "bench", folder, *flags, f"--prompt={prompt}", "--json")
    )


def time_decode(options: argparse.Namespace, model: Path, folder: Path) -> tuple[float, float]:
    """llama.cpp's and Fata's ms for one token."""
    llama_ms = llama_run_ms(options, model, 0, TIMED_TOKENS) / TIMED_TOKENS
    return llama_ms, fata_report(options, folder, 0)["ms_per_token"]


def time_prefill(options: argparse.Namespace, model: Path, folder: Path) -> tuple[float, float]:
    """llama.cpp's and Fata's ms from a prompt to the logits of its last token."""
    llama_ms = llama_run_ms(options, model, options.prompt, 0)
    return llama_ms, fata_report(options, folder, options.prompt)["first_token_ms"]


def print_comparison(title: str, tokens: int, rounds: list[tuple[float, float]]) -> None:
    print(title)
    medians = []
    for name, times in zip(["llama.cpp", "fata"], zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(
            f"  {name:<10} {medians[-1]:8.2f} ms {1000 * tokens / medians[-1]:7.1f} tokens/s"
            f"  (median of {len(times)}, from {min(times):.2f} to {max(times):.2f} ms)"
        )
    print(f"  fata is {medians[0] / medians[1]:.2f}x as fast")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fata", default=str(Path(__file__).resolve().parents[1] / "build/fata"))
    parser.add_argument("--llama-bench", default="llama-bench", help="default: from PATH")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--only", choices=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for flag, program in [("--fata", options.fata), ("--llama-bench", options.llama_bench)]:
        if not shutil.which(program):
            parser.error(f"cannot find {program}; give its path with {flag}")
    if options.context < TIMED_TOKENS or min(options.prompt, options.rounds) < 1:
        parser.error(f"--context must be at least {TIMED_TOKENS}, and --prompt and --rounds 1")
    return options


def main() -> None:
    options = parse_options()
    folder = Path(output_of(options.fata, "pull", MODEL).strip())
    phases = {
        "decode": (time_decode, 1, f"a token at context {options.context}"),
        "prefill": (time_prefill, options.prompt, f"a prompt of {options.prompt} tokens"),
    }
    print(f"{MODEL}, bf16, {options.threads} threads")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model.gguf"
        write_gguf(folder, model)
        for phase in [options.only] if options.only else phases:
            time_both, tokens, title = phases[phase]
            # In turns, so that a change in the machine's load reaches both.
            rounds = []
            for _ in range(options.rounds):
                rounds.append(time_both(options, model, folder))
                print("llama.cpp {:.2f} ms, fata {:.2f} ms".format(*rounds[-1]), file=sys.stderr)
            print_comparison(f"{phase}: {title}", tokens, rounds)


if __name__ == "__main__":
    main()
