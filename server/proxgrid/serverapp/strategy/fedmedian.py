"""The coordinate-wise median (Yin et al., arXiv 1803.01498)."""

from collections.abc import Sequence

from proxgrid.app import ArrayRecord
from proxgrid.serverapp.strategy.fedprox import Variant
from proxgrid.serverapp.strategy.fedtrimmedavg import trimmed_mean
from proxgrid.serverapp.strategy.replies import Update


class FedMedian(Variant):
    """Each value is the middle one of the nodes', or the mean of the middle two."""

    def combine(
        self, updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None
    ) -> ArrayRecord:
        arrays = trimmed_mean(updates, (len(updates) - 1) // 2, like, sent)
        self.warn_if_few(len(updates), 3, "outvote a faulty node")
        return arrays
