"""examples/paper, at a very small setting, against a plain simulation of the same experiment."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PAPER = Path(__file__).parents[1] / "examples" / "paper"
synthetic = runpy.run_path(str(PAPER / "app" / "synthetic.py"))
SEED = 3


def plain_sgd(start, x, y, epochs, mu, rng):
    w = start.copy()
    for _ in range(epochs):
        for batch in np.split(rng.permutation(len(y)), range(10, len(y), 10)):
            odds = np.exp(x[batch] @ w)
            error = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[y[batch]]
            w -= 0.01 * (x[batch].T @ error / len(batch) + mu * (w - start))
    return w


def plain_loss(rounds, mu):
    """After rounds that each give the epochs by device."""
    devices = [synthetic["load_data"](SEED, device, False)[0] for device in range(30)]
    w = np.zeros((61, 10))
    for round, work in enumerate(rounds, 1):
        models = []
        for device, epochs in work.items():
            rng = np.random.default_rng([SEED, synthetic["SHUFFLES"], device, round])
            models.append(plain_sgd(w, *devices[device], epochs, mu, rng))
        w = np.average(models, axis=0, weights=[len(devices[device].y) for device in work])
    x, y = map(np.concatenate, zip(*devices, strict=True))
    odds = np.exp(x @ w)
    return -np.log(odds[np.arange(len(y)), y] / odds.sum(axis=1)).mean()


def test_the_experiment_is_the_papers_and_is_not_redone(tmp_path):
    command = [sys.executable, PAPER / "reproduce.py", "--output", tmp_path, "--cases", "90"]
    command += ["--seeds", str(SEED), "--rounds", "2", "--epochs", "3", "--jobs", "3"]
    printed = subprocess.check_output(command, text=True)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")

    works, losses = [], []
    for method, mu in (("drop=true,mu=0.0", 0), ("drop=false,mu=0.0", 0), ("drop=false,mu=1.0", 1)):
        [path] = tmp_path.glob(f"runs/*{method}*/runs/*/history.jsonl")
        history = [json.loads(line) for line in path.read_text().splitlines()[1:]]
        works.append([{int(x["name"][-2:]): int(x["done"]) for x in r["nodes"]} for r in history])
        losses.append(plain_loss(works[-1], mu))
        assert history[-1]["central/loss"] == pytest.approx(losses[-1], rel=1e-9)
    row = next(line for line in printed.splitlines() if "90%" in line)
    assert [cell.split()[0] for cell in row.split("|")[2:5]] == [f"{x:.2f}" for x in losses]

    dropping, keeping, proximal = works
    assert keeping == proximal and len(keeping) == 2
    for dropped, kept in zip(dropping, keeping, strict=True):
        assert len(kept) == 10 and set(kept.values()) == {1, 2, 3}
        assert len(dropped) == 1 and dropped == {k: n for k, n in kept.items() if n == 3}

    assert subprocess.check_output(command, text=True) == printed
    assert len(list(tmp_path.glob("runs/*/runs/*"))) == 3
