"""Each strategy's parameters, and its rule against numbers worked out by hand."""

import inspect
import logging
import math

import numpy as np
import pytest

from proxgrid.app import ConfigRecord
from proxgrid.app.errors import ProxgridError
from proxgrid.serverapp.strategy import (
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedMedian,
    FedProx,
    FedTrimmedAvg,
    FedYogi,
    Krum,
    MultiKrum,
)
from standin import (
    OPTIMIZERS,
    ROBUST,
    STRATEGIES,
    StandInGrid,
    add_one,
    aggregate,
    content,
    echo,
    model,
    reply,
    values,
)

SAMPLING = {
    "fraction_train": 1.0,
    "fraction_evaluate": 1.0,
    "min_train_nodes": 2,
    "min_evaluate_nodes": 2,
    "min_available_nodes": 2,
}
RECORDS = {
    "weighted_by_key": "num-examples",
    "arrayrecord_key": "arrays",
    "configrecord_key": "config",
    "train_metrics_aggr_fn": None,
    "evaluate_metrics_aggr_fn": None,
}
COMMON = SAMPLING | RECORDS
ADAM = {"eta": 0.1, "eta_l": 0.1, "beta_1": 0.9, "beta_2": 0.99, "tau": 0.001}
OURS = {"seed": 0, "wrap_up_at": None}
MU = OURS | {"adaptive_mu": None, "proximal_mu": 0.0}
STEPS = MU | {"statistics": ("*running_mean", "*running_var")}
SIGNATURES = [
    (FedAvg, COMMON, OURS),
    (FedProx, COMMON | {"proximal_mu": 0.0}, OURS | {"adaptive_mu": None}),
    (FedAvgM, COMMON | {"server_learning_rate": 1.0, "server_momentum": 0.0}, STEPS),
    (FedAdam, {}, COMMON | ADAM | STEPS),
    (FedYogi, {}, COMMON | ADAM | {"eta": 0.01, "eta_l": 0.0316} | STEPS),
    (FedAdagrad, {}, COMMON | {"eta": 0.1, "eta_l": 0.1, "tau": 0.001} | STEPS),
    (FedMedian, COMMON, MU),
    (FedTrimmedAvg, COMMON | {"beta": 0.2}, MU),
    (Krum, SAMPLING | {"num_malicious_nodes": 0} | RECORDS, MU),
    (MultiKrum, SAMPLING | {"num_malicious_nodes": 0, "num_nodes_to_select": 1} | RECORDS, MU),
]


@pytest.mark.parametrize(("kind", "positional", "keyword"), SIGNATURES)
def test_parameters_are_flowers_and_then_ours(kind, positional, keyword):
    found = inspect.signature(kind).parameters.values()
    assert [(x.name, x.default) for x in found if x.kind != x.KEYWORD_ONLY] == [*positional.items()]
    assert {x.name: x.default for x in found if x.kind == x.KEYWORD_ONLY} == keyword


