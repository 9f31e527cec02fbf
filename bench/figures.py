"""The figures of record.py: their file, and their table."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

FORMAT_VERSION = 1
CONTEXT = 512
# What rivals.py prints once it has compiled.
READY = "ready"
SYSTEMS = {
    "fata": "Fata",
    "no_megakernel": "`--no-megakernel`",
    "pytorch": "PyTorch, CUDA graph",
    "transformers": "transformers",
}
# They read bf16 weights, so they are measured once a shape, for its stored row.
RIVALS = ("pytorch", "transformers")


@dataclass
class Row:
    """What was not measured is None, or missing from its dict. Those are by system."""

    shape: str
    weights: str = "stored"
    bytes_per_token: float | None = None
    read_gb_per_s: float | None = None
    bandwidth_share: float | None = None
    ms: dict[str, float] = field(default_factory=dict)
    joules: dict[str, float] = field(default_factory=dict)

    @property
    def floor_ms(self) -> float | None:
        if self.bytes_per_token is None or self.read_gb_per_s is None:
            return None
        return self.bytes_per_token / self.read_gb_per_s / 1e6


@dataclass
class Figures:
    rows: list[Row]
    card: str = "an unknown device"
    read_gb_per_s: float | None = None  # The median of the rows'.
    context: int = CONTEXT
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def setting(self) -> str:
        read = f", which reads {self.read_gb_per_s:,.0f} GB/s" if self.read_gb_per_s else ""
        return f"{self.card}{read}. Batch 1, context {self.context}, greedy, random weights."


def save(figures: Figures, path: Path) -> None:
    fields = {"format": FORMAT_VERSION, **dataclasses.asdict(figures)}
    path.write_text(json.dumps(fields, indent=2) + "\n")


def load(path: Path) -> Figures:
    try:
        fields = json.loads(path.read_text())
        if (version := fields.pop("format")) != FORMAT_VERSION:
            raise ValueError(f"the format is {version}, expected {FORMAT_VERSION}")
        return Figures(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold the figures of record.py: {error}") from None


def number(value: float | None) -> str:
    """Three significant digits, or all that are before the point."""
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def tables(figures: Figures) -> str:
    times, energies = [], []
    for row in figures.rows:
        name = [row.shape, f"`{row.weights}`"]
        share = "" if row.bandwidth_share is None else f"{row.bandwidth_share:.1%}"
        own, *others = (number(row.ms.get(system)) for system in SYSTEMS)
        times.append([*name, number(row.floor_ms), own, share, *others])
        energies.append([*name, *(number(row.joules.get(system)) for system in SYSTEMS)])
    name = ["Shape", "`--weights`"]
    own, *others = SYSTEMS.values()
    versions = "".join(f" {system} {version}." for system, version in figures.versions.items())
    parts = [figures.setting + versions, "Milliseconds a token:"]
    parts.append(markdown([*name, "Floor", own, "Share of the read", *others], times))
    if any(row.joules for row in figures.rows):
        parts += ["Joules a token:", markdown([*name, own, *others], energies)]
    return "\n\n".join(parts)
