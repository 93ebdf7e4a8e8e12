"""FedAvg with momentum on the server (Hsu et al., arXiv 1909.06335)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from proxgrid.app import ArrayRecord
from proxgrid.app.array import Values
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.fedavg import FedAvg
from proxgrid.serverapp.strategy.optimizer import ServerOptimizer
from proxgrid.serverapp.strategy.replies import Update


@dataclass(eq=False)
class FedAvgM(ServerOptimizer):
    """v ← server_momentum · v + Δ, and w ← w + server_learning_rate · v.

    Δ is the nodes' mean change. With the defaults this is FedAvg, bit for bit.
    """

    server_learning_rate: float = 1.0
    server_momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.server_learning_rate = checks.number("server_learning_rate", self.server_learning_rate)
        self.server_momentum = checks.number("server_momentum", self.server_momentum, high=1)

    def combine(
        self, updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None
    ) -> ArrayRecord:
        if self.server_learning_rate == 1 and self.server_momentum == 0:
            return FedAvg.combine(self, updates, like, sent)
        return super().combine(updates, like, sent)

    def initial_moments(self) -> list[float]:
        return [0.0]

    def step(self, delta: Values, old: list[Values], new: list[Values]) -> Values:
        v = np.multiply(old[0], self.server_momentum, out=new[0])
        v += delta
        np.multiply(v, self.server_learning_rate, out=delta)
        return delta
