"""A run's history, kept up to date and boiled down to what a page or a scrape needs.

A round's place on the x axis is its line's index, which runs on through the stages. Overall curves
are kept whole. The nodes' own values are kept for every `stride`th round and the last, and the
stride doubles whenever they outgrow their budget.
"""

import itertools
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxgrid.server.history import Entry
from proxgrid.server.watch.readings import flagged, measures
from proxgrid.server.watch.tail import Tail

MOST_CURVES = 48
"""Nodes choose the metrics' names, so there may be any number of them."""
POINTS = 400
NODE_VALUES = 300_000

Point = tuple[int, float | None]


@dataclass
class Tally:
    """One node over the whole run."""

    name: str
    tasks: int = 0
    trainings: int = 0
    training_seconds: float = 0.0
    straggler: int = 0
    partial: int = 0
    rejected: int = 0
    last_seconds: float = 0.0


class Digest:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._clear()

    def _clear(self) -> None:
        self.tail = Tail(self.folder)
        self.count = 0
        self.last: Entry | None = None
        self.curves: dict[str, list[Point]] = {}
        self.stage_starts: dict[int, int] = {}
        self.totals: dict[str, float] = defaultdict(float)
        self.tallies: dict[str, Tally] = {}
        self.rejections: deque[dict[str, Any]] = deque(maxlen=100)
        self._samples: dict[int, dict[str, dict[str, float]]] = {}
        self._stride = 1

    def update(self, most: int | None = None) -> bool:
        """Take in the new lines, or `most` of them. Returns whether there were any."""
        if self.tail.was_cut():
            self._clear()
        before = self.count
        for entry in itertools.islice(self.tail.fresh(), most):
            self._add(entry)
        return self.count > before

    def spread(self, key: str) -> list[tuple[int, float, float]]:
        """The lowest and the highest of the nodes' values."""
        samples = ((x, sample.get(key)) for x, sample in self._samples.items())
        return [(x, min(values.values()), max(values.values())) for x, values in samples if values]

    def node_curves(self, name: str) -> dict[str, list[Point]]:
        curves: dict[str, list[Point]] = defaultdict(list)
        for x, sample in self._samples.items():
            for key, values in sample.items():
                if name in values:
                    curves[key].append((x, values[name]))
        return curves

    def pace(self) -> float | None:
        """The seconds that a round has taken of late."""
        recent = [y for _, y in self.curves.get("seconds", [])[-20:] if y is not None]
        return statistics.fmean(recent) if recent else None

    def _add(self, entry: Entry) -> None:
        x, self.count, self.last = self.count, self.count + 1, entry
        self.stage_starts.setdefault(entry["stage"], x - entry["round"])
        for key, value in measures(entry).items():
            if key in self.curves or "/" not in key or len(self.curves) < MOST_CURVES:
                self.curves.setdefault(key, []).append((x, value))
        for key in ("seconds", "bytes_down", "bytes_up"):
            self.totals[key] += entry[key]
        self.totals["rounds"] += entry["round"] > 0
        for task in flagged(entry):
            self._tally(task, x)
        self._sample(entry, x)

    def _tally(self, task: Entry, x: int) -> None:
        name = task["name"]
        tally = self.tallies.get(name) or self.tallies.setdefault(name, Tally(name))
        tally.tasks += 1
        tally.straggler += task["straggler"]
        tally.partial += task["partial"]
        if task["phase"].startswith("train"):
            tally.trainings += 1
            tally.training_seconds += task["seconds"]
            tally.last_seconds = task["seconds"]
        if reason := task["rejected"]:
            tally.rejected += 1
            self.rejections.append({"x": x, "name": name, "phase": task["phase"], "reason": reason})

    def _sample(self, entry: Entry, x: int) -> None:
        sample: dict[str, dict[str, float]] = defaultdict(dict)
        for task in entry["nodes"]:
            phase = task["phase"].partition(".")[0]
            values = {f"{phase}/{name}": value for name, value in task["metrics"].items()}
            if phase == "train":
                values |= {"drift": task["drift"], "seconds": task["seconds"]}
            for key, value in () if task["rejected"] else values.items():
                if key in self.curves and isinstance(value, int | float):
                    sample[key][task["name"]] = value
        if (x - 1) % self._stride:
            self._samples.pop(x - 1, None)
        self._samples[x] = sample
        room = min(POINTS, max(NODE_VALUES // (sum(map(len, sample.values())) or 1), 8))
        while len(self._samples) > room:
            self._stride *= 2
            self._samples = {
                k: kept for k, kept in self._samples.items() if k == x or k % self._stride == 0
            }


def thin(points: list[Point]) -> list[Point]:
    """About 2 × POINTS at most, with both ends and each stretch's extremes, so spikes survive."""
    if len(points) <= 2 * POINTS:
        return points
    kept, size = dict([points[0], points[-1]]), -(-len(points) // POINTS)
    for start in range(0, len(points), size):
        finite = [(y, x) for x, y in points[start : start + size] if y is not None]
        for y, x in (min(finite), max(finite)) if finite else [(None, points[start][0])]:
            kept[x] = y
    return sorted(kept.items())
