import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(msg, context):
    partition, config = context.node_config["partition-id"], msg.content["config"]
    target = np.array([1.0, -2.0, 0.5]) + 3 * partition
    received = msg.content["arrays"]["w"].numpy()
    w = received.copy()
    for _ in range(5):
        w -= config["lr"] * (w - target + config["proximal-mu"] * (w - received))
    metrics = {
        "num-examples": 10 + 7 * partition,
        "loss": float(np.sum((w - target) ** 2)),
        "round": config["server-round"],
    }
    arrays = ArrayRecord({"w": Array(ndarray=w)})
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord(metrics)}), reply_to=msg)
