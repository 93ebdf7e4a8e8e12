"""Nodes that come, go, hang and crash."""

import json
import signal
import time

import psutil
import pytest

from lab import alive, until
from proxgrid.server.roster import GRACE_SECONDS
from proxgrid.wire.frames import PING_SECONDS, PING_TIMEOUT_SECONDS

LIVENESS_SECONDS = PING_SECONDS + PING_TIMEOUT_SECONDS + GRACE_SECONDS


def test_round_one_has_all_ten_nodes_that_it_waited_for(lab):
    lab.app(nodes=10, rounds=1)
    server = lab.server()
    server.says("0 of 10")
    clients = lab.clients("abcdefghij")
    server.ends()
    assert lab.trained() == [list("abcdefghij")]
    for client in clients:
        client.ends()


def test_too_few_nodes_fail_the_run_at_the_timeout(lab):
    lab.app(main="grid.wait_for_nodes(1)", timeout=1.0)
    server, client = lab.server(), lab.client("a")
    output = server.ends(1)
    assert "Waiting for nodes: 1 of 2" in output
    assert "the run failed: only 1 of 2 nodes connected" in output
    assert "the run failed" in client.ends(1)


def test_when_every_client_raises_the_run_fails_and_shows_the_error_once(lab):
    lab.app(train="raise ValueError('bad ' + 'batch')", rounds=9)
    output = lab.run().ends(1)
    assert output.count("ValueError: bad batch") == 1
    assert "probe.py" in output and "client_app.py" not in output
    assert len(lab.history()) == 3 and "model.safetensors" not in output
    assert json.loads((lab.runs[0] / "run.json").read_text())["status"] == "failed"


@pytest.mark.parametrize(
    "late", ["time.sleep(200)", "while not (context.should_stop() and (LAB / 'over').exists()): 0"]
)
def test_a_node_that_misses_the_timeout_is_cancelled_and_free_for_the_next_round(lab, late):
    lab.app(
        train=f"""
        if (name, round) == ("b", 1):
            step, context.state["spoilt"] = 1000, ConfigRecord()
            {late}
        else:
            assert not context.state
        """,
        main="""
        def on_round(record, arrays):
            strategy.phase.timeout = 3 if record.number == 0 else 100
            record.number == 1 and first_time("over")
        grid.wait_for_nodes(2)
        options["on_round"] = on_round
        """,
    )
    server = lab.server()
    lab.clients()
    server.ends()
    assert lab.rejected() == [{"b": "no reply in 3 s"}, {}, {}]
    assert lab.model()["0"].tolist() == [3] * 4


def test_nodes_that_hold_the_gil_are_not_taken_for_dead_nor_is_a_server(lab):
    hold = f"import ctypes; ctypes.PyDLL(None).sleep({int(LIVENESS_SECONDS) + 2})"
    lab.app(
        train=f"if name == 'b': {hold}",
        main=f"""
        def hold():
            while "b trains 1" not in (LAB / "events").read_text():
                time.sleep(0.01)
            {hold}
        import threading
        mark("start")
        threading.Thread(target=hold).start()
        """,
        rounds=1,
    )
    server, clients = lab.server(), lab.clients()
    server.ends()
    assert lab.trained() == [["a", "b"]]
    assert lab.history()[0]["nodes"][1]["work"] > LIVENESS_SECONDS
    assert all(client.ends().count("Connected") == 1 for client in clients)


def test_when_the_server_app_raises_the_run_fails_and_the_nodes_stop(lab):
    lab.app(
        train="time.sleep(200)",
        main="""
        content = RecordDict({"arrays": model, "config": ConfigRecord({"server-round": 1})})
        grid.push_messages([Message(content, x, "train") for x in grid.wait_for_nodes(2)])
        wait_for("go")
        1 / 0
        """,
    )
    server, staying, leaving = lab.server(), lab.client("a", once=False), lab.client("b")
    lab.sees("a trains 1", "b trains 1")
    workers = staying.family()[1:]
    lab.open("go")
    assert "ZeroDivisionError" in server.ends(1)
    assert json.loads((lab.runs[0] / "run.json").read_text())["status"] == "failed"
    leaving.ends(1)
    until(lambda: not alive(workers))
    assert staying.running


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restarted_client_is_the_same_node_with_the_same_state(lab, number):
    lab.app(
        train="""
        done = context.state.setdefault("done", MetricRecord({"rounds": []}))["rounds"]
        done.append(round)
        if round == 2:
            wait_for("back")
        mark(f"{name} has done {done}")
        """
    )
    server, (_, client) = lab.server(), lab.clients()
    lab.sees("b trains 2")
    client.kill(number)
    client.popen.wait()
    lab.client("b").says("Connected")
    lab.open("back")
    server.ends()
    assert lab.trained() == [["a", "b"]] * 3
    assert "b has done [1, 2, 3]" in lab.events


