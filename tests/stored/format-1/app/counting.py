"""Part of a stored sample. Its bytes are in the run's digest, so it must not be reformatted."""

import os
import time

import numpy as np

from proxgrid.app import ArrayRecord, Message, MetricRecord, RecordDict
from proxgrid.clientapp import ClientApp
from proxgrid.serverapp import ServerApp
from proxgrid.serverapp.strategy import FedProx

server, client = ServerApp(), ClientApp()


@server.main()
def main(grid, context):
    strategy = FedProx(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(grid, ArrayRecord([np.zeros(2)]), context.run_config["rounds"])


@client.train()
def train(message, context):
    seen = context.state.setdefault("seen", MetricRecord({"count": 0, "num-examples": 1}))
    seen["count"] += 1
    if seen["count"] == 4:
        time.sleep(float(os.environ.get("PAUSE", 0)))
    arrays = ArrayRecord([message.content["arrays"]["0"].numpy() + seen["count"]])
    return Message(RecordDict({"arrays": arrays, "metrics": seen}), reply_to=message)
