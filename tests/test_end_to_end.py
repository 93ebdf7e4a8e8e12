"""The main job, through the commands that users call."""

import json
import os
import signal
import sys

import numpy as np
import psutil
import pytest
import safetensors
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from lab import alive, until

LEAST_SQUARES = """
    from proxgrid.clientapp.numpy import ProximalTerm
    random = np.random.default_rng(name)
    x, y = random.normal(name, 1, (10 + 7 * name, 4)), random.normal(size=10 + 7 * name)
    term = ProximalTerm(arrays, config["proximal-mu"] * context.run_config["applied"])
    for _ in range(5):
        arrays[0] -= 0.05 * (x.T @ (x @ arrays[0] - y) / len(y) + term.gradient(arrays)[0])
    metrics["num-examples"], step = len(y), 0
"""

LEAST_SQUARES_IN_TORCH = """
    import torch
    from proxgrid.clientapp.pytorch import proximal
    random = np.random.default_rng(name)
    x, y = random.normal(name, 1, (10 + 7 * name, 4)), random.normal(size=10 + 7 * name)
    w = torch.from_numpy(arrays[0]).requires_grad_()
    optimizer = torch.optim.SGD([w], lr=0.05)
    with proximal(optimizer, config["proximal-mu"] * context.run_config["applied"]):
        for _ in range(5):
            optimizer.zero_grad()
            ((torch.from_numpy(x) @ w - torch.from_numpy(y)).square().mean() / 2).backward()
            optimizer.step()
    metrics["num-examples"], step = len(y), 0
"""


def plain_fedprox(mu, nodes=3, rounds=3):
    model = np.zeros(4)
    for _ in range(rounds):
        models, sizes = [], [10 + 7 * node for node in range(nodes)]
        for node, size in enumerate(sizes):
            random, w = np.random.default_rng(node), model
            x, y = random.normal(node, 1, (size, 4)), random.normal(size=size)
            for _ in range(5):
                w = w - 0.05 * (x.T @ (x @ w - y) / size + mu * (w - model))
            models.append(w)
        model = np.average(models, axis=0, weights=sizes)
    return model


@pytest.mark.parametrize("code", [LEAST_SQUARES, LEAST_SQUARES_IN_TORCH], ids=["numpy", "torch"])
def test_real_processes_match_plain_fedprox_only_with_the_term(lab, code):
    lab.app(train=code, main="strategy = FedProx(proximal_mu=0.7, **settings)", applied=1)
    lab.run("--workers", 1, nodes=3).ends()
    assert np.abs(lab.model()["0"] - plain_fedprox(0.7)).max() < 1e-9
    lab.run("--workers", 1, "--run-config", "applied=0", nodes=3).ends()
    assert np.abs(lab.model()["0"] - plain_fedprox(0.7)).max() > 1e-3
    assert np.abs(lab.model()["0"] - plain_fedprox(0)).max() < 1e-9


def test_a_node_that_never_reads_mu_is_named_once(lab):
    lab.app(
        train="name == 0 and config['proximal-mu']",
        main="strategy = FedProx(proximal_mu=0.1, **settings)",
    )
    output = lab.run().ends()
    assert output.count("node-1 is not applying the proximal term") == 1
    assert "node-0 is not" not in output


def test_the_torch_demo_learns_digits_and_its_model_loads_into_torch(lab, monkeypatch):
    lab.start("demo", "--template", "torch", "--state", lab.state).ends()
    assert lab.history()[-1]["central/accuracy"] >= 0.95
    assert all(len(nodes) == 4 for nodes in lab.trained())
    lab.start("new", "mine", "--template", "torch").ends()
    monkeypatch.syspath_prepend(lab.folder / "mine")
    from myapp.task import Net, load_test_data

    for name in [name for name in sys.modules if name.startswith("myapp")]:
        del sys.modules[name]
    model, path = Net().eval(), lab.runs[-1] / "model.safetensors"
    model.load_state_dict(load_file(path), strict=True)
    images, labels = load_test_data().dataset.tensors
    assert (model(images).argmax(1) == labels).float().mean() >= 0.95
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["order"]) == list(model.state_dict())


