"""examples/node-js, in runs beside Python nodes."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from lab import Process

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/node-js"
MU, LR, EPOCHS = 0.7, 0.01, 2

pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and shutil.which("npm")), reason="needs node and npm on PATH"
)

# Under compression only a node sees the model that a round starts from, so a Python node keeps it.
SPY = """
import numpy as np
from myapp import client_app, server_app
from proxgrid.clientapp import ClientApp
from proxgrid.serverapp.strategy import FedProx

def keep(name, message):
    np.savez(name, *message.content["arrays"].to_numpy_ndarrays())

def keeping(message, context, call_next):
    if context.node_config["name"] == "a":
        keep(f"{message.metadata.message_type}-{message.metadata.group_id}", message)
    return call_next(message, context)

class Keeping(FedProx):
    def aggregate_train(self, server_round, replies):
        for reply in replies:
            if reply.metadata.src_node_name == "js":
                keep(f"js-{server_round}", reply)
        return super().aggregate_train(server_round, replies)

server_app.FedProx, server = Keeping, server_app.app
client = ClientApp(mods=[keeping])
client.train()(client_app.train)
client.evaluate()(client_app.evaluate)
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    installed, wanted = EXAMPLE / "node_modules/.package-lock.json", EXAMPLE / "package-lock.json"
    # Parallel tests share one node_modules.
    with FileLock(tmp_path_factory.getbasetemp().parent / "npm.lock"):
        if not installed.exists() or installed.stat().st_mtime < wanted.stat().st_mtime:
            install = ["ci", "--ignore-scripts", "--no-audit", "--prefer-offline"]
            subprocess.run([shutil.which("npm"), *install], cwd=EXAMPLE, check=True)
    return EXAMPLE / "node.js"


@pytest.fixture
def js(lab, script):
    def start(*arguments):
        command = ["node", script, "--data", "data.json", "--server", lab.address, *arguments]
        log = lab.folder / f"{len(lab.processes)}-js.log"
        lab.processes.append(Process(command, log, cwd=lab.folder))
        return lab.processes[-1]

    return start


def starter(lab, features=60):
    """Puts the numpy starter and device 1's data in the lab, and returns the starter's task."""
    app = shutil.copytree(ROOT / "cli/proxgrid/cli/starters/numpy", lab.folder / "app")
    task, project = app / "myapp/task.py", app / "pyproject.toml"
    task.write_text(task.read_text().replace("CLASSES = 60,", f"CLASSES = {features},"))
    (app / "spy.py").write_text(SPY)
    settings = project.read_text().replace("myapp.server_app:app", "spy:server")
    project.write_text(settings.replace("myapp.client_app:app", "spy:client"))
    data = subprocess.check_output([sys.executable, EXAMPLE / "export_data.py", app, "1"])
    (lab.folder / "data.json").write_bytes(data)
    return runpy.run_path(str(task))


def trained(task, start, mu):
    (x, y), _ = task["load_data"](1)
    weights = start
    for at in [*range(0, len(y), 10)] * EPOCHS:
        slopes = task["gradient"](weights, x[at : at + 10], y[at : at + 10])
        steps = zip(weights, slopes, start, strict=True)
        weights = [w - LR * (slope + mu * (w - anchor)) for w, slope, anchor in steps]
    return weights


# The starter's own model is too small to be compressed.
@pytest.mark.parametrize(("features", "options"), [(60, []), (400, ["--compress", "int8"])])
def test_it_trains_as_numpy_does_beside_python_nodes(lab, js, features, options):
    task = starter(lab, features)
    invitation = lab.invite("--uses", 3)
    config = f"rounds=3 min-nodes=3 mu={MU} lr={LR} epochs={EPOCHS}"
    server = lab.server("--run-config", config, *options, tls=True)
    node = js("--name", "js", "--join", invitation)
    for name in "ab":
        lab.client(name, "--join", invitation, tls=True)
    server.ends()
    assert "The run has ended" in node.ends()
    assert lab.trained() == [["a", "b", "js"]] * 3

    def kept(name):
        with np.load(lab.folder / f"{name}.npz") as file:
            return list(file.values())

    train_data, test_data = task["load_data"](1)
    for number, entry in enumerate(lab.history(), 1):
        start, reply = kept(f"train-{number}"), kept(f"js-{number}")
        for ours, expected in zip(reply, trained(task, start, MU), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-12)
        assert np.abs(reply[0] - trained(task, start, 0)[0]).max() > 1e-4
        tasks = {(x["name"], x["phase"]): x for x in entry["nodes"]}
        assert tasks["js", "train"]["metrics"] == pytest.approx(task["measure"](reply, train_data))
        expected = task["measure"](kept(f"evaluate-{number}"), test_data)
        assert tasks["js", "evaluate"]["metrics"] == pytest.approx(expected)
    ratio = tasks["a", "evaluate"]["bytes_down"] / tasks["js", "evaluate"]["bytes_down"]
    assert ratio < 0.2 if options else ratio > 0.9


def test_a_model_of_several_chunks_comes_back_in_order(lab, js):
    main = "model = ArrayRecord([np.random.rand(2, 100_000), np.random.rand(100_000)])"
    lab.app(main=f"{main}\nnp.save('sent', model['0'].numpy())", nodes=1, rounds=1, lr=0, epochs=1)
    (lab.folder / "data.json").write_text(json.dumps({"train": {"x": [[1, 2]], "y": [0]}}))
    js("--name", "js", "--join", lab.invite())
    lab.server(tls=True).ends()
    assert np.array_equal(lab.model()["0"], np.load(lab.folder / "sent.npy"))


def test_it_keeps_its_secret_for_one_server_until_it_is_revoked(lab, second_lab, js):
    starter(lab)
    assert "give --join" in js().ends(1)
    invitation = lab.invite()
    assert "not a whole invitation" in js("--join", invitation[:-9]).ends(1)
    server = lab.server(tls=True)
    first = js("--name", "js", "--join", invitation)
    first.says("Connected")
    assert (lab.folder / "identity.json").stat().st_mode & 0o777 == 0o600
    first.kill()
    assert "another server" in js("--join", second_lab.invite()).ends(1)

    again = js()
    again.says("Connected")
    server.kill()
    lab.server(tls=True)
    again.says("Connected", times=2)
    lab.start("revoke", "js", "--state", lab.state).ends()
    assert "revoked" in again.ends(1)


def test_another_model_gets_an_error_reply(lab, js):
    starter(lab)
    lab.app(folder="other", nodes=1, rounds=1)
    node = js("--name", "js", "--join", lab.invite())
    assert "on 60 features, not float64[4]" in lab.server(tls=True, app="other").ends(1)
    node.ends()


def test_the_lock_file_names_no_registry():
    packages = json.loads((EXAMPLE / "package-lock.json").read_text())["packages"]
    assert not [name for name, package in packages.items() if "resolved" in package]
