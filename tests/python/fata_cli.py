"""Runs the fata program as a user would."""

import json
import os
import subprocess

TIMEOUT_S = 120

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 32768,
}


def random_model(folder, config):
    """The name of a model of this shape, with random weights."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return f"random:{folder / 'config.json'}"


class Fata:
    def __init__(self, build_dir):
        self.program = build_dir / "fata"

    def command(self, *words):
        return [str(word) for word in (self.program, *words)]

    def __call__(self, *words, status=0, input=b"", env=None, stdout=subprocess.PIPE):
        """The result has stdout as bytes, and stderr as text."""
        result = subprocess.run(
            self.command(*words),
            input=input,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=os.environ | (env or {}),
            timeout=TIMEOUT_S,
        )
        result.stderr = result.stderr.decode(errors="replace")
        assert result.returncode == status, result.stderr
        return result

    def json(self, *words, **options):
        return json.loads(self(*words, **options).stdout)
