"""The work as a proxgrid app."""

from work import Clock, Work, step, weight

from proxgrid.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from proxgrid.clientapp import ClientApp
from proxgrid.serverapp import ServerApp
from proxgrid.serverapp.strategy import FedProx

server, client, work = ServerApp(), ClientApp(), Work.given()
if work.kind != "numpy":
    import torch


@server.main()
def main(grid, context):
    model = ArrayRecord(work.initial())
    if work.kind != "numpy":
        for name, array in model.items():
            model[name] = Array(array.torch().to(getattr(torch, work.kind)))
    strategy = FedProx(
        fraction_evaluate=float(work.evaluate),
        min_train_nodes=work.nodes,
        min_evaluate_nodes=work.nodes,
        min_available_nodes=work.nodes,
    )
    clock = Clock()
    result = strategy.start(grid, model, work.all_rounds, evaluate_fn=clock.tick)
    clock.report(work, (array.read() for array in result.arrays.values()))


def received(message):
    model = message.content["arrays"]
    return model.to_numpy_ndarrays() if work.kind == "numpy" else model.to_torch_state_dict()


@client.train()
def train(message, context):
    node, arrays = context.node_config["node"], received(message)
    for array in arrays if work.kind == "numpy" else arrays.values():
        array += step(node)
    metrics = MetricRecord({"num-examples": weight(node)})
    content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    metrics = MetricRecord({"num-examples": 1, "loss": len(received(message))})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
