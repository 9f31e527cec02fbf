"""Turns the compiler's text of a plan into JSON."""

import json
import re
from typing import Any

EVENT = re.compile(r"event e(\d+) .* from tasks(.*)")
TASK = re.compile(r'  task (\d+) (".*") block (\d+)(?: waits((?: e[\d-]+)+))?')


def expand(runs: str) -> list[int]:
    """From runs such as "3-7 9"."""
    ends = re.findall(r"(\d+)(?:-(\d+))?", runs)
    return [n for first, last in ends for n in range(int(first), int(last or first) + 1)]


def plan_json(plan: str) -> str:
    events: list[dict[str, Any]] = []
    tasks: list[dict[str, Any]] = []
    workers = 0
    for line in plan.splitlines():
        if line.startswith("worker "):
            workers += 1
        elif found := EVENT.match(line):
            events.append({"id": int(found[1]), "tasks": expand(found[2])})
        elif found := TASK.match(line):
            tasks.append(
                {
                    "id": int(found[1]),
                    "kernel": json.loads(found[2]),
                    "block": int(found[3]),
                    "worker": workers - 1,
                    "waits": expand(found[4] or ""),
                }
            )
    tasks.sort(key=lambda task: task["id"])
    return json.dumps({"format": 1, "workers": workers, "tasks": tasks, "events": events})
