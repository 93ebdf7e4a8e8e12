"""What `Strategy.start` returns."""

from dataclasses import dataclass, field

from proxgrid.app import ArrayRecord, MetricRecord
from proxgrid.serverapp.round import Round


@dataclass
class Result:
    """The final model, and the metrics by round."""

    arrays: ArrayRecord = field(default_factory=ArrayRecord)
    train_metrics_clientapp: dict[int, MetricRecord] = field(default_factory=dict)
    evaluate_metrics_clientapp: dict[int, MetricRecord] = field(default_factory=dict)
    evaluate_metrics_serverapp: dict[int, MetricRecord] = field(default_factory=dict)
    best_arrays: ArrayRecord | None = None
    """With `maximize` or `minimize`, the model after `best_round`."""
    best_round: int | None = None

    def add(self, record: Round) -> None:
        tables = {
            "train": self.train_metrics_clientapp,
            "evaluate": self.evaluate_metrics_clientapp,
            "central": self.evaluate_metrics_serverapp,
        }
        for key, value in record.metrics.items():
            source, _, name = key.partition("/")
            tables[source].setdefault(record.number, MetricRecord())[name] = value
