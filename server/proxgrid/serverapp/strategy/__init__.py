"""Strategies: who trains in a round, and what becomes of their replies."""

from proxgrid.serverapp.strategy.fedavg import FedAvg
from proxgrid.serverapp.strategy.fedprox import FedProx
from proxgrid.serverapp.strategy.metrics import aggregate_metricrecords
from proxgrid.serverapp.strategy.result import Result
from proxgrid.serverapp.strategy.strategy import Strategy

__all__ = [
    "FedAvg",
    "FedProx",
    "Result",
    "Strategy",
    "aggregate_metricrecords",
]
