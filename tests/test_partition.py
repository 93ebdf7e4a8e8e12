"""Splitting a data set among nodes."""

from functools import partial

import numpy as np
import pytest

from proxgrid.clientapp.partition import dirichlet, iid, shards

LABELS = np.arange(10_000) % 10
every_way = pytest.mark.parametrize("split", [iid, dirichlet, shards])


def assert_each_example_once(parts, count):
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(count))


def top_share(parts):
    """How much of a partition its commonest class is, on average."""
    return np.mean([np.bincount(LABELS[part]).max() / len(part) for part in parts])


@every_way
@pytest.mark.parametrize("count", [1, 7, 1000])
def test_every_example_is_in_one_partition(split, count):
    parts = split(LABELS, count)
    assert len(parts) == count
    assert min(map(len, parts)) > 0
    assert_each_example_once(parts, len(LABELS))


@every_way
def test_the_seed_alone_decides(split):
    def run(seed, global_seed):
        np.random.seed(global_seed)
        parts = [set(part.tolist()) for part in split(LABELS, 5, seed=seed)]
        assert np.random.random() == np.random.RandomState(global_seed).random()
        return parts

    assert run(1, global_seed=0) == run(1, global_seed=1) != run(2, global_seed=0)


@every_way
@pytest.mark.parametrize("labels", [["cat", "dog"] * 6, [-5, 900] * 6, [0.0, 1.0] * 6, [True] * 12])
def test_any_kind_of_class(split, labels):
    assert_each_example_once(split(labels, 3), 12)


@every_way
def test_a_slice_of_a_partition_is_a_fair_sample(split):
    labels = np.sort(LABELS)
    part = split(labels, 1)[0]
    assert len(set(labels[part[:200]])) == 10


def test_iid_is_even():
    parts = iid(LABELS, 7)
    assert set(map(len, parts)) == {1428, 1429}
    assert top_share(parts) < 0.13


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    labels = np.arange(100_000) % 100
    shares = [np.bincount(labels[p], minlength=100) / 1000 for p in dirichlet(labels, 10, alpha)]
    assert np.var(shares) == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.2)


@pytest.mark.parametrize("min_size", [1, 5, 10])
@pytest.mark.parametrize("alpha", [1e-6, 0.05])
def test_dirichlet_meets_the_minimum_for_many_nodes_and_stays_skewed(alpha, min_size):
    parts = dirichlet(LABELS, 1000, alpha, min_size=min_size)
    assert min(map(len, parts)) >= min_size
    assert_each_example_once(parts, len(LABELS))
    assert top_share(parts) > 0.7


def test_dirichlet_spreads_rare_classes():
    sizes = list(map(len, dirichlet(np.arange(2000), 4, alpha=1000)))
    assert min(sizes) > 400


@pytest.mark.parametrize("each", [1, 2, 5])
def test_shards_limit_the_classes(each):
    parts = shards(LABELS, 100, each)
    assert set(map(len, parts)) == {100}
    assert max(len(set(LABELS[part])) for part in parts) == each


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (partial(dirichlet, LABELS, 1000, min_size=11), "need 11000 .* at most 909 partitions"),
        (partial(shards, LABELS, 6000), "shards_per_node=2 need 12000"),
        (partial(iid, [], 1), "there are 0"),
        (partial(iid, 100, 2), "one entry for each example"),
        (partial(iid, LABELS, 0), "num_partitions must be"),
        (partial(iid, LABELS, 2.5), "num_partitions must be"),
        (partial(shards, LABELS, 2, 0), "shards_per_node must be"),
        (partial(dirichlet, LABELS, 2, 0), "alpha must be"),
        (partial(dirichlet, LABELS, 2, np.nan), "alpha must be"),
        (partial(dirichlet, np.eye(3), 2), "one-hot"),
        (partial(dirichlet, [0.5, 1.0], 2), "not fractions"),
        (partial(shards, [np.nan, 1.0], 1), "NaN"),
    ],
)
def test_refusals(call, error):
    with pytest.raises(ValueError, match=error):
        call()
