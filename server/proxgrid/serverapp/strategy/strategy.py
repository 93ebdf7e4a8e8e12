"""The base of all strategies."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from proxgrid.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.round import Round
from proxgrid.serverapp.strategy import attributes, checks
from proxgrid.serverapp.strategy.best import Best
from proxgrid.serverapp.strategy.result import Result
from proxgrid.serverapp.strategy.stage import Stage

log = logging.getLogger("proxgrid")

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


@dataclass
class Phase:
    """What a strategy's methods know about the training or evaluation that is under way."""

    timeout: float | None = 3600.0
    sent: ArrayRecord | None = None
    rejected: dict[int, str] = field(default_factory=dict)


class Strategy(ABC):
    seed: int = 0
    wrap_up_at: float | None = None
    arrayrecord_key: str = "arrays"

    @abstractmethod
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The messages to send. None at all skips the phase."""

    @abstractmethod
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The next model, or None to keep the last; and the round's train metrics."""

    @abstractmethod
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]: ...

    @abstractmethod
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None: ...

    def summary(self) -> None:
        """Log the strategy's settings."""
        log.info("Strategy: %s", type(self).__name__)

    @property
    def phase(self) -> Phase:
        # Made on demand, because subclasses need not call __init__.
        phase: Phase = self.__dict__.get("_phase") or self.__dict__.setdefault("_phase", Phase())
        return phase

    def reject(self, reply: Message, reason: str) -> None:
        """Note, for the log and the history, that a reply was left out of this phase."""
        self.phase.rejected[reply.metadata.src_node_id] = reason

    def state_dict(self) -> RecordDict:
        """What must outlive a crash of the server. It is saved after each round.

        By default, every attribute made of None, numbers, strings, arrays and records, in any
        nesting of lists, tuples, sets and dicts.
        """
        return attributes.capture(self)

    def load_state_dict(self, state: RecordDict) -> None:
        attributes.restore(self, state)
        if type(self).load_state_dict is Strategy.load_state_dict:
            attributes.warn_of_losses(self, state)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float | None = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        *,
        maximize: str | None = None,
        minimize: str | None = None,
        patience: int | None = None,
        on_round: Callable[[Round, ArrayRecord], object] | None = None,
    ) -> Result:
        """Run the rounds, or those that an interrupted run has left.

        `timeout` bounds each phase and each wait for nodes. `evaluate_fn(round, arrays)` runs
        before round 1, as round 0, and after each round. `maximize` or `minimize` names a metric,
        such as "evaluate/loss", by which to keep the best model; with `patience`, the run stops
        when it has failed to improve that many times in a row. `on_round(round, arrays)` is called
        after each round.
        """
        if not isinstance(initial_arrays, ArrayRecord):
            raise TypeError(
                f"initial_arrays must be an ArrayRecord, not {type(initial_arrays).__name__}"
            )
        self.phase.timeout = None if timeout is None else checks.number("timeout", timeout)
        stage = Stage(
            strategy=self,
            grid=grid,
            result=Result(initial_arrays.copy()),
            configs={
                "train": ConfigRecord(train_config),
                "evaluate": ConfigRecord(evaluate_config),
            },
            evaluate_fn=evaluate_fn,
            best=Best.wanted(maximize, minimize, patience),
            on_round=on_round,
        )
        return stage.run(checks.count("num_rounds", num_rounds))
