"""Ways to split one data set among nodes, for experiments.

Each takes the labels and returns one array of indices for each partition, in random order. Every
example is in exactly one partition. The result depends on the arguments alone, so each node can
work out the whole split and keep its own part.
"""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.intp]


def iid(labels: ArrayLike, num_partitions: int, *, seed: int = 0) -> list[Indices]:
    """Random partitions whose sizes differ by at most one. Only the number of labels matters."""
    values = np.asarray(labels)
    if values.ndim == 0:
        raise ValueError(f"labels must have one entry for each example, not be {labels!r}")
    _check_room(len(values), num_partitions)
    return np.array_split(np.random.default_rng(seed).permutation(len(values)), num_partitions)


def dirichlet(
    labels: ArrayLike, num_partitions: int, alpha: float = 0.5, *, min_size: int = 1, seed: int = 0
) -> list[Indices]:
    """Label skew: each class is shared among the partitions in proportions from Dirichlet(alpha).

    At alpha = 0.1 a partition has a few classes; at 100 it has about its share of each. One that
    draws fewer than `min_size` examples is topped up from the largest.
    """
    if isinstance(alpha, bool) or not isinstance(alpha, Real) or not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a positive number, not {alpha!r}")
    classes = _classes(labels)
    _check_room(len(classes), num_partitions, "min_size", min_size)
    rng = np.random.default_rng(seed)
    sizes = np.bincount(classes)[:, None]
    shares = rng.dirichlet(np.full(num_partitions, float(alpha)), len(sizes))
    # The random offset keeps rounding from favouring the same partitions in every class.
    ends = np.minimum(shares.cumsum(axis=1) * sizes + rng.random(sizes.shape), sizes).astype(int)
    ends[:, -1:] = sizes
    counts = np.diff(ends, prepend=0)
    _top_up(counts, min_size)
    owners = np.repeat(np.tile(np.arange(num_partitions), len(sizes)), counts.ravel())
    examples = _by_class(classes, rng)[np.argsort(owners, kind="stable")]
    return [rng.permutation(x) for x in np.split(examples, counts.sum(axis=0).cumsum()[:-1])]


def shards(
    labels: ArrayLike, num_partitions: int, shards_per_node: int = 2, *, seed: int = 0
) -> list[Indices]:
    """Sort by label, cut into equal shards and deal them out (McMahan et al., arXiv 1602.05629).

    A partition has at most `shards_per_node` classes, unless a shard spans the end of a class.
    """
    classes = _classes(labels)
    _check_room(len(classes), num_partitions, "shards_per_node", shards_per_node)
    rng = np.random.default_rng(seed)
    pieces = np.array_split(_by_class(classes, rng), num_partitions * shards_per_node)
    hands = rng.permutation(len(pieces)).reshape(num_partitions, shards_per_node)
    return [rng.permutation(np.concatenate([pieces[i] for i in hand])) for hand in hands]


def _top_up(counts: NDArray[np.int_], min_size: int) -> None:
    """Move examples in a table of classes by partitions until each partition has enough.

    Drawing again until that happens, as is usual, practically never ends for many partitions.
    """
    sizes = counts.sum(axis=0)
    for taker in np.flatnonzero(sizes < min_size):
        while sizes[taker] < min_size:
            giver = sizes.argmax()
            label = counts[:, giver].argmax()
            moved = min(min_size - sizes[taker], sizes[giver] - min_size, counts[label, giver])
            counts[label, giver] -= moved
            counts[label, taker] += moved
            sizes[giver] -= moved
            sizes[taker] += moved


def _by_class(classes: Indices, rng: np.random.Generator) -> Indices:
    """All the indices, sorted by class and shuffled within each."""
    shuffled = rng.permutation(len(classes))
    return shuffled[np.argsort(classes[shuffled], kind="stable")]


def _classes(labels: ArrayLike) -> Indices:
    values = np.asarray(labels)
    if values.ndim != 1:
        raise ValueError(
            f"labels must be one class for each example, not an array of shape {values.shape}; "
            f"for one-hot labels, pass labels.argmax(axis=1)"
        )
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise ValueError("labels must be classes, not fractions or NaN; bin them with np.digitize")
    return np.unique(values, return_inverse=True)[1]


def _check_room(examples: int, num_partitions: int, name: str = "", each: int = 1) -> None:
    for what, value in (("num_partitions", num_partitions), (name, each)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{what} must be a whole number from 1 up, not {value!r}")
    if examples < num_partitions * each:
        setting = f" with {name}={each}" if name else ""
        raise ValueError(
            f"{num_partitions} partitions{setting} need {num_partitions * each} examples, "
            f"but there are {examples}; use at most {examples // each} partitions"
        )
