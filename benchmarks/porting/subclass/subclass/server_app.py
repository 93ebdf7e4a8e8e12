import json
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedProx

app = ServerApp()


class Decaying(FedProx):
    def __init__(self, decay, **settings):
        super().__init__(**settings)
        self.decay = decay
        self.losses = []

    def configure_train(self, server_round, arrays, config, grid):
        if server_round > 1:
            config["lr"] *= self.decay
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        self.losses.append(sorted(x.content["metrics"]["loss"] for x in replies if x.has_content()))
        arrays, metrics = super().aggregate_train(server_round, replies)
        metrics["norm"] = float(np.linalg.norm(arrays["w"].numpy()))
        return arrays, metrics


def worst(contents, weighted_by_key):
    records = [next(iter(content.metric_records.values())) for content in contents]
    return MetricRecord({key: max(x[key] for x in records) for key in ("loss", "round")})


@app.main()
def main(grid, context):
    config = context.run_config
    strategy = Decaying(
        config["schedule.decay"], proximal_mu=0.5, fraction_evaluate=0, train_metrics_aggr_fn=worst
    )
    initial = ArrayRecord({"w": Array(np.zeros(3))})
    result = strategy.start(grid, initial, train_config=ConfigRecord({"lr": config["schedule.lr"]}))
    found = {
        "w": result.arrays["w"].numpy().tolist(),
        "losses": strategy.losses,
        "train": {number: dict(x) for number, x in result.train_metrics_clientapp.items()},
    }
    Path(config["output"]).write_text(json.dumps(found))
