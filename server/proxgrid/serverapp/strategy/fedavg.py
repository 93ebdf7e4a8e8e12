"""Federated averaging (McMahan et al., arXiv 1602.05629), and the base of the other strategies."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from proxgrid.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.blocks import Model, NotFinite, assemble, weighted_mean
from proxgrid.serverapp.strategy.metrics import MetricsAggregator, aggregate_metricrecords
from proxgrid.serverapp.strategy.replies import (
    Update,
    finite,
    reject_weightless,
    weighted,
    well_shaped,
)
from proxgrid.serverapp.strategy.sampling import Sampling
from proxgrid.serverapp.strategy.strategy import Strategy

log = logging.getLogger("proxgrid")


@dataclass(eq=False)
class FedAvg(Sampling, Strategy):
    """The next model is the mean of the nodes' models, weighted by `weighted_by_key`.

    Once the fraction `wrap_up_at` of the training nodes have replied, the others are asked to reply
    with the work that they have done.
    """

    weighted_by_key: str = "num-examples"
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    train_metrics_aggr_fn: MetricsAggregator | None = None
    evaluate_metrics_aggr_fn: MetricsAggregator | None = None
    _: KW_ONLY
    wrap_up_at: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train_metrics_aggr_fn = self.train_metrics_aggr_fn or aggregate_metricrecords
        self.evaluate_metrics_aggr_fn = self.evaluate_metrics_aggr_fn or aggregate_metricrecords
        if self.wrap_up_at is not None:
            self.wrap_up_at = checks.number("wrap_up_at", self.wrap_up_at, low=0.01, high=1)

    def summary(self) -> None:
        log.info(
            "%s: training on %.4g%% of the nodes and evaluating on %.4g%%, weighted by %s",
            type(self).__name__,
            100 * self.fraction_train,
            100 * self.fraction_evaluate,
            self.weighted_by_key,
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.phase.sent = arrays
        nodes = self.sample(grid, server_round, MessageType.TRAIN, self.phase.timeout)
        return self._messages(nodes, MessageType.TRAIN, server_round, arrays, config)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = self.sample(grid, server_round, MessageType.EVALUATE, self.phase.timeout)
        return self._messages(nodes, MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies, sent = list(replies), self.phase.sent or None
        counted = weighted(replies, self.weighted_by_key, self.reject)
        like, updates = well_shaped(counted, self.arrayrecord_key, sent, self.reject)
        while updates:
            try:
                chosen = self.select(updates, like, sent)
                arrays = self.combine(chosen, like, sent)
            except NotFinite:
                # Checking only the result saves a pass over every reply when all is well.
                kept = finite(updates, like, sent, self.reject)
                if len(kept) == len(updates):
                    for update in updates:
                        self.reject(update.message, "the replies are finite, but the result is not")
                    break
                updates = kept
            else:
                messages = [update.message for update in chosen]
                return arrays, self._combine_metrics(self.train_metrics_aggr_fn, messages)
        reject_weightless(replies, self.weighted_by_key, self.reject)
        return None, None

    def select(
        self, updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None
    ) -> Sequence[Update]:
        """The updates whose models and metrics count. It may raise NotFinite, as `combine` does."""
        return updates

    def combine(
        self, updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None
    ) -> ArrayRecord:
        """The next model, with the names, shapes and dtypes of `like`.

        This is the step that other strategies replace. If an update may have NaN or infinity where
        `sent` has none, raise NotFinite before changing any state: it is then called again without
        such updates.
        """
        models = [update.arrays for update in updates]
        mean = weighted_mean(models, [update.weight for update in updates])
        return replaced(like, assemble(changed(models, like, sent), mean, sent))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies = list(replies)
        if counted := weighted(replies, self.weighted_by_key, self.reject):
            return self._combine_metrics(
                self.evaluate_metrics_aggr_fn, [reply for reply, _ in counted]
            )
        reject_weightless(replies, self.weighted_by_key, self.reject)
        return None

    def _combine_metrics(
        self, function: MetricsAggregator | None, replies: list[Message]
    ) -> MetricRecord:
        contents = [reply.content for reply in replies]
        return (function or aggregate_metricrecords)(contents, self.weighted_by_key)

    def _messages(
        self,
        nodes: list[int],
        message_type: str,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
    ) -> list[Message]:
        # Each node gets a config of its own, so that a subclass can change one node's.
        settings = dict(config.items()) | {"server-round": server_round}
        return [
            Message(
                RecordDict.unchecked(
                    {self.arrayrecord_key: arrays, self.configrecord_key: ConfigRecord(settings)}
                ),
                node,
                message_type,
                group_id=str(server_round),
            )
            for node in nodes
        ]


def changed(models: Sequence[Model], like: Model, sent: Model | None) -> Model:
    """The arrays of `like` that some node did not give back as they were sent."""
    if sent is None:
        return like
    return {name: x for name, x in sent.items() if not all(model[name] == x for model in models)}


def replaced(model: Model, arrays: Model) -> ArrayRecord:
    return ArrayRecord.unchecked(dict(model.items()) | dict(arrays.items()))
