"""Real proxgrid processes in a scratch folder, and a small app for them to run."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
from safetensors.numpy import load_file

PATIENCE = 120
"""Only a test that fails waits this long."""

CONFIG = {"rounds": 3, "nodes": 2, "size": 4, "timeout": 100.0, "evaluate": 0.0, "fraction": 1.0}

PRELUDE = """
import os, signal, sys, time
from pathlib import Path
import numpy as np
from proxgrid.app import *
from proxgrid.clientapp import ClientApp
from proxgrid.serverapp import ServerApp
from proxgrid.serverapp.strategy import *

LAB = Path(os.environ["LAB"])

def mark(event):
    with (LAB / "events").open("a") as file:
        file.write(f"{event}\\n")

def wait_for(gate):
    while not (LAB / gate).exists():
        time.sleep(0.01)

def first_time(name):
    seen = (LAB / name).exists()
    (LAB / name).touch()
    return not seen
"""

SERVER = """
server = ServerApp()

@server.main()
def main(grid, context):
    config = context.run_config
    nodes = config["nodes"]
    settings = dict(
        fraction_train=config["fraction"], fraction_evaluate=config["evaluate"],
        min_available_nodes=nodes, min_train_nodes=1, min_evaluate_nodes=1,
    )
    strategy = FedProx(**settings)
    model = ArrayRecord([np.zeros(config["size"])])
    options = dict(timeout=config["timeout"])
{main}
    if strategy:
        result = strategy.start(grid, model, config["rounds"], **options)
{after}
"""

CLIENT = """
client = ClientApp()

@client.train()
def train(message, context):
    name = context.node_config.get("name", context.node_config.get("partition-id"))
    config = message.content["config"]
    round = config["server-round"]
    arrays = message.content["arrays"].to_numpy_ndarrays()
    metrics = {{"num-examples": 1}}
    step = 1
    mark(f"{{name}} trains {{round}}")
{train}
    arrays[0] += step
    model = ArrayRecord(dict(zip(message.content["arrays"], arrays)))
    content = RecordDict({{"arrays": model, "metrics": MetricRecord(metrics)}})
    return Message(content, reply_to=message)

@client.evaluate()
def evaluate(message, context):
    mean = message.content["arrays"].to_numpy_ndarrays()[0].mean()
    metrics = MetricRecord({{"num-examples": 1, "mean": mean}})
    return Message(RecordDict({{"metrics": metrics}}), reply_to=message)
"""


def until(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def free_port():
    """Below the range from which outgoing connections take theirs, so that it stays free."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


class Process:
    def __init__(self, command, log, **settings):
        self._log = log
        with log.open("wb") as file:
            self.popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **settings
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def says(self, text, times=1):
        until(lambda: self.output.count(text) >= times or not self.running, repr(text))
        assert self.output.count(text) >= times, self.output

    def ends(self, code=0):
        assert self.popen.wait(PATIENCE) == code, self.output
        return self.output

    def family(self):
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def kill(self, number=signal.SIGKILL):
        assert self.running, self.output
        self.popen.send_signal(number)
        if number == signal.SIGKILL:
            self.popen.wait()


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.state = folder / "server"
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.processes = []
        self.environment = {k: x for k, x in os.environ.items() if not k.startswith("PROXGRID_")}
        self.environment["LAB"] = str(folder)
        folder.mkdir(exist_ok=True)

    def app(self, train="", main="", after="", top="", folder="app", **config):
        """Each node adds `step` to the first array, so the model counts the rounds.

        `train` and `main` are code to run first, which may change the variables of CLIENT and
        SERVER. `top` goes at the end of the module.
        """

        def body(code):
            return textwrap.indent(textwrap.dedent(code), "    ")

        path = self.folder / folder
        path.mkdir(exist_ok=True)
        server = SERVER.format(main=body(main), after=body(after))
        code = PRELUDE + server + CLIENT.format(train=body(train)) + textwrap.dedent(top)
        (path / "probe.py").write_text(code)
        values = "".join(f"{key} = {json.dumps(x)}\n" for key, x in (CONFIG | config).items())
        (path / "pyproject.toml").write_text(
            '[tool.proxgrid.app.components]\nserverapp = "probe:server"\n'
            f'clientapp = "probe:client"\n[tool.proxgrid.app.config]\n{values}'
        )
        return path

    def start(self, *arguments, env=None, prefix=(), **settings):
        log = self.folder / f"{len(self.processes)}-{arguments[0]}.log"
        command = [*prefix, sys.executable, "-m", "proxgrid.cli", *map(str, arguments)]
        environment = self.environment | (env or {})
        self.processes.append(Process(command, log, cwd=self.folder, env=environment, **settings))
        return self.processes[-1]

    def run(self, *arguments, nodes=2, app="app", **settings):
        return self.start(
            "run", app, "--nodes", nodes, "--state", self.state, *arguments, **settings
        )

    def server(self, *arguments, tls=False, app="app", **settings):
        shared = ["--listen", self.address, "--state", self.state, *["--insecure"] * (not tls)]
        return self.start("server", app, *shared, *arguments, **settings)

    def client(self, name, *arguments, via=None, tls=False, app="app", once=True, **settings):
        shared = ["--name", name, "--state", f"state-{name}", "--node-config", f"name='{name}'"]
        shared += ["--server", via.address if via else self.address]
        shared += ["--insecure"] * (not tls) + ["--once"] * once
        return self.start("client", app or "--accept-apps", *shared, *arguments, **settings)

    def clients(self, names="ab", **settings):
        return [self.client(name, **settings) for name in names]

    def invite(self, *arguments):
        return self.start("invite", "--state", self.state, *arguments).ends().strip()

    def open(self, gate):
        (self.folder / gate).touch()

    @property
    def events(self):
        path = self.folder / "events"
        return path.read_text().splitlines() if path.exists() else []

    def sees(self, *events):
        until(lambda: set(events) <= set(self.events), events)

    @property
    def runs(self):
        return sorted(self.state.glob("runs/*"))

    def history(self):
        """The whole lines from round 1 on."""
        path = self.runs[-1] / "history.jsonl" if self.runs else Path("none")
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["round"]]

    def commits(self, round):
        until(lambda: self.runs and self.committed() >= round, f"round {round}")

    def committed(self):
        names = [path.stem for path in self.runs[-1].glob("checkpoints/*.checkpoint")]
        return int(max(names, default="0--1").partition("-")[2])

    def rejected(self):
        """For each round, the reason by node."""
        return [
            {node["name"]: node["rejected"] for node in entry["nodes"] if node["rejected"]}
            for entry in self.history()
        ]

    def trained(self):
        """For each round, the nodes whose training counted."""
        return [
            [x["name"] for x in entry["nodes"] if x["phase"] == "train" and not x["rejected"]]
            for entry in self.history()
        ]

    def model(self):
        return load_file(self.runs[-1] / "model.safetensors")

    def close(self):
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in process.family() if process.running else []:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.popen.wait()
            print(f"--- {process.popen.args[3:]}\n{process.output[-4000:]}")
