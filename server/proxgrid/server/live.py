"""live.json: where the run is now, and what each node is doing."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from proxgrid.project.state import replacing
from proxgrid.server.roster import Node, Roster, Task

SECONDS = 0.25


@dataclass
class Position:
    stage: int = 0
    round: int | None = None
    phase: str | None = None
    needed: int | None = None
    """How many nodes it is waiting for."""
    tasks: list[Task] = field(default_factory=list)


class Live:
    """Called on the service's thread, which owns the roster."""

    def __init__(self, run_folder: Path, roster: Roster, position: Position) -> None:
        self.path = run_folder / "live.json"
        self._roster, self._position = roster, position
        self._last: dict[str, Any] = {}
        self._due = 0.0

    def tick(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + SECONDS * (1 + len(self._roster.nodes) // 250)
        position, nodes = self._position, list(self._roster.nodes.values())
        tasks = position.tasks
        snapshot = {
            "stage": position.stage,
            "round": position.round,
            "phase": position.phase,
            "needed": position.needed,
            "connected": len(self._roster.present),
            "sampled": len(tasks),
            "replied": sum(task.ended_at > 0 for task in tasks),
            "nodes": [_node(node) for node in sorted(nodes, key=lambda x: x.name)],
        }
        if snapshot != self._last:
            self._last = snapshot
            # A full disk is for the checkpoints to report.
            with contextlib.suppress(OSError), replacing(self.path, durable=False) as draft:
                draft.write_bytes(orjson.dumps({**snapshot, "time": time.time()}))


def _node(node: Node) -> dict[str, Any]:
    """Its state is lost, idle, receiving, working or sending; `fraction` is how far that is."""
    task, fraction = node.task, None
    if node.link is None:
        state = "lost"
    elif task is None:
        state = "idle"
    elif task.upload:
        state, fraction = "sending", task.upload.received / max(task.upload.size, 1)
    elif task.delivery is None or task.bytes_down < task.delivery.size:
        state = "receiving"
        fraction = task.bytes_down / task.delivery.size if task.delivery else 0.0
    else:
        report = task.report
        state, fraction = "working", report.done / report.asked if report.asked else None
    phase = task.metadata.message_type if task else None
    return {
        "name": node.name,
        "state": state,
        "phase": phase,
        "fraction": fraction,
        "failing": bool(node.failing),
    }
