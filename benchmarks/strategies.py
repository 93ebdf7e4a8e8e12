"""Time `aggregate_train` of each strategy, beside Flower's.

    python benchmarks/strategies.py --flower-python /path/to/venv/bin/python

Both sides get the same replies, already in memory, and each runs in a process of its own. A figure
is the median over the rounds after the first, so that server optimizers have their state.
"""

import argparse
import importlib
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from types import ModuleType
from typing import Any

import numpy as np

STRATEGIES: dict[str, dict[str, float]] = {
    "FedAvg": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedAvgM": {"server_momentum": 0.9},
    "FedAdam": {},
    "FedYogi": {},
    "FedAdagrad": {},
    "FedMedian": {},
    "FedTrimmedAvg": {},
    "Krum": {"num_malicious_nodes": 3},
    "MultiKrum": {"num_malicious_nodes": 3, "num_nodes_to_select": 8},
}


def random_model(app: ModuleType, seed: int, options: argparse.Namespace) -> Any:
    rng = np.random.default_rng(seed)
    size = int(options.megabytes * 1e6 / 4 / options.arrays)
    return app.ArrayRecord([rng.standard_normal(size, np.float32) for _ in range(options.arrays)])


def reply(app: ModuleType, node: int, model: Any) -> Any:
    """With a record of its own, since some of Flower's strategies empty the ones they are given."""
    metrics = app.MetricRecord({"num-examples": 100 + 7 * node, "loss": 1 / node})
    metadata = app.Metadata(
        run_id=1,
        message_id="",
        src_node_id=node,
        dst_node_id=0,
        reply_to_message_id="",
        group_id="",
        created_at=time.time(),
        ttl=3600.0,
        message_type="train",
    )
    content = app.RecordDict({"arrays": app.ArrayRecord(dict(model)), "metrics": metrics})
    return app.Message(content=content, metadata=metadata)


def measure(package: str, options: argparse.Namespace) -> dict[str, float]:
    app = importlib.import_module(f"{package}.app")
    strategies = importlib.import_module(f"{package}.serverapp.strategy")
    logging.disable(logging.WARNING)
    models = {node: random_model(app, node, options) for node in range(1, options.nodes + 1)}
    medians = {}
    for name in options.only:
        # With a fraction of 0, configure_train notes the model and needs no Grid.
        strategy = getattr(strategies, name)(fraction_train=0.0, **STRATEGIES[name])
        model, seconds = random_model(app, 0, options), []
        for number in range(1, options.rounds + 2):
            strategy.configure_train(number, model, app.ConfigRecord(), None)
            replies = [reply(app, node, trained) for node, trained in models.items()]
            started = time.perf_counter()
            arrays, _ = strategy.aggregate_train(number, replies)
            seconds.append(time.perf_counter() - started)
            if arrays is None:
                raise SystemExit(f"{package}'s {name} gave no model")
        medians[name] = statistics.median(seconds[1:])
    return medians


def in_process(python: str, package: str) -> dict[str, float]:
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    command = [python, __file__, *sys.argv[1:], "--side", package]
    medians: dict[str, float] = json.loads(subprocess.check_output(command, env=os.environ | quiet))
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each strategy's aggregate_train.")
    parser.add_argument("--flower-python", metavar="PATH", help="a Python that has flwr")
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--megabytes", type=float, default=45, help="of each reply")
    parser.add_argument("--arrays", type=int, default=60, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3, help="that are timed")
    parser.add_argument("--only", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options.side, options)))
        return
    ours = in_process(sys.executable, "proxgrid")
    theirs = in_process(options.flower_python, "flwr") if options.flower_python else {}
    print(f"{options.nodes} replies of {options.megabytes:g} MB in {options.arrays} arrays\n")
    print("| Strategy | proxgrid, ms | Flower, ms | Speed-up |\n|---|---|---|---|")
    for name, seconds in ours.items():
        other = f"{1e3 * theirs[name]:.2f} | {theirs[name] / seconds:.1f}×" if theirs else "|"
        print(f"| {name} | {1e3 * seconds:.2f} | {other} |")


if __name__ == "__main__":
    main()
