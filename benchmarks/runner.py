"""Runs one piece of work on one system, as a server process and a process for each node."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
SYSTEMS = HERE / "systems"
PROXGRID = [sys.executable, "-m", "proxgrid.cli"]
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184", "MALLOC_ARENA_MAX": "1"}
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "GRPC_VERBOSITY": "NONE",
    "no_proxy": "*",
}
SELF_SIGNED = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server "
    "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out chain.pem"
)
VIEWER = """
import contextlib, sys, time, urllib.request
while True:  # as an open dashboard does
    with contextlib.suppress(OSError):
        urllib.request.urlopen(sys.argv[1]).read()
    time.sleep(1)
"""
LIMIT_SECONDS = 900


@dataclass(frozen=True)
class Network:
    host: str = "127.0.0.1"
    on_server: tuple = ()
    on_nodes: tuple = ()
    """What to put before a command to run it there."""


def flower_python():
    """Flower has an environment of its own, which is made on first use."""
    folder = HERE.parent / ".venv-flower"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "flwr==1.42.0"], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def commands(system, address, nodes, folder, options):
    if not system.startswith("proxgrid"):
        if "TLS" in system:
            subprocess.run(SELF_SIGNED.split(), cwd=folder, check=True, capture_output=True)
        python = flower_python() if "Flower" in system else sys.executable
        server = [
            python,
            SYSTEMS / ("on_flower.py" if "Flower" in system else "on_grpc.py"),
            address,
        ]
        return server, [[*server, str(node)] for node in range(nodes)]
    secure, join = ["--insecure"], ["--insecure"]
    if system.endswith("TLS"):
        invite = [*PROXGRID, "invite", "--uses", str(nodes)]
        secure, join = [], ["--join", subprocess.check_output(invite, cwd=folder, text=True)]
    client = [*PROXGRID, "client", SYSTEMS, "--server", address, "--once", *join]
    return [*PROXGRID, "server", SYSTEMS, "--listen", address, *secure, *options], [
        [*client, "--name", f"n{node}", "--node-config", f"node={node}"] for node in range(nodes)
    ]


def measure(system, work, *options, network=None, client_memory=False, meanwhile=None):
    """Mean seconds a round, and peak bytes. Watching a client's memory disturbs the timing."""
    network, port = network or Network(), free_port()
    environment = os.environ | QUIET | (TUNED if "tuned" in system else {})
    environment["BENCHMARK_WORK"] = json.dumps(dataclasses.asdict(work))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=HERE, prefix=".run-")))

        def start(name, command):
            with (folder / f"{name}.log").open("w") as log:
                process = subprocess.Popen(
                    command, cwd=folder, env=environment, stdout=log, stderr=log
                )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        if "watched" in system:
            page = f"127.0.0.1:{free_port()}"
            options = (*options, "--dashboard", page)
            start("viewer", [sys.executable, "-c", VIEWER, f"http://{page}/data"])
        serve, trainers = commands(system, f"{network.host}:{port}", work.nodes, folder, options)
        server = start("server", [*network.on_server, *serve])
        deadline = time.monotonic() + LIMIT_SECONDS
        while server.poll() is None and not _listens(server.pid, port):
            time.sleep(0.05)
        nodes = [start(i, [*network.on_nodes, *command]) for i, command in enumerate(trainers)]
        if meanwhile:
            stack.enter_context(meanwhile())
        client_bytes = 0
        while server.poll() is None and time.monotonic() < deadline:
            if client_memory:
                client_bytes = max(client_bytes, family_pss(nodes[0].pid))
            time.sleep(0.02 if client_memory else 0.2)
        if server.returncode != 0:
            sys.exit(f"{system} failed:\n{(folder / 'server.log').read_text()[-3000:]}")
        return json.loads((folder / "result.json").read_text()) | {"client_bytes": client_bytes}


def family_pss(pid):
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(x.memory_full_info().pss for x in [process, *process.children(recursive=True)])
    return 0


def _listens(pid, port):
    with contextlib.suppress(OSError):
        tables = "".join(path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*"))
        return any(f":{port:04X} " in line and " 0A " in line for line in tables.splitlines())
    return False
