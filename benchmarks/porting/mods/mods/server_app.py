import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()
found = {}


@app.lifespan()
def lifespan(context):
    found["server"] = ["enter"]
    yield
    found["server"].append("exit")
    Path(context.run_config["output"]).write_text(json.dumps(found))


@app.main()
def main(grid, context):
    found["server"].append("main")
    result = FedAvg(fraction_evaluate=0.0).start(grid, ArrayRecord([np.zeros(2)]), num_rounds=1)
    found["w"] = result.arrays.to_numpy_ndarrays()[0].tolist()
    found["train"] = dict(result.train_metrics_clientapp[1])
    queries = [Message(RecordDict(), node, MessageType.QUERY) for node in grid.get_node_ids()]
    found["nodes"] = [x.content["trace"]["events"] for x in grid.send_and_receive(queries)]
