import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(msg, context):
    partition, state = context.node_config["partition-id"], context.state
    x = np.linspace(0, 1, 20 + 10 * partition)
    y = 2 * x + 5 * partition
    if "bias" not in state:
        state["bias"] = ArrayRecord(numpy_ndarrays=[np.zeros(1)])
        state.metric_records["log"] = MetricRecord({"losses": []})
    (slope,), (bias,) = msg.content["arrays"].to_numpy_ndarrays(), state["bias"].to_numpy_ndarrays()
    for _ in range(4):
        error = slope * x + bias - y
        slope, bias = slope - 0.5 * np.mean(error * x), bias - 0.5 * np.mean(error)
    state["bias"] = ArrayRecord([bias])
    state["log"]["losses"].append(float(np.mean(error**2)))
    metrics = {"num-examples": len(x), "bias": bias.item(), "losses": list(state["log"]["losses"])}
    content = RecordDict({"arrays": ArrayRecord([slope]), "metrics": MetricRecord(metrics)})
    return Message(content, reply_to=msg)
