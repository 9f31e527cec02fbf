"""The order of the folders, and the names that are public."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# A folder uses only those before it. Folders with a comma between them do not use each other.
LIBRARY = "base ir verify fuse plan cpu,cuda compile search model,text engine"
# These reach the library only through fata.h.
EXECUTABLE = "app server cli"


def usable_by(folder):
    for order in LIBRARY, EXECUTABLE:
        earlier = set()
        for level in order.split():
            if folder in level.split(","):
                return earlier | {folder}
            earlier.update(level.split(","))
    pytest.fail(f"src/{folder} has no place in the order")


@pytest.mark.parametrize(
    "folder", sorted({path.parent.name for path in (ROOT / "src").glob("*/*.c")})
)
def test_a_folder_uses_only_those_before_it(folder):
    usable = usable_by(folder)
    wrong = [
        f"{path.relative_to(ROOT)} includes {header}"
        for path in (ROOT / "src" / folder).rglob("*.*")
        for header in re.findall(r'^#include "(.*/.*)"', path.read_text(), re.M)
        if header.partition("/")[0] not in usable
    ]
    assert wrong == []


def test_the_library_exports_just_the_header(build_dir):
    header = (ROOT / "include/fata.h").read_text()
    command = "nm", "--dynamic", "--defined-only", "--format=posix", build_dir / "libfata.so"
    exported = re.findall(r"^[a-z]\w*", subprocess.check_output(command, text=True), re.M)
    assert sorted(exported) == sorted(re.findall(r"^FATA_API [^(]*\b(\w+)\(", header, re.M))
