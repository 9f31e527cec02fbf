"""fata.export and `fata export`. They import PyTorch and transformers only when they are called."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fata._arguments import read_bool, wrong_type
from fata._library import FataError, UnsupportedError

NEEDED = ("torch", "transformers")


def can_export() -> bool:
    return all(map(importlib.util.find_spec, NEEDED))


def export(
    model: str | os.PathLike[str] | Any,
    folder: str | os.PathLike[str],
    *,
    trust_remote_code: bool = False,
) -> None:
    """Traces a transformers model's own code into a folder that Fata runs with no Python.

    model: A folder, a Hugging Face id, or a loaded model, which may be on the meta device.
    folder: Gets the manifest, and links to the checkpoint's files. It must be new, empty, the
        model's own, or hold only a manifest and links. Weights that no checkpoint holds are
        saved in it.
    trust_remote_code: Whether the Python code that comes with a checkpoint may run.

    Raises UnsupportedError, and writes nothing, if the manifest would differ from the model.
    """
    if isinstance(model, str | os.PathLike):
        model = os.fspath(model)
    elif not hasattr(model := getattr(model, "_orig_mod", model), "name_or_path"):
        raise wrong_type("model", model, "a folder, a Hugging Face id or a transformers model")
    if not isinstance(folder, str | os.PathLike):
        raise wrong_type("folder", folder, "a path")
    trusts = read_bool("trust_remote_code", trust_remote_code)
    if not can_export():
        raise UnsupportedError(f"exporting needs the packages {' and '.join(NEEDED)}")
    from fata._export.folder import export_folder

    export_folder(model, Path(folder), trusts)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fata export", description="Make a model's folder from its code in transformers."
    )
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face id")
    parser.add_argument("folder", metavar="FOLDER", help="gets the manifest, and links to MODEL")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with MODEL"
    )
    args = parser.parse_args(words)
    try:
        export(args.model, args.folder, trust_remote_code=args.trust_remote_code)
    except FataError as error:
        # A name in the message may come from the model's files.
        print("fata:", "".join(c if c.isprintable() else " " for c in str(error)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
