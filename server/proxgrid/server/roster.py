"""Who is connected and what each node owes. No gRPC, threads or clocks: callers pass `now`.

- A node is present while it has a link, and for GRACE_SECONDS after losing one.
- A node does the tasks in its queue one at a time, and each task ends in exactly one outcome.
- A batch is over when each of its tasks has an outcome. A task fails at the batch's deadline, or
  when its node is absent and the batch waits for no node that is present.
"""

import hashlib
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Protocol

from proxgrid.app import Error, Message, Metadata
from proxgrid.server.parcel import Delivery, Held, Parcel
from proxgrid.server.report import Report
from proxgrid.server.upload import Upload
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.v1.message_pb2 import ERROR_CODE_NODE_LOST, ERROR_CODE_TIMED_OUT

GRACE_SECONDS = 7.0
"""With the 7 s that pings take to show silence, a dead node holds a round for 14 s at most."""
_NO_REPORT = Report()


class Link(Protocol):
    def wake(self) -> None:
        """The node's task has changed."""


def node_id(name: str) -> int:
    """Never 0, which is the server, and exact as a double, for JSON and JavaScript."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 11 or 1


@dataclass(eq=False)
class Node:
    name: str
    id: int
    link: Link | None = None
    absent_at: float = -math.inf
    queue: deque["Task"] = field(default_factory=deque)
    state_id: int = 0
    """The last task whose changes to `context.state` stand."""
    held: tuple[int, Held] = (0, ())
    """The last task whose arrays were all sent."""
    upload_seconds: dict[str, float] = field(default_factory=dict)
    """By message type."""
    failing: set[str] = field(default_factory=set)
    """The message types whose last task ended in an error."""

    @property
    def task(self) -> "Task | None":
        return self.queue[0] if self.queue else None


@dataclass(eq=False)
class Task:
    id: int
    metadata: Metadata
    """For its reply."""
    frame: pb.ServerFrame
    parcel: Parcel | None
    """None once the task has ended, so that the model can be freed."""
    node: Node
    batch: "Batch"
    outcome: Message | None = None
    delivery: Delivery | None = None
    upload: Upload | None = None
    report: Report = _NO_REPORT
    sent_at: float | None = None
    sendings: int = 0
    """How many times it was sent from its start."""
    ended_at: float = 0.0
    upload_seconds: float = 0.0
    bytes_down: int = 0
    bytes_up: int = 0


@dataclass(eq=False)
class Batch:
    seconds: float
    wrap_up_at: float | None = None
    on_end: Callable[[], object] = lambda: None
    tasks: list[Task] = field(default_factory=list)
    deadline: float = math.inf
    waiting: set[Task] = field(default_factory=set)
    longest_work: float | None = None
    """Among the nodes that have replied without an error."""
    wrapping_up: bool = False


class Roster:
    def __init__(self, on_change: Callable[[], object]) -> None:
        self.nodes: dict[int, Node] = {}
        self.present: dict[int, Node] = {}
        """Replaced, never changed, so that other threads can read it."""
        self.working = 0
        """How many nodes have a task."""
        self._batches: set[Batch] = set()
        self._on_change = on_change

    def node(self, name: str) -> Node:
        id = node_id(name)
        return self.nodes.setdefault(id, Node(name, id))

    def connect(self, node: Node, link: Link) -> None:
        node.link, node.absent_at = link, math.inf
        self.present = {**self.present, node.id: node}
        self._on_change()

    def disconnect(self, node: Node, now: float, *, for_good: bool) -> None:
        node.link, node.absent_at = None, now if for_good else now + GRACE_SECONDS

    def submit(self, batch: Batch, now: float) -> None:
        batch.deadline, batch.waiting = now + batch.seconds, set(batch.tasks)
        if batch.tasks[0].frame.task.timed_by_node:
            batch.deadline = math.inf
        self._batches.add(batch)
        for task in batch.tasks:
            self.working += not task.node.queue
            task.node.queue.append(task)
            if self.nodes.get(task.node.id) is not task.node:
                self.fail(task, ERROR_CODE_NODE_LOST, "it is not connected", now)
            elif task.node.link:
                task.node.link.wake()

    def finish(self, task: Task, outcome: Message, now: float) -> None:
        node, batch = task.node, task.batch
        if task.upload:
            task.upload_seconds = task.upload.seconds
            whole = task.upload.size / task.upload.received if task.upload.received else 1
            node.upload_seconds[task.metadata.message_type] = task.upload_seconds * whole
        if outcome.has_error():
            node.failing.add(task.metadata.message_type)
        else:
            node.failing.discard(task.metadata.message_type)
            node.state_id = task.id if task.report.state_saved else node.state_id
            batch.longest_work = max(batch.longest_work or 0.0, task.report.work_seconds)
        outcome.metadata.src_node_name = node.name
        task.parcel = task.delivery = task.upload = None
        task.frame.Clear()
        task.ended_at, task.outcome = now, outcome
        node.queue.remove(task)
        self.working -= not node.queue
        if node.link and (node.queue or outcome.has_error()):
            node.link.wake()
        batch.waiting.remove(task)
        if batch.waiting:
            self._wrap_up(batch, len(batch.waiting))
        else:
            self._batches.remove(batch)
            batch.tasks = []
            batch.on_end()

    def fail(self, task: Task, code: int, reason: str, now: float) -> None:
        self.finish(task, Message(Error(code, reason), metadata=task.metadata), now)

    def tick(self, now: float) -> list[Node]:
        """Apply what the passing of time decides. Returns the nodes that have become absent."""
        gone = [node for node in self.present.values() if node.absent_at <= now]
        if gone:
            self.present = {id: x for id, x in self.present.items() if x.absent_at > now}
            self._on_change()
        for batch in list(self._batches):
            live = sum(task.node.id in self.present for task in batch.waiting)
            if live and now < batch.deadline:
                self._wrap_up(batch, live)
                continue
            for task in list(batch.waiting):
                if task.node.id in self.present:
                    self.fail(task, ERROR_CODE_TIMED_OUT, f"no reply in {batch.seconds:g} s", now)
                else:
                    self.fail(task, ERROR_CODE_NODE_LOST, "it is not connected", now)
        return gone

    def _wrap_up(self, batch: Batch, working: int) -> None:
        if batch.wrap_up_at is None or batch.wrapping_up or batch.longest_work is None:
            return
        if len(batch.tasks) - working >= Decimal(str(batch.wrap_up_at)) * len(batch.tasks):
            batch.wrapping_up = True
            for task in batch.waiting:
                if task.node.link:
                    task.node.link.wake()