@pytest.mark.parametrize("kind", STRATEGIES[1:])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("proximal_mu", mu) for mu in (-0.1, math.nan, math.inf, "0.1", True)],
        *[("fraction_train", fraction) for fraction in (-0.1, 1.5, math.nan)],
        ("fraction_evaluate", 2),
        ("min_train_nodes", 1.5),
        ("wrap_up_at", 0),
        ("seed", "a"),
        ("adaptive_mu", True),
    ],
)
def test_bad_shared_parameters_are_refused_by_name(kind, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} .*{value!r}"):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (FedAvgM, "server_momentum", 1.1),
        (FedAvgM, "server_learning_rate", -1),
        (FedAdam, "beta_1", 1),
        (FedYogi, "beta_2", -0.5),
        (FedAdagrad, "tau", 0),
        (FedAdagrad, "eta", "0.1"),
        (FedAdam, "statistics", "*var"),
        (FedTrimmedAvg, "beta", 0.5),
        (Krum, "num_malicious_nodes", -1),
        (MultiKrum, "num_nodes_to_select", 0),
    ],
)
def test_bad_own_parameters_are_refused_by_name(kind, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        kind(**{name: value})


@pytest.mark.parametrize("kind", STRATEGIES[1:])
def test_mu_goes_to_training_and_the_round_to_both_phases(kind):
    grid, config = StandInGrid(2, echo), ConfigRecord({"lr": 0.5})
    strategy = kind(proximal_mu=0.25, wrap_up_at=0.8)
    strategy.start(grid, model([0.0]), 1, timeout=7, train_config=config, evaluate_config=config)
    assert [dict(message.content["config"]) for message in grid.sent] == [
        *[{"lr": 0.5, "proximal-mu": 0.25, "server-round": 1}] * 2,
        *[{"lr": 0.5, "server-round": 1}] * 2,
    ]
    assert grid.exchanges == [{"timeout": 7, "wrap_up_at": 0.8}, {"timeout": 7, "wrap_up_at": None}]
    assert grid.rounds[1].mu == 0.25
    strategy.configure_train(2, model([0.0]), config, grid)
    assert dict(config) == {"lr": 0.5}


@pytest.mark.parametrize(
    ("strategy", "given", "sent"),
    [
        (FedAvg(), {}, None),
        (FedAdam(), {}, 0.0),
        (FedAdam(), {"proximal-mu": 0.5}, 0.5),
        (FedAdam(proximal_mu=0.1), {"proximal-mu": 0.5}, 0.1),
        (FedProx(), {"proximal-mu": 0.5}, 0.0),
    ],
)
def test_which_mu_is_sent(strategy, given, sent):
    grid = StandInGrid(2, echo)
    strategy.start(grid, model([0.0]), 1, train_config=ConfigRecord(given))
    assert grid.train_configs()[0].get("proximal-mu") == sent


def test_fedprox_and_plain_fedavgm_aggregate_as_fedavg_does():
    sent, *models = np.random.default_rng(0).normal(size=(4, 100))
    wanted, _ = aggregate(FedAvg(), sent, models, [1, 2, 4])
    assert aggregate(FedProx(proximal_mu=1), sent, models, [1, 2, 4])[0] == wanted
    assert aggregate(FedAvgM(), sent, models, [1, 2, 4])[0] == wanted


def mus(losses, mu):
    def handler(name, message):
        return content([0.0], loss=losses[message.content["config"]["server-round"] - 1])

    grid = StandInGrid(2, handler)
    FedProx(proximal_mu=mu, adaptive_mu="loss").start(grid, model([0.0]), len(losses))
    return [config["proximal-mu"] for config in grid.train_configs()]


def test_adaptive_mu_rises_with_the_loss():
    assert mus([1, 2, 3, 3, 4, 4], 0.0) == [0.0, 0.0, 0.1, 0.2, 0.2, 0.3]


def test_adaptive_mu_falls_after_five_falls_in_a_row_and_not_below_zero():
    assert mus(list(range(17, 0, -1)), 0.15) == [0.15] * 6 + [0.05] * 5 + [0.0] * 6
    assert mus([9, 8, 7, 6, 5, 5, 4, 3, 2, 1, 0], 0.5) == [0.5] * 11


def test_adaptive_mu_names_the_metrics_that_there_are():
    grid = StandInGrid(2, lambda name, message: content([0.0], loss=1.0))
    with pytest.raises(ProxgridError, match=r"'train-loss'.*\['loss'\]"):
        FedProx(adaptive_mu="train-loss").start(grid, model([0.0]))


def steps(strategy, deltas, dtype=np.float64):
    """The model after each round, from 0, when the nodes' weighted mean change is as given."""
    w, path = np.zeros(1, dtype), []
    for delta in deltas:
        arrays, _ = aggregate(strategy, w, [w + delta - 3, w + delta + 1], [1, 3])
        w = arrays["w"].numpy()
        path.append(w.item())
    return path


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex64])
@pytest.mark.parametrize(
    ("kind", "settings", "deltas", "path"),
    [
        # v = 4, 4, 2
        (FedAvgM, {"server_learning_rate": 0.5, "server_momentum": 0.5}, [4, 2, 0], [2, 4, 5]),
        # v = 9 + 16, 25 + 144
        (FedAdagrad, {"eta": 2, "tau": 3}, [4, -12], [2 * 4 / 8, 1 - 2 * 12 / 16]),
        # m = 5, 2.5 − 1.75; v = 0.75 · 100 + 25, 75 + 0.25 · 12.25
        (
            FedAdam,
            {"eta": 2, "tau": 10, "beta_1": 0.5, "beta_2": 0.75},
            [10, -3.5],
            [2 * 5 / 20, 0.5 + 2 * 0.75 / (78.0625**0.5 + 10)],
        ),
        # m = 4, 5, 4.5; v = 9 + 16, 25 + 9 as 36 is above it, 34 − 4 as 16 is below
        (
            FedYogi,
            {"eta": 2, "tau": 3, "beta_1": 0.5, "beta_2": 0.75},
            [8, 6, 4],
            np.cumsum([2 * 4 / 8, 2 * 5 / (34**0.5 + 3), 2 * 4.5 / (30**0.5 + 3)]),
        ),
    ],
)
def test_server_optimizers_by_hand(kind, settings, deltas, path, dtype):
    tolerance = 1e-12 if dtype is np.float64 else 1e-6
    assert steps(kind(**settings), deltas, dtype) == pytest.approx(list(path), abs=tolerance)


