"""`Strategy.start`: sampling, the loop of rounds, the best model, and resuming."""

import math
import threading
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

from proxgrid.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from proxgrid.app.errors import ProxgridError
from proxgrid.app.seeding import derive_seed
from proxgrid.serverapp.strategy import FedAvg, FedAvgM, FedProx, Strategy
from standin import STRATEGIES, Crash, StandInGrid, add_one, content, echo, model, values


def round_of(message):
    return message.content["config"]["server-round"]


def sample(nodes, rounds=1, **settings):
    grid = StandInGrid(nodes, echo)
    FedAvg(**settings).start(grid, model([0.0]), rounds)
    return grid


@pytest.mark.parametrize(
    ("nodes", "fraction", "at_least", "wanted"),
    [(100, 0.29, 2, 29), (100, np.float64(0.57), 2, 57), (10, 0.39, 2, 3), (10, 0.1, 4, 4)],
)
def test_the_size_of_the_sample(nodes, fraction, at_least, wanted):
    grid = sample(nodes, fraction_train=fraction, min_train_nodes=at_least, fraction_evaluate=0.5)
    assert len(set(grid.asked("train", 1))) == len(grid.asked("train", 1)) == wanted
    assert len(grid.asked("evaluate", 1)) == nodes // 2


def test_a_fraction_of_zero_skips_its_phase_without_waiting_for_nodes():
    grid = sample(2, fraction_train=0, min_train_nodes=9)
    assert (grid.asked("train", 1), len(grid.asked("evaluate", 1))) == ([], 2)
    grid = sample(2, fraction_evaluate=0, min_evaluate_nodes=9)
    assert (len(grid.asked("train", 1)), grid.asked("evaluate", 1)) == (2, [])


def test_the_sample_depends_on_seed_round_and_names_alone():
    first = sample(20, 2, fraction_train=0.3)
    other = StandInGrid(20, echo)
    other.names = dict(enumerate(reversed(other.names.values()), 1))
    FedAvg(fraction_train=0.3).start(other, model([0.0]), 2)
    assert sorted(other.asked("train", 2)) == first.asked("train", 2) != first.asked("train", 1)
    assert sample(20, fraction_train=0.3, seed=1).asked("train", 1) != first.asked("train", 1)


def test_every_node_is_sampled_about_as_often():
    grid = sample(10, 300, fraction_train=0.3, fraction_evaluate=0)
    counts = Counter(message.metadata.dst_node_id for message in grid.sent)
    assert len(counts) == 10
    assert all(60 < count < 120 for count in counts.values())


def test_nodes_are_counted_after_the_wait_for_them():
    grid = StandInGrid(10, echo)
    arrivals = iter([[], list(grid.names)[:3]])
    grid.get_node_ids = lambda: next(arrivals, list(grid.names))
    FedAvg(min_available_nodes=10).start(grid, model([0.0]), 1)
    assert len(grid.asked("train", 1)) == 10


def test_too_few_nodes_fail_the_run_at_the_timeout():
    with pytest.raises(ProxgridError, match=r"only 1 of 2 nodes connected within 0\.01 s"):
        FedAvg().start(StandInGrid(1, echo), model([0.0]), timeout=0.01)


def test_the_result_has_the_model_and_each_rounds_metrics():
    def handler(name, message):
        w = message.content["arrays"]["w"].numpy()
        return content(w + 1, **{message.metadata.message_type: w.item()})

    def central(number, arrays):
        return None if number == 1 else MetricRecord({"w": values(arrays)[0]})

    grid, initial = StandInGrid(2, handler), model([0.0])
    result = FedProx().start(grid, initial, 2, evaluate_fn=central)
    assert (values(result.arrays), values(initial)) == ([2.0], [0.0])
    assert result.train_metrics_clientapp == {1: {"train": 0.0}, 2: {"train": 1.0}}
    assert result.evaluate_metrics_clientapp == {1: {"evaluate": 1.0}, 2: {"evaluate": 2.0}}
    assert result.evaluate_metrics_serverapp == {0: {"w": 0.0}, 2: {"w": 2.0}}
    assert [record.number for record in grid.rounds] == [0, 1, 2]
    assert grid.ended == [(result.arrays, None)]


def test_other_record_keys():
    def handler(name, message):
        assert message.content["settings"]["server-round"] == 1
        w = message.content["weights"]["w"].numpy()
        return RecordDict(
            {"aside": model([9.0]), "weights": model(w + 1), "m": MetricRecord({"n": 1})}
        )

    strategy = FedAvg(weighted_by_key="n", arrayrecord_key="weights", configrecord_key="settings")
    assert values(strategy.start(StandInGrid(2, handler), model([0.0]), 1).arrays) == [1.0]


