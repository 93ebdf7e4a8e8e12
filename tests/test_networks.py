"""Links that are cut, stalled and throttled, and machines that are unlike this one."""

import signal

import pytest

from lab import free_port, until
from relay import DOWN, UP

MODEL_BYTES = 40_000_000


def test_a_client_that_starts_first_waits_says_so_once_and_joins(lab):
    lab.app(nodes=1)
    client = lab.client("a")
    client.says("nothing listens there")
    lab.server().ends()
    assert client.ends().count("Waiting for the server") == 1


def test_a_client_waits_for_a_name_that_does_not_resolve(lab):
    lab.app()
    # No resolver is asked about a name with a label of over 63 characters.
    client = lab.client("a", "--server", f"{'x' * 70}.invalid:1")
    client.says("its name does not resolve")
    client.kill(signal.SIGTERM)
    assert client.ends(128 + signal.SIGTERM).count("Waiting") == 1


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_connection_lost_in_training_costs_nothing(lab, relay, fault):
    lab.app(train="wait_for('go')", nodes=1, rounds=1)
    server, client = lab.server(), lab.client("a", via=relay)
    lab.sees("a trains 1")
    getattr(relay, fault)()
    lab.open("go")
    server.ends()
    assert (relay.faults, client.ends().count("Connected")) == (1, 2)
    assert lab.events == ["a trains 1"]
    assert lab.trained() == [["a"]]


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_transfer_cut_at_60_percent_sends_only_the_rest(lab, relay, direction):
    lab.app(
        train="step = np.arange(arrays[0].size)",
        main="model = ArrayRecord([np.arange(float(config['size']))])",
        nodes=1,
        rounds=1,
        size=MODEL_BYTES // 8,
    )
    relay.after(direction, 0.6 * MODEL_BYTES, relay.cut)
    server = lab.server()
    lab.client("a", via=relay)
    server.ends()
    assert relay.faults == 1
    # What was in the windows and the sockets at the cut is sent again.
    assert MODEL_BYTES < relay.bytes[direction] < 1.25 * MODEL_BYTES
    assert lab.events == ["a trains 1"]
    assert lab.model()["0"].tolist() == list(range(0, MODEL_BYTES // 4, 2))


def test_a_reply_whose_arrival_the_node_never_hears_of_counts_once(lab, relay):
    lab.app(train="wait_for('go'); step = 1 if name == 'a' else 3", rounds=2)
    server = lab.server()
    lab.client("a", via=relay)
    lab.client("b")
    lab.sees("a trains 1")
    relay.drop(DOWN)
    lab.open("go")
    lab.sees("b trains 2")
    assert "a trains 2" not in lab.events
    relay.cut()
    server.ends()
    assert relay.faults == 1
    assert lab.events.count("a trains 1") == 1
    assert lab.trained() == [["a", "b"]] * 2
    assert lab.model()["0"].tolist() == [4] * 4


def test_a_slow_link_is_not_taken_for_a_dead_one(lab, relay):
    """Each way takes longer than a ping may."""
    lab.app(nodes=1, rounds=1, size=150_000)
    relay.bytes_per_second = 120_000
    server, client = lab.server(), lab.client("a", via=relay)
    server.ends()
    assert lab.history()[0]["nodes"][0]["upload"] > 8
    assert client.ends().count("Connected") == 1


def test_a_node_that_comes_back_late_still_counts_if_the_round_is_open(lab, relay):
    lab.app(train="wait_for(name)", rounds=1)
    server, client = lab.server(), lab.client("a", via=relay)
    lab.client("b")
    lab.sees("a trains 1")
    relay.refusing = True
    relay.cut()
    lab.open("a")
    server.says("a is gone")
    relay.refusing = False
    client.says("replied")
    until(lambda: server.output.count("a joined") == 2)
    lab.open("b")
    server.ends()
    assert lab.trained() == [["a", "b"]]


def test_proxy_variables_do_not_capture_the_connection(lab):
    lab.app()
    proxy = f"http://127.0.0.1:{free_port()}"
    lab.run(env={"http_proxy": proxy, "https_proxy": proxy, "no_proxy": ""}).ends()
    assert lab.model()["0"].tolist() == [3] * 4


def test_data_loaders_with_workers_make_no_noise_on_either_side(lab):
    total = """
        import torch
        loader = torch.utils.data.DataLoader(torch.ones(8), num_workers=1)
        step = sum(float(x) for x in loader)
    """
    lab.app(
        train=total,
        top=f"def total(*_):{total}",
        main="options['evaluate_fn'] = total",
        nodes=1,
    )
    server, client = lab.server(), lab.client("a")
    for line in (server.ends() + client.ends()).splitlines():
        assert line[2] == line[5] == ":" and "warning" not in line, line
    assert lab.model()["0"].tolist() == [24] * 4


def test_an_ascii_locale_and_hostile_text(lab):
    lab.app(
        train="metrics['\\x1b[2Jé'] = 1\nif round == 2: raise ValueError('\\x1b[2J\\nÉ\\udc80')"
    )
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    server = lab.server(env=ascii_only)
    lab.client("größe")
    lab.client("b", env=ascii_only)
    output = server.ends()
    assert "\x1b" not in output and "\\x1b[2J" in output
    assert lab.trained() == [["b", "größe"], [], ["b", "größe"]]


def test_a_platform_without_unix_calls(lab):
    """Takes away what Windows lacks, in every process, and says that this is not Linux."""
    (lab.folder / "sitecustomize.py").write_text(
        "import asyncio, ctypes, os, signal, sys, click, filelock, grpc, numpy.random, uvloop\n"
        "sys.platform = 'win32'\n"
        "sys.modules['fcntl'] = sys.modules['resource'] = sys.modules['uvloop'] = None\n"
        "asyncio.new_event_loop = uvloop.new_event_loop\n"
        "for name in 'memfd_create killpg preadv pread pwrite'.split(): delattr(os, name)\n"
        "for name in 'SIGKILL SIGHUP SIGUSR1 SIGPIPE'.split(): delattr(signal, name)\n"
    )
    lab.app(train="assert sys.platform == 'win32'", size=100_000)
    lab.run(env={"PYTHONPATH": str(lab.folder)}).ends()
    assert (lab.model()["0"] == 3).all()
