"""The order of the folders, the library's exports, and Python's copy of the header."""

import ast
import collections
import ctypes
import graphlib
import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT
from fata import _abi

# A folder uses only those before it. Folders with a comma between them do not use each other.
LIBRARY = """base quant ir verify passes tile plan backend search compile gguf hub checkpoint
             model jinja tokenizer reply grammar engine api"""
# These reach the library only through fata.h.
EXECUTABLE = "app chat constraints server cli"
# The same holds for these folders inside others.
INNER = (
    "backend/cpu,backend/cuda",
    "backend/cuda/device backend/cuda/codegen backend/cuda/runtime",
    "passes/canonical,passes/fuse,passes/shard,passes/widen",
    "server/openai,server/ollama,server/anthropic server/responses",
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


def module_name(path):
    return ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in ROOT.glob("python/**/*.py")}


def imports_of(module):
    """The package's modules that it imports anywhere: in functions and for type checking too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            found.add(getattr(node.args[0], "value", None))
    return found & MODULES.keys()


def test_python_modules_import_each_other_in_no_circle():
    graph = {module: imports_of(module) for module in MODULES}
    assert "fata._torch.backend" in graph["fata._torch.explain"]  # It does so inside a function.
    graphlib.TopologicalSorter(graph).prepare()  # Raises a CycleError that lists the circle.


def test_a_python_subpackage_uses_only_those_before_it():
    wrong = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in imports_of(module)
        for user, used in forbidden("_graph _mirage,_torch _export _llm")
        if module.startswith(f"fata.{user}.") and imported.startswith(f"fata.{used}.")
    ]
    assert wrong == []


HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "include/fata.h").read_text(), flags=re.S)
STRUCTS = {name: body for body, name in re.findall(r"struct \{(.*?)\} (\w+);", HEADER, re.S)}
ENUMS = {name: body for body, name in re.findall(r"enum \{(.*?)\} (\w+);", HEADER, re.S)}
# Captures the result, the name and the parameters of a pointer to a function.
CALLBACK = r"(\w+) \(\*(\w+)\)\(([^)]*)\)"


def bound(name):
    return getattr(_abi, name.removeprefix("fata_").title().replace("_", ""))


def is_bound_as(c_type, kind):
    c_type = re.sub(r"\bconst\b|\s", "", c_type)
    if c_type.endswith("*"):
        pointee = c_type[:-1]
        if kind is ctypes.c_void_p:
            return pointee in ("void", "char") or f"typedef struct {pointee} " in HEADER
        if kind is ctypes.c_char_p:
            return pointee == "char"
        return issubclass(kind, ctypes._Pointer) and is_bound_as(pointee, kind._type_)
    if c_type.startswith("fata_"):
        return kind is (ctypes.c_int if c_type in ENUMS else bound(c_type))
    return kind is getattr(ctypes, f"c_{c_type}", getattr(ctypes, f"c_{c_type[:-2]}", None))


def check_signature(name, result, parameters, kinds):
    types = [result, *(re.sub(r"\w+$", "", p) for p in parameters.split(",") if p != "void")]
    assert len(types) == len(kinds), name
    assert all(map(is_bound_as, types, kinds)), name


def check_callback(name, result, parameters, kind):
    check_signature(name, result, parameters, (kind._restype_, *kind._argtypes_))


def test_python_binds_every_function_as_the_header_declares_it():
    functions = re.findall(r"^FATA_API ([^(]*?)(\w+)\(([^)]*)\)", HEADER, re.M)
    assert {name for _, name, _ in functions} == _abi.SIGNATURES.keys()
    for result, name, parameters in functions:
        check_signature(name, result, parameters, _abi.SIGNATURES[name])
    for result, name, parameters in re.findall(f"typedef {CALLBACK}", HEADER):
        check_callback(name, result, parameters, bound(name))


@pytest.mark.parametrize("name", STRUCTS)
def test_python_binds_every_field_as_the_header_declares_it(name):
    kinds, fields = dict(bound(name)._fields_), []
    for declaration in map(str.strip, STRUCTS[name].split(";")[:-1]):
        if callback := re.fullmatch(CALLBACK, declaration):
            result, field, parameters = callback.groups()
            check_callback(field, result, parameters, kinds[field])
            fields.append(field)
            continue
        base, declarators = declaration.removeprefix("const ").split(maxsplit=1)
        for stars, field, length in re.findall(r"([^,]*?)(\w+)(\[\d+\])?(?:,|$)", declarators):
            assert is_bound_as(base + stars, kinds[field]._type_ if length else kinds[field]), field
            fields.append(field)
    assert fields == list(kinds)


def test_the_compiler_agrees_with_python_on_layouts_and_constants():
    facts = {f"FATA_{name}": value for name, value in vars(_abi).items() if name.startswith("MAX_")}
    for name, body in ENUMS.items():
        for constant, member in zip(re.findall(r"\w+", body), bound(name), strict=True):
            assert constant.endswith(f"_{member.name}")
            facts[constant] = member.value
    for name in STRUCTS:
        facts[f"sizeof({name})"] = ctypes.sizeof(bound(name))
        for field, _ in bound(name)._fields_:
            facts[f"offsetof({name}, {field})"] = getattr(bound(name), field).offset
    source = "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in facts.items())
    command = "cc", "-fsyntax-only", "-include", ROOT / "include/fata.h", "-x", "c", "-"
    subprocess.run(command, input=source, text=True, check=True)
