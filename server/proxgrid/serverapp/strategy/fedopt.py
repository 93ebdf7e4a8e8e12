"""What FedAdagrad, FedAdam and FedYogi share (Reddi et al., arXiv 2003.00295, Algorithm 2)."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from proxgrid.app.array import Values
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.metrics import MetricsAggregator
from proxgrid.serverapp.strategy.optimizer import ServerOptimizer


@dataclass(eq=False, kw_only=True)
class FedOpt(ServerOptimizer):
    """m ← beta_1 · m + (1 − beta_1) · Δ, and w ← w + eta · m / (√v + tau).

    Δ is the nodes' mean change. m starts at 0 and v at tau², and neither is corrected for bias.
    `eta_l`, the paper's learning rate on the nodes, has no effect here: nodes choose their own.
    """

    # FedAvg's parameters, which Flower makes keyword-only in these strategies.
    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_train_nodes: int = 2
    min_evaluate_nodes: int = 2
    min_available_nodes: int = 2
    weighted_by_key: str = "num-examples"
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    train_metrics_aggr_fn: MetricsAggregator | None = None
    evaluate_metrics_aggr_fn: MetricsAggregator | None = None

    eta: float = 0.1
    eta_l: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.99
    tau: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.eta = checks.number("eta", self.eta)
        self.eta_l = checks.number("eta_l", self.eta_l)
        self.beta_1 = checks.below("beta_1", self.beta_1, 1)
        self.beta_2 = checks.below("beta_2", self.beta_2, 1)
        self.tau = checks.positive("tau", self.tau)

    @abstractmethod
    def second_moment(self, v: Values, square: Values, out: Values) -> None:
        """Write the next v to `out`. `square` is Δ², and may be overwritten."""

    def initial_moments(self) -> list[float]:
        return [self.tau**2, 0.0] if self.beta_1 else [self.tau**2]

    def step(self, delta: Values, old: list[Values], new: list[Values]) -> Values:
        scratch: Values = np.square(delta)
        self.second_moment(old[0], scratch, new[0])
        m = delta
        if self.beta_1:
            m = np.multiply(old[1], self.beta_1, out=new[1])
            delta *= 1 - self.beta_1
            m += delta
        np.sqrt(new[0], out=scratch)
        scratch += self.tau
        np.divide(m, scratch, out=scratch)
        scratch *= self.eta
        return scratch
