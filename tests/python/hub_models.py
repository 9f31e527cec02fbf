"""Real models, which the tests download."""

import contextlib
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, is_offline_mode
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
    """A skip would hide many tests in a run that passes, so only the user may ask for it."""
    try:
        return str(fetch(name, files))
    except OSError as error:
        if is_offline_mode():
            pytest.skip(f"HF_HUB_OFFLINE is set, and {name} is not in the cache")
        pytest.fail(f"cannot download {name}; set HF_HUB_OFFLINE=1 to skip its tests: {error}")
