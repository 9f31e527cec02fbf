"""Runs the kernel-graph scripts of a checkout of Mirage, with `mirage` standing for `fata`.

FATA_BUILD=build PYTHONPATH=python python bench/mirage_scripts.py FOLDER [NAME ...]

Without a GPU, "cuda" means the CPU, searches are skipped, and timing loops are cut short.
"""

import argparse
import contextlib
import importlib
import io
import os
import runpy
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import fata
import torch
from fata._graph import compiler

MODULES = "", ".mpk", ".mpk.base_dynamic_shard_loader"


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(x: Any) -> Any:
            return "cpu" if isinstance(x, (str, torch.device)) and "cuda" in str(x) else x

        return func(*map(moved, args), **{key: moved(x) for key, x in (kwargs or {}).items()})


def without_gpu(stack: contextlib.ExitStack) -> dict[str, Any]:
    """Returns the script's first globals."""
    event = mock.Mock(elapsed_time=lambda _end: 1.0)
    calls: Any = {"Event": lambda **_: event, "synchronize": mock.Mock(), "set_device": mock.Mock()}
    stack.enter_context(mock.patch.multiple(torch.cuda, Stream=mock.Mock(), **calls))
    stack.enter_context(mock.patch.object(torch, "compile", lambda f=None, **_: f or (lambda g: g)))
    stack.enter_context(mock.patch.object(compiler, "optimize", return_value=""))
    stack.enter_context(OnCpu())
    return {"range": lambda *ends: range(*ends)[: 1 if ends in ((10,), (16,), (1000,)) else None]}


def outcome(script: Path) -> tuple[str, str]:
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(mock.patch.object(sys, "argv", [str(script)]))
        names = {} if torch.cuda.is_available() else without_gpu(stack)
        try:
            runpy.run_path(str(script), names, "__main__")
        except ImportError as error:
            return "needs a package", str(error)
        except (Exception, SystemExit) as error:
            return "fails", f"{type(error).__name__}: {error}"
    return "passes", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    arguments = parser.parse_args()
    for name in MODULES:
        sys.modules[f"mirage{name}"] = importlib.import_module(f"{fata.__name__}{name}")
    root, counts = arguments.folder.resolve(), Counter[str]()
    for script in sorted([*root.glob("demo/**/*.py"), *root.glob("benchmark/**/*.py")]):
        text, name = script.read_text(), str(script.relative_to(root))
        is_script = "new_kernel_graph" in text and "models" not in script.parts
        if is_script and any(part in name for part in arguments.names or [""]):
            began = time.monotonic()
            verdict, why = outcome(script)
            counts[verdict] += 1
            print(f"{name}: {verdict} in {time.monotonic() - began:.0f} s {why[:160]}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
