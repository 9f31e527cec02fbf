"""Writes DOT, and has Graphviz draw it."""

import shutil
import subprocess
from pathlib import Path

from fata._library import FataError, UnsupportedError


def write_picture(dot: str, path: Path) -> None:
    """The suffix .svg or .png demands that picture, and .dot none. Any other name is a stem, which
    gets a PNG if Graphviz is installed. The DOT is always written, beside the picture."""
    graphviz = shutil.which("dot")
    if path.suffix not in (".dot", ".svg", ".png"):
        path = path.with_name(path.name + (".png" if graphviz else ".dot"))
    source = path.with_suffix(".dot")
    source.write_text(dot, encoding="utf-8")
    if path == source:
        return
    if not graphviz:
        raise UnsupportedError(f"drawing {path} needs Graphviz's dot; {source} was written")
    command = [graphviz, f"-T{path.suffix[1:]}"]
    drawn = subprocess.run(command, input=dot.encode(), capture_output=True, check=False)
    if drawn.returncode:
        raise FataError(f"Graphviz cannot draw {source}: {drawn.stderr.decode(errors='replace')}")
    path.write_bytes(drawn.stdout)
