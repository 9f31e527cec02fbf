"""Real models, which the tests download."""

import contextlib
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_FILES = ["config.json", "tokenizer_config.json", "tokenizer.json"]
OPTIONAL_FILES = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja"]


def fetch(name, files):
    """The model's folder. Files are asked for by name, since not every mirror can list them."""
    paths = [hf_hub_download(name, file) for file in files]
    for file in OPTIONAL_FILES:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, file)
    return Path(paths[0]).parent


def download(name, files=(*TOKENIZER_FILES, "model.safetensors")):
    try:
        return str(fetch(name, files))
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
