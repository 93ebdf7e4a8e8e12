"""A Grid whose nodes are function calls, and short ways to write models and replies."""

import pickle
from collections.abc import Callable, Iterable

import numpy as np

from proxgrid.app import (
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from proxgrid.app.seeding import derive_seed
from proxgrid.serverapp import Grid, strategy
from proxgrid.serverapp.round import Restored, Round

Handler = Callable[[str, Message], RecordDict]
"""From a node's name and its message, to the content of its reply."""

ROBUST = [strategy.FedMedian, strategy.FedTrimmedAvg, strategy.Krum, strategy.MultiKrum]
OPTIMIZERS = [strategy.FedAvgM, strategy.FedAdam, strategy.FedYogi, strategy.FedAdagrad]
STRATEGIES = [strategy.FedAvg, strategy.FedProx, *OPTIMIZERS, *ROBUST]


class Crash(BaseException):
    """The server dies."""


class StandInGrid(Grid):
    """Keeps what is committed, so that a second `start` on the same Grid resumes."""

    def __init__(self, nodes: int | Iterable[str], handler: Handler) -> None:
        names = [f"n{i:03}" for i in range(nodes)] if isinstance(nodes, int) else nodes
        self.names = {derive_seed(name): name for name in sorted(names)}
        self.handler = handler
        self.sent: list[Message] = []
        self.exchanges: list[dict] = []
        self.rounds: list[Round] = []
        self.state: RecordDict | None = None
        self.ended: list[tuple[ArrayRecord, ArrayRecord | None]] = []
        self.crash_in: int | None = None
        """The round whose work is done, and then lost."""
        self._replies: dict[str, Message] = {}

    def get_node_ids(self):
        return list(self.names)

    def node_name(self, node_id):
        return self.names[node_id]

    def push_messages(self, messages):
        ids = []
        for message in messages:
            name = self.names[message.metadata.dst_node_id]
            message.metadata.message_id = str(len(self.sent))
            self.sent.append(message)
            try:
                outcome = self.handler(name, message)
            except Exception as error:
                outcome = Error(1, str(error))
            answer = Message(outcome, reply_to=message)
            answer.metadata.src_node_name = name
            self._replies[message.metadata.message_id] = answer
            ids.append(message.metadata.message_id)
        return ids

    def pull_messages(self, message_ids):
        return [self._replies.pop(key) for key in message_ids]

    def send_and_receive(self, messages, *, timeout=None, wrap_up_at=None):
        self.exchanges.append({"timeout": timeout, "wrap_up_at": wrap_up_at})
        return self.pull_messages(self.push_messages(messages))

    def begin_stage(self, strategy, num_rounds, seed):
        if self.state is None:
            return None
        return pickle.loads(pickle.dumps(Restored(self.rounds, self.state)))

    def commit_round(self, record, state):
        if record.number == self.crash_in:
            self.crash_in = None
            raise Crash
        # Not copied until it is restored, so that a later change to it would show.
        self.rounds.append(record)
        self.state = state

    def end_stage(self, model, best):
        self.ended.append((model, best))

    def asked(self, phase: str, number: int) -> list[str]:
        return [
            self.names[message.metadata.dst_node_id]
            for message in self.sent
            if (message.metadata.message_type, message.metadata.group_id) == (phase, str(number))
        ]

    def train_configs(self) -> list[dict]:
        """What the first node was sent, round by round."""
        first = next(iter(self.names))
        return [
            dict(message.content["config"])
            for message in self.sent
            if (message.metadata.message_type, message.metadata.dst_node_id) == ("train", first)
        ]


def model(arrays) -> ArrayRecord:
    """From a dict of arrays, or from the values of one array named "w"."""
    named = arrays if isinstance(arrays, dict | ArrayRecord) else {"w": arrays}
    return ArrayRecord({k: np.asarray(x) if isinstance(x, list) else x for k, x in named.items()})


def content(arrays, weight=1, **metrics) -> RecordDict:
    if weight is not None:
        metrics["num-examples"] = weight
    return RecordDict({"arrays": model(arrays), "metrics": MetricRecord(metrics)})


def reply(node: int, outcome: RecordDict | Error) -> Message:
    """Ids fall as names rise, so that an order by id would show."""
    return Message(outcome, metadata=Metadata(src_node_id=9999 - node, src_node_name=f"n{node:03}"))


def aggregate(strategy, sent, models, weights=None, order=None):
    """One round's aggregation: the model, and why replies were left out, by their index."""
    weights = weights or [1] * len(models)
    replies = [reply(i, content(models[i], weights[i])) for i in order or range(len(models))]
    if sent is not None:
        grid = StandInGrid(2, echo)
        strategy.configure_train(1, model(sent), ConfigRecord(), grid)
    strategy.phase.rejected = {}
    arrays, _ = strategy.aggregate_train(1, replies)
    return arrays, {9999 - node: why for node, why in strategy.phase.rejected.items()}


def values(arrays: ArrayRecord, name: str = "w"):
    return arrays[name].numpy().tolist()


def echo(name: str, message: Message) -> RecordDict:
    return content(message.content["arrays"])


def add_one(name: str, message: Message) -> RecordDict:
    return content(message.content["arrays"]["w"].numpy() + 1)
