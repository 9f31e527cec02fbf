"""The order of the folders, the library's exports, and Python's copy of the header."""

import collections
import ctypes
import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT
from fata import _compiler, _engine, _library, _options, _persistent, _persistent_loop, _program

# A folder uses only those before it. Folders with a comma between them do not use each other.
LIBRARY = """base quant ir verify passes plan backend search compile hub checkpoint model
             jinja tokenizer engine api"""
# These reach the library only through fata.h.
EXECUTABLE = "app grammar server cli"
# The same holds for these folders inside others.
INNER = (
    "backend/cpu,backend/cuda",
    "backend/cuda/device backend/cuda/codegen backend/cuda/runtime",
    "passes/fuse,passes/shard",
    "server/openai,server/ollama",
)
MOST_MODULES = 22

SOURCE = ROOT / "src"
INCLUDES = {
    str(path.relative_to(SOURCE)): re.findall(r'^#include "(.*/.*)"', path.read_text(), re.M)
    for path in SOURCE.rglob("*.*")
}


def forbidden(order):
    """The pairs of a folder and one that it may not use."""
    levels = [level.split(",") for level in order.split()]
    return [
        (user, used)
        for i, level in enumerate(levels)
        for user in level
        for later in levels[i:]
        for used in later
        if used != user
    ]


def test_every_folder_has_a_place_in_the_order():
    assert {path.name for path in SOURCE.iterdir()} == set(f"{LIBRARY} {EXECUTABLE}".split())


def test_a_folder_uses_only_those_before_it():
    pairs = [pair for order in (LIBRARY, EXECUTABLE, *INNER) for pair in forbidden(order)]
    for library, executable in itertools.product(LIBRARY.split(), EXECUTABLE.split()):
        pairs += (library, executable), (executable, library)
    wrong = [
        f"{file} includes {header}"
        for file, headers in INCLUDES.items()
        for header in headers
        if any(file.startswith(f"{a}/") and header.startswith(f"{b}/") for a, b in pairs)
    ]
    assert wrong == []


def test_a_folder_can_be_read_at_a_glance():
    modules = {Path(file).with_suffix("") for file in INCLUDES if not file.endswith(".cuh")}
    counts = collections.Counter(str(module.parent) for module in modules)
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


@pytest.mark.parametrize("kind", ["node_id", "expr_id"])
def test_one_kind_of_handle_does_not_pass_for_another(build_dir, kind):
    flags = json.loads((build_dir / "compile_commands.json").read_text())[0]["command"].split()
    command = ["cc", "-fsyntax-only", "-I", SOURCE, "-I", ROOT / "include", "-x", "c", "-"]
    command += [flag for flag in flags if flag.startswith("-Werror=")]
    source = f"""#include "ir/mugraph.h"
                 const node *at(const graph *g, {kind} id) {{ return graph_node(g, id); }}"""
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert (result.returncode == 0) == (kind == "node_id"), result.stderr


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
