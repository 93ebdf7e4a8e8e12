"""One node: its task, from the first chunk to the reply. All of it outlives a lost connection.

A node has one task at a time. The inbox and the outbox are written only when the handler of the
task before has stopped.
"""

import asyncio
import logging
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from proxgrid.app import UserConfig
from proxgrid.client.apps import Apps
from proxgrid.client.inbox import Inbox
from proxgrid.client.orders import Answer, Order, Seat
from proxgrid.client.segment import Segment
from proxgrid.client.supervisor import Supervisor, Turn
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.v1.message_pb2 import ERROR_CODE_APP_NOT_LOADED
from proxgrid.wire import codec, limits
from proxgrid.wire.limits import WireError

log = logging.getLogger("proxgrid")

KEPT_RUNS = 3
"""Of the runs that did not finish, the states of so many are kept in case they resume."""


@dataclass(eq=False)
class Assignment:
    task: pb.Task
    arrived: float
    moved_at: float
    download_seconds: float = 0.0
    """Spent moving, so that an outage is not taken for a slow link."""
    turn: Turn | None = None
    """Set once the task has all arrived."""
    send_from: int | None = 0
    """Where in the reply's payload the current stream is to start; None once it has."""

    @property
    def answer(self) -> Answer | None:
        return self.turn.answer if self.turn else None


class Node:
    def __init__(
        self, name: str, config: UserConfig, states: Path, apps: Apps, supervisor: Supervisor
    ) -> None:
        self.name = name
        self.assignment: Assignment | None = None
        self.woken = asyncio.Event()
        """There may be something to send."""
        self.auto_partition = False
        self._config, self._states, self._apps, self._supervisor = config, states, apps, supervisor
        self._inbox, self._outbox = Inbox(), Segment()
        self._seat: Seat | None = None
        self._place: tuple[int, int] | None = None
        self._turn: Turn | None = None
        """The last one, whose handler may still be stopping after its task was dropped."""

    def hello(self) -> pb.Hello:
        return pb.Hello(
            version=limits.PROTOCOL_VERSION,
            takes_differences=True,
            wants_app=self._apps.wants_app,
            app_digest=self._apps.digest,
            run_id=self._seat.run_id if self._seat else 0,
            task_id=self.assignment.task.id if self.assignment else 0,
            received=self._inbox.received,
            held_task_id=self._inbox.held_task_id,
        )

    async def welcome(self, welcome: pb.Welcome) -> None:
        if self.assignment and welcome.task_stands:
            if welcome.received % 8:
                raise WireError(f"no chunk of the reply ends at byte {welcome.received}")
            self.assignment.send_from, self.assignment.moved_at = welcome.received, time.monotonic()
            return
        await self.drop_task()
        await self._apps.prepare(welcome)
        if self._seat is None or self._seat.run_id != welcome.run_id:
            self._inbox.forget()
            self._place = None
            self._prune_states()
            self._seat = Seat(
                welcome.run_id,
                welcome.node_id,
                self._config,
                codec.decode_items(welcome.run_config),
                self._inbox.segment.path,
                self._outbox.path,
                str(self._states / str(welcome.run_id)),
            )

    async def take_task(self, task: pb.Task) -> None:
        await self.drop_task()
        self._inbox.open(task)
        self.assignment = Assignment(task, now := time.monotonic(), now)

    def take_data(self, data: memoryview, offset: int) -> None:
        if self.assignment is None or self.assignment.turn:
            raise WireError("a chunk came that belongs to no task")
        now = time.monotonic()
        self.assignment.download_seconds += now - self.assignment.moved_at
        self.assignment.moved_at = now
        if self._inbox.write(data, offset):
            self._start(self.assignment)

    def wrap_up(self, wrap_up: pb.WrapUp) -> None:
        if self.assignment and self.assignment.turn and self.assignment.task.id == wrap_up.task_id:
            self._supervisor.wrap_up(self.assignment.turn, wrap_up.work_seconds)

    async def drop_task(self) -> None:
        self.assignment = None
        if self._turn and not self._turn.answer:
            await self._supervisor.withdraw(self._turn)

    async def end_run(self, finished: bool) -> None:
        await self.drop_task()
        if finished and self._seat:
            shutil.rmtree(self._seat.states, ignore_errors=True)

    def progress(self) -> pb.Progress | None:
        """None unless a task is arriving or its handler is running."""
        if self.assignment and self.assignment.turn is None:
            return pb.Progress()
        if self.assignment and self.assignment.turn is self._supervisor.turn:
            done, asked = self._supervisor.control.progress
            return pb.Progress(done=done, asked=asked)
        return None

    def reply_pieces(self, answer: Answer) -> list[memoryview]:
        outbox = self._outbox.view(max([stop for _, stop in answer.spans], default=0))
        return [outbox[start:stop] for start, stop in answer.spans]

    def _start(self, assignment: Assignment) -> None:
        assert self._seat
        task, seat, seconds = assignment.task, self._seat, assignment.task.seconds_left
        # Time is kept back for the upload, which is taken to be like the last one or the download.
        upload = 1.5 * max(assignment.download_seconds, task.upload_seconds)
        margin = min(0.1 * seconds, 60) + min(upload, 0.7 * seconds)
        since, limit = (None, seconds) if task.timed_by_node else (assignment.arrived, None)
        if self.auto_partition:
            seat = seat._replace(node_config={**self._partition(task), **self._config})
        order = Order(seat, task.SerializeToString(), assignment.download_seconds)
        turn = Turn(task.id, order, self.woken.set, seconds - margin, since, limit)
        assignment.turn = self._turn = turn
        if self._apps.failure:
            turn.fail(ERROR_CODE_APP_NOT_LOADED, self._apps.failure)
        else:
            self._supervisor.submit(turn)

    def _partition(self, task: pb.Task) -> UserConfig:
        before, self._place = self._place, (task.node_index, task.node_count)
        if before and before != self._place:
            log.warning(
                "A node has joined the run, so this one's partition is now %d of %d; "
                "give the server --gather to wait for all nodes first",
                *self._place,
            )
        return {"partition-id": task.node_index, "num-partitions": task.node_count}

    def _prune_states(self) -> None:
        runs = sorted(self._states.glob("*"), key=lambda folder: folder.stat().st_mtime)
        for folder in runs[:-KEPT_RUNS]:
            shutil.rmtree(folder, ignore_errors=True)
