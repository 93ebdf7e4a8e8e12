"""`proxgrid run --ray` on a two-node cluster, in a network namespace that has only loopback."""

import contextlib
import importlib.util
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from lab import Process, alive, until

HEAD = "127.0.0.1:6379"

CLUSTER = """
import subprocess, time
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
from ray.cluster_utils import Cluster

cluster = Cluster()
node = dict(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=2, include_dashboard=False)
cluster.add_node(gcs_server_port=6379, **node)
cluster.add_node(**node)
print("The cluster is up", flush=True)
time.sleep(3600)
"""

SHAKE_HANDS = """
import psutil, ssl, sys
[stream] = psutil.Process(int(sys.argv[1])).net_connections("tcp")
print(ssl.get_server_certificate(("127.0.0.1", stream.raddr.port)))
"""

# Each node's step depends on its seed, its config and its context.state.
TRAIN = """
import json
seen = context.state.setdefault("seen", MetricRecord({"rounds": 0}))
seen["rounds"] += 1
step = np.random.normal(size=4) * (name + seen["rounds"])
place = {"pid": os.getpid(), "file": __file__, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
(LAB / f"place-{name}").write_text(json.dumps(place))
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        # Without this file, the head asks three clouds' metadata services where it is, even with
        # usage statistics and the dashboard off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        self.shared = {"HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_AUTH_MODE": "token"}
        self.shared["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        environment = {
            "RAY_USAGE_STATS_ENABLED": "0",
            # The head reports even that reporting is off.
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "no_proxy": "*",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "CUDA_VISIBLE_DEVICES": "5,7",  # Ray takes our word that they exist
            "TMPDIR": str(folder),
            "LAB": str(folder),
        }
        self.process = Process(
            ["unshare", "-rn", sys.executable, "-c", CLUSTER],
            folder / "log",
            env=os.environ | self.shared | environment,
        )
        pid = str(self.process.popen.pid)
        self.enter = ["nsenter", "-t", pid, "-U", "-n", "--preserve-credentials"]

    def run(self, lab, *arguments, **settings):
        arguments = ["--ray", HEAD, "--workers", 2, *arguments]
        return lab.run(*arguments, prefix=self.enter, env=self.shared, **settings)

    def places(self, count):
        return [json.loads((self.folder / f"place-{i}").read_text()) for i in range(count)]

    def left_on_disk(self, count):
        files = [Path(place["file"]) for place in self.places(count)]
        return [x for x in self.folder.glob("proxgrid-*") if any(x in f.parents for f in files)]

    def start_stuck_run(self, lab):
        """Gives the run, and each of its workers with its ancestors: launcher, actor, raylet."""
        marks = [self.folder / f"stuck-{i}" for i in range(2)]
        for mark in marks:
            mark.unlink(missing_ok=True)
        lab.app(train=TRAIN + '(LAB / f"stuck-{name}").touch()\nwait_for("never")')
        # A shell's background jobs, and so their children, ignore SIGINT.
        run = self.run(lab, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        until(lambda: all(map(Path.exists, marks)) or not run.running)
        assert run.running, run.output
        workers = [psutil.Process(place["pid"]) for place in self.places(2)]
        return run, [[worker, *worker.parents()] for worker in workers]

    def packets_with_no_route(self):
        lines = Path(f"/proc/{self.process.popen.pid}/net/snmp").read_text().splitlines()
        return int(dict(zip(lines[0].split(), lines[1].split(), strict=True))["OutNoRoutes"])


@pytest.fixture(scope="module")
def cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    if subprocess.run("unshare -rn ip link set lo up && nsenter -V", shell=True).returncode:
        pytest.skip("needs network namespaces")
    # pytest's folders have paths too long for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.process.says("The cluster is up")
            yield cluster
        finally:
            for member in cluster.process.family() if cluster.process.running else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            cluster.process.popen.wait()


def error_of(process, code=1):
    output = process.ends(code)
    assert output.count("Error: ") == 1 and "Traceback" not in output, output
    return output[output.index("Error: ") :]


def test_a_run_on_ray_equals_a_local_one(lab, second_lab, cluster):
    for each in (lab, second_lab):
        each.app(train=TRAIN)
    local = second_lab.run("--seed", 3, nodes=5)
    cluster.run(lab, "--seed", 3, "--ray-gpus", 2, nodes=5).ends()
    local.ends()
    assert lab.trained() == [[f"node-{i}" for i in range(5)]] * 3
    assert lab.model()["0"].tobytes() == second_lab.model()["0"].tobytes()
    places = cluster.places(5)
    assert len({place["pid"] for place in places}) == 2
    assert all(sorted(place["gpus"].split(",")) == ["5", "7"] for place in places)
    assert all(place["file"].startswith(f"{cluster.folder}/proxgrid-") for place in places)
    assert not cluster.left_on_disk(5)
    assert cluster.packets_with_no_route() == 0


def test_hosts_are_spread_use_tls_and_end_with_ctrl_c(lab, cluster):
    run, lines = cluster.start_stuck_run(lab)
    assert lines[0][3] != lines[1][3], "each host has a Ray node of its own"
    shake_hands = [*cluster.enter, sys.executable, "-c", SHAKE_HANDS, str(lines[0][1].pid)]
    assert b"BEGIN CERTIFICATE" in subprocess.check_output(shake_hands)
    run.kill(signal.SIGINT)
    assert "Error" not in run.ends(130)
    until(lambda: not alive([process for line in lines for process in line[:3]]))
    assert not cluster.left_on_disk(2)
    assert json.loads((lab.runs[-1] / "run.json").read_text())["status"] == "interrupted"


def test_a_dead_host_ends_the_run(lab, cluster):
    run, lines = cluster.start_stuck_run(lab)
    lines[1][2].kill()
    assert "the Ray host of node-1 died" in error_of(run)
    until(lambda: not alive([process for line in lines for process in line[:3]]))


def test_a_cluster_without_room(lab, cluster):
    lab.app()
    error = error_of(cluster.run(lab, "--ray-gpus", 3, "--ray-wait", 1))
    assert "no room for 2 × (1 CPUs and 3 GPUs on one machine)" in error
    assert "of 4 GPUs are free" in error


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("--ray {}", 1, "no Ray cluster answers at 127.0.0.1"),
        ("--ray ray://{}", 1, "the head's HOST:PORT"),
        ("--ray {} --ray-gpus 1.5", 1, "whole number"),
        ("--ray-gpus 1", 2, "need --ray"),
    ],
)
def test_wrong_options(lab, arguments, code, said):
    lab.app()
    assert said in error_of(lab.run(*arguments.format(lab.address).split()), code)


def test_without_ray(lab):
    lab.app()
    # `python -m` looks in the current folder first.
    (lab.folder / "ray.py").write_text("raise ModuleNotFoundError(name='ray')")
    with socket.create_server(("127.0.0.1", lab.port)):
        assert "pip install 'proxgrid[ray]'" in error_of(lab.run("--ray", lab.address))
