"""Strategies: who trains in a round, and what becomes of their replies."""

from proxgrid.serverapp.strategy.fedadagrad import FedAdagrad
from proxgrid.serverapp.strategy.fedadam import FedAdam
from proxgrid.serverapp.strategy.fedavg import FedAvg
from proxgrid.serverapp.strategy.fedavgm import FedAvgM
from proxgrid.serverapp.strategy.fedmedian import FedMedian
from proxgrid.serverapp.strategy.fedprox import FedProx
from proxgrid.serverapp.strategy.fedtrimmedavg import FedTrimmedAvg
from proxgrid.serverapp.strategy.fedyogi import FedYogi
from proxgrid.serverapp.strategy.krum import Krum
from proxgrid.serverapp.strategy.metrics import aggregate_metricrecords
from proxgrid.serverapp.strategy.multikrum import MultiKrum
from proxgrid.serverapp.strategy.result import Result
from proxgrid.serverapp.strategy.strategy import Strategy

__all__ = [
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedMedian",
    "FedProx",
    "FedTrimmedAvg",
    "FedYogi",
    "Krum",
    "MultiKrum",
    "Result",
    "Strategy",
    "aggregate_metricrecords",
]
