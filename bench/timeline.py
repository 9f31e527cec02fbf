"""Draws a part of a `--profile` trace as an SVG: a row for each worker, with time across.

python bench/timeline.py trace.json -o timeline.svg [--match REGEX]
"""

import argparse
import colorsys
import json
import os
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

LEFT, TOP, WIDTH, MARGIN = 80, 30, 800, 24
ROWS_HEIGHT, MOST_ROW_HEIGHT, LINE_HEIGHT, LETTER_WIDTH = 400, 24, 20, 7
PALE = 0.25


@dataclass
class Task:
    """Times are in µs. The trace puts a task's waits before its work."""

    number: int
    name: str
    worker: int
    begin: float
    work: float
    end: float


def read_tasks(trace: dict[str, Any]) -> list[Task]:
    """In the plan's order."""
    tasks = []
    for event in trace["traceEvents"]:
        if event.get("cat") == "task":
            number, worker, begin = event["args"]["task"], event["tid"] - 1, event["ts"]
            tasks.append(Task(number, event["name"], worker, begin, begin, begin + event["dur"]))
        elif event.get("cat") == "phase" and event["name"] != "compute":
            tasks[-1].work += event["dur"]
    return sorted(tasks, key=lambda task: task.number)


def middle_layer(tasks: list[Task]) -> str:
    """A pattern for its names, or for all names if none has a layer's number."""
    found = (re.match(r"[^\d]*\.\d+\.", task.name) for task in tasks)
    layers = list(dict.fromkeys(match[0] for match in found if match))
    return "^" + re.escape(layers[len(layers) // 2]) if layers else ""


def colour(index: int) -> str:
    """Neighbours lie far apart in hue."""
    parts = colorsys.hls_to_rgb((0.58 + 0.382 * index) % 1, 0.36 + 0.12 * (index // 4 % 2), 0.6)
    return "#" + "".join(f"{round(255 * part):02x}" for part in parts)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    printable = "".join(letter if letter.isprintable() else "?" for letter in words)
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(printable)}</text>'


def draw(tasks: list[Task], workers: int) -> str:
    # A worker that sat out the stages before has waited since then, which is cut off.
    usual = statistics.median(task.begin for task in tasks if task.name == tasks[0].name)
    start = min(usual, *(task.work for task in tasks))
    span = max(max(task.end for task in tasks) - start, 0.001)
    row = min(max(ROWS_HEIGHT // workers, 2), MOST_ROW_HEIGHT)
    bottom = TOP + row * workers

    def across(time: float) -> float:
        return LEFT + WIDTH * max(time - start, 0) / span

    # All bars of one colour are the strokes of one path, which keeps the file small.
    waits: dict[str, str] = defaultdict(str)
    works: dict[str, str] = defaultdict(str)
    for task in tasks:
        middle = TOP + row * (task.worker + 0.5)
        begin, work, end = map(across, (task.begin, task.work, task.end))
        waits[task.name] += f"M{begin:.1f} {middle:g}H{work:.1f}"
        works[task.name] += f"M{work:.1f} {middle:g}H{end:.1f}"

    scope = os.path.commonprefix(list(works)).rpartition(".")[0]
    parts = [
        text(LEFT, 18, f"{scope or 'Tasks'}: {span:.1f} µs. Pale is waiting, dark is working.")
    ]
    x, y = LEFT, bottom + 2 * LINE_HEIGHT + 6
    for index, name in enumerate(works):
        label = name.removeprefix(scope + ".") or "unnamed"
        width = 32 + LETTER_WIDTH * len(label)
        if x > LEFT and x + width > LEFT + WIDTH:
            x, y = LEFT, y + LINE_HEIGHT
        parts += [
            f'<g stroke="{colour(index)}" stroke-width="{row - (row > 4)}">'
            f'<path opacity="{PALE}" d="{waits[name]}"/><path d="{works[name]}"/>'
            f'<path stroke-width="12" d="M{x} {y - 4}h12"/></g>',
            text(x + 17, y, label),
        ]
        x += width

    tick = next(m * 10.0**e for e in range(-4, 12) for m in (1, 2, 5) if m * 10.0**e * 10 > span)
    for count in range(int(span / tick) + 1):
        at = across(start + count * tick)
        parts.append(f'<path stroke="#333" d="M{at:.1f} {bottom}v5"/>')
        parts.append(text(at, bottom + 18, f"{count * tick:g} µs", "middle"))
    for worker in sorted({0, workers // 2, workers - 1}):
        parts.append(text(LEFT - 6, TOP + row * (worker + 0.5) + 4, f"worker {worker}", "end"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + MARGIN}" '
        f'height="{y + 12}" font-family="sans-serif" font-size="12" fill="#333">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws a part of a --profile trace as an SVG.")
    parser.add_argument("trace", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--match", help="a regex for the kernels' names (default: a middle layer)")
    arguments = parser.parse_args()
    try:
        tasks = read_tasks(json.loads(arguments.trace.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{arguments.trace} is no trace of --profile: {error}")
    try:
        pattern = re.compile(middle_layer(tasks) if arguments.match is None else arguments.match)
    except re.error as error:
        parser.error(f"--match: {error}")
    chosen = [task for task in tasks if pattern.search(task.name)]
    if not chosen:
        parser.error(f"no kernel of {arguments.trace} matches '{pattern.pattern}'")
    workers = 1 + max(task.worker for task in tasks)
    arguments.output.write_text(draw(chosen, workers), encoding="utf-8")


if __name__ == "__main__":
    main()