def test_nodes_train_on_their_own_files(lab):
    lab.start("new", "app", "--template", "torch").ends()
    x, y = load_digits(return_X_y=True)
    np.savez(lab.folder / "site.npz", x=x[:100], y=y[:100])
    server = lab.server("--run-config", "rounds=1")
    lab.client("a", "--node-config", 'data="site.npz"')
    lab.client("b", "--node-config", 'data="missing.npz"')
    server.ends()
    assert lab.history()[0]["nodes"][0]["metrics"]["num-examples"] == 90
    assert "missing.npz" in lab.rejected()[0]["b"]


def test_the_numpy_demo_learns_and_repeats_unless_the_seed_changes(lab):
    models = []
    for options in ([], ["--workers", 1], ["--seed", 1]):
        lab.start("demo", "--state", lab.state, *options).ends()
        models.append((lab.runs[-1] / "model.safetensors").read_bytes())
    history = lab.history()
    assert history[-1]["evaluate/loss"] < 0.7 * history[0]["evaluate/loss"]
    assert models[0] == models[1] != models[2]
    assert len(lab.runs) == 3


def test_every_dtype_and_odd_shape_goes_there_and_back_bit_for_bit(lab):
    lab.app(
        main="""
        import torch
        from safetensors.torch import _SIZE
        bits = torch.randint(0, 256, (6, 16), dtype=torch.uint8)
        tensors = {str(dtype): bits.view(dtype) for dtype in _SIZE if dtype != torch.bool}
        tensors |= {"bool": bits > 9, "0-d": torch.tensor(3), "empty": torch.ones(0, 2)}
        tensors |= {"strided": bits.view(torch.bfloat16).T, "odd": bits[0, :3]}
        sent = ArrayRecord(tensors)
        message = Message(RecordDict({"x": sent}), grid.wait_for_nodes(1)[0], "query")
        (reply,) = grid.send_and_receive([message])
        assert list(reply.content["y"].items()) == list(sent.items()), reply
        strategy.start(grid, reply.content["y"], 0)
        torch.save({name: x.clone() for name, x in tensors.items()}, LAB / "sent.pt")
        return
        """,
        top="""
        @client.query()
        def echo(message, context):
            copy = ArrayRecord(message.content["x"].to_torch_state_dict())
            return Message(RecordDict({"y": copy}), reply_to=message)
        """,
    )
    lab.run(nodes=1).ends()
    saved = load_file(lab.runs[-1] / "model.safetensors")
    for name, tensor in torch.load(lab.folder / "sent.pt").items():
        assert (saved[name].dtype, saved[name].shape) == (tensor.dtype, tensor.shape)
        as_bytes = [x.flatten().contiguous().view(torch.uint8) for x in (saved[name], tensor)]
        assert torch.equal(*as_bytes), name


def test_a_grid_driven_by_hand_queues_messages_and_keeps_each_nodes_state(lab):
    lab.app(
        main="""
        ask = lambda node: Message(RecordDict(), node, "query.count")
        ids = grid.push_messages([ask(node) for node in grid.get_node_ids() * 3 + [12345]])
        replies = []
        while len(replies) < 7:
            replies += grid.pull_messages(ids)
        assert grid.pull_messages(ids) == []
        assert sorted(x.metadata.reply_to_message_id for x in replies) == sorted(ids)
        for reply in replies:
            said = reply.error.reason if reply.has_error() else reply.content["n"]["n"]
            mark(f"{grid.node_name(reply.metadata.src_node_id)}: {said}")
        return
        """,
        top="""
        @client.query("count")
        def count(message, context):
            counter = context.state.setdefault("n", MetricRecord({"n": 0}))
            counter["n"] += 1
            return Message(RecordDict({"n": counter}), reply_to=message)
        """,
    )
    lab.run("--workers", 1).ends()
    counts = [f"node-{node}: {n}" for node in (0, 1) for n in (1, 2, 3)]
    assert sorted(lab.events) == ["12345: it is not connected", *counts]


