"""What crosses the link, counted at the socket."""

import numpy as np
import pytest

from relay import DOWN, UP

ROUNDS = 20
RANDOM_STEP = "step = np.random.normal(size=arrays[0].size).astype('f4') / 100"


def model_sizes_per_round(lab, relay, *arguments, trained, frozen=0):
    lab.app(
        train=RANDOM_STEP,
        main=f"""
        model = ArrayRecord([np.random.normal(size=n).astype("f4") for n in ({trained}, {frozen})])
        np.save(LAB / "frozen.npy", model["1"].numpy())
        """,
        rounds=ROUNDS,
        evaluate=1.0,
    )
    server = lab.server(*arguments)
    lab.clients(via=relay)
    server.ends()
    assert lab.trained() == [["a", "b"]] * ROUNDS
    assert np.array_equal(lab.model()["1"], np.load(lab.folder / "frozen.npy"))
    return (relay.bytes[UP] + relay.bytes[DOWN]) / (4 * (trained + frozen) * ROUNDS * 2)


def test_the_evaluated_model_is_not_sent_again_for_training(lab, relay):
    assert 2 < model_sizes_per_round(lab, relay, trained=250_000) <= 2.1


def test_a_frozen_part_crosses_once(lab, relay):
    assert model_sizes_per_round(lab, relay, trained=12_500, frozen=237_500) <= 0.2


def test_int8_moves_a_quarter_each_way(lab, relay):
    assert model_sizes_per_round(lab, relay, "--compress", "int8", trained=250_000) <= 0.6


def test_with_int8_all_nodes_start_alike_and_rounding_does_not_add_up(lab):
    """One large value a block makes every other round to 0, unless the error is fed back."""
    lab.app(
        train="""
        import hashlib
        mark(f"{round} starts from {hashlib.sha256(arrays[0]).hexdigest()}")
        assert arrays[1][0] == round - 1 and arrays[2][0] == 0.1 + (round - 1)
        arrays[1] += 1
        arrays[2][:] = 0.1 + round
        step = np.full(4096, 0.003, "f4")
        step[::256] = (-1) ** round
        if (name, round) == (1, 7): os._exit(1)
        if (name, round) == (2, 9): step[5] = np.nan
        """,
        main="""
        weights = np.random.normal(0, 5, 4096).astype("f4")
        np.save(LAB / "initial.npy", weights)
        model = ArrayRecord(
            {"w": weights, "count": np.zeros(4096, int), "running_var": np.full(4096, 0.1)}
        )
        """,
        rounds=60,
        fraction=0.75,
        evaluate=0.25,
    )
    lab.run("--compress", "int8", nodes=4).ends()
    assert len({event for event in lab.events if "starts from" in event}) == 60
    assert any(lab.rejected()) and sum(map(len, lab.rejected())) <= 2
    sent = [x["bytes_down"] for entry in lab.history()[1:] for x in entry["nodes"]]
    assert len({size // 4096 for size in sent}) >= 3, "whole models, steps and references"
    moved = lab.model()["w"] - np.load(lab.folder / "initial.npy")
    moved[::256] = 0.18
    assert np.abs(moved - 0.18).max() < 0.012


@pytest.mark.parametrize("arguments", [[], ["--compress", "int8"]])
def test_models_that_differ_by_node_or_in_layout_arrive_exactly(lab, arguments):
    lab.app(
        main="""
        random = np.random.default_rng(0)
        pool = [Array(random.normal(size=size)) for size in (5000, 5000, 5000, 20_000, 3, 0)]
        for turn in range(60):
            messages = []
            for extra, node in enumerate(grid.get_node_ids()):
                chosen = random.choice(len(pool), random.integers(0, 4), p=[.4, .2, .1, .1, .1, .1])
                record = ArrayRecord({str(i): pool[j] for i, j in enumerate(chosen)})
                if turn % 7:
                    record["own"] = Array(np.full(2, extra))
                else:
                    record.clear()
                messages.append(Message(RecordDict({"x": record}), node, "query"))
            for message, reply in zip(messages, grid.send_and_receive(messages)):
                assert reply.content["x"] == reply.content["copy"] == message.content["x"]
        mark("checked")
        return
        """,
        top="""
        @client.query()
        def echo(message, context):
            content = RecordDict({"x": message.content["x"], "copy": message.content["x"]})
            return Message(content, reply_to=message)
        """,
    )
    lab.run(*arguments).ends()
    assert lab.events == ["checked"]
