"""The best model so far by one metric, and when to give up on a better one."""

import math
from dataclasses import dataclass

from proxgrid.app.errors import ProxgridError
from proxgrid.serverapp.round import Round
from proxgrid.serverapp.strategy import checks


@dataclass
class Best:
    metric: str
    sign: int
    patience: int | None
    round: int | None = None
    score: float = -math.inf
    misses: int = 0

    @staticmethod
    def wanted(maximize: str | None, minimize: str | None, patience: int | None) -> "Best | None":
        metric = maximize or minimize
        if (maximize and minimize) or (patience is not None and not metric):
            raise ValueError("name one metric, as maximize= or as minimize=")
        if metric is None:
            return None
        if metric.partition("/")[0] not in ("train", "evaluate", "central"):
            raise ValueError(
                f"say whose metric {metric!r} is: 'evaluate/{metric}' or 'train/{metric}' "
                f"from the nodes, or 'central/{metric}' from evaluate_fn"
            )
        if patience is not None:
            checks.count("patience", patience, low=1)
        return Best(metric, 1 if maximize else -1, patience)

    def consider(self, record: Round) -> None:
        """A round without the metric counts neither way."""
        value = record.metrics.get(self.metric)
        if not isinstance(value, int | float):
            source = self.metric.partition("/")[0] + "/"
            others = [name for name in record.metrics if name.startswith(source)]
            if others and self.round is None:
                raise ProxgridError(f"there is no number named {self.metric!r} among {others}")
        elif self.sign * value > self.score:
            self.round, self.score, self.misses = record.number, self.sign * value, 0
        else:
            self.misses += 1

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.misses >= self.patience
