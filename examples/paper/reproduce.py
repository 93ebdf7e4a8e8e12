"""Run the straggler experiment of arXiv 1812.06127 through `proxgrid run`, and draw its figure."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from app.synthetic import DEVICES, Values, load_data
from matplotlib.figure import Figure

APP = Path(__file__).parent / "app"
MOST_EXAMPLES = 15_000


@dataclass(frozen=True)
class Run:
    """The app's run config."""

    iid: bool
    stragglers: int
    drop: bool
    mu: float
    seed: int
    rounds: int
    epochs: int

    @property
    def pairs(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in asdict(self).items()]

    def folder(self, output: Path) -> Path:
        return output / "runs" / ",".join(self.pairs)


@dataclass(frozen=True)
class Case:
    iid: bool
    stragglers: int

    def __str__(self) -> str:
        data = "Synthetic IID" if self.iid else "Synthetic(1, 1)"
        return f"{data}, {self.stragglers * 10}% stragglers"


@dataclass(frozen=True)
class Method:
    name: str
    drop: bool
    mu: float
    colour: str


CASES = {"90": Case(False, 9), "0": Case(False, 0), "50": Case(False, 5), "iid": Case(True, 9)}
METHODS = [
    Method("FedAvg", True, 0.0, "#e69f00"),
    Method("FedProx, mu = 0", False, 0.0, "#cc79a7"),
    Method("FedProx, mu = 1", False, 1.0, "#0072b2"),
]

Curves = dict[Case, dict[Method, Values]]
"""Each array is seeds × rounds × (training loss, test accuracy)."""


def affordable_seeds() -> Iterator[int]:
    """Sizes have so long a tail that one seed can cost more than ten others together."""
    for seed in itertools.count():
        if sum(len(load_data(seed, k, False)[0].y) for k in range(DEVICES)) <= MOST_EXAMPLES:
            yield seed


def curve_of(run: Run, output: Path) -> Values:
    """A finished run is read, and an interrupted one resumes."""
    state = run.folder(output)
    curve = state / "curve.json"
    if not curve.exists():
        state.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "proxgrid.cli", "run", str(APP), "--state", str(state)]
        command += ["--nodes", str(DEVICES), "--workers", "1", "--run-config", " ".join(run.pairs)]
        # The arrays are too small to gain from threads; the cores go to other runs.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        with (state / "log").open("a") as log:
            if subprocess.run(command, stdout=log, stderr=log, env=environment).returncode:
                raise SystemExit(f"a run failed; see {log.name}")
        history = max(state.glob("runs/*/history.jsonl")).read_text().splitlines()
        points = [(x["central/loss"], x["central/accuracy"]) for x in map(json.loads, history)]
        draft = curve.with_suffix(".draft")
        draft.write_text(json.dumps(points))
        draft.replace(curve)
        print("Finished", *run.pairs, file=sys.stderr)
    return np.array(json.loads(curve.read_text()))


def table(curves: Curves) -> str:
    """Loss and accuracy over the last tenth of the rounds: the seeds' mean and their spread."""
    rows = [["Case", *(method.name for method in METHODS)], ["---"] * (1 + len(METHODS))]
    for case, methods in curves.items():
        rows.append([str(case)])
        for values in methods.values():
            ends = values[:, -max(1, (values.shape[1] - 1) // 10) :].mean(axis=1) * (1, 100)
            mean, spread = ends.mean(axis=0), ends.std(axis=0)
            rows[-1].append(f"{mean[0]:.2f} ± {spread[0]:.2f} / {mean[1]:.1f} ± {spread[1]:.1f}%")
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(max(2.8 * len(curves), 5.5), 4.6), layout="constrained")
    axes = figure.subplots(2, len(curves), sharex=True, sharey="row", squeeze=False)
    cases = sorted(curves, key=lambda case: (case.iid, case.stragglers))
    for case, (top, bottom) in zip(cases, axes.T, strict=True):
        for method, values in curves[case].items():
            mean = values.mean(axis=0)
            top.plot(mean[:, 0], color=method.colour, linewidth=0.9, label=method.name)
            bottom.plot(100 * mean[:, 1], color=method.colour, linewidth=0.9)
        top.set_title(str(case), fontsize=10)
        bottom.set_xlabel("Round")
    axes[0, 0].set(ylabel="Training loss", ylim=(0, None))
    axes[1, 0].set(ylabel="Test accuracy, %", ylim=(0, 100))
    legend = axes[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(METHODS), frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="default to one seed, 50 rounds and 90%% stragglers")
    add("--cases", nargs="+", choices=CASES, help="percentages of stragglers, or iid (all four)")
    add("--seeds", nargs="+", type=int, help="(the first five whose data are not very large)")
    add("--rounds", type=int, help="(200)")
    add("--epochs", type=int, default=20, help="(20)")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="runs at a time (one a core)")
    add("--output", type=Path, default=Path("results/paper"), help="(results/paper)")
    given = parser.parse_args()
    cases = [CASES[name] for name in given.cases or (["90"] if given.quick else CASES)]
    seeds = given.seeds or list(itertools.islice(affordable_seeds(), 1 if given.quick else 5))
    rounds = (50 if given.quick else 200) if given.rounds is None else given.rounds
    if min(seeds) < 0 or min(rounds, given.jobs) < 1 or given.epochs < 2:
        parser.error("--seeds start at 0, --rounds and --jobs at 1, and --epochs at 2")

    def run(case: Case, method: Method, seed: int) -> Run:
        found = Run(case.iid, case.stragglers, method.drop, method.mu, seed, rounds, given.epochs)
        # With no one to drop, FedAvg is the same run as mu = 0.
        return found if case.stragglers else replace(found, drop=False)

    runs = dict.fromkeys(run(c, m, seed) for c in cases for seed in seeds for m in METHODS)
    with ThreadPoolExecutor(given.jobs) as pool:
        done = dict(zip(runs, pool.map(lambda x: curve_of(x, given.output), runs), strict=True))
    curves = {
        case: {m: np.array([done[run(case, m, seed)] for seed in seeds]) for m in METHODS}
        for case in cases
    }
    draw(curves, given.output / "figure.png")
    print(f"Training loss / test accuracy, on seeds {seeds}:\n\n{table(curves)}")
    print(f"The figure is in {given.output / 'figure.png'}")


if __name__ == "__main__":
    main()
