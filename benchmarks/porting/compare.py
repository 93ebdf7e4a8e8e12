"""Runs each app here on Flower and, after the rename alone, on proxgrid, and compares the results.

Flower runs as a SuperLink and two SuperNodes on 127.0.0.1. Each app writes its results as JSON.
"""

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
APPS = sorted(path.parent for path in HERE.glob("*/pyproject.toml"))
NODES = 2
TOLERANCE = 1e-5
"""Flower averages float32 models in float32, and training carries the rounding on."""


def ported(app, folder):
    """A copy of the app with the word flwr replaced by proxgrid."""
    copy = shutil.copytree(app, folder / app.name)
    for path in [*copy.rglob("*.py"), copy / "pyproject.toml"]:
        path.write_text(re.sub(r"\bflwr\b", "proxgrid", path.read_text()))
    return copy


def gap(ours, theirs):
    """The largest difference between two floats in the same place; infinite if all else differs."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return max((gap(ours[key], theirs[key]) for key in ours), default=0.0)
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return max(map(gap, ours, theirs), default=0.0)
    if isinstance(ours, float) and isinstance(theirs, float) and math.isfinite(ours - theirs):
        return abs(ours - theirs)
    return 0.0 if ours == theirs else math.inf


def result_of(command, folder, environment):
    output = folder / "result.json"
    command = [*command, "--run-config", f"output='{output}'"]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    if done.returncode or not output.exists():
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return json.loads(output.read_text())


def on_proxgrid(app, folder):
    command = [sys.executable, "-m", "proxgrid.cli", "run", ported(app, folder)]
    return result_of([*command, "--nodes", str(NODES), "--state", "state"], folder, os.environ)


def on_flower(app, folder, python):
    from runner import QUIET, free_port

    tools, port = python.absolute().parent, free_port()
    environment = os.environ | QUIET | {"FLWR_HOME": str(folder / "home")}
    environment["PATH"] = f"{tools}{os.pathsep}{environment['PATH']}"
    (folder / "home").mkdir()
    (folder / "home/config.toml").write_text(
        '[superlink]\ndefault = "here"\n'
        f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "flower.log").open("w"))

        def start(program, port, *arguments):
            command = [tools / program, "--insecure", "--host", "127.0.0.1", "--port", str(port)]
            process = psutil.Popen(
                [*command, *arguments], cwd=folder, env=environment, stdout=log, stderr=log
            )
            stack.callback(end, process)
            return process

        link = start("flower-superlink", port, "--disable-runtime-dependency-installation")
        while not listens(port):
            if link.poll() is not None:
                raise RuntimeError(f"the SuperLink failed:\n{Path(log.name).read_text()}")
            time.sleep(0.2)
        for node in range(NODES):
            config = f"partition-id={node} num-partitions={NODES}"
            dial = ["--superlink", f"127.0.0.1:{port}", "--node-config", config]
            start("flower-supernode", free_port(), *dial)
        # `flwr run` rewrites a pyproject.toml that has a federations table.
        copy = shutil.copytree(app, folder / app.name)
        return result_of([tools / "flwr", "run", copy, "here", "--stream"], folder, environment)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def end(process):
    if process.poll() is None:
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def flower_with_torch():
    from runner import flower_python

    python = flower_python()
    subprocess.run([python, "-m", "pip", "install", "-q", "torch==2.13.0"], check=True)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("apps", nargs="*", type=Path, default=APPS, help="folders; by default all")
    parser.add_argument("--flower-python", type=Path, help="one that has flwr 1.42 and torch")
    parser.add_argument(
        "--save", action="store_true", help="keep Flower's results in expected.json"
    )
    options = parser.parse_args()
    python, worst = options.flower_python or flower_with_torch(), 0.0
    for app in options.apps:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            theirs, ours = on_flower(app, Path(first), python), on_proxgrid(app, Path(second))
        difference = gap(ours, theirs)
        print(f"{app.name:12} largest difference {difference:.2g}", flush=True)
        if difference > TOLERANCE:
            print(f"  Flower:   {theirs}\n  proxgrid: {ours}", flush=True)
        elif options.save:
            (app / "expected.json").write_text(json.dumps(theirs) + "\n")
        worst = max(worst, difference)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))
    main()
