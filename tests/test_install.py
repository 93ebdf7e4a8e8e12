"""The package as users install it, away from this checkout and without torch."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python, proxgrid = tmp_path / "venv/bin/python", tmp_path / "venv/bin/proxgrid"
    pip = sys.executable, "-m", "pip", "--python", python
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    for source in ([wheel], ["--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}"]):
        run(*pip, "install", "--no-compile", *source, cwd=tmp_path)
        assert "Round 3/3" in run(proxgrid, "demo", "--run-config", "rounds=3", cwd=tmp_path)
    assert len(list(tmp_path.glob(".proxgrid/runs/*/model.safetensors"))) == 2
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert not {"torch", "server", "client", "cli", "proto"} & {x.name for x in packages.iterdir()}
    assert (packages / "proxgrid/v1/grid.proto").exists()
    refused = subprocess.run([proxgrid, "demo", "--template", "torch"], capture_output=True)
    assert b"pip install torch" in refused.stderr
