"""The order of the folders, the library's exports, and Python's copy of the header."""

import ctypes
import re
import subprocess

import pytest
from conftest import ROOT
from fata import _compiler, _engine, _library, _options, _persistent, _persistent_loop, _program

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


STRUCTS = {
    "fata_bias": _engine.Bias,
    "fata_sampling": _engine.Sampling,
    "fata_logprobs": _engine.TokenLogprobs,
    "fata_weight": _engine.Weight,
    "fata_model_options": _engine.ModelOptions,
    "fata_model_info": _engine.ModelInfo,
    "fata_request": _engine.Request,
    "fata_compile_options": _compiler.CompileOptions,
    "fata_optimization": _compiler.Optimization,
    "fata_program_options": _program.ProgramOptions,
    "fata_tensor": _program.ProgramTensor,
    "fata_loop_options": _persistent_loop.LoopOptions,
    "fata_loop_request": _persistent_loop.LoopRequest,
}
CONSTANTS = {
    "sizeof(fata_error)": _library.ERROR_BYTES,
    "FATA_MAX_BATCH": _persistent.MAX_BATCH,
    "FATA_MAX_RANKS": _persistent.MAX_RANKS,
    "FATA_MAX_TOP_LOGPROBS": _options.MAX_TOP_LOGPROBS,
}


def test_python_agrees_with_the_header():
    """A struct that begins with its size may end early, so only its fields are compared."""
    facts = dict(CONSTANTS)
    for name, struct in STRUCTS.items():
        for field, kind in struct._fields_:
            facts[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            facts[f"sizeof((({name} *)0)->{field})"] = ctypes.sizeof(kind)
    source = "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in facts.items())
    command = "cc", "-fsyntax-only", "-include", ROOT / "include/fata.h", "-x", "c", "-"
    subprocess.run(command, input=source, text=True, check=True)
