"""The rules that turn a round's replies into a model and metrics."""

import itertools
import math
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from proxgrid.app import Array, ArrayRecord, Error, MetricRecord, RecordDict
from proxgrid.app.dtypes import EXTENDED, NATIVE, PACKED, numpy_dtype, widened
from proxgrid.app.errors import ProxgridError
from proxgrid.serverapp.strategy import (
    FedAdam,
    FedAvg,
    FedAvgM,
    FedMedian,
    FedTrimmedAvg,
    MultiKrum,
    aggregate_metricrecords,
)
from proxgrid.serverapp.strategy.blocks import BLOCK_VALUES, assemble, round_into
from standin import ROBUST, STRATEGIES, aggregate, content, model, reply, values

NAN, INF = math.nan, math.inf
DTYPES = sorted((NATIVE | EXTENDED) - {PACKED})
SHAPES = {"vector": (7,), "scalar": (), "empty": (0, 3), "matrix": (2, 3)}


def test_a_nan_reply_is_left_out_and_named():
    arrays, rejected = aggregate(FedAvg(), [0.0], [[1.0], [3.0], [NAN]])
    assert values(arrays) == [2.0]
    assert rejected == {2: "its array 'w' has NaN or infinity"}


@pytest.mark.parametrize("kind", STRATEGIES)
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_no_strategy_lets_a_non_finite_reply_in(kind, bad, dtype):
    def arrays(*w, dtype=dtype):
        return {"a": np.ones(2, numpy_dtype(dtype)), "w": np.array(w, numpy_dtype(dtype))}

    good = [arrays(x, 2 * x) for x in (1, 2, 4, 7, 11, 16)]
    spoilt = arrays(3, bad, dtype="float32" if dtype == "int32" else dtype)
    result, rejected = aggregate(kind(), arrays(0, 0), [spoilt, *good])
    assert rejected == {0: "its array 'w' has NaN or infinity"}
    assert result == aggregate(kind(), arrays(0, 0), good)[0]


@pytest.mark.parametrize("kind", STRATEGIES)
def test_infinity_that_the_model_had_is_kept_and_excuses_no_other(kind):
    models = [[-INF, 1.0], [-INF, 2.0], [-INF, 4.0], [-INF, INF]]
    arrays, rejected = aggregate(kind(), [-INF, 0.0], models)
    assert list(rejected) == [3]
    assert values(arrays) == [-INF, *values(aggregate(kind(), [0.0], [[1.0], [2.0], [4.0]])[0])]


def test_weight_zero_contributes_nothing_and_is_no_fault():
    arrays, rejected = aggregate(FedAvg(), [0.0, 0.0], [[1.0, NAN], [3.0, 4.0]], [0, 5])
    assert (values(arrays), rejected) == ([3.0, 4.0], {})


def test_weights_that_are_all_zero_give_no_model():
    arrays, rejected = aggregate(FedAvg(), [0.0, 0.0], [[1.0, 2.0], [3.0, 4.0]], [0, 0])
    assert arrays is None
    assert rejected == dict.fromkeys([0, 1], "its 'num-examples' is 0")


@pytest.mark.parametrize(
    ("weight", "reason"),
    [(-9, "is -9"), (NAN, "is nan"), (INF, "is inf"), ([1], "a list"), (None, "no 'num-examples'")],
)
def test_a_bad_weight_is_left_out(weight, reason):
    arrays, rejected = aggregate(FedAvg(), [0.0], [[1.0], [2.0]], [10, weight])
    assert values(arrays) == [1.0]
    assert reason in rejected[1]


@pytest.mark.parametrize("weights", [(1e308, 1e308), (5e-324, 5e-324), (2**63, 2**63)])
def test_extreme_weights_and_values_do_not_overflow(weights):
    arrays, _ = aggregate(FedAvg(), [0.0], [[2.0**1023], [2.0**1022]], weights)
    assert values(arrays) == [3 * 2.0**1021]


@pytest.mark.parametrize("sent", [[0.0] * 3, None])
@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ([9.0], "shape (1,), not (3,)"),
        ({"v": [9.0] * 3}, "lacks the array 'w'"),
        ({"w": [9.0] * 3, "v": [9.0]}, "'v' is not in the model"),
    ],
)
def test_other_names_or_shapes_are_left_out(sent, odd, reason):
    arrays, rejected = aggregate(FedAvg(), sent, [odd, [1.0] * 3, [3.0] * 3])
    assert values(arrays) == [2.0] * 3
    assert list(rejected) == [0]
    assert reason in rejected[0]


