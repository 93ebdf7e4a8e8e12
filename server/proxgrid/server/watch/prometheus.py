"""/metrics."""

import math
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxgrid.server.watch.digest import Digest
from proxgrid.server.watch.readings import STATES
from proxgrid.server.watch.standing import read_live, read_run

GAUGES = {
    "seconds": ("round_seconds", "How long the last round took"),
    "mu": ("mu", "The proximal term's mu in the last round"),
    "drift": ("drift", "The nodes' mean distance from the model that they were sent"),
}


class RunCollector(Collector):
    """Whatever another machine named is a label's value, and never part of a metric's name."""

    def __init__(self, digest: Digest | None) -> None:
        self._digest = digest

    def collect(self) -> Iterator[Metric]:
        if not (digest := self._digest):
            return
        run, last, totals = read_run(digest.folder), digest.last or {}, digest.totals
        info = GaugeMetricFamily("proxgrid_run_info", "The run", labels=["run", "app", "status"])
        info.add_metric([run.folder.name, run.app, run.status], 1)
        yield info
        planned = sum(stage["rounds"] for stage in run.stages)
        yield GaugeMetricFamily("proxgrid_rounds_planned", "Rounds of the stages begun", planned)
        yield CounterMetricFamily("proxgrid_rounds", "Rounds done", totals.get("rounds", 0))
        if last:
            ended = last["time"] + last["seconds"]
            yield GaugeMetricFamily("proxgrid_round_end_time_seconds", "Its Unix time", ended)
        latest = {key: points[-1][1] for key, points in digest.curves.items()}
        numbers = {key: math.nan if x is None else x for key, x in latest.items()}
        for key, (name, meaning) in GAUGES.items():
            if key in numbers:
                yield GaugeMetricFamily(f"proxgrid_{name}", meaning, numbers[key])
        metrics = {key: x for key, x in numbers.items() if "/" in key}
        yield _family("metric", "The latest value of each of the app's metrics", "name", metrics)
        moved = {way: totals.get(f"bytes_{way}", 0) for way in ("down", "up")}
        yield _family("bytes_total", "Bytes to and from the nodes", "direction", moved)
        counts = Counter(node["state"] for node in (read_live(run) or {}).get("nodes", []))
        yield _family("nodes", "Nodes in each state", "state", {x: counts[x] for x in STATES})
        for name, field, meaning in (
            ("node_train_seconds", "last_seconds", "How long the node's last training took"),
            ("node_rejected_total", "rejected", "Replies that were left out"),
            ("node_partial_total", "partial", "Replies with part of the work done"),
            ("node_straggler_total", "straggler", "Replies that took over twice the median"),
        ):
            values = {node: getattr(tally, field) for node, tally in digest.tallies.items()}
            yield _family(name, meaning, "node", values)


def _family(name: str, meaning: str, label: str, values: dict[str, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"proxgrid_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
