"""Slow nodes reply with the work that they have done."""

import pytest

from relay import UP

UNTIL_TOLD = """
    asked = 1 if name in context.run_config["fast"] else 1_000_000
    for done in range(1, asked + 1):
        time.sleep(0.02)
        context.report_progress(done, asked)
        if context.should_stop():
            break
    step = 1 if asked == 1 else 5
"""


def test_wrapping_up_counts_the_slow_node_at_full_weight_and_records_its_work(lab):
    lab.app(
        train=UNTIL_TOLD,
        main="strategy = FedProx(wrap_up_at=0.75, **settings)",
        fast="abc",
        nodes=4,
    )
    server = lab.server()
    lab.clients("abcd")
    server.ends()
    assert lab.trained() == [list("abcd")] * 3
    assert lab.model()["0"].tolist() == [6] * 4
    for entry in lab.history():
        fast, *_, slow = entry["nodes"]
        assert (fast["done"], fast["asked"], fast["drift"]) == (1, 1, 2)
        assert 1 <= slow["done"] < slow["asked"] == 1_000_000 and slow["drift"] == 10
        assert slow["work"] >= 0.02 * slow["done"]


@pytest.mark.parametrize("bytes_per_second", [None, 200_000])
def test_a_slow_node_stops_in_time_to_upload(lab, relay, bytes_per_second):
    """On the slow link, each way takes a quarter of the timeout."""
    lab.app(
        train=UNTIL_TOLD,
        main="grid.wait_for_nodes(1)",
        fast="",
        nodes=1,
        rounds=1,
        timeout=20.0,
        size=125_000,
    )
    relay.bytes_per_second = bytes_per_second
    server = lab.server()
    lab.client("a", via=relay)
    server.ends()
    assert lab.trained() == [["a"]]
    assert 1 < lab.history()[0]["nodes"][0]["done"] < 1_000_000


def test_a_node_that_only_queued_for_a_worker_is_not_cut_short(lab):
    lab.app(
        train="""
        time.sleep(2 if first_time("worker") else 0.05)
        metrics["stopped"] = int(context.should_stop())
        """,
        main="strategy = FedProx(wrap_up_at=0.25, **settings)",
        rounds=1,
    )
    lab.run("--workers", 1, nodes=4).ends()
    assert lab.history()[0]["train/stopped"] == 0


def test_on_a_shared_worker_each_task_has_the_whole_timeout_and_no_more(lab):
    lab.app(
        train="""
        time.sleep(200 if name == 3 else 2)
        metrics["stopped"] = int(context.should_stop())
        """,
        rounds=1,
        timeout=5.0,
    )
    lab.run("--workers", 1, nodes=4).ends()
    assert lab.history()[0]["train/stopped"] == 0
    assert lab.rejected() == [{"node-3": "no reply in 5 s"}]


def test_an_outage_in_an_upload_is_not_taken_for_a_slow_link(lab, relay):
    lab.app(train="assert not context.should_stop()", size=5_000_000, timeout=200.0, rounds=2)

    def outage():
        relay.refusing = True
        relay.cut()

    relay.after(UP, 3_000_000, outage)
    server = lab.server()
    lab.client("a", via=relay)
    lab.client("b")
    server.says("left out a")
    relay.refusing = False
    server.ends()
    assert lab.trained() == [["b"], ["a", "b"]]