def test_a_subclass_can_read_the_replies_first_and_change_one_nodes_config():
    class Curious(FedAvg):
        def configure_train(self, *args):
            messages = list(super().configure_train(*args))
            messages[0].content["config"]["layers"].append(2)
            return messages

        def aggregate_train(self, server_round, replies):
            self.seen = sum(1 for _ in replies)
            return super().aggregate_train(server_round, replies)

    grid, strategy = StandInGrid(3, add_one), Curious(fraction_evaluate=0)
    result = strategy.start(grid, model([0.0]), 1, train_config=ConfigRecord({"layers": [1]}))
    assert (strategy.seen, values(result.arrays)) == (3, [1.0])
    assert [message.content["config"]["layers"] for message in grid.sent] == [[1, 2], [1], [1]]


def test_a_strategy_from_scratch_needs_only_the_four_methods():
    class FirstNode(Strategy):
        def configure_train(self, server_round, arrays, config, grid):
            yield Message(RecordDict({"arrays": arrays}), grid.get_node_ids()[0], "train")

        def aggregate_train(self, server_round, replies):
            return replies[0].content["arrays"], None

        def configure_evaluate(self, server_round, arrays, config, grid):
            return []

        def aggregate_evaluate(self, server_round, replies):
            return None

    assert values(FirstNode().start(StandInGrid(2, add_one), model([0.0])).arrays) == [3.0]


def test_the_minimums_bound_the_sample_and_bad_replies_are_in_the_log_and_history(caplog):
    def handler(name, message):
        if name == "a":
            raise RuntimeError("disk full")
        return content([math.nan if name == "b" else 5.0])

    grid = StandInGrid("abc", handler)
    result = FedAvg(min_train_nodes=3).start(grid, model([0.0]), 1)
    assert (values(result.arrays), grid.rounds[1].note) == ([5.0], None)
    assert grid.rounds[1].rejected == {
        ("train", derive_seed("a")): "disk full",
        ("train", derive_seed("b")): "its array 'w' has NaN or infinity",
        ("evaluate", derive_seed("a")): "disk full",
    }
    assert "Round 1, train: left out b: its array 'w' has NaN or infinity" in caplog.messages


def failing_in(rounds):
    def handler(name, message):
        if round_of(message) in rounds:
            raise RuntimeError("ValueError: no data\n  File client_app.py, line 3")
        return add_one(name, message)

    return StandInGrid(2, handler)


def test_empty_rounds_keep_the_model_and_say_why():
    grid = failing_in({1, 2, 4, 5})
    assert values(FedAvg().start(grid, model([0.0]), 5).arrays) == [1.0]
    assert [record.number for record in grid.rounds if record.note] == [1, 2, 4, 5]


def test_three_empty_rounds_in_a_row_fail_the_run_and_show_the_error_once(caplog):
    grid = failing_in({2, 3, 4})
    with pytest.raises(ProxgridError, match="3 rounds in a row had no usable reply"):
        FedAvg().start(grid, model([0.0]), 9)
    assert grid.rounds[-1].number == 4
    assert grid.ended == [(model([1.0]), None)]
    assert sum("no data" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"num_rounds": 1}),
        ({}, {"num_rounds": 2}),
        ({"fraction_train": 0}, {"num_rounds": 2}),
        ({}, {"minimize": "central/x", "patience": 1, "evaluate_fn": lambda *_: {"x": 1}}),
    ],
)
def test_a_run_of_empty_rounds_alone_fails(settings, options):
    with pytest.raises(ProxgridError, match="no usable reply"):
        FedAvg(**settings).start(failing_in({1, 2, 3}), model([0.0]), **options)


@pytest.mark.parametrize("other", [content([1.0], 0), content([math.nan]), content([1.0, 2.0])])
def test_a_round_left_with_weight_zero_alone_is_empty(other, caplog):
    grid = StandInGrid("ab", lambda name, message: content([1.0], 0) if name == "a" else other)
    with pytest.raises(ProxgridError, match="no usable reply"):
        FedAvg().start(grid, model([0.0]), 1)
    assert "its 'num-examples' is 0" in caplog.text


def test_empty_rounds_are_counted_across_a_crash():
    grid = failing_in({2, 3, 4})
    grid.crash_in = 4
    with pytest.raises(Crash):
        FedAvg().start(grid, model([0.0]), 9)
    with pytest.raises(ProxgridError, match="3 rounds in a row"):
        FedAvg().start(grid, model([0.0]), 9)


def scored(scores, grid=None, **options):
    """A run in which the model is the number of its round, and has that round's score."""

    def central(number, arrays):
        return None if scores[number] is None else MetricRecord({"score": scores[number]})

    grid = grid or StandInGrid(2, add_one)
    return FedAvg().start(grid, model([0.0]), len(scores) - 1, evaluate_fn=central, **options)


@pytest.mark.parametrize(("goal", "best"), [("maximize", 2), ("minimize", 0)])
def test_the_best_model_is_the_first_with_the_best_score(goal, best):
    grid = StandInGrid(2, add_one)
    result = scored([1, math.nan, 5, 5, 1], grid, **{goal: "central/score"})
    assert (result.best_round, values(result.best_arrays)) == (best, [best])
    assert grid.ended == [(model([4.0]), result.best_arrays)]


def test_patience_counts_rounds_in_a_row_that_have_the_metric():
    result = scored([1, 0, 2, 2, None, 1, 9], maximize="central/score", patience=2)
    assert (result.best_round, values(result.arrays)) == (2, [5.0])


