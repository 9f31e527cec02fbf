"""Mirage's generate_task_graph: a PersistentKernel's plan as JSON, and its CUDA source."""

import json
import re
from typing import Any

from fata._graph.compiler import architecture, emit
from fata._library import InvalidError
from fata._mirage.persistent.step import Step

EVENT = re.compile(r"event e(\d+) .* from tasks(.*)")
TASK = re.compile(r'  task (\d+) (".*") block (\d+)(?: waits((?: e[\d-]+)+))?')


def expand(runs: str) -> list[int]:
    """Lists the numbers of a text such as "3-7 9"."""
    ends = re.findall(r"(\d+)(?:-(\d+))?", runs)
    return [n for first, last in ends for n in range(int(first), int(last or first) + 1)]


def plan_json(plan: str) -> str:
    """Converts the text that `fata compile --emit plan` prints."""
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


class TaskGraph:
    """The `kn_graph` of a PersistentKernel."""

    def __init__(self, step: Step, device: Any, ranks: int) -> None:
        self._ranks = ranks
        self._step = step
        self._device = device

    def generate_task_graph(
        self, num_gpus: int | None = None, my_gpu_id: object = None
    ) -> dict[str, str]:
        """The plan as JSON and the CUDA source, for the tensors' GPU or else for sm_90. Every rank
        is taken to have this one's layers."""
        if num_gpus not in (None, self._ranks):
            raise InvalidError(f"num_gpus is {num_gpus}, but world_size is {self._ranks}")
        text, _ = self._step.finish()
        arch = architecture(self._device.index) if self._device.type == "cuda" else "sm_90"
        return {
            "json_file": plan_json(emit(text, "plan", arch, loop=True, ranks=self._ranks)),
            "cuda_code": emit(text, "cuda", arch, loop=True, ranks=self._ranks),
        }
