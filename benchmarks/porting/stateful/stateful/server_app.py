import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    initial, rounds = ArrayRecord([np.zeros(1)]), context.run_config["rounds"]
    result = FedAvg(fraction_evaluate=0.0).start(grid, initial, rounds)
    found = {
        "slope": result.arrays["0"].numpy().item(),
        "train": {number: dict(x) for number, x in result.train_metrics_clientapp.items()},
    }
    Path(context.run_config["output"]).write_text(json.dumps(found))
