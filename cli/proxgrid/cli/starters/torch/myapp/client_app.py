"""What each node does with the model that the server sends."""

import torch

from myapp.task import Loader, Net, load_file, load_partition
from proxgrid.app import Context, Message
from proxgrid.clientapp import ClientApp, pytorch

app = ClientApp()


def node_data(context: Context) -> tuple[Loader, Loader]:
    """This node's training and validation data, as its --node-config says."""
    config = context.node_config
    if "data" in config:
        return load_file(str(config["data"]))
    if "partition-id" in config:
        return load_partition(int(config["partition-id"]), int(config.get("num-partitions", 4)))
    # A node that is told nothing draws a half of its own, which overlaps those of the others.
    return load_partition(0, 2, seed=context.node_id)


@app.train()
def train(message: Message, context: Context) -> Message:
    loader, _ = node_data(context)
    model = Net()
    lr, epochs = float(context.run_config["lr"]), int(context.run_config["epochs"])
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    # This loads the server's model, applies the proximal term, and stops when the round closes.
    return pytorch.train(message, context, model, loader, optimizer, epochs=epochs)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    _, loader = node_data(context)
    return pytorch.evaluate(message, context, Net(), loader)
