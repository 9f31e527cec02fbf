"""Draws the figures of record.py as an SVG, with a panel of bars for each shape."""

from html import escape
from typing import NamedTuple

from figures import Figures, Row, number

MARGIN, HEADER, FOOTER = 24, 80, 34
PANEL_WIDTH, PANEL_GAP, PANEL_TITLE, COLUMNS = 416, 36, 26, 2
LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, PITCH = 146, 172, 16, 24
# transformers' bar would flatten the others, so it is cut at this many times their longest.
CUT_RATIO = 1.2

# It has a background of its own, since a page's theme may differ from the browser's.
STYLE = """
svg { font-family: -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; font-size: 13px }
text { fill: #1f2328 }
.page { fill: #fff; stroke: #d1d9e0 }
.title { font-size: 18px; font-weight: 600 }
.shape { font-size: 15px; font-weight: 600 }
.strong { font-weight: 600 }
.note { font-size: 12px; fill: #59636e }
.fata { fill: #6d4aff }
.staged { fill: #bfb0ff }
.rival { fill: #aab3bd }
.floor { stroke: #1f2328; stroke-width: 1.5 }
.cut { stroke: #fff; stroke-width: 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .page { fill: #0d1117; stroke: #3d444d }
  .note { fill: #9198a1 }
  .fata { fill: #8f75ff }
  .staged { fill: #53459c }
  .rival { fill: #525b66 }
  .floor { stroke: #f0f6fc }
  .cut { stroke: #0d1117 }
}
"""
OTHERS = {
    "no_megakernel": ("Fata, no megakernel", "staged"),
    "pytorch": ("PyTorch, CUDA graph", "rival"),
    "transformers": ("transformers", "rival"),
}


class Bar(NamedTuple):
    label: str
    style: str
    ms: float | None
    joules: float | None
    floor_ms: float | None


def bars_of(rows: list[Row], systems: set[str]) -> list[Bar]:
    """Fata in each format, and then the other systems on stored weights."""
    bars = []
    for row in sorted(rows, key=lambda row: row.weights == "stored"):
        stored = row.weights == "stored"
        kinds = {"fata": ("Fata" if stored else f"Fata, {row.weights}", "fata")}
        for system, (label, style) in (kinds | OTHERS if stored else kinds).items():
            if system in systems:
                ms, joules = row.ms.get(system), row.joules.get(system)
                bars.append(Bar(label, style, ms, joules, row.floor_ms))
    return bars


def text(x: float, y: float, content: str, style: str = "", anchor: str = "start") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} class="{style}">{escape(content)}</text>'


def floor_mark(x: float, top: float, height: float) -> str:
    return f'<path class="floor" d="M{x:.1f} {top:.1f}v{height}"/>'


def draw_bar(bar: Bar, top: float, longest_ms: float) -> list[str]:
    baseline, scale = top + BAR_HEIGHT - 3.5, BAR_WIDTH / longest_ms
    weight = "strong" if bar.style == "fata" else ""
    parts = [text(LABEL_WIDTH - 8, baseline, bar.label, weight, "end")]
    if bar.ms is None:
        return [*parts, text(LABEL_WIDTH, baseline, "not measured", "note")]
    width = min(bar.ms, longest_ms) * scale
    end = LABEL_WIDTH + width
    size = f'width="{width:.1f}" height="{BAR_HEIGHT}"'
    parts.append(f'<rect class="{bar.style}" x="{LABEL_WIDTH}" y="{top}" {size} rx="2"/>')
    if bar.ms > longest_ms:
        slash = f"l-7 {BAR_HEIGHT + 4}"
        parts.append(
            f'<path class="cut" d="M{end - 14:.1f} {top - 2}{slash}m14 -{BAR_HEIGHT + 4}{slash}"/>'
        )
    if bar.floor_ms is not None:
        gap = PITCH - BAR_HEIGHT
        parts.append(floor_mark(LABEL_WIDTH + bar.floor_ms * scale, top - gap / 2, PITCH))
    parts.append(text(end + 6, baseline, number(bar.ms), weight))
    if bar.joules is not None:
        parts.append(text(PANEL_WIDTH, baseline, f"{number(bar.joules)} J", "note", "end"))
    return parts


def draw_panel(shape: str, bars: list[Bar]) -> list[str]:
    parts = [text(0, 14, shape, "shape")]
    floors = [
        number(bar.floor_ms) + bar.label.removeprefix("Fata").removeprefix(",")
        for bar in reversed(bars)
        if bar.style == "fata" and bar.floor_ms is not None
    ]
    if floors:
        parts.append(text(PANEL_WIDTH, 14, f"floor {', '.join(floors)}", "note", "end"))
    times = [bar.ms for bar in bars if bar.ms is not None]
    whole = [bar.ms for bar in bars if bar.ms is not None and bar.label != "transformers"]
    longest_ms = min(max(times, default=1), CUT_RATIO * max(whole or times, default=1))
    for index, bar in enumerate(bars):
        parts += draw_bar(bar, PANEL_TITLE + index * PITCH, longest_ms)
    return parts


def draw(figures: Figures) -> str:
    systems = {"fata"}.union(*(row.ms for row in figures.rows))
    panels = [
        (shape, bars_of([row for row in figures.rows if row.shape == shape], systems))
        for shape in dict.fromkeys(row.shape for row in figures.rows)
    ]
    title = "Milliseconds a token"
    parts = [text(MARGIN, 36, title, "title"), text(MARGIN, 56, figures.setting, "note")]
    top = HEADER
    for first in range(0, len(panels), COLUMNS):
        line = panels[first : first + COLUMNS]
        for column, (shape, bars) in enumerate(line):
            left = MARGIN + column * (PANEL_WIDTH + PANEL_GAP)
            parts += [f'<g transform="translate({left} {top})">', *draw_panel(shape, bars), "</g>"]
        top += PANEL_TITLE + PITCH * max(len(bars) for _, bars in line) + 16
    legend = "The floor: the time to read a token's weights and KV. Each panel has its own scale."
    if any(row.joules for row in figures.rows):
        legend += " J is the card's energy for a token."
    parts += [floor_mark(MARGIN + 1, top, 16), text(MARGIN + 10, top + 12, legend, "note")]

    width, height = 2 * MARGIN + COLUMNS * (PANEL_WIDTH + PANEL_GAP) - PANEL_GAP, top + FOOTER
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
        f"<title>{escape(f'{title}. {figures.setting}')}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="page" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])
