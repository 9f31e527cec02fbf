"""Times `fata run` to its first token, on a random qwen3-8b checkpoint in the page cache.

python bench/loading.py [--build build] [--folder /tmp]

It writes 16 GB. The rate is the weights' bytes over the whole command's time.
"""

import argparse
import json
import math
import re
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
    "max_position_embeddings": 40960,
}
RUNS = 3


def write_weights(fata: Path, folder: Path) -> int:
    command = [str(fata), "compile", f"random:{folder}/config.json", "--emit", "graph"]
    graph = subprocess.check_output(command, text=True)
    header, size = {}, 0
    for name, dims in re.findall(r'^weight "?([^":]+)"?: bf16(\[.*\])', graph, re.M):
        end = size + 2 * math.prod(json.loads(dims))
        header[name] = {"dtype": "BF16", "shape": json.loads(dims), "data_offsets": [size, end]}
        size = end
    values = np.random.default_rng(0).standard_normal(1 << 24, np.float32) * np.float32(0.02)
    block = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for done in range(0, size, len(block)):
            file.write(block[: size - done])
    return size


def write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def command_seconds(fata: Path, model: str) -> float:
    """Until the reply's one token is printed, after a run that fills the cache of kernels."""
    command = [str(fata), "run", model, "--raw", "--json", "-n", "1", "-p", "A prompt. " * 10]
    times = []
    for _ in range(1 + RUNS):
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout and json.loads(run.stdout.readline())["tokens"]
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--folder")
    options = parser.parse_args()
    fata = options.build / "fata"
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        write_tokenizer(folder)
        size = write_weights(fata, folder)
        seconds = command_seconds(fata, name)
    print(
        f"first token after {seconds:.2f} s: {size / 1e9:.1f} GB at {size / 1e9 / seconds:.1f} GB/s"
    )


if __name__ == "__main__":
    main()
