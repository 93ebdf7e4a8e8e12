"""What each node does with the model that the server sends."""

import numpy as np

from myapp.task import Data, gradient, load_data, measure
from proxgrid.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from proxgrid.clientapp import ClientApp
from proxgrid.clientapp.numpy import ProximalTerm

BATCH_SIZE = 10

app = ClientApp()


def node_data(context: Context) -> tuple[Data, Data]:
    # Every number gives another device's data, so the number of partitions does not matter.
    return load_data(int(context.node_config.get("partition-id", context.node_id)))


@app.train()
def train(message: Message, context: Context) -> Message:
    data, _ = node_data(context)
    weights = message.content["arrays"].to_numpy_ndarrays()
    term = ProximalTerm(weights, message.content["config"].get("proximal-mu", 0.0))
    lr, size = float(context.run_config["lr"]), len(data.y)
    batches = [
        batch
        for _ in range(int(context.run_config["epochs"]))
        for batch in np.split(np.random.permutation(size), range(BATCH_SIZE, size, BATCH_SIZE))
    ]

    for done, batch in enumerate(batches, 1):
        slopes = gradient(weights, data.x[batch], data.y[batch])
        for w, slope, pull in zip(weights, slopes, term.gradient(weights), strict=True):
            w -= lr * (slope + pull)
        context.report_progress(done, len(batches))
        if context.should_stop():  # the round is closing: reply with the work done so far
            break

    metrics = MetricRecord(measure(weights, data))
    content = RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    _, data = node_data(context)
    metrics = MetricRecord(measure(message.content["arrays"].to_numpy_ndarrays(), data))
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
