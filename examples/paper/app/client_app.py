"""A device trains for as many epochs as the server says that it has time for."""

import numpy as np
from synthetic import SHUFFLES, descend, load_data

from proxgrid.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from proxgrid.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    seed, device = int(context.run_config["seed"]), int(context.node_config["partition-id"])
    data, _ = load_data(seed, device, bool(context.run_config["iid"]))
    config = message.content["config"]
    rng = np.random.default_rng([seed, SHUFFLES, device, config["server-round"]])
    [start] = message.content["arrays"].to_numpy_ndarrays()
    w = descend(start, data, config["epochs"], config["proximal-mu"], rng)
    context.report_progress(config["epochs"], int(context.run_config["epochs"]))
    metrics = MetricRecord({"num-examples": len(data.y)})
    return Message(RecordDict({"arrays": ArrayRecord([w]), "metrics": metrics}), reply_to=message)