def test_arrays_that_an_app_keeps_are_not_overwritten_by_later_tasks(lab):
    lab.app(
        train="""
        KEPT.append((round - 1, message.content["arrays"], ArrayRecord([arrays[0] * 2])))
        for value, received, made in KEPT:
            assert (received["0"].numpy() == value).all() and (made["0"].numpy() == 2 * value).all()
        """,
        top="KEPT = []",
        size=100_000,
        rounds=4,
    )
    lab.run().ends()
    assert (lab.model()["0"] == 4).all()


def test_replies_past_the_memory_budget_are_spooled_and_give_the_same_model(lab):
    lab.app(
        train="step = np.random.default_rng(name).normal(size=arrays[0].size)",
        main="grid._service.spool._free_bytes = 4 << 20",
        after="mark(f'{len(grid._service.spool._idle_files)} files')",
        size=300_001,
    )
    lab.run(nodes=4).ends()
    assert lab.events[-1] == "4 files", "one for each node, used again in every round"
    steps = [np.random.default_rng(node).normal(size=300_001) for node in range(4)]
    assert np.allclose(lab.model()["0"], 3 * np.mean(steps, axis=0), rtol=0, atol=1e-12)


def test_a_reply_of_many_layers_needs_no_descriptor_for_each(lab):
    lab.app(
        main="model = ArrayRecord([np.zeros(size) for size in [8192, 1] * 300])",
        train="arrays = [array + 1 for array in arrays]",
        nodes=1,
        rounds=1,
        timeout=30.0,
    )
    lab.client("a", prefix=["sh", "-c", 'ulimit -n 256; exec "$@"', "-"])
    lab.server().ends()
    assert lab.model()["599"] == 1


def test_drift_is_the_distance_over_the_floating_point_arrays_that_moved(lab):
    lab.app(
        main="""
        import ml_dtypes
        model = ArrayRecord([
            np.zeros(90_000, "f4"), np.zeros(4), np.zeros((3, 3), ml_dtypes.bfloat16),
            np.zeros(5, "i8"), np.array([-np.inf, 1.0]), np.zeros(0),
            *[np.zeros(1, "f2")] * 400,
        ])
        """,
        train="""
        arrays[1] += 200
        arrays[2] += 400
        arrays[3] += 7
        for array in arrays[6:]:
            array += 0 if name else 16
        """,
        rounds=1,
    )
    lab.run().ends()
    # 300^2 + 400^2 + 1200^2 = 1300^2, and 400 values that move by 16 add 320^2.
    drifts = [node["drift"] for node in lab.history()[0]["nodes"]]
    assert drifts == pytest.approx([(1300**2 + 320**2) ** 0.5, 1300])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling policies")