@pytest.mark.parametrize(
    ("crash", "cause"),
    [
        ("raise OSError('no data')", "OSError: no data"),
        ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "runs out of memory"),
        ("np.ones(1 << 50)", "MemoryError"),
        ("os.fork() or time.sleep(200); os._exit(7)", "exited with status 7"),
    ],
)
def test_a_crash_of_the_app_is_an_error_reply_and_the_node_works_again(lab, crash, cause):
    lab.app(train=f"if (name, round) == (1, 2): {crash}")
    assert lab.run().ends().count("1 of 2 replies counted") == 1
    assert cause in lab.rejected()[1]["node-1"]
    assert [len(nodes) for nodes in lab.trained()] == [2, 1, 2]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_silent_node_is_dropped_and_a_new_one_joins_in_mid_run(lab, number):
    lab.app(train="if (name, round) == ('b', 2): time.sleep(200)", timeout=200.0)
    server, (_, client) = lab.server(), lab.clients()
    lab.sees("b trains 2")
    client.kill(number)
    lab.client("c")
    server.ends()
    assert lab.trained() == [["a", "b"], ["a"], ["a", "c"]]
    assert lab.rejected()[1] == {"b": "it is not connected"}
    assert LIVENESS_SECONDS < 15


def test_a_second_client_cannot_take_a_live_name(lab):
    lab.app(main="wait_for('go')")
    server, (first, _) = lab.server(), lab.clients()
    first.says("Connected")
    assert "another client is connected as 'a'" in lab.client("a", "--state", "elsewhere").ends(1)
    assert "already runs" in lab.client("a").ends(1)
    lab.open("go")
    server.ends()
    assert first.ends().count("Connected") == 1


def test_the_app_loads_once_a_run_and_a_client_outlives_the_run(lab):
    top = "mark('loaded') if 'proxgrid.client.worker' in sys.modules else None"
    count = "assert round == 1 or context.state; context.state[str(round)] = ConfigRecord()"
    lab.app(train=f"{count}; assert len(context.state) == round", top=top, nodes=1, rounds=5)
    client = lab.client("a", once=False)
    lab.server().ends()
    assert lab.events.count("loaded") == 1
    lab.app(train=f"{count}; assert len(context.state) == round; step = 2", nodes=1, rounds=5)
    lab.server().ends()
    assert lab.model()["0"].tolist() == [10] * 4
    client.says("The run has ended", times=2)
    assert not list(lab.folder.glob("state-a/nodes/*/states/*/*"))


def test_memory_threads_descriptors_and_disk_stay_flat(lab, relay):
    lab.app(
        train="context.state['last'] = ArrayRecord(arrays)",
        main="options['on_round'] = lambda r, _: r.number % 10 or wait_for(f'gate-{r.number}')",
        rounds=300,
        size=30_000,
    )
    server, client = lab.server(), lab.client("a", via=relay)
    lab.client("b")
    samples = {}
    for round in range(0, 300, 10):
        lab.open(f"gate-{round}")
        lab.sees(f"a trains {round + 10}")
        joins = client.output.count("Connected")
        relay.cut()
        client.says("Connected", times=joins + 1)
        if round in (100, 290):
            time.sleep(0.5)
            processes = [psutil.Process(server.popen.pid), *client.family()]
            files = [*lab.state.rglob("checkpoints/*"), *lab.folder.glob("state-a/**/states/*/*")]
            samples[round] = [
                (x.memory_info().rss >> 20, x.num_threads(), x.num_fds()) for x in processes
            ]
            assert len(files) < 15
    lab.open("gate-300")
    server.ends()
    assert relay.faults == 30
    assert (lab.model()["0"] == 300).all()
    for early, late in zip(samples[100], samples[290], strict=True):
        # A leak of one model a round would be 45 MB, and of one a reconnection 19 of anything.
        assert all(b - a < limit for a, b, limit in zip(early, late, (12, 8, 5), strict=True))


def test_a_node_that_always_fails_floods_no_log_and_is_named_at_the_end(lab):
    lab.app(train="if name == 'b': raise ValueError('no ' + 'data')", rounds=20)
    server, (_, failing) = lab.server(), lab.clients()
    output = server.ends()
    assert output.count("left out b") == 5 and "(16 times so far)" in output
    assert "Of 20 rounds, training was left out for b in 20" in output
    assert failing.ends().count("probe.py") == 1
