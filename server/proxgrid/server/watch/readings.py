"""What the views read out of a line of history and out of live.json, so that they all agree."""

import math
import statistics
from collections import Counter, defaultdict
from typing import Any

from proxgrid.server.history import Entry

STATES = ("receiving", "working", "sending", "lost", "idle")

STRAGGLER_FACTOR = 2.0
STRAGGLER_SECONDS = 0.1
"""A straggler takes so many times its phase's median, and at least this much longer."""


def scalars(entry: Entry) -> dict[str, float | None]:
    """The round's metrics that are single numbers. None stands for one that was not finite."""
    return {key: x for key, x in entry.items() if "/" in key and not isinstance(x, list)}


def measures(entry: Entry) -> dict[str, float | None]:
    """All that has a curve. Only the names of the app's metrics have a slash."""
    found = scalars(entry)
    drifts = [x["drift"] for x in entry["nodes"] if x["drift"] is not None and not x["rejected"]]
    if drifts:
        found["drift"] = sum(x / len(drifts) for x in drifts)
    if entry["round"]:
        found |= {key: entry[key] for key in ("seconds", "bytes_down", "bytes_up")}
    if entry["mu"] is not None:
        found["mu"] = entry["mu"]
    return found


def flagged(entry: Entry) -> list[Entry]:
    """The round's tasks, each with whether it was "partial" and whether a "straggler"."""
    seconds = defaultdict(list)
    for task in entry["nodes"]:
        if not task["rejected"]:
            seconds[task["phase"]].append(task["seconds"])
    medians = {phase: statistics.median_low(values) for phase, values in seconds.items()}
    limits = {k: max(x * STRAGGLER_FACTOR, x + STRAGGLER_SECONDS) for k, x in medians.items()}
    return [
        {
            **task,
            "partial": not task["rejected"] and max(task["done"] or 0, 0) < (task["asked"] or 0),
            "straggler": task["seconds"] > limits.get(task["phase"], math.inf),
        }
        for task in entry["nodes"]
    ]


def summarise(live: dict[str, Any], most: int) -> dict[str, Any]:
    """live.json with a count for each state, a sentence on what it waits for, and `most` nodes."""
    nodes = live["nodes"]
    awaited = [node for node in nodes if node["phase"]]
    awaited.sort(key=lambda x: (x["state"] != "lost", STATES.index(x["state"]), x["fraction"] or 0))
    waiting = ""
    if live["needed"]:
        waiting = f"Waiting for nodes: {live['connected']} of {live['needed']} connected"
    elif awaited:
        more = f" and {len(awaited) - 3:,} more" if len(awaited) > 3 else ""
        waiting = f"Waiting for {', '.join(node['name'] for node in awaited[:3])}{more}"
    if len(nodes) > most:
        lost = [node for node in nodes if node["state"] == "lost" and not node["phase"]]
        nodes = (awaited + lost)[:most]
    counts = Counter(node["state"] for node in live["nodes"])
    return {
        **live,
        "nodes": [{**node, "doing": doing(node)} for node in nodes],
        "counts": {state: counts[state] for state in STATES if counts[state]},
        "waiting": waiting,
    }


def doing(node: dict[str, Any]) -> str:
    if node["state"] == "idle" and node.get("failing"):
        return "failing"
    if node["state"] != "working":
        return str(node["state"])
    kind = node["phase"].partition(".")[0]
    return {"train": "training", "evaluate": "evaluating"}.get(kind, "working")


def number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
