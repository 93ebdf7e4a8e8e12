"""The proximal term for models that are a list of NumPy arrays."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np

from proxgrid.app.array import Values


class ProximalTerm:
    """`mu/2 · ‖w − w_t‖²`, where `w_t` is a copy of the weights that it is made with."""

    def __init__(self, weights: Iterable[Values], mu: float) -> None:
        if isinstance(weights, np.ndarray):
            raise TypeError("weights is a list of arrays; for one array w, pass [w]")
        self.mu = checked_mu(mu)
        self._anchors = [np.array(w) for w in weights]
        for anchor in self._anchors:
            if anchor.dtype.kind in "biuOSU":
                raise TypeError(
                    f"weights must be floating-point arrays, not {anchor.dtype}; "
                    f"leave out those that are not trained"
                )

    def value(self, weights: Sequence[Values]) -> float:
        # Squares overflow half precision from 256 up.
        drifts = (np.abs(drift).astype(np.float64) for drift in self._drifts(weights))
        return self.mu / 2 * sum(float(np.vdot(drift, drift)) for drift in drifts)

    def gradient(self, weights: Sequence[Values]) -> list[Values]:
        """`mu · (w − w_t)` for each array, to add to the gradient of the loss."""
        return [self.mu * drift for drift in self._drifts(weights)]

    def _drifts(self, weights: Sequence[Values]) -> list[Values]:
        found, wanted = [w.shape for w in weights], [a.shape for a in self._anchors]
        if found != wanted:
            raise ValueError(f"the term was made with arrays of shapes {wanted}, not {found}")
        return [w - anchor for w, anchor in zip(weights, self._anchors, strict=True)]


def checked_mu(mu: object) -> float:
    if isinstance(mu, bool) or not isinstance(mu, Real):
        raise TypeError(f"mu must be a number from 0 up, not {mu!r}")
    if not 0 <= float(mu) < math.inf:
        raise ValueError(f"mu must be a number from 0 up, not {mu!r}")
    return float(mu)
