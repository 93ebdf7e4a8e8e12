"""The loop of rounds: one call of `Strategy.start`.

The model changes only when a round's training is aggregated, and everything that a later round
depends on is in the state that is committed at the end of each round.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from proxgrid.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from proxgrid.app.errors import ProxgridError
from proxgrid.app.message import MU_KEY
from proxgrid.app.records import AnyRecord
from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.round import Restored, Round
from proxgrid.serverapp.strategy.best import Best
from proxgrid.serverapp.strategy.result import Result

if TYPE_CHECKING:
    from proxgrid.serverapp.strategy.strategy import EvaluateFn, Strategy

log = logging.getLogger("proxgrid")

MAX_EMPTY_ROUNDS = 3
_SNAPSHOTS: dict[str, Callable[[Any], AnyRecord]] = {
    "arrays": ArrayRecord.copy,
    "metrics": MetricRecord,
    "config": ConfigRecord,
}
"""Copies that share no list, since a checkpoint is written after the next round has begun."""


@dataclass(kw_only=True)
class Stage:
    strategy: Strategy
    grid: Grid
    result: Result
    configs: dict[str, ConfigRecord]
    evaluate_fn: EvaluateFn | None
    best: Best | None
    on_round: Callable[[Round, ArrayRecord], object] | None
    empty_rounds: int = 0
    """Rounds in a row without a usable reply."""
    reasons_shown: Counter[int] = field(default_factory=Counter)
    left_out: Counter[int] = field(default_factory=Counter)
    """By node, the rounds in which its training did not count."""

    def run(self, num_rounds: int) -> Result:
        strategy, best = self.strategy, self.best
        restored = self.grid.begin_stage(type(strategy).__name__, num_rounds, strategy.seed)
        if restored:
            self._restore(restored)
        strategy.summary()
        last = restored.rounds[-1].number if restored else -1
        try:
            while last < num_rounds and not (best and best.out_of_patience):
                last += 1
                self._round(last)
                if self.empty_rounds >= MAX_EMPTY_ROUNDS:
                    break
            if self.empty_rounds >= min(MAX_EMPTY_ROUNDS, last or 1):
                rounds = "rounds in a row" if self.empty_rounds > 1 else "round"
                raise ProxgridError(
                    f"{self.empty_rounds} {rounds} had no usable reply, for the reasons above"
                )
        finally:
            strategy.phase.sent = None
            self.grid.end_stage(self.result.arrays, self.result.best_arrays)
        if self.left_out:
            worst = self.left_out.most_common(5)
            log.warning(
                "Of %d rounds, training was left out for %s%s",
                last,
                ", ".join(f"{self.grid.node_name(node)} in {count}" for node, count in worst),
                f", and {len(self.left_out) - 5} more nodes" if len(self.left_out) > 5 else "",
            )
        if best and best.round is None:
            log.warning("No round reported %s, so there is no best model", best.metric)
        elif best:
            stopped = f"Stopped early after round {last}. " if last < num_rounds else ""
            score = best.sign * best.score
            log.info("%sThe best %s was %.4g, in round %d", stopped, best.metric, score, best.round)
        return self.result

    def _round(self, number: int) -> None:
        self.grid.begin_round(number)
        record = Round(number)
        if number > 0:
            trained, evaluated = self._train(record), self._evaluate(record)
            if (evaluated if trained is None else trained) is False:
                record.note = "no usable reply, so the model is kept"
        if self.evaluate_fn:
            _add(record, "central", self.evaluate_fn(number, self.result.arrays.copy()))
        self._count(record)
        if self.best and self.best.round == number:
            self.result.best_arrays = self.result.arrays.copy()
        # The hook comes first, so that after a crash it may see a round twice but misses none.
        if self.on_round:
            self.on_round(record, self.result.arrays.copy())
        self.grid.commit_round(record, self._state())

    def _train(self, record: Round) -> bool | None:
        """Whether any reply was usable, or None if the phase was skipped."""
        strategy, result = self.strategy, self.result
        messages = list(
            strategy.configure_train(
                record.number, result.arrays.copy(), self.configs["train"], self.grid
            )
        )
        if not messages:
            return None
        content = messages[0].content
        strategy.phase.sent = content.array_records.get(strategy.arrayrecord_key)
        for config in content.config_records.values():
            if isinstance(mu := config.get(MU_KEY), int | float):
                record.mu = mu
        replies = self._exchange(messages, strategy.wrap_up_at)
        arrays, metrics = strategy.aggregate_train(record.number, replies)
        if arrays is not None:
            if not isinstance(arrays, ArrayRecord):
                raise TypeError(f"aggregate_train gave {type(arrays).__name__}, not an ArrayRecord")
            result.arrays = arrays
        _add(record, "train", metrics)
        return self._account(record, "train", replies)

    def _evaluate(self, record: Round) -> bool | None:
        self.strategy.phase.sent = None
        messages = list(
            self.strategy.configure_evaluate(
                record.number, self.result.arrays.copy(), self.configs["evaluate"], self.grid
            )
        )
        if not messages:
            return None
        replies = self._exchange(messages, None)
        _add(record, "evaluate", self.strategy.aggregate_evaluate(record.number, replies))
        return self._account(record, "evaluate", replies)

    def _exchange(self, messages: list[Message], wrap_up_at: float | None) -> list[Message]:
        phase = self.strategy.phase
        phase.rejected = {}
        extra = {} if wrap_up_at is None else {"wrap_up_at": wrap_up_at}
        return list(self.grid.send_and_receive(messages, timeout=phase.timeout, **extra))

    def _account(self, record: Round, phase: str, replies: Iterable[Message]) -> bool:
        """Log and record the replies that were left out. Returns whether any other is left."""
        rejected, usable = self.strategy.phase.rejected, False
        by_reason = defaultdict(list)
        for reply in replies:
            node = reply.metadata.src_node_id
            reason = rejected.get(node) or (reply.has_error() and (reply.error.reason or "error"))
            if reason:
                record.rejected[phase, node] = reason
                by_reason[reason].append(self.grid.node_name(node))
            else:
                usable = True
        for reason, names in by_reason.items():
            # A traceback is shown once, and any reason ever more rarely.
            self.reasons_shown[hash(reason)] += 1
            if (times := self.reasons_shown[hash(reason)]).bit_count() > 1:
                continue
            if times > 1:
                headline = "the same error as before" if "\n" in reason else reason
                reason = f"{headline} ({times} times so far)"
            who = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            log.warning("Round %d, %s: left out %s: %s", record.number, phase, who, reason)
        return usable

    def _count(self, record: Round) -> None:
        self.result.add(record)
        if record.rejected:
            self.left_out.update(node for phase, node in record.rejected if phase == "train")
        self.empty_rounds = self.empty_rounds + 1 if record.note else 0
        if self.best:
            self.best.consider(record)
            self.result.best_round = self.best.round

    def _state(self) -> RecordDict:
        state = RecordDict.unchecked({"model": self.result.arrays.copy()})
        if self.result.best_arrays is not None:
            state["best"] = self.result.best_arrays
        for phase, config in self.configs.items():
            if config:
                state[phase] = ConfigRecord(config)
        for name, record in self.strategy.state_dict().items():
            state[f"strategy/{name}"] = _SNAPSHOTS[record.record_kind](record)
        return state

    def _restore(self, restored: Restored) -> None:
        state = restored.state
        for record in restored.rounds:
            self._count(record)
        self.result.arrays, self.result.best_arrays = state["model"], state.get("best")
        self.configs = {phase: ConfigRecord(state.get(phase)) for phase in self.configs}
        own = {key[9:]: record for key, record in state.items() if key.startswith("strategy/")}
        self.strategy.load_state_dict(RecordDict(own))


def _add(record: Round, source: str, metrics: MetricRecord | None) -> None:
    if metrics is not None:
        for name, value in MetricRecord(metrics).items():
            record.metrics[f"{source}/{name}"] = value
