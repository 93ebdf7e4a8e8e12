"""Yogi on the server (Reddi et al., arXiv 2003.00295)."""

from dataclasses import dataclass

import numpy as np

from proxgrid.app.array import Values
from proxgrid.serverapp.strategy.fedopt import FedOpt


@dataclass(eq=False, kw_only=True)
class FedYogi(FedOpt):
    """v ← v − (1 − beta_2) · Δ² · sign(v − Δ²)."""

    eta: float = 0.01
    eta_l: float = 0.0316

    def second_moment(self, v: Values, square: Values, out: Values) -> None:
        # np.sign branches on each value, and is several times slower than two comparisons.
        square *= (v > square).view(np.int8) - (v < square).view(np.int8)
        square *= 1 - self.beta_2
        np.subtract(v, square, out=out)
