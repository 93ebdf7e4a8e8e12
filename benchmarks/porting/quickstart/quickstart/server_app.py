import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from quickstart.task import load_data, make_model, score

app = ServerApp()


def central(server_round, arrays):
    model = make_model()
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord(score(model, load_data(2)))


def plain(metrics_by_round):
    return {number: dict(metrics) for number, metrics in metrics_by_round.items()}


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    result = FedAvg(fraction_evaluate=0.5).start(
        grid=grid,
        initial_arrays=ArrayRecord(make_model().state_dict()),
        train_config=ConfigRecord({"lr": context.run_config["learning-rate"]}),
        num_rounds=context.run_config["num-server-rounds"],
        evaluate_fn=central,
    )
    model = make_model()
    model.load_state_dict(result.arrays.to_torch_state_dict())
    # The counter of batches is left out: Flower makes its mean a float, and proxgrid rounds it.
    state = {k: x.tolist() for k, x in model.state_dict().items() if x.is_floating_point()}
    found = {
        "model": state,
        "train": plain(result.train_metrics_clientapp),
        "evaluate": plain(result.evaluate_metrics_clientapp),
        "central": plain(result.evaluate_metrics_serverapp),
    }
    Path(context.run_config["output"]).write_text(json.dumps(found))
