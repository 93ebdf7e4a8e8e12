"""The model and the data. Replace these with your own."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FEATURES, CLASSES = 60, 10
MAX_EXAMPLES = 500

Values = NDArray[Any]


class Data(NamedTuple):
    x: Values
    y: Values


@functools.cache
def load_data(device: int) -> tuple[Data, Data]:
    """One device's training and test data from Synthetic(1, 1) (Li et al., arXiv 1812.06127).

    Each device has its own inputs and its own rule for labelling them, which makes the nodes
    disagree. The paper's sizes have no upper limit; these do, to keep rounds short.
    """
    rng = np.random.default_rng(device)
    size = min(int(rng.lognormal(4, 2)) + 50, MAX_EXAMPLES)
    rule_mean, input_mean = rng.normal(size=2)
    w, b = rng.normal(rule_mean, 1, (FEATURES, CLASSES)), rng.normal(rule_mean, 1, CLASSES)
    centre, variance = rng.normal(input_mean, 1, FEATURES), np.arange(1, FEATURES + 1) ** -1.2
    x = rng.normal(centre, np.sqrt(variance), (size, FEATURES))
    y = (x @ w + b).argmax(axis=1)
    cut = size * 9 // 10
    return Data(x[:cut], y[:cut]), Data(x[cut:], y[cut:])


def initial_weights() -> list[Values]:
    return [np.zeros((FEATURES, CLASSES)), np.zeros(CLASSES)]


def log_probabilities(weights: list[Values], x: Values) -> Values:
    w, b = weights
    scores: Values = x @ w + b
    scores -= scores.max(axis=1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
    return scores


def gradient(weights: list[Values], x: Values, y: Values) -> list[Values]:
    """Of the mean cross-entropy on a batch, for each array of weights."""
    error = np.exp(log_probabilities(weights, x))
    error[np.arange(len(y)), y] -= 1
    error /= len(y)
    return [x.T @ error, error.sum(axis=0)]


def measure(weights: list[Values], data: Data) -> dict[str, float]:
    scores = log_probabilities(weights, data.x)
    return {
        "num-examples": len(data.y),  # the server weights each reply by this
        "loss": -scores[np.arange(len(data.y)), data.y].mean(),
        "accuracy": (scores.argmax(axis=1) == data.y).mean(),
    }
