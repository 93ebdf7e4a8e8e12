"""The work that every system does, and the check of its result. Needs only NumPy."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WARM_UP = 2


@dataclass(frozen=True)
class Work:
    nodes: int
    arrays: int
    megabytes: float
    rounds: int
    """Those that are timed, after WARM_UP others."""
    evaluate: bool = False
    kind: str = "numpy"
    """Or a torch dtype, to go through state dicts."""
    tolerance: float = 1e-3

    @staticmethod
    def given():
        return Work(**json.loads(os.environ["BENCHMARK_WORK"]))

    @property
    def all_rounds(self):
        return WARM_UP + self.rounds

    def initial(self):
        """One array at a time, so that making the model takes no second copy of it."""
        itemsize = 2 if self.kind == "bfloat16" else 4
        size = int(self.megabytes * 1e6 / itemsize / self.arrays)
        for i in range(self.arrays):
            array = np.random.default_rng(i).random(size, np.float32)
            array -= 0.5
            yield array

    def check(self, arrays):
        weights = [weight(node) for node in range(self.nodes)]
        moved = self.all_rounds * np.average(list(map(step, range(self.nodes))), weights=weights)
        for start, end in zip(self.initial(), arrays, strict=True):
            start += moved
            start -= end
            assert np.abs(start, out=start).max() < self.tolerance * moved, "a wrong model"


def step(node):
    """What a node adds to each weight, in place."""
    return (node + 1) / 64


def weight(node):
    return 100 + 10 * node


class Clock:
    """The server calls `tick` before round 1 and after each round."""

    def __init__(self):
        self._ticks = []

    def tick(self, *_):
        self._ticks.append(time.perf_counter())

    def report(self, work, arrays):
        status = Path("/proc/self/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
        work.check(arrays)
        assert len(self._ticks) == work.all_rounds + 1
        seconds = (self._ticks[-1] - self._ticks[WARM_UP]) / work.rounds
        Path("result.json").write_text(json.dumps({"seconds": seconds, "server_bytes": peak}))