def test_momentum_carries_on_when_the_nodes_change_nothing():
    strategy = FedAvgM(server_momentum=0.5)
    assert values(aggregate(strategy, [0.0], [[4.0]])[0]) == [4.0]
    assert values(aggregate(strategy, [4.0], [[4.0]])[0]) == [6.0]


def test_half_precision_models_have_moments_that_do_not_underflow():
    arrays, _ = aggregate(
        FedAdagrad(eta=1, tau=3 * 2**-16), np.float16([0]), [np.float16([2**-14])]
    )
    assert arrays == model(np.float16([4 / (5 + 3)]))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_server_optimizers_only_average_statistics_and_counters(kind):
    settings = {"server_learning_rate": 9} if kind is FedAvgM else {"eta": 0.1}

    def arrays(x, count):
        return {"bn.running_var": [x], "bn.running_mean": [x], "w": [x], "count": np.array(count)}

    sent, models = arrays(0.01, 0), [arrays(0.005, 10), arrays(0.005, 21)]
    result, _ = aggregate(kind(**settings), sent, models, [1, 3])
    assert values(result, "bn.running_var") == values(result, "bn.running_mean") == [0.005]
    assert values(result, "count") == 18
    assert values(result)[0] < 0
    result, _ = aggregate(kind(statistics=["w"], **settings), sent, models)
    assert values(result) == [0.005]
    assert values(result, "bn.running_var")[0] < 0


def test_a_frozen_array_has_no_moments_until_it_changes():
    strategy = FedAdagrad(eta=2, tau=3)
    first, _ = aggregate(strategy, {"a": [0.0], "b": [-0.0]}, [{"a": [4.0], "b": [-0.0]}])
    assert first == model({"a": [1.0], "b": [-0.0]})
    assert [list(moment) for moment in strategy.moments] == [["a"]]
    second, _ = aggregate(strategy, first, [{"a": [-11.0], "b": [4.0]}])
    assert second == model({"a": [-0.5], "b": [1.0]})


def test_an_optimizer_starts_afresh_on_a_model_of_another_shape():
    strategy = FedAdagrad(eta=2, tau=3)
    aggregate(strategy, [0.0], [[4.0]])
    assert values(aggregate(strategy, [0.0, 0.0], [[4.0, 4.0]])[0]) == [1.0, 1.0]


def test_a_step_that_overflows_keeps_the_model_and_the_moments():
    strategy, zero = FedAdagrad(eta=2, tau=3), np.float32([0])
    arrays, rejected = aggregate(strategy, zero, [np.float32([1e30])])
    assert (arrays, rejected) == (None, {0: "the replies are finite, but the result is not"})
    assert values(aggregate(strategy, zero, [np.float32([4])])[0]) == [1.0]


def test_an_optimizer_without_a_first_model_takes_the_mean():
    assert values(aggregate(FedAdam(), None, [[1.0], [3.0]])[0]) == [2.0]


