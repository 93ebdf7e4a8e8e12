"""A server app's view of the nodes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from proxgrid.app import ArrayRecord, Message, RecordDict
from proxgrid.serverapp.round import Restored, Round


class Grid(ABC):
    """The server daemon implements this. A stand-in for a unit test needs the abstract methods."""

    @abstractmethod
    def get_node_ids(self) -> list[int]:
        """The connected nodes, in the order of their names."""

    def node_name(self, node_id: int) -> str:
        return str(node_id)

    @abstractmethod
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Send messages, and return their ids. A node does its messages in turn."""

    @abstractmethod
    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies to these messages that have come, without waiting. Each is given once."""

    @abstractmethod
    def send_and_receive(
        self,
        messages: Iterable[Message],
        *,
        timeout: float | None = None,
        wrap_up_at: float | None = None,
    ) -> list[Message]:
        """One reply to each message, in the order of the nodes' names.

        It is an error reply if the node was lost or missed the timeout. Once the fraction
        `wrap_up_at` of the messages have a reply, `should_stop()` turns true on the other nodes.
        """

    def wait_for_nodes(self, count: int, timeout: float | None = None) -> list[int]:
        """The connected nodes, once there are `count` of them or the timeout has passed."""
        started = time.monotonic()
        while len(nodes := list(self.get_node_ids())) < count:
            if timeout is not None and time.monotonic() - started >= timeout:
                break
            time.sleep(0.05)
        return nodes

    # `Strategy.start` calls the rest. Each of its calls is one stage of the run.

    def begin_stage(self, strategy: str, num_rounds: int, seed: int) -> Restored | None:
        """What this stage had committed, if the run was interrupted."""
        return None

    def begin_round(self, number: int) -> None:
        return None

    def commit_round(self, record: Round, state: RecordDict) -> None:
        """Make the round last. `state` has the model as "model", and is not changed afterwards."""
        return None

    def end_stage(self, model: ArrayRecord, best: ArrayRecord | None) -> None:
        """Called when the stage ends, in whatever way."""
        return None
