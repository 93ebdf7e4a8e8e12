"""Federated averaging (McMahan et al., arXiv 1602.05629), and the base of the other strategies."""

import logging
from collections.abc import Iterable, Sequence

from proxgrid.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from proxgrid.serverapp.grid import Grid
from proxgrid.serverapp.strategy import checks
from proxgrid.serverapp.strategy.blocks import Model, NotFinite, assemble, weighted_mean
from proxgrid.serverapp.strategy.metrics import MetricsAggregator, aggregate_metricrecords
from proxgrid.serverapp.strategy.replies import Update, finite, weighted, well_shaped
from proxgrid.serverapp.strategy.sampling import sample_nodes
from proxgrid.serverapp.strategy.strategy import Strategy

log = logging.getLogger("proxgrid")


class FedAvg(Strategy):
    """The next model is the mean of the nodes' models, weighted by `weighted_by_key`.

    Each phase waits for the minimum number of nodes, and then samples
    `max(floor(fraction * connected), min_*_nodes)` of them. A fraction of 0 skips the phase.
    Once the fraction `wrap_up_at` of the training nodes have replied, the others are asked to reply
    with the work that they have done.
    """

    def __init__(
        self,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsAggregator | None = None,
        evaluate_metrics_aggr_fn: MetricsAggregator | None = None,
        *,
        seed: int = 0,
        wrap_up_at: float | None = None,
    ) -> None:
        self.fraction_train = checks.number("fraction_train", fraction_train, high=1)
        self.fraction_evaluate = checks.number("fraction_evaluate", fraction_evaluate, high=1)
        self.min_train_nodes = checks.count("min_train_nodes", min_train_nodes)
        self.min_evaluate_nodes = checks.count("min_evaluate_nodes", min_evaluate_nodes)
        self.min_available_nodes = checks.count("min_available_nodes", min_available_nodes)
        self.weighted_by_key = weighted_by_key
        self.arrayrecord_key = arrayrecord_key
        self.configrecord_key = configrecord_key
        self.train_metrics_aggr_fn = train_metrics_aggr_fn or aggregate_metricrecords
        self.evaluate_metrics_aggr_fn = evaluate_metrics_aggr_fn or aggregate_metricrecords
        self.seed = checks.count("seed", seed)
        if wrap_up_at is not None:
            self.wrap_up_at = checks.number("wrap_up_at", wrap_up_at, low=0.01, high=1)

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
        nodes = self._sample(grid, server_round, "train", self.fraction_train, self.min_train_nodes)
        return self._messages(nodes, MessageType.TRAIN, server_round, arrays, config)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = self._sample(
            grid, server_round, "evaluate", self.fraction_evaluate, self.min_evaluate_nodes
        )
        return self._messages(nodes, MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        sent = self.phase.sent or None
        counted = weighted(replies, self.weighted_by_key, self.reject)
        like, updates = well_shaped(counted, self.arrayrecord_key, sent, self.reject)
        if not updates:
            return None, None
        try:
            arrays = self.combine(updates, like, sent)
        except NotFinite:
            # Checking only the result saves a pass over every reply when all is well.
            updates = finite(updates, like, sent, self.reject)
            if not updates:
                return None, None
            arrays = self.combine(updates, like, sent)
        contents = [update.message.content for update in updates]
        return arrays, self.train_metrics_aggr_fn(contents, self.weighted_by_key)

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
        result = like.copy()
        result.update(assemble(changed(models, like, sent), mean, sent))
        return result

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        counted = weighted(replies, self.weighted_by_key, self.reject)
        contents = [reply.content for reply, _ in counted]
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _sample(
        self, grid: Grid, server_round: int, phase: str, fraction: float, at_least: int
    ) -> list[int]:
        if fraction == 0:
            return []
        return sample_nodes(
            grid,
            fraction=fraction,
            at_least=at_least,
            available=self.min_available_nodes,
            timeout=self.phase.timeout,
            draw=f"{self.seed} {server_round} {phase}",
        )

    def _messages(
        self,
        nodes: list[int],
        message_type: str,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
    ) -> list[Message]:
        # Each node gets a config of its own, so that a subclass can change one node's.
        config = ConfigRecord({**config, "server-round": server_round})
        return [
            Message(
                RecordDict.unchecked(
                    {self.arrayrecord_key: arrays, self.configrecord_key: config.copy()}
                ),
                node,
                message_type,
                group_id=str(server_round),
            )
            for node in nodes
        ]


def changed(models: Sequence[Model], like: ArrayRecord, sent: ArrayRecord | None) -> Model:
    """The arrays of `like` that some node did not give back as they were sent."""
    if sent is None:
        return like
    return {name: x for name, x in sent.items() if not all(model[name] == x for model in models)}