@pytest.mark.parametrize(
    ("strategy", "points", "wanted"),
    [
        (FedMedian(), [100, 1, 4], 4),
        (FedMedian(), [100, 1, 4, 2], 3),
        (FedTrimmedAvg(), [100, 1, 4, 2, 9], 5),
        (FedTrimmedAvg(beta=0), [100, 1, 4, 3], 27),
        (FedTrimmedAvg(beta=0.29), [0] * 29 + [1] * 71, 1),
        # With two neighbours the scores are 13, 5, 10, 41 and 18058; with three, 62, 30, 26, 90.
        (Krum(num_malicious_nodes=1), [0, 2, 3, 7, 100], 2),
        (Krum(), [0, 2, 3, 7, 100], 3),
        (Krum(), [5, 2], 5),
        (MultiKrum(num_malicious_nodes=1, num_nodes_to_select=2), [0, 2, 3, 7, 100], 2.5),
        (MultiKrum(num_malicious_nodes=1, num_nodes_to_select=4), [0, 2, 3, 7, 100], 3),
    ],
)
def test_robust_strategies_by_hand_whatever_the_weights(strategy, points, wanted):
    weights = [3**i % 1000 for i in range(len(points))]
    arrays, rejected = aggregate(strategy, [0.0], [[float(x)] for x in points], weights)
    assert (values(arrays), rejected) == ([wanted], {})


def test_krum_matches_plain_numpy_over_many_blocks_far_from_zero():
    rng = np.random.default_rng(5)
    sent = {"a": np.full(150_000, 1e9), "b": np.zeros(4)}
    models = [
        {"a": sent["a"] + rng.normal(size=150_000) * scale, "b": rng.normal(size=4) * 100}
        for scale in rng.uniform(0.9, 1.1, 9)
    ]
    flat = np.array([np.concatenate(list(x.values())) for x in models])
    scores = [np.sort(((flat - row) ** 2).sum(axis=1))[1:6].sum() for row in flat]
    arrays, _ = aggregate(MultiKrum(num_malicious_nodes=2, num_nodes_to_select=3), sent, models)
    assert values(arrays, "b") == pytest.approx(flat[np.argsort(scores)[:3], -4:].mean(axis=0))


def test_krum_reports_the_metrics_of_the_reply_that_it_chose():
    replies = [reply(i, content([x], loss=x)) for i, x in enumerate([0.0, 2.0, 3.0, 7.0, 100.0])]
    assert dict(Krum(num_malicious_nodes=1).aggregate_train(1, replies)[1]) == {"loss": 2.0}


@pytest.mark.parametrize("poison", [-50.0, 1e30, 1e300])
@pytest.mark.parametrize("kind", [FedAvg, *ROBUST])
def test_only_robust_strategies_withstand_a_poisoned_node(kind, poison):
    def handler(name, message):
        if name == "n000":
            return content([poison, poison], 10**9)
        target = np.array([1.0, -2.0]) + int(name[1:]) / 100
        return content((message.content["arrays"]["w"].numpy() + target) / 2, 10)

    settings = {
        Krum: {"num_malicious_nodes": 1},
        MultiKrum: {"num_malicious_nodes": 1, "num_nodes_to_select": 4},
    }
    result = kind(**settings.get(kind, {})).start(StandInGrid(7, handler), model([0.0, 0.0]), 10)
    error = np.abs(result.arrays["w"].numpy() - [1.0, -2.0]).max()
    assert error > 10 if kind is FedAvg else error < 0.1


@pytest.mark.parametrize(
    ("strategy", "needed"),
    [
        (FedMedian(), 3),
        (FedTrimmedAvg(), 5),
        (FedTrimmedAvg(beta=0.3), 4),
        (Krum(num_malicious_nodes=2), 7),
        (MultiKrum(num_malicious_nodes=1, num_nodes_to_select=6), 7),
    ],
)
def test_too_few_usable_replies_for_the_guarantee_are_reported_once(strategy, needed, caplog):
    models = [[float(i)] for i in range(needed)]
    aggregate(strategy, [0.0], models)
    assert not caplog.messages
    arrays, _ = aggregate(strategy, [0.0], [[math.nan], *models[1:]])
    assert arrays is not None
    (warning,) = caplog.messages
    assert f"needs {needed} usable replies" in warning
    assert f"has {needed - 1};" in warning


def test_the_summary_has_the_strategys_own_settings(caplog):
    caplog.set_level(logging.INFO, "proxgrid")
    FedTrimmedAvg(beta=0.4, proximal_mu=0.5).start(StandInGrid(3, add_one), model([0.0]), 1)
    assert caplog.messages[1:] == ["Proximal term: mu = 0.5", "Aggregation: beta = 0.4"]
