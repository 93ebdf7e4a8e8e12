"""The real Dockerfile and docker-compose.yml, on the engine that DOCKER_HOST names."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from lab import PATIENCE, until
from proxgrid.server.history import metrics_of

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[1]
PROJECT = "proxgrid-test"

PYPROJECT = """
[tool.proxgrid.app.components]
serverapp = "probe:server"
clientapp = "probe:client"

[tool.proxgrid.app.config]
nodes = 2
hold = 0
fail = 0
"""

# In its nth round a node adds n to the mean at its partition's place. So the model ends as
# 1 + 2 + 3 everywhere only if the partitions differ, and each node kept its own and its state.
PROBE = """
import os, time
import numpy as np
from proxgrid.app import *
from proxgrid.clientapp import ClientApp
from proxgrid.serverapp import ServerApp
from proxgrid.serverapp.strategy import FedProx

server, client = ServerApp(), ClientApp()

@server.main()
def main(grid, context):
    def check(round, arrays):
        assert round == 0 or round != context.run_config["fail"], "told to fail"

    nodes = context.run_config["nodes"]
    strategy = FedProx(fraction_evaluate=0, min_available_nodes=nodes)
    strategy.start(grid, ArrayRecord({"w": Array(np.zeros(nodes))}), 3, evaluate_fn=check)

@client.train()
def train(message, context):
    if message.content["config"]["server-round"] == context.run_config["hold"]:
        print("holding", flush=True)
        while not os.path.exists("/state/go"):
            time.sleep(0.05)
    mine = context.state.setdefault("mine", MetricRecord({"rounds": 0}))
    mine["rounds"] += 1
    w, place = message.content["arrays"]["w"].numpy(), context.node_config
    w[place["partition-id"]] += mine["rounds"] * place["num-partitions"]
    reply = {"arrays": ArrayRecord({"w": Array(w)}), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)
