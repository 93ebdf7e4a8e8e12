"""What a daemon and its own worker say to each other, over the worker's standard input and output.

They travel as plain tuples. What came from the network stays bytes inside them.
"""

import marshal
import math
import time
from typing import Any, NamedTuple

from proxgrid.app import Error, Message, Metadata, UserConfig
from proxgrid.app.context import TaskControl
from proxgrid.client.segment import Segment
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec

HEAD_BYTES = 8


class Seat(NamedTuple):
    """One node in one run."""

    run_id: int
    node_id: int
    node_config: UserConfig
    run_config: UserConfig
    inbox: str
    outbox: str
    states: str


class Order(NamedTuple):
    seat: Seat
    task: bytes
    """A Task, whose arrays are all in the inbox, raw."""
    download_seconds: float

    def dumps(self) -> bytes:
        return dumps((tuple(self.seat), self.task, self.download_seconds))

    @staticmethod
    def loads(data: bytes) -> "Order":
        seat, task, download_seconds = marshal.loads(data)
        return Order(Seat(*seat), task, download_seconds)


class Answer(NamedTuple):
    frame: bytes
    """A NodeFrame that holds the Reply."""
    spans: list[tuple[int, int]]
    """Where in the outbox the pieces of its payload start and stop."""
    error: str | None = None


def error_answer(task_id: int, code: int, reason: str) -> Answer:
    frame = pb.NodeFrame(reply=pb.Reply(task_id=task_id))
    codec.encode_outcome(Message(Error(code, reason), metadata=Metadata()), frame.reply.message)
    return Answer(frame.SerializeToString(), [], reason)


def dumps(value: Any) -> bytes:
    data = marshal.dumps(value)
    return len(data).to_bytes(HEAD_BYTES) + data


class SharedControl(TaskControl):
    """The daemon says when to stop and the handler how far it is, with no message and no GIL.

    Times are by time.monotonic(), which all the processes of a machine share.
    """

    def __init__(self, path: str | None = None) -> None:
        self.segment = Segment(path)
        self._cells = self.segment.view(32).cast("d")
        self._asked_at = math.inf

    def begin(self, deadline: float) -> None:
        cells = self._cells
        cells[0], cells[1], cells[2], cells[3] = math.inf, deadline, 0, 0

    def stop_at(self, moment: float) -> None:
        self._cells[0] = moment

    def start_clock(self) -> None:
        self._asked_at = math.inf

    def should_stop(self) -> bool:
        # The next step is expected to take as long as the last, and must end before the deadline.
        now = time.monotonic()
        step, self._asked_at = max(now - self._asked_at, 0), now
        return now >= self._cells[0] or now + step >= self._cells[1]

    def report_progress(self, done: float, asked: float) -> None:
        self._cells[2], self._cells[3] = float(done), float(asked)

    @property
    def progress(self) -> tuple[float, float]:
        return self._cells[2], self._cells[3]