@pytest.mark.parametrize(
    "given, spins",
    [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_no_app_waits_its_turn_and_the_owners_openmp_settings_stand(lab, given, spins):
    lab.environment = {k: x for k, x in lab.environment.items() if "OMP_" not in k}
    lab.app(
        train="""
        if first_time("crashed"):
            os._exit(1)
        policies = [os.sched_getscheduler(pid) for pid in (os.getppid(), 0)]
        mark(f"{policies} {os.environ.get('GOMP_SPINCOUNT')}")
        """,
        after="""
        ours = [x for x in threading.enumerate() if x.name in ("grid", "checkpoints_0")]
        policies = [os.sched_getscheduler(x.native_id) for x in ours]
        mark(f"{policies == [os.SCHED_BATCH] * 2} {os.sched_getscheduler(0)}")
        """,
        top="import threading",
        nodes=1,
        rounds=2,
    )
    lab.client("a", env=given)
    lab.server().ends()
    assert lab.events[-2] == f"{[os.SCHED_BATCH, os.SCHED_OTHER]} {spins}"
    assert lab.events[-1] == f"True {os.SCHED_OTHER}"


def test_an_app_gets_the_owners_grpc_settings_and_not_the_daemons(lab):
    lab.environment = {k: x for k, x in lab.environment.items() if not k.startswith("GRPC_")}
    lab.app(train="mark([k for k in os.environ if k.startswith('GRPC_')])", nodes=1, rounds=1)
    lab.client("a", env={"GRPC_VERBOSITY": "NONE"})
    lab.server().ends()
    assert lab.events[-1] == "['GRPC_VERBOSITY']"


def test_a_name_that_safetensors_reserves_is_refused_before_any_training(lab):
    lab.app(main="model['__metadata__'] = model['0']", nodes=1)
    assert "rename the model's array '__metadata__'" in lab.run(nodes=1).ends(1)
    assert not lab.events and not list(lab.state.rglob("*.safetensors"))


def test_hundreds_of_nodes_share_a_few_workers_each_with_its_own_context(lab):
    lab.app(
        train="""
        seen = context.state.setdefault("seen", ConfigRecord({"ids": []}))
        seen["ids"].append(name)
        assert seen["ids"] == [name] * round and context.node_config["num-partitions"] == 200
        step = name
        """,
        rounds=2,
    )
    lab.run("--workers", 2, nodes=200).ends()
    assert lab.model()["0"].tolist() == [199] * 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("command", ["run", "client"])
def test_a_signal_leaves_no_process_behind(lab, number, command):
    lab.app(
        train="""
        import subprocess
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
        mark("busy")
        time.sleep(200)
        """,
        nodes=1,
    )
    if command == "client":
        lab.server()
    process = lab.run(nodes=1) if command == "run" else lab.client("a")
    lab.sees("busy")
    family = process.family()
    assert len(family) >= 3
    process.kill(number)
    assert "Traceback" not in process.ends(-9 if number == signal.SIGKILL else 128 + number)
    until(lambda: not alive(family), "its processes to end")


@pytest.mark.parametrize("command", ["run", "client"])
def test_a_kill_ends_the_app_without_its_help_so_none_of_it_runs_beside_a_restart(lab, command):
    lab.app(
        train="""
        if round == 1:
            os._exit(1)  # What follows holds for a worker that replaces another, too.
        os.fork() and mark("busy")
        time.sleep(200)
        """,
        main="""
        if not (fork := os.fork()):  # It holds the server's pipes open.
            wait_for("over")
            os._exit(0)
        mark(fork)
        """,
        nodes=1,
    )
    if command == "client":
        lab.server()
    process = lab.run(nodes=1) if command == "run" else lab.client("a")
    lab.sees("busy")
    below = [member for member in process.family()[1:] if str(member.pid) not in lab.events]
    try:
        assert len(below) >= 2
        for member in below:
            member.suspend()
        until(lambda: all(member.status() == psutil.STATUS_STOPPED for member in below))
        process.kill()
        until(lambda: not alive(below), "its processes to end")
    finally:
        lab.open("over")
        for member in alive(below):
            member.kill()


def test_a_worker_that_the_kernel_spares_ends_by_itself_without_a_traceback(lab):
    orphan = """
        import contextlib, fcntl
        for descriptor in range(3, 100):
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETOWN, 0)
        daemon = os.getppid()
        mark("busy")
        while os.getppid() == daemon:
            time.sleep(0.001)
    """
    lab.app(train=orphan, nodes=1)
    lab.server()
    client = lab.client("a")
    lab.sees("busy")
    family = client.family()
    client.kill()
    until(lambda: not alive(family))
    assert "Traceback" not in client.output