"""


def docker(*arguments, code=0, **settings):
    command = ["docker", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def inspect(container):
    return json.loads(docker("inspect", container))[0]


def logs_of(container):
    command = ["docker", "logs", container]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


class Stack:
    def __init__(self, folder, target):
        self.folder = folder
        self.environment = {
            key: value
            for key, value in os.environ.items()
            if key == "PROXGRID_BASE_IMAGE" or not key.startswith("PROXGRID_")
        }
        self.environment |= {"PROXGRID_TARGET": target, "PROXGRID_DASHBOARD_PORT": "0"}

    def compose(self, *arguments, code=0):
        # The developer's own .env and override file must not change what is tested.
        files = ["--file", ROOT / "docker-compose.yml", "--env-file", os.devnull]
        return docker("compose", "-p", PROJECT, *files, *arguments, code=code, env=self.environment)

    def mount(self):
        app = self.folder / "app"
        app.mkdir()
        (app / "pyproject.toml").write_text(PYPROJECT)
        (app / "probe.py").write_text(PROBE)
        for path in (app, *app.iterdir()):
            path.chmod(0o755)
        self.environment |= {"PROXGRID_APP": str(app), "PROXGRID_GATHER": "0"}
        return app

    def up(self, config, *arguments, clients=2):
        self.environment["PROXGRID_RUN_CONFIG"] = config
        scale = ["--scale", f"client={clients}"] if clients else []
        self.compose("up", "--detach", *scale, *arguments)

    def containers(self, *services):
        return self.compose("ps", "--all", "--quiet", *services).split()

    def says(self, service, text, times=1):
        until(lambda: self.compose("logs", service).count(text) >= times, repr(text))

    def release(self):
        self.compose("exec", "-T", "client", "touch", "/state/go")

    def ends(self, code=0, restarts=0):
        containers = self.containers()
        for container in containers:
            docker("wait", container, timeout=3 * PATIENCE)
        # A container that is to be restarted is "restarting" from its exit on, never "exited".
        until(lambda: all(inspect(x)["State"]["Status"] == "exited" for x in containers))
        ends = {(x["State"]["ExitCode"], x["RestartCount"]) for x in map(inspect, containers)}
        assert ends == {(code, restarts)}

    def runs(self):
        """Fetched in the way that the docs give."""
        self.compose("cp", "server:/state/runs/.", self.folder / "results")
        return sorted((self.folder / "results").iterdir())


def history(run):
    entries = map(json.loads, (run / "history.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["round"]]


def trained(run):
    return [
        [x["name"] for x in entry["nodes"] if x["phase"] == "train" and not x["rejected"]]
        for entry in history(run)
    ]


def names(count):
    return [f"client-{number + 1}" for number in range(count)]


def weights(run):
    return load_file(run / "model.safetensors")["w"].tolist()


def starts(run):
    return json.loads((run / "run.json").read_text())["starts"]


@pytest.fixture(scope="module")
def built():
    for target in ("numpy", "torch"):
        stack = Stack(None, target)
        stack.compose("down", "--volumes")
        stack.compose("build")


@pytest.fixture
def stack(built, tmp_path):
    stack = Stack(tmp_path, "numpy")
    yield stack
    print(stack.compose("logs", "--tail", "30"))
    stack.compose("down", "--volumes", "--timeout", "0")


def test_the_small_image_runs_its_starter_alone_without_root_or_torch(built):
    run = ["run", "--rm", "--network", "none"]
    docker(*run, f"{PROJECT}:numpy", "run", "/app", "--run-config", "rounds=1", "--nodes", 2)
    look = "import os, importlib.util as x; print(os.getuid(), x.find_spec('torch'))"
    assert docker(*run, "--entrypoint", "python", f"{PROJECT}:numpy", "-c", look) == "10001 None\n"


@pytest.mark.parametrize("target, wanted", [("numpy", "proxgrid"), ("torch", "proxgrid[torch]")])
def test_an_image_has_all_that_the_package_declares(built, target, wanted):
    pip = ["run", "--rm", "--network", "none", "--entrypoint", "pip", f"{PROJECT}:{target}"]
    assert "Would install" not in docker(*pip, "install", "--dry-run", "--no-index", wanted)


def test_four_clients_train_the_torch_starter_and_everything_stays_down_after(stack):
    del stack.environment["PROXGRID_TARGET"]
    stack.up("min-nodes=4", clients=None)
    stack.ends()
    assert "with TLS" in (logs := stack.compose("logs"))
    assert "pg1_" not in logs
    (run,) = stack.runs()
    assert trained(run) == [names(4)] * 12
    accuracies = [x for key, x in metrics_of(history(run)[-1]).items() if "accuracy" in key]
    assert min(accuracies) > 0.9
    assert load_file(run / "model.safetensors")["8.weight"].shape == (10, 512)
    assert not any(b"PRIVATE KEY" in x.read_bytes() for x in run.rglob("*") if x.is_file())


def test_nothing_is_root_the_key_is_the_servers_alone_and_only_loopback_is_published(stack):
    stack.mount()
    stack.up("hold=1")
    stack.says("client", "holding", 2)
    (server,), clients = stack.containers("server"), stack.containers("client")
    for container in (server, *clients):
        rows = docker("top", container, "-o", "pid,uid").splitlines()[1:]
        assert {row.split()[1] for row in rows} == {"10001"}

    def keys_seen_by(container):
        mounts = [mount["Destination"] for mount in inspect(container)["Mounts"]]
        search = 'grep -rl "PRIVATE KEY" "$@"; [ $? -lt 2 ]'
        return docker("exec", container, "sh", "-c", search, "-", "/app", *mounts).split()

    assert keys_seen_by(server) == ["/state/tls.pem"]
    assert keys_seen_by(clients[0]) == []
    stranger = ["client", "/app", "--insecure", "--server", "server:7470", "--state", "/tmp/x"]
    docker("exec", "--detach", clients[0], "sh", "-c", f"proxgrid {' '.join(stranger)} 2>/tmp/log")
    until(lambda: "if it uses TLS" in docker("exec", clients[0], "sh", "-c", "cat /tmp/log || :"))

    until(lambda: inspect(server)["State"]["Health"]["Status"] == "healthy", "good health")
    ports = inspect(server)["NetworkSettings"]["Ports"]
    ((port, (binding,)),) = [(port, x) for port, x in ports.items() if x]
    assert (port, binding["HostIp"]) == ("7471/tcp", "127.0.0.1")
    url = f"http://127.0.0.1:{binding['HostPort']}/metrics"
    fetch = f"import urllib.request as x; print(x.urlopen({url!r}).read())"
    on_the_host = ["run", "--rm", "--network", "host", "--entrypoint", "python"]
    assert "proxgrid_" in docker(*on_the_host, f"{PROJECT}:numpy", "-c", fetch)


def test_eight_clients_each_take_another_partition(stack):
    stack.mount()
    del stack.environment["PROXGRID_GATHER"]
    stack.up("nodes=8", clients=8)
    stack.ends()
    (run,) = stack.runs()
    assert (trained(run), weights(run)) == ([names(8)] * 3, [6] * 8)


def test_a_killed_server_resumes_when_it_is_started_again(stack):
    stack.mount()
    stack.up("hold=2")
    stack.says("client", "holding", 2)
    (server,) = stack.containers("server")
    docker("kill", server)
    assert docker("wait", server) == "137\n"
    stack.says("client", "Waiting for the server", 2)
    stack.release()
    docker("start", server)
    stack.ends()
    (run,) = stack.runs()
    assert (starts(run), trained(run), weights(run)) == (2, [names(2)] * 3, [6, 6])


def test_a_client_that_is_cut_off_is_left_out_and_comes_back(stack):
    stack.mount()
    stack.up("hold=2")
    stack.says("client", "holding", 2)
    (cut,) = [x for x in stack.containers("client") if "as client-2" in logs_of(x)]
    docker("network", "disconnect", f"{PROJECT}_default", cut)
    stack.release()
    stack.says("server", "left out client-2")
    docker("network", "connect", f"{PROJECT}_default", cut)
    stack.ends()
    (run,) = stack.runs()
    assert trained(run) == [names(2), names(1), names(2)]
    assert logs_of(cut).count("Connected") == 2


def test_down_and_up_resumes_with_the_same_nodes_and_up_after_the_end_runs_the_new_code(stack):
    app = stack.mount()
    stack.up("hold=2")
    stack.says("client", "holding", 2)
    before = stack.containers()
    stack.up("hold=2")
    assert stack.containers() == before
    stack.compose("down")
    stack.up("hold=2")
    assert not set(stack.containers()) & set(before)
    stack.release()
    stack.ends()
    (app / "probe.py").write_text(PROBE.replace("] += mine", "] -= mine"))
    stack.up("hold=2")
    stack.ends()
    stack.compose("down")
    stack.compose("create", "server")
    first, second = stack.runs()
    assert (starts(first), trained(first), weights(first)) == (2, [names(2)] * 3, [6, 6])
    assert (starts(second), trained(second), weights(second)) == (1, [names(2)] * 3, [-6, -6])


def test_an_app_that_only_its_owner_can_read_runs_under_that_uid(stack):
    app, owner = stack.mount(), os.getuid() or 4321
    os.chown(app, owner, -1)
    app.chmod(0o700)
    refused = ["run", "--rm", "--no-deps", "--entrypoint", "ls", "server", "/app"]
    stack.compose(*refused, code=2)
    stack.environment["PROXGRID_USER"] = f"{owner}:{owner}"
    stack.up("nodes=2")
    stack.ends()
    (run,) = stack.runs()
    assert weights(run) == [6, 6]
    assert (run / "model.safetensors").stat().st_uid == os.getuid()


def test_a_failing_run_is_retried_three_times_from_its_last_round_and_then_stays_down(stack):
    stack.mount()
    stack.up("fail=2")
    stack.ends(code=1, restarts=3)
    (run,) = stack.runs()
    assert (starts(run), len(history(run))) == (4, 1)
