"""A node handles the whole model. proxgrid finds the arrays that did not change."""

import torch

from finetune.data import Loader, load_partition
from finetune.model import Net
from proxgrid.app import Context, Message
from proxgrid.clientapp import ClientApp, pytorch

app = ClientApp()
model = Net()  # each message's weights replace all of its own


def node_data(context: Context) -> tuple[Loader, Loader]:
    node, pixels = context.node_config, int(context.run_config["pixels"])
    return load_partition(int(node["partition-id"]), int(node["num-partitions"]), pixels)


@app.train()
def train(message: Message, context: Context) -> Message:
    optimizer = torch.optim.Adam(model.head.parameters(), lr=float(context.run_config["lr"]))
    return pytorch.train(message, context, model, node_data(context)[0], optimizer)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return pytorch.evaluate(message, context, model, node_data(context)[1])
