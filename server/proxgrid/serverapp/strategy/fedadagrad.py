"""Adagrad on the server (Reddi et al., arXiv 2003.00295)."""

from dataclasses import dataclass, field

import numpy as np

from proxgrid.app.array import Values
from proxgrid.serverapp.strategy.fedopt import FedOpt


@dataclass(eq=False, kw_only=True)
class FedAdagrad(FedOpt):
    """v ← v + Δ², without momentum."""

    beta_1: float = field(default=0.0, init=False)
    beta_2: float = field(default=0.0, init=False)

    def second_moment(self, v: Values, square: Values, out: Values) -> None:
        np.add(v, square, out=out)
