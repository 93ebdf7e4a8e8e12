"""The lines of history.jsonl. A number that is not finite is written as null."""

import math
from typing import Any

from proxgrid.app.records import Metric
from proxgrid.server.roster import Task, node_id
from proxgrid.serverapp import Round

Entry = dict[str, Any]

NODE_LIST_LENGTH = 100
"""A single node's longer lists are left out. The aggregated metrics are always whole."""


def round_entry(
    record: Round, stage: int, clock: float, seconds: float, nodes: list[Entry]
) -> Entry:
    return {
        "round": record.number,
        "stage": stage,
        "time": round(clock, 3),
        "seconds": round(seconds, 6),
        "mu": record.mu,
        **record.metrics,
        "bytes_down": sum(node["bytes_down"] for node in nodes),
        "bytes_up": sum(node["bytes_up"] for node in nodes),
        "note": record.note,
        "nodes": nodes,
    }


def node_entry(task: Task, round_start: float) -> Entry:
    """One node's part in one phase. Times are in seconds, and `start` is from the round's."""
    assert task.outcome
    report, sent_at = task.report, task.sent_at or task.ended_at
    content = task.outcome.content if task.outcome.has_content() else {}
    return {
        "name": task.node.name,
        "phase": task.metadata.message_type,
        "start": round(sent_at - round_start, 6),
        "seconds": round(task.ended_at - sent_at, 6),
        "download": round(report.download_seconds, 6),
        "work": round(report.work_seconds, 6),
        "upload": round(task.upload_seconds, 6),
        "done": report.done if report.asked else None,
        "asked": report.asked or None,
        "drift": report.drift,
        "bytes_down": task.bytes_down,
        "bytes_up": task.bytes_up,
        "metrics": {
            name: value
            for record in content.values()
            if record.record_kind == "metrics"
            for name, value in record.items()
            if not (isinstance(value, list) and len(value) > NODE_LIST_LENGTH)
        },
        "rejected": None,
    }


def metrics_of(entry: Entry) -> dict[str, Metric]:
    """The round's own metrics, such as "train/loss", with NaN for null."""

    def number(value: Any) -> Any:
        if isinstance(value, list):
            return [number(x) for x in value]
        return math.nan if value is None else value

    return {key: number(value) for key, value in entry.items() if "/" in key}


def as_round(entry: Entry) -> Round:
    rejected = {
        (node["phase"].partition(".")[0], node_id(node["name"])): node["rejected"]
        for node in entry["nodes"]
        if node["rejected"]
    }
    return Round(entry["round"], metrics_of(entry), entry["mu"], rejected, entry["note"])