def test_the_best_model_and_patience_outlive_a_crash():
    grid, scores = StandInGrid(2, add_one), [1, 3, 2, 2, 9]
    grid.crash_in = 3
    with pytest.raises(Crash):
        scored(scores, grid, maximize="central/score", patience=2)
    result = scored(scores, grid, maximize="central/score", patience=2)
    assert (values(result.best_arrays), values(result.arrays)) == ([1.0], [3.0])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"maximize": "score"}, "'evaluate/score' or 'train/score'"),
        ({"maximize": "central/score", "minimize": "central/score"}, "name one metric"),
        ({"patience": 2}, "name one metric"),
        ({"maximize": "central/score", "patience": 0}, "patience must be at least 1"),
        ({"maximize": "central/scor"}, "among .'central/score'"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_mistaken_options_of_start_are_refused(options, error):
    with pytest.raises((ValueError, ProxgridError), match=error):
        scored([1, 2], **options)


def test_on_round_sees_every_round_and_cannot_change_the_model():
    seen = []

    def on_round(record, arrays):
        seen.append((record.number, record.metrics, values(arrays)))
        arrays.clear()

    assert values(scored([7, 8], on_round=on_round).arrays) == [1.0]
    assert seen == [(0, {"central/score": 7}, [0.0]), (1, {"central/score": 8}, [1.0])]


def noisy(name, message):
    """Its reply depends on all that the server could get wrong."""
    config = message.content["config"]
    rng = np.random.default_rng(derive_seed(name, repr(sorted(config.items()))))
    w = message.content["arrays"]["w"].numpy()
    return content(w + rng.standard_normal(w.shape, w.dtype), len(name), loss=rng.random())


def assert_resumes(build, **options):
    def run(grid):
        return build().start(grid, model(np.zeros(5, np.float32)), 5, **options)

    wanted = run(StandInGrid(7, noisy))
    for crash_in in (1, 2, 4):
        grid = StandInGrid(7, noisy)
        grid.crash_in = crash_in
        with pytest.raises(Crash):
            run(grid)
        grid.sent.clear()
        assert run(grid) == wanted
        assert round_of(grid.sent[0]) == crash_in
    grid.sent.clear()
    assert (run(grid), grid.sent) == (wanted, [])


@pytest.mark.parametrize("kind", STRATEGIES[1:])
def test_a_resumed_run_gives_the_same_bytes(kind):
    momentum = {"server_momentum": 0.9} if kind is FedAvgM else {}
    assert_resumes(lambda: kind(fraction_train=0.8, seed=3, adaptive_mu="loss", **momentum))


def test_a_subclass_with_plain_attributes_resumes(caplog):
    class Stateful(FedAvg):
        def __init__(self):
            super().__init__(fraction_train=0.5)
            self.rate, self.warm_up, self.scale = 1.0, 2, np.float32(1)
            self.visits, self.losses = defaultdict(int), []
            self.nodes, self.last = set(), None

        def configure_train(self, server_round, arrays, config, grid):
            known = [self.rate, self.warm_up, self.scale, self.visits, self.losses, self.last]
            config = ConfigRecord({"known": repr([*known, sorted(self.nodes)])})
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            self.rate, self.warm_up, self.scale = self.rate * 0.9, None, self.scale / 3
            for reply in replies:
                self.visits[reply.metadata.src_node_id] += 1
                self.nodes.add(reply.metadata.src_node_id)
            self.losses.append((server_round, metrics))
            self.last = {"numpy": arrays.to_numpy_ndarrays(), "torch": arrays.to_torch_state_dict()}
            return arrays, metrics

    assert_resumes(Stateful)
    assert not caplog.messages


def test_a_subclass_that_changes_its_config_in_place_resumes():
    class Decaying(FedProx):
        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] *= 0.5
            config["rounds"].append(server_round)
            return super().configure_train(server_round, arrays, config, grid)

    config = ConfigRecord({"lr": 1.0, "rounds": [0]})
    assert_resumes(Decaying, train_config=config)
    assert dict(config) == {"lr": 1.0, "rounds": [0]}


def test_attributes_that_cannot_be_kept_are_named_on_resuming(caplog):
    strategy = FedAvg()
    strategy.lock, strategy.net = threading.Lock(), torch.nn.Linear(1, 1)
    strategy.mixed, strategy.tag = [np.ones(2), object()], b"\xff"
    state, fresh = strategy.state_dict(), FedAvg()
    fresh.load_state_dict(state)
    assert "resumes without its attributes lock, net, mixed;" in caplog.text
    assert (fresh.tag, len(state["arrays"])) == (b"\xff", 1)


def test_a_subclass_can_keep_other_state_itself(caplog):
    class Noisy(FedAvg):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(1)

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            return model(arrays["w"].torch() + torch.rand(5, generator=self.generator)), metrics

        def state_dict(self):
            state = super().state_dict()
            state["generator"] = ArrayRecord([self.generator.get_state()])
            return state

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.generator.set_state(state["generator"]["0"].torch())

    assert_resumes(Noisy)
    assert not caplog.messages
