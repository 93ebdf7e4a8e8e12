"""The work on Flower's gRPC runtime: `on_flower.py ADDRESS` serves, and `ADDRESS NODE` trains."""

import sys
from pathlib import Path

import flwr
from work import Clock, Work, step, weight

work = Work.given()
chain = Path("chain.pem").read_bytes() if Path("chain.pem").exists() else None


class Node(flwr.client.NumPyClient):
    def __init__(self, node):
        self.node = node

    def fit(self, parameters, config):
        for array in parameters:
            array += step(self.node)
        return parameters, weight(self.node), {}

    def evaluate(self, parameters, config):
        return float(len(parameters)), 1, {}


class Timed(flwr.server.strategy.FedAvg):
    clock = Clock()

    def evaluate(self, server_round, parameters):
        """Unlike an evaluate_fn, this costs Flower no decoding of the model."""
        self.clock.tick()
        self.last = parameters


def serve(address):
    strategy = Timed(
        fraction_evaluate=float(work.evaluate),
        min_fit_clients=work.nodes,
        min_evaluate_clients=work.nodes,
        min_available_clients=work.nodes,
        initial_parameters=flwr.common.ndarrays_to_parameters(list(work.initial())),
    )
    config = flwr.server.ServerConfig(num_rounds=work.all_rounds)
    flwr.server.start_server(
        server_address=address,
        config=config,
        strategy=strategy,
        certificates=(chain, chain, Path("key.pem").read_bytes()) if chain else None,
    )
    strategy.clock.report(work, flwr.common.parameters_to_ndarrays(strategy.last))


if len(sys.argv) == 2:
    serve(sys.argv[1])
else:
    node = Node(int(sys.argv[2])).to_client()
    flwr.client.start_client(
        server_address=sys.argv[1], client=node, root_certificates=chain, insecure=not chain
    )
