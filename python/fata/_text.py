"""How the text format (docs/superoptimizer.md) spells what graphs and persistent kernels write."""

import json
import re
from collections.abc import Iterable

from fata._dtypes import DType


def quote(name: str) -> str:
    return json.dumps(re.sub(r"[^ -~]", "_", name))


def spell_dtype(dtype: DType) -> str:
    """In a persistent kernel, whose only integers are indices."""
    return "i32" if dtype.is_integer else dtype.value


def spell_call(op: str, words: Iterable[str]) -> str:
    return f"{op}({', '.join(words)})"


def spell_input(role: str, name: str, dtype: DType, dims: Iterable[int]) -> str:
    return f"{role} {name}: {dtype.value}{list(dims)}"


def spell_output(name: str, expression: str) -> str:
    return f"output {name} = {expression}"


def spell_program(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in ("fata 1", *lines))
