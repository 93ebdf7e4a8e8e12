"""Adam on the server (Reddi et al., arXiv 2003.00295)."""

from dataclasses import dataclass

import numpy as np

from proxgrid.app.array import Values
from proxgrid.serverapp.strategy.fedopt import FedOpt


@dataclass(eq=False, kw_only=True)
class FedAdam(FedOpt):
    """v ← beta_2 · v + (1 − beta_2) · Δ²."""

    def second_moment(self, v: Values, square: Values, out: Values) -> None:
        square *= 1 - self.beta_2
        np.multiply(v, self.beta_2, out=out)
        out += square