def test_the_sent_model_outvotes_the_replies():
    arrays, rejected = aggregate(FedAvg(), [0.0], [[1.0, 1.0], [2.0, 2.0], [3.0]])
    assert (values(arrays), list(rejected)) == ([3.0], [0, 1])


def test_errors_and_replies_without_arrays_are_left_out():
    strategy = FedAvg()
    bare = RecordDict({"metrics": MetricRecord({"num-examples": 1})})
    replies = [reply(0, Error(1, "out of memory")), reply(1, bare), reply(2, content([5.0]))]
    assert values(strategy.aggregate_train(1, iter(replies))[0]) == [5.0]
    assert list(strategy.phase.rejected.values()) == [
        "out of memory",
        "its reply has no ArrayRecord named 'arrays'",
    ]


def test_integers_take_the_nearest_value_and_bools_the_weighted_majority():
    def arrays(count, flags):
        return {"count": np.array(count), "flags": flags}

    models = [arrays(10, [True, False]), arrays(21, [False, True])]
    result, _ = aggregate(FedAvg(), arrays(0, [False, False]), models, [1, 3])
    assert result == model(arrays(18, [False, True]))


@pytest.mark.parametrize("kind", STRATEGIES)
def test_the_result_loads_strictly_into_batch_norm(kind):
    def state(batches):
        layer = torch.nn.BatchNorm1d(2)
        for i in range(batches):
            layer(torch.arange(8.0).reshape(4, 2) * i)
        return dict(layer.state_dict())

    arrays, _ = aggregate(kind(), state(0), [state(4), state(4), state(4)])
    layer = torch.nn.BatchNorm1d(2)
    layer.load_state_dict(arrays.to_torch_state_dict(), strict=True)
    assert arrays["num_batches_tracked"] == Array(np.array(4))
    assert torch.equal(layer.running_var, state(4)["running_var"])


def test_a_hundred_float16_ones_give_exactly_one():
    ones = np.ones(3, np.float16)
    assert aggregate(FedAvg(), 0 * ones, [ones] * 100)[0] == model(ones)


def test_cancelling_values_give_the_same_bytes_in_all_orders_of_arrival():
    models = [np.float32([x]) for x in (1e8, 1, -1e8)]
    for order in itertools.permutations(range(3)):
        assert aggregate(FedAvg(), np.float32([0]), models, order=order)[0] == model(
            np.float32([1 / 3])
        )


