"""Finds the commit that a loaded model came from, since the tokenizer must come from it too.

Newer versions of transformers do not record the commit. The model's files are then in one of the
snapshots of the hub's cache, and any of those serves if they all have the same tokenizer."""

import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open

from fata._library import InvalidError

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
)


def tokenizer_name(model: Any) -> str | None:
    """A folder, or a hub id and a commit. Raises if the commit cannot be told."""
    name: str = model.name_or_path
    if not name or os.path.exists(name):
        return name or None
    if hasattr(model.config, "_commit_hash"):
        return f"{name}@{model.config._commit_hash}" if model.config._commit_hash else name
    try:
        commits = possible_commits(name, model)
        agree = len(commits) == 1 or len({tokenizer_files(name, each) for each in commits}) == 1
    except Exception as error:
        raise InvalidError(f"cannot tell which revision of {name} it is: {error}") from error
    if not agree:
        found = f"{' and '.join(commits)} have other tokenizers" if commits else "none is cached"
        raise InvalidError(f"cannot tell which revision of {name} it is: {found}")
    return f"{name}@{commits[0]}"


def possible_commits(name: str, model: Any) -> list[str]:
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    snapshots = sorted(path.parent for path in repository.glob("snapshots/*/config.json"))
    # Either filter may leave nothing, and is then skipped: a model that was made from a config has
    # no weights in the cache, and one that was trained since has other weights.
    snapshots = [each for each in snapshots if has_weights(each)] or snapshots
    if len(snapshots) > 1:
        snapshots = [each for each in snapshots if may_hold(each, model)] or snapshots
    return [each.name for each in snapshots]


def has_weights(snapshot: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin") for path in snapshot.iterdir())


def may_hold(snapshot: Path, model: Any) -> bool:
    """Compares the shape and the first row of each weight that the file names as the model does."""
    parameters = dict(model.named_parameters())
    for path in snapshot.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in parameters.keys() & set(file.keys()):
                stored, own = file.get_slice(name), parameters[name].detach()
                if stored.get_shape() != list(own.shape):
                    return False
                if not torch.equal(stored[:1].to(own), own[:1]):
                    return False
    return True


def tokenizer_files(name: str, commit: str) -> tuple[bytes | None, ...]:
    def read(file: str) -> bytes | None:
        try:
            return Path(hf_hub_download(name, file, revision=commit)).read_bytes()
        except EntryNotFoundError:
            return None

    return tuple(map(read, TOKENIZER_FILES))
