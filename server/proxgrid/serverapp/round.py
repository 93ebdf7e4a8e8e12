"""What a strategy tells the Grid about its rounds, and gets back after a crash."""

from dataclasses import dataclass, field

from proxgrid.app import RecordDict
from proxgrid.app.records import Metric


@dataclass
class Round:
    number: int
    metrics: dict[str, Metric] = field(default_factory=dict)
    """By "train/NAME", "evaluate/NAME" and, from evaluate_fn, "central/NAME"."""
    mu: float | None = None
    rejected: dict[tuple[str, int], str] = field(default_factory=dict)
    """Why replies were left out, by phase and node id."""
    note: str | None = None
    """Why the model was kept, if it was."""


@dataclass(frozen=True)
class Restored:
    """The committed rounds of one call of `Strategy.start`, and its state after the last."""

    rounds: list[Round]
    state: RecordDict