def test_the_sum_is_in_the_order_of_names():
    # In double precision, (1e17 − 1e17) + 3 is 3, and any order that does not end with 3 gives 0.
    for order in itertools.permutations(range(3)):
        assert values(aggregate(FedAvg(), [0.0], [[1e17], [-1e17], [3.0]], order=order)[0]) == [1.0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_the_mean_is_rounded_once(dtype):
    # Just above halfway. By way of float32 it would be a tie, and round down.
    dtype = numpy_dtype(dtype)
    low, high = np.array([1], dtype), np.array([1 + float(ml_dtypes.finfo(dtype).eps)], dtype)
    assert aggregate(FedAvg(), low, [low, high], [2**30, 2**30 + 1])[0] == model(high)


@pytest.mark.parametrize("kind", STRATEGIES)
def test_the_result_has_the_sent_dtypes_names_and_order(kind):
    sent = {"z": np.float32([0]), "a": np.float32([0]), "n": np.int16([0])}
    wide = {"n": [4.0], "a": [4.0], "z": [4.0]}
    mixed = {"a": np.float16([4]), "z": np.array([4], ml_dtypes.bfloat16), "n": np.uint8([4])}
    same = {"z": np.float32([4]), "a": np.float32([4]), "n": np.int16([4])}
    arrays, rejected = aggregate(kind(), sent, [wide, mixed, same])
    assert (list(arrays), rejected) == (["z", "a", "n"], {})
    assert arrays == aggregate(kind(), sent, [same] * 3)[0]
    assert [array.dtype for array in arrays.values()] == ["float32", "float32", "int16"]


def test_a_reply_that_the_models_dtype_cannot_hold_is_left_out():
    models = [np.float32([1]), [1e300], np.complex64([1j])]
    arrays, rejected = aggregate(FedAvg(), np.float32([0]), models)
    assert values(arrays) == [1.0]
    assert "infinity" in rejected[1]
    assert "dtype complex64, not float32" in rejected[2]


def test_a_block_of_several_arrays_is_a_copy():
    sent = ArrayRecord([np.zeros(2), np.zeros(2)])
    moved = assemble(sent, lambda block: np.add(values := block.read(sent), 1, out=values))
    assert moved == ArrayRecord([np.ones(2)] * 2) and sent == ArrayRecord([np.zeros(2)] * 2)


def test_packed_arrays_pass_unchanged_but_cannot_be_averaged():
    def arrays(byte, w):
        return {"q": Array.backed_by(np.uint8([byte]), PACKED, (1,)), "w": [w]}

    result, _ = aggregate(FedAvg(), arrays(7, 0.0), [arrays(7, 1.0), arrays(7, 3.0)])
    assert result == model(arrays(7, 2.0))
    with pytest.raises(ProxgridError, match="'q' cannot be aggregated"):
        aggregate(FedAvg(), arrays(7, 0.0), [arrays(7, 1.0), arrays(8, 3.0)])


def random_values(rng, name, shape, whole_range=False):
    """Finite values. Unless `whole_range`, 64-bit ones are such as a double adds up well."""
    dtype, size = numpy_dtype(name), math.prod(shape)
    if name == "bool":
        return rng.random(size).reshape(shape) < 0.5
    if dtype.itemsize == 8 and not whole_range:
        flat = rng.uniform(0, 2**40, (2, size))
        return (
            (flat[0] + 1j * flat[1] if name == "complex64" else flat[0])
            .astype(dtype)
            .reshape(shape)
        )
    flat = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
    with np.errstate(invalid="ignore"):
        flat[~np.isfinite(flat)] = 1
    return flat.reshape(shape)


def random_model(rng, dtype, **options):
    return {name: random_values(rng, dtype, shape, **options) for name, shape in SHAPES.items()}


def exact(array):
    flat = np.asarray(array).reshape(-1)
    if flat.dtype == np.complex64:
        flat = flat.view(np.float32)
    return [Fraction(int(x) if flat.dtype.kind in "biu" else float(x)) for x in flat]


def assert_nearest(got, wanted, largest, dtype):
    """`got` is a nearest value of the dtype, but for the rounding of a sum of doubles."""
    slack = largest * Fraction(16, 2**53)
    if numpy_dtype(dtype).kind in "biu":
        assert abs(got - wanted) <= Fraction(1, 2) + slack
        return
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    exponent = max(math.frexp(wanted)[1] - 1, info.minexp) if wanted else info.minexp
    assert abs(got - wanted) <= Fraction(2) ** int(exponent - info.nmant - 1) + slack


def exact_mean(column, weights):
    return sum(x * Fraction(w) for x, w in zip(column, weights, strict=True)) / sum(
        map(Fraction, weights)
    )


def exact_median(column, weights):
    ranked = sorted(column)
    return (ranked[len(column) // 2] + ranked[(len(column) - 1) // 2]) / 2


def exact_trimmed_mean(column, weights):
    trim = len(column) // 5
    kept = sorted(column)[trim : len(column) - trim]
    return sum(kept) / len(kept)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "rule"),
    [(FedAvg, exact_mean), (FedMedian, exact_median), (FedTrimmedAvg, exact_trimmed_mean)],
)
def test_aggregation_matches_exact_arithmetic(kind, rule, dtype):
    rng = np.random.default_rng(1)
    for nodes in range(1, 12):
        sent, *models = [random_model(rng, dtype) for _ in range(nodes + 1)]
        weights = (rng.integers(1, 1000, nodes) if nodes % 2 else rng.random(nodes)).tolist()
        arrays, rejected = aggregate(kind(), sent, models, weights)
        assert not rejected
        for name, shape in SHAPES.items():
            assert (arrays[name].dtype, arrays[name].shape) == (dtype, shape)
            columns = zip(*(exact(x[name]) for x in models), strict=True)
            for got, column in zip(exact(arrays[name].numpy()), columns, strict=True):
                assert_nearest(got, rule(column, weights), max(map(abs, column)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [FedAvg, FedAvgM, *ROBUST])
def test_an_array_on_which_all_agree_comes_back_unchanged(kind, dtype):
    rng = np.random.default_rng(2)
    for nodes in (1, 3, 6, 7):
        agreed = random_model(rng, dtype, whole_range=True)
        for sent in (random_model(rng, dtype), agreed, None):
            arrays, _ = aggregate(kind(), sent, [agreed] * nodes, rng.random(nodes).tolist())
            assert arrays == model(agreed)


@pytest.mark.parametrize("kind", STRATEGIES)
def test_the_order_of_arrival_changes_no_byte(kind):
    rng = np.random.default_rng(3)
    sent, *models = [rng.normal(size=50) for _ in range(8)]
    weights = rng.random(7).tolist()
    first, _ = aggregate(kind(), sent, models, weights)
    for _ in range(5):
        assert aggregate(kind(), sent, models, weights, rng.permutation(7).tolist())[0] == first


def test_models_of_many_blocks_match_plain_numpy(monkeypatch):
    monkeypatch.setattr("proxgrid.serverapp.strategy.blocks.SLAB_VALUES", BLOCK_VALUES)
    rng = np.random.default_rng(4)
    sizes = [3, 2 * BLOCK_VALUES + 1, 0, BLOCK_VALUES, *[BLOCK_VALUES // 9] * 24]
    dtypes = itertools.cycle([np.float32, np.float32, np.float64])
    layout = list(enumerate(zip(sizes, dtypes, strict=False)))
    sent, *models = [
        {f"a{i}": rng.standard_normal(size, dtype) for i, (size, dtype) in layout} for _ in range(4)
    ]
    mean, median = (aggregate(kind(), sent, models, [1, 2, 5])[0] for kind in (FedAvg, FedMedian))
    stepped, _ = aggregate(FedAdam(), sent, models, [1, 2, 5])
    for name, start in sent.items():
        a, b, c = (x[name].astype(np.float64) for x in models)
        wanted = (a + 2 * b + 5 * c) / 8
        assert mean[name] == Array(wanted.astype(start.dtype))
        assert median[name] == Array(np.median([a, b, c], axis=0).astype(start.dtype))
        delta = wanted - start
        step = 0.01 * delta / (np.sqrt(0.99e-6 + 0.01 * delta**2) + 1e-3)
        np.testing.assert_allclose(stepped[name].numpy(), start + step, atol=1e-6)
    models[1]["a1"][-1] = NAN
    assert aggregate(FedAvg(), sent, models)[1] == {1: "its array 'a1' has NaN or infinity"}


@pytest.mark.parametrize("kind", [FedAvg, FedAdam, FedMedian, FedTrimmedAvg, MultiKrum])
def test_more_nodes_take_no_more_memory(kind, monkeypatch):
    monkeypatch.setattr("proxgrid.serverapp.strategy.blocks.THREADS", 1)

    def spooled(value):
        def read(start, stop):
            return np.full(stop - start, value, np.float32)

        return ArrayRecord({"w": Array.backed_by(read, "float32", (300_000,))})

    def peak(nodes):
        models = [spooled(i + 1) for i in range(nodes)]
        tracemalloc.start()
        try:
            assert aggregate(kind(), spooled(0), models)[0] is not None
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(48) < peak(8) + spooled(0).count_bytes() / 2


def test_metrics_are_weighted_means_over_the_nodes_that_report_them():
    records = [
        content([0.0], 1, loss=1.0, recall=[0.0, 4.0], extra=7),
        content([0.0], 3, loss=5.0, recall=[4.0, 0.0]),
        content([0.0], 0, loss=NAN, unheard=1),
    ]
    assert dict(aggregate_metricrecords(records, "num-examples")) == {
        "loss": 4.0,
        "recall": [3.0, 1.0],
        "extra": 7.0,
    }


def test_a_metric_of_an_odd_shape_does_not_stop_the_others():
    records = [content([0.0], x=x) for x in ([9.0], [1.0, 2.0], [3.0, 4.0], 9.0)]
    assert aggregate_metricrecords(records, "num-examples")["x"] == [2.0, 3.0]


def test_metric_functions_get_the_usable_replies_and_the_key():
    def worst(records, key):
        return MetricRecord({key: max(record["metrics"]["loss"] for record in records)})

    strategy = FedAvg(
        weighted_by_key="n", train_metrics_aggr_fn=worst, evaluate_metrics_aggr_fn=worst
    )
    rows = [([1.0], 1, 2.0), ([NAN], 1, 3.0), ([1.0], -1, 4.0)]
    replies = [reply(i, content(w, None, n=n, loss=x)) for i, (w, n, x) in enumerate(rows)]
    assert dict(strategy.aggregate_train(1, replies)[1]) == {"n": 2.0}
    assert dict(strategy.aggregate_evaluate(1, replies)) == {"n": 3.0}


def test_rounding_to_bfloat16_gives_the_bits_of_ml_dtypes_at_and_around_every_tie():
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    with np.errstate(all="ignore"):
        near = [(upper + low).view("f4").astype("f8") for low in (0, 0x7FFF, 0x8000, 0xFFFF)]
        given = np.concatenate([x * by for x in near for by in (1, 1 - 2**-40, 1 + 2**-40, 1e40)])
        out = round_into(np.empty(given.size, ml_dtypes.bfloat16), given)
        assert out.tobytes() == given.astype(ml_dtypes.bfloat16).tobytes()


def test_every_bfloat16_is_widened_to_the_value_that_ml_dtypes_gives():
    every = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    assert np.array_equal(widened(every), every.astype(np.float32), equal_nan=True)
    assert widened(every).dtype == np.float32 and widened(every.view(np.float16)).itemsize == 2
