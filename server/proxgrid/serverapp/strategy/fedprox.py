"""FedProx (Li et al., arXiv 1812.06127): each node minimises loss(w) + mu/2 · ‖w − w_t‖²."""

import logging
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields

from proxgrid.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from proxgrid.app.errors import ProxgridError
from proxgrid.app.message import MU_KEY
from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.fedavg import FedAvg

log = logging.getLogger("proxgrid")

MU_STEP = 0.1
FALLS_BEFORE_LOWERING = 5


@dataclass(eq=False)
class FedProx(FedAvg):
    """FedAvg, with "proximal-mu" in the config of each train message.

    `adaptive_mu` names an aggregated train metric, such as the loss. mu rises by 0.1 when that
    rises, and falls by 0.1, not below 0, after it has fallen five times in a row.
    """

    proximal_mu: float = 0.0
    _: KW_ONLY
    adaptive_mu: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.adaptive_mu, str | None):
            raise TypeError(f"adaptive_mu is the name of a train metric, not {self.adaptive_mu!r}")
        self.proximal_mu = checks.number("proximal_mu", self.proximal_mu)
        self._last_loss: float | None = None
        self._falls = 0

    def summary(self) -> None:
        super().summary()
        adapts = f", adapting to {self.adaptive_mu}" if self.adaptive_mu else ""
        log.info("Proximal term: mu = %g%s", self.proximal_mu, adapts)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = ConfigRecord(config)
        config[MU_KEY] = self.proximal_mu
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


@dataclass(eq=False)
class Variant(FedProx):
    """The base of strategies that aggregate in another way. Their nodes may still use the term."""

    proximal_mu: float = field(default=0.0, kw_only=True)

    def summary(self) -> None:
        super().summary()
        shared = {setting.name for setting in fields(Variant)}
        if own := [x.name for x in fields(self) if x.init and x.name not in shared]:
            log.info("Aggregation: %s", ", ".join(f"{x} = {getattr(self, x)}" for x in own))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # An app written for Flower can give these strategies a mu only through its train_config.
        if MU_KEY in config and not (self.proximal_mu or self.adaptive_mu):
            return FedAvg.configure_train(self, server_round, arrays, config, grid)
        return super().configure_train(server_round, arrays, config, grid)

    def warn_if_few(self, replies: int, needed: int, purpose: str) -> None:
        if replies < needed:
            log.warning(
                "%s needs %d usable replies to %s, and has %d; it goes on without that guarantee",
                type(self).__name__,
                needed,
                purpose,
                replies,
            )
