"""FedProx (Li et al., arXiv 1812.06127): each node minimises loss(w) + mu/2 · ‖w − w_t‖²."""

import logging
from collections.abc import Iterable

from proxgrid.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from proxgrid.app.errors import ProxgridError
from proxgrid.app.message import MU_KEY
from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.fedavg import FedAvg
from proxgrid.serverapp.strategy.metrics import MetricsAggregator

log = logging.getLogger("proxgrid")

MU_STEP = 0.1
FALLS_BEFORE_LOWERING = 5


class FedProx(FedAvg):
    """FedAvg, with "proximal-mu" in the config of each train message.

    `adaptive_mu` names an aggregated train metric, such as the loss. mu rises by 0.1 when that
    rises, and falls by 0.1, not below 0, after it has fallen five times in a row.
    """

    def __init__(
        self,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsAggregator | None = None,
        evaluate_metrics_aggr_fn: MetricsAggregator | None = None,
        proximal_mu: float = 0.0,
        *,
        seed: int = 0,
        wrap_up_at: float | None = None,
        adaptive_mu: str | None = None,
    ) -> None:
        super().__init__(
            fraction_train,
            fraction_evaluate,
            min_train_nodes,
            min_evaluate_nodes,
            min_available_nodes,
            weighted_by_key,
            arrayrecord_key,
            configrecord_key,
            train_metrics_aggr_fn,
            evaluate_metrics_aggr_fn,
            seed=seed,
            wrap_up_at=wrap_up_at,
        )
        if adaptive_mu is not None and not isinstance(adaptive_mu, str):
            raise TypeError(f"adaptive_mu is the name of a train metric, not {adaptive_mu!r}")
        self.proximal_mu = checks.number("proximal_mu", proximal_mu)
        self.adaptive_mu = adaptive_mu
        self._last_loss: float | None = None
        self._falls = 0

    def summary(self) -> None:
        super().summary()
        adapts = f", adapting to {self.adaptive_mu}" if self.adaptive_mu else ""
        log.info("Proximal term: mu = %g%s", self.proximal_mu, adapts)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = ConfigRecord({**config, MU_KEY: self.proximal_mu})
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        arrays, metrics = super().aggregate_train(server_round, replies)
        if self.adaptive_mu and metrics is not None:
            loss = metrics.get(self.adaptive_mu)
            if not isinstance(loss, int | float):
                raise ProxgridError(
                    f"adaptive_mu is {self.adaptive_mu!r}, but the train metrics have no such "
                    f"number; they are {list(metrics)}"
                )
            self._adapt(loss)
        return arrays, metrics

    def _adapt(self, loss: float) -> None:
        last, self._last_loss = self._last_loss, loss
        if last is None:
            return
        self._falls = self._falls + 1 if loss < last else 0
        if loss > last:
            self.proximal_mu = round(self.proximal_mu + MU_STEP, 12)
        elif self._falls == FALLS_BEFORE_LOWERING:
            self.proximal_mu = max(0.0, round(self.proximal_mu - MU_STEP, 12))
            self._falls = 0
