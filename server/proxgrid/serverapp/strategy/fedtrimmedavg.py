"""The coordinate-wise trimmed mean (Yin et al., arXiv 1803.01498)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from proxgrid.app import ArrayRecord
from proxgrid.app.array import Values
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.blocks import (
    Block,
    NotFinite,
    assemble,
    mean,
    spoilt,
    stack_size,
)
from proxgrid.serverapp.strategy.fedavg import changed, replaced
from proxgrid.serverapp.strategy.fedprox import Variant
from proxgrid.serverapp.strategy.replies import Update
from proxgrid.serverapp.strategy.sampling import share


@dataclass(eq=False)
class FedTrimmedAvg(Variant):
    """Each value is the plain mean of the nodes', less the fraction `beta` at either end."""

    beta: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.beta = checks.below("beta", self.beta, 0.5)

    def combine(
        self, updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None
    ) -> ArrayRecord:
        arrays = trimmed_mean(updates, share(self.beta, len(updates)), like, sent)
        if self.beta:
            needed = math.ceil(1 / Decimal(str(self.beta)))
            self.warn_if_few(len(updates), needed, f"trim any at beta = {self.beta:g}")
        return arrays


def trimmed_mean(
    updates: Sequence[Update], trim: int, like: ArrayRecord, sent: ArrayRecord | None
) -> ArrayRecord:
    """At each place, the mean of all values but the `trim` lowest and the `trim` highest."""
    models = [update.arrays for update in updates]

    def compute(block: Block) -> Values:
        rows = [block.read(model) for model in models]
        # Any dtype that holds every value gives the same order. NumPy is quickest with float32.
        dtypes = {row.dtype for row in rows}
        if all(dtype.itemsize <= 2 or dtype == np.float32 for dtype in dtypes):
            dtypes = {np.dtype(np.float32)}
        common = dtypes.pop() if len(dtypes) == 1 else np.float64
        table = np.stack(rows, dtype=common, casting="unsafe").T.copy()
        table.sort()
        ranked = table.T
        # NaN sorts last. Trimming would hide it, and the node would never be named.
        if spoilt(ranked[0], block, sent) or spoilt(ranked[-1], block, sent):
            raise NotFinite
        kept = ranked[trim : len(rows) - trim]
        return mean(kept, [1.0] * len(kept), block.dtype)

    moved = changed(models, like, sent)
    return replaced(like, assemble(moved, compute, sent, stack_size(len(models))))
