import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp


def note(context, event):
    trace = context.state.config_records.get("trace", {"events": []})
    context.state["trace"] = ConfigRecord({"events": [*trace["events"], event]})


def tracing(name):
    def mod(msg, context, call_next):
        note(context, f"{name} in")
        reply = call_next(msg, context)
        note(context, f"{name} out")
        return reply

    return mod


def clipping(msg, context, call_next):
    (before,) = msg.content["arrays"].to_numpy_ndarrays()
    reply = call_next(msg, context)
    step = reply.content["arrays"].to_numpy_ndarrays()[0] - before
    norm = float(np.linalg.norm(step))
    scale = min(1, context.run_config["max-norm"] / norm)
    reply.content["arrays"] = ArrayRecord([before + scale * step])
    reply.content["metrics"]["norm"] = norm
    return reply


app = ClientApp(mods=[tracing("first"), tracing("second")])


@app.lifespan()
def lifespan(context):
    note(context, "enter")
    yield
    note(context, "exit")


@app.train(mods=[tracing("own"), clipping])
def train(msg, context):
    note(context, "train")
    partition = context.node_config["partition-id"]
    (w,) = msg.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([w + np.array([0.3, 0.4]) * (1 + 9 * partition)])
    metrics = MetricRecord({"num-examples": 1 + 2 * partition})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=msg)


@app.query()
def trace(msg, context):
    events = list(context.state["trace"]["events"])
    return Message(RecordDict({"trace": ConfigRecord({"events": events})}), reply_to=msg)
