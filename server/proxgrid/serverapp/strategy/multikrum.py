"""Multi-Krum (Blanchard et al., "Machine Learning with Adversaries", NIPS 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from proxgrid.app import ArrayRecord
from proxgrid.app.array import Values
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.blocks import Model, NotFinite, blocks, spoilt, stack_size
from proxgrid.serverapp.strategy.fedavg import changed
from proxgrid.serverapp.strategy.fedprox import Variant
from proxgrid.serverapp.strategy.replies import Update
from proxgrid.serverapp.strategy.sampling import Sampling


@dataclass(eq=False)
class _Selection(Sampling):
    """As a base of its own, it puts these parameters where Flower has them: after Sampling's."""

    num_malicious_nodes: int = 0
    num_nodes_to_select: int = 1


@dataclass(eq=False)
class MultiKrum(Variant, _Selection):
    """The next model is the plain mean of the `num_nodes_to_select` replies that score lowest.

    Of n replies, each scores the sum of its squared distances to the n − f − 2 nearest others,
    where f is `num_malicious_nodes`. A tie goes to the first name.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.num_malicious_nodes = checks.count("num_malicious_nodes", self.num_malicious_nodes)
        self.num_nodes_to_select = checks.count("num_nodes_to_select", self.num_nodes_to_select, 1)

    def select(
        self, updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None
    ) -> Sequence[Update]:
        n, f, m = len(updates), self.num_malicious_nodes, self.num_nodes_to_select
        distances = squared_distances([update.arrays for update in updates], like, sent)
        # The first in each sorted row is the reply's distance from itself.
        scores = np.sort(distances)[:, 1 : 1 + max(n - f - 2, 1)].sum(axis=1)
        self.warn_if_few(n, max(2 * f + 3, m + f), f"choose {m} despite {f} malicious")
        best = np.argsort(scores, kind="stable")[:m]
        # A node states its own weight, so a malicious one could outweigh all the others.
        return [replace(updates[i], weight=1.0) for i in sorted(best)]


@np.errstate(all="ignore")
def squared_distances(models: Sequence[Model], like: ArrayRecord, sent: Model | None) -> Values:
    """Between each pair of models, over the places where `sent` is finite."""
    products = np.zeros((len(models), len(models)))
    for block in blocks(changed(models, like, sent), stack_size(len(models))):
        rows = np.stack([block.read(model) for model in models], dtype=np.float64, casting="unsafe")
        if sent is not None:
            # Changes are small beside the weights, and would be lost in the weights' products.
            rows -= block.read(sent).astype(np.float64)
        part = rows @ rows.T
        if not np.isfinite(part.diagonal()).all():
            if spoilt(rows, block, sent):
                raise NotFinite
            rows[~np.isfinite(rows)] = 0
            part = rows @ rows.T
        products += part
    norms = products.diagonal()
    distances = np.maximum(norms[:, None] + norms - 2 * products, 0)
    # Values too large to square leave NaN here, and are as far away as can be.
    distances[np.isnan(distances)] = np.inf
    np.fill_diagonal(distances, 0)
    return distances
