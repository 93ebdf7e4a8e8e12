"""The paper's synthetic data and softmax regression (Li et al., arXiv 1812.06127).

Inputs end with a constant 1, so that the model is one matrix whose last row is the bias.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

DEVICES, FEATURES, CLASSES = 30, 60, 10
SHAPE = (FEATURES + 1, CLASSES)
BATCH_SIZE, LEARNING_RATE = 10, 0.01
# Each use of the seed has a stream of its own, so that no setting shifts another's draws.
RULE, DATA, STRAGGLERS, SHUFFLES = range(4)

Values = NDArray[Any]


class Data(NamedTuple):
    x: Values
    y: Values


@functools.cache
def load_data(seed: int, device: int, iid: bool) -> tuple[Data, Data]:
    """One device's training and test data, from Synthetic IID or Synthetic(1, 1)."""
    rng = np.random.default_rng([seed, DATA, device])
    size = int(rng.lognormal(4, 2)) + 50
    if iid:
        rule, centre = np.random.default_rng([seed, RULE]).normal(size=SHAPE), np.zeros(FEATURES)
    else:
        rule, centre = rng.normal(rng.normal(), 1, SHAPE), rng.normal(rng.normal(), 1, FEATURES)
    variance = np.arange(1, FEATURES + 1) ** -1.2
    x = np.column_stack([rng.normal(centre, np.sqrt(variance), (size, FEATURES)), np.ones(size)])
    y = (x @ rule).argmax(axis=1)
    cut = size * 9 // 10
    return Data(x[:cut], y[:cut]), Data(x[cut:], y[cut:])


def descend(start: Values, data: Data, epochs: int, mu: float, rng: np.random.Generator) -> Values:
    """SGD on `cross-entropy + mu/2 · ‖w − start‖²`.

    A run has a million steps, on arrays so small that NumPy's cost is per call. So whatever can be
    is done once an epoch, and a step is six calls, or eight with the proximal term.
    """
    w, size = start.copy(), len(data.y)
    targets, ones = np.eye(CLASSES)[data.y], np.ones((CLASSES, CLASSES))
    batches = [slice(i, i + BATCH_SIZE) for i in range(0, size, BATCH_SIZE)]
    batch_sizes = np.minimum(BATCH_SIZE, size - np.arange(size) // BATCH_SIZE * BATCH_SIZE)
    rates = (LEARNING_RATE / batch_sizes)[:, None]
    # Each epoch refills these in place, so the batches' views are made only once.
    xs, scaled, ts = np.empty_like(data.x), np.empty_like(data.x), np.empty_like(targets)
    views = [(xs[batch], scaled[batch].T, ts[batch]) for batch in batches]
    # w − lr · mu · (w − start) is keep · w + pull.
    keep, pull = np.full_like(w, 1 - LEARNING_RATE * mu), LEARNING_RATE * mu * start
    for _ in range(epochs):
        order = rng.permutation(size)
        xs[:], ts[:] = data.x[order], targets[order]
        np.multiply(xs, rates, out=scaled)
        for x, step, target in views:
            # Scores stay far below 709, where exp overflows, so they need no shift.
            error = np.exp(x.dot(w))
            error /= error.dot(ones)
            error -= target
            if mu:
                w *= keep
                w += pull
            w -= step.dot(error)
    return w


def loss(w: Values, data: Data) -> float:
    scores = data.x @ w
    right = scores[np.arange(len(data.y)), data.y]
    return float((np.log(np.exp(scores).sum(axis=1)) - right).mean())


def accuracy(w: Values, data: Data) -> float:
    return float(((data.x @ w).argmax(axis=1) == data.y).mean())
