"""docs/deploy.md and deploy/, as they are written."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from lab import Process, until

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/deploy.md").read_text()
BIN = Path(sys.executable).parent
HOSTS = {"server": "10.0.0.1", "ada": "10.0.0.2", "bob": "10.0.0.3"}
INVITATION = "pg1_..."


def run(command, **settings):
    done = subprocess.run(shlex.split(command), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def machines(lab):
    """Starts a command on a host, which has its own address, host name and folder."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need Linux, root and iproute2")
    spaces = {host: f"proxgrid-{os.getpid()}-{host}" for host in HOSTS}
    hub, made = spaces["server"], []
    environment = lab.environment | {"PATH": f"{BIN}:{os.environ['PATH']}"}

    def start(host, command):
        enter = ["ip", "netns", "exec", spaces[host], "unshare", "--uts", "sh", "-c"]
        script = f"hostname {host} && exec {command}"
        log = lab.folder / f"{len(lab.processes)}-{host}.log"
        lab.processes.append(
            Process(
                [*enter, script],
                log,
                cwd=lab.folder / host,
                env=environment,
                # A suite that runs in the background would pass on its deafness to Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return lab.processes[-1]

    try:
        for host, space in spaces.items():
            (lab.folder / host).mkdir()
            run(f"ip netns add {space}")
            made.append(space)
            if space == hub:
                run(f"ip -n {hub} link add eth0 type bridge")
            else:
                run(f"ip -n {hub} link add {host} type veth peer name eth0 netns {space}")
                run(f"ip -n {hub} link set {host} master eth0 up")
            run(f"ip -n {space} address add {HOSTS[host]}/24 dev eth0")
            run(f"ip -n {space} link set eth0 up")
            run(f"ip -n {space} link set lo up")
        yield start
    finally:
        for space in made:
            run(f"ip netns delete {space}")


def steps():
    """The host, the command and the lines of output of each prompt on the page."""
    for block in re.findall(r"```console\n(.*?)```", PAGE, re.S):
        for step in re.split(r"^(?=\w+\$ )", block, flags=re.M)[1:]:
            typed, *shown = step.splitlines()
            yield *typed.split("$ ", 1), shown


def test_the_steps_for_lab_machines_work_between_three_hosts(lab, machines):
    home = lab.folder / "server"
    new = "openssl req -x509 -newkey rsa:2048 -nodes -days 1"
    run(f"{new} -subj /CN=root -keyout root.key -out root.crt", cwd=home)
    signed = "-CA root.crt -CAkey root.key -addext subjectAltName=DNS:fl.site.example"
    run(f"{new} {signed} -subj /CN=fl -keyout server.key -out server.crt", cwd=home)

    # Each host has one terminal, so a command waits for the one before it.
    busy, failed, invitation = {}, [], ""
    for host, command, shown in steps():
        before = busy.pop(host, None)
        if command == "^C":
            before.kill(signal.SIGINT)
            before.ends(130)
            continue
        if before:
            until(lambda: not before.running, f"{host}'s prompt")  # noqa: B023
            failed += [(host, before.output)] if before.popen.returncode else []
        process = busy[host] = machines(host, command.replace(INVITATION, invitation))
        for line in shown:
            process.says(line.removesuffix("..."))
        if shown == [INVITATION]:
            invitation = process.ends().strip()
    busy["server"].ends()

    ((host, output),) = failed
    assert host == "bob" and "was revoked" in output
    assert not (home / "site/tls.pem").exists()
    for lab.state, count in ((home / ".proxgrid", 3), (home / "site", 1)):
        assert len(list(lab.state.glob("runs/*/model.safetensors"))) == count
        assert lab.trained() == [["ada", "bob"]] * 30


def unit(name):
    return (ROOT / f"deploy/systemd/proxgrid-{name}.service").read_text()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("name", ["server", "client"])
def test_systemd_finds_no_fault_in_a_unit(name, tmp_path):
    path = tmp_path / f"proxgrid-{name}.service"
    # It checks that the program exists, and only warns of a setting that it cannot read.
    path.write_text(unit(name).replace("/opt/proxgrid/bin", str(BIN)))
    assert path.name not in run(f"systemd-analyze verify {path}")
    run(f"systemd-analyze security --offline=true --threshold=25 {path}")


def test_the_units_commands_serve_a_run_and_stop_with_a_status_that_they_accept(lab):
    def start(name, **settings):
        text = unit(name).replace("%S", str(lab.folder))
        pairs = " ".join(re.findall("^Environment=(.*)", text, re.M)).split()
        arguments = re.search("^ExecStart=(.*)", text, re.M)[1].split()[1:]
        return lab.start(*arguments, env=dict(x.split("=") for x in pairs) | settings)

    def stop(name, process):
        process.kill(signal.SIGTERM)
        process.ends(int(re.search(r"^SuccessExitStatus=(\d+)", unit(name), re.M)[1]))

    lab.state = lab.folder / "proxgrid-server"
    server = start("server", PROXGRID_APP=str(lab.app(nodes=1)), PROXGRID_LISTEN=lab.address)
    server.says("Listening")
    client_env = re.search(r"```ini\n(.*?)```", PAGE, re.S)[1].replace(INVITATION, lab.invite())
    client = start("client", **dict(line.split("=", 1) for line in client_env.split()))
    server.ends()
    assert len(lab.history()) == 3
    client.says("The run has ended")
    stop("client", client)
    server = start("server", PROXGRID_APP="app", PROXGRID_LISTEN=lab.address)
    server.says("Waiting for nodes")
    stop("server", server)


def manifests():
    paths = (ROOT / "deploy/kubernetes").glob("*.yaml")
    return {x["kind"]: x for path in paths for x in yaml.safe_load_all(path.read_text())}


def test_the_manifests_match_the_kubernetes_schema():
    found = manifests()
    assert set(found) == {"Service", "PersistentVolumeClaim", "Job", "StatefulSet", "Pod"}
    for manifest in found.values():
        kubernetes_validate.validate(manifest, "1.34", strict=True)
    found["Job"]["spec"]["template"]["spec"]["containers"][0]["arguments"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(found["Job"], "1.34", strict=True)


def test_the_pods_arguments_serve_a_run(lab):
    def arguments(kind):
        (container,) = manifests()[kind]["spec"]["template"]["spec"]["containers"]
        return ["app" if x == "/app" else x for x in container["args"]]

    lab.start("new", "app", "--template", "numpy").ends()
    names = [f"client-{i}" for i in range(manifests()["StatefulSet"]["spec"]["replicas"])]
    server = lab.start(*arguments("Job"), "--state", lab.state, "--listen", lab.address)
    join = {"PROXGRID_JOIN": lab.invite("--uses", len(names), "--address", lab.address)}
    for name in names:
        lab.start(*arguments("StatefulSet"), "--name", name, "--state", name, env=join)
    server.ends()
    assert lab.trained() == [names] * 30
