"""Writes one step of decoding in the text format of docs/superoptimizer.md.

A value is its name in that text. The fuser drops the statements that nothing uses."""

from collections.abc import Iterable
from typing import Any

from fata._dtypes import DType
from fata._text import quote, spell_input, spell_output, spell_program

# The names that the text gives to what is not a caller's.
RESERVED = ("token", "position", "request", "next")


class Text:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.inputs: list[Any] = []  # The caller's tensor behind each declaration.
        self._lines = [spell_input("step", field, DType.int32, [rows]) for field in RESERVED[:3]]
        self._values: dict[str, str] = {}
        self._scope = ""
        self._allreduces = 0

    def declare(self, role: str, name: str, dtype: DType, tensor: Any) -> str:
        value = f"x{len(self.inputs)}"
        self.inputs.append(tensor)
        self._lines.append(f"{spell_input(role, quote(name), dtype, tensor.shape)} as {value}")
        return value

    def let(self, scope: str, expression: str) -> str:
        """Equal expressions give one value, so that layers share what they have in common."""
        if expression not in self._values:
            if scope != self._scope:
                self._scope = scope
                self._lines.append(f"scope {quote(scope)}")
            self._values[expression] = f"%{len(self._values)}"
            self._lines.append(f"{self._values[expression]} = {expression}")
        return self._values[expression]

    def allreduce(self, x: str) -> str:
        """Never shared, since the other ranks' operands may differ from call to call."""
        self._allreduces += 1
        return self.let("allreduce", f"allreduce({x})  # {self._allreduces}")

    def finish(self, next_tokens: str, outputs: Iterable[tuple[str, str]]) -> str:
        """The program whose first output is `next`. The others are pairs of a name and a value."""
        lines = [*self._lines, spell_output("next", next_tokens)]
        taken = set(RESERVED)
        for name, value in outputs:
            while quote(name)[1:-1] in taken:
                name += "'"
            taken.add(quote(name)[1:-1])
            lines.append(spell_output(quote(name), value))
        return spell_program(lines)
