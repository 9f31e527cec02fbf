"""Hashes of what Fata emits for a set of models and programs, to show that a change altered none.

python tests/python/emitted_code.py                   stores them in tests/golden/emitted.txt
python tests/python/emitted_code.py --machine-code    prints those of the compiled kernels

Machine code depends on NVRTC's version, so it is not stored: compare the output of two builds."""

import argparse
import hashlib
import io
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/golden/emitted.txt"
LEVELS = ("graph", "mugraph", "plan", "cuda")
# The arguments of `fata compile`.
CASES = [
    "random:qwen3-8b",
    "random:qwen3-8b --weights packed",
    "random:qwen3-8b --weights int4 --rows 16",
    "random:qwen3-0.6b --rows 512",
    "random:qwen3-0.6b --lora random:16 --rows 4",
    "random:llama-3.2-1b --weights fp8 --arch sm_86",
    "random:smollm2-135m --tp 2",
    "random:qwen3-30b-a3b",
    "random:mixtral-8x7b --rows 512 --weights int8",
    "random:gemma-3-1b --rows 2",
    "random:phi-3-mini --arch sm_120",
    "random:gpt2",
    "random:tests/golden/tuning/config_f16.json",
    "examples/ffn.fata",
    "examples/gqa.fata",
    "examples/layer.fata",
    "examples/ntrans.fata",
]


def emit(build, case, level):
    """With a cache of its own, so that no tuning of the user's takes part."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    env = {"FATA_CUDA_LIB": str(cache / "fata/cuda/lib"), **os.environ, "FATA_CUDA_TARGET": ""}
    env["XDG_CACHE_HOME"] = str(Path(build).resolve() / "emitted-cache")
    command = [Path(build).resolve() / "fata", "compile", *case.split(), "--emit", level]
    return subprocess.run(
        command, cwd=ROOT, env=env, capture_output=True, check=True, timeout=600
    ).stdout


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def without_comments(source):
    """White space goes too, so that neither a comment nor its line breaks change a hash."""
    return b"".join(re.sub(rb"//[^\n]*|/\*.*?\*/", b"", source, flags=re.S).split())


def hashes(build, case):
    texts = {level: emit(build, case, level) for level in LEVELS}
    texts["cuda"] = without_comments(texts["cuda"])
    return " ".join(f"{level}={digest(text)}" for level, text in texts.items())


def machine_code_hash(build, case):
    sections = ELFFile(io.BytesIO(emit(build, case, "cubin"))).iter_sections()
    return digest(b"".join(sorted(s.data() for s in sections if s.name.startswith(".text."))))


def read_stored():
    return dict(line.split(": ") for line in STORED.read_text().splitlines())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--build", default=ROOT / "build")
    parser.add_argument("--machine-code", action="store_true")
    options = parser.parse_args()
    function = machine_code_hash if options.machine_code else hashes
    with ThreadPoolExecutor(4) as pool:
        text = "".join(pool.map(lambda case: f"{case}: {function(options.build, case)}\n", CASES))
    if options.machine_code:
        print(text, end="")
    else:
        STORED.write_text(text)
