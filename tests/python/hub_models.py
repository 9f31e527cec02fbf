"""Real models, which the tests download."""

import pytest
from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name):
    try:
        return snapshot_download(
            name, allow_patterns=["model.safetensors", "*.json", "*.jinja"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
