import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def column(context):
    partition = context.node_config["partition-id"]
    return np.sin(np.arange(100 + 50 * partition)) * (1 + partition) + partition


@app.query("extent")
def extent(msg, context):
    values = column(context)
    metrics = MetricRecord({"low": float(values.min()), "high": float(values.max())})
    return Message(RecordDict({"extent": metrics}), reply_to=msg)


@app.query("histogram")
def histogram(msg, context):
    counts, _ = np.histogram(column(context), msg.content["config"]["edges"])
    return Message(RecordDict({"bins": MetricRecord({"counts": counts.tolist()})}), reply_to=msg)


@app.query("rows")
def rows(msg, context):
    raise PermissionError("rows stay on the node")
