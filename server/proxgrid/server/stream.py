"""One node's open stream: its tasks go out, and its replies are checked and taken in.

The writer sends whatever the roster says the node has not yet been told, so nothing queues up for
a node that does not read. A frame that breaks a rule ends this stream and fails this node's task.
"""

from __future__ import annotations

import asyncio
import logging
import time
from typing import TYPE_CHECKING

import grpc

from proxgrid.server.report import Report, read_report
from proxgrid.server.roster import Node, Task
from proxgrid.server.upload import Upload
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.v1.message_pb2 import ERROR_CODE_BAD_REPLY, ERROR_CODE_NODE_LOST
from proxgrid.wire import frames, payload
from proxgrid.wire.layout import read_layout
from proxgrid.wire.limits import WireError

if TYPE_CHECKING:
    from proxgrid.server.service import Service

log = logging.getLogger("proxgrid")

IDLE_FRAMES_AT_ONCE, IDLE_FRAMES_PER_SECOND = 1000, 20
"""Bounds the frames that move no reply forward by at least SMALL_CHUNK bytes."""
SMALL_CHUNK = 1024
MAX_SENDINGS = 3

Call = grpc.aio.ServicerContext[bytes, bytes]
Ending = tuple[grpc.StatusCode, str]


class Stream:
    def __init__(self, service: Service, call: Call, node: Node, secret: str) -> None:
        self.secret = secret
        self.closed: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self.left = False
        """The node said that it will not be back."""
        self._service, self._call, self._node = service, call, node
        self._woken = asyncio.Event()
        self._beat_due = False
        self._told = 0
        """The task that the node believes to be its own."""
        self._told_wrap_up = False
        self._takes_differences = False
        self._answerable: dict[int, None] = {}
        """The latest tasks sent here that have had no reply."""
        self._incoming: Task | None = None
        self._position = self._size = 0
        self._idle_frames, self._opened = 0, time.monotonic()

    def wake(self) -> None:
        self._woken.set()

    def beat(self) -> None:
        """Data from the server keeps an uploading node from sending pings that would queue."""
        if self._position < self._size:
            self._beat_due = True
            self.wake()

    def close(self, code: grpc.StatusCode, reason: str) -> None:
        if not self.closed.done():
            self.closed.set_result((code, reason))

    async def run(self, hello: pb.Hello, welcome: pb.Welcome) -> Ending:
        jobs = [asyncio.create_task(self._write(hello, welcome)), asyncio.create_task(self._read())]
        for job in jobs:
            job.add_done_callback(self._job_ended)
        try:
            return await asyncio.shield(self.closed)
        finally:
            self.close(grpc.StatusCode.CANCELLED, "")
            for job in jobs:
                job.cancel()

    def _job_ended(self, job: asyncio.Task[None]) -> None:
        error = None if job.cancelled() else job.exception()
        if isinstance(error, WireError):
            log.warning("%s broke the protocol: %s", self._node.name, error)
            if (task := self._node.task) and not self.closed.done():
                self._service.roster.fail(task, ERROR_CODE_BAD_REPLY, str(error), time.monotonic())
            self.close(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        elif error and not isinstance(error, grpc.aio.BaseError | grpc.RpcError):
            self._service.fail(error)
        self.close(grpc.StatusCode.OK, "")

    async def _write(self, hello: pb.Hello, welcome: pb.Welcome) -> None:
        node, send = self._node, self._call.write
        await self._greet(hello, welcome)
        while self._service.end is None:
            self._woken.clear()
            task, told = node.task, self._told
            if told != (task.id if task else 0):
                self._told, self._told_wrap_up = task.id if task else 0, False
                if task:
                    await self._send_task(task)
                elif told in self._answerable:
                    await send(pb.ServerFrame(cancel=pb.Cancel(task_id=told)).SerializeToString())
            elif task and task.batch.wrapping_up and not self._told_wrap_up:
                self._told_wrap_up = True
                wrap_up = pb.WrapUp(task_id=task.id, work_seconds=task.batch.longest_work or 0)
                await send(pb.ServerFrame(wrap_up=wrap_up).SerializeToString())
            elif self._beat_due:
                self._beat_due = False
                await send(b"")
            else:
                await self._woken.wait()
        await send(pb.ServerFrame(end=self._service.end).SerializeToString())

    async def _greet(self, hello: pb.Hello, welcome: pb.Welcome) -> None:
        node, task = self._node, self._node.task
        self._takes_differences = hello.takes_differences
        same_run = hello.run_id == welcome.run_id
        if not (same_run and hello.held_task_id == node.held[0]):
            node.held = (0, ())
        if same_run and task and task.id == hello.task_id and task.delivery:
            if hello.received > task.delivery.size or hello.received % 8:
                raise WireError(f"no chunk of its task ends at byte {hello.received}")
            welcome.task_stands = True
            welcome.received = task.upload.received if task.upload else 0
            self._told = task.id
            self._answerable[task.id] = None
        await self._call.write(pb.ServerFrame(welcome=welcome).SerializeToString())
        if task and welcome.task_stands:
            await self._send_payload(task, b"", hello.received)

    async def _send_task(self, task: Task) -> None:
        assert task.parcel
        node, now, head = self._node, time.monotonic(), task.frame.task
        task.sendings += 1
        if task.sendings > MAX_SENDINGS:
            reason = f"it lost the task {MAX_SENDINGS} times; its client may be crashing"
            return self._service.roster.fail(task, ERROR_CODE_NODE_LOST, reason, now)
        task.delivery = task.parcel.for_node(node.held[1] if self._takes_differences else ())
        task.sent_at, task.upload = task.sent_at or now, None
        head.encodings[:] = task.delivery.encodings
        head.seconds_left = min(task.batch.deadline - now, task.batch.seconds)
        head.upload_seconds = node.upload_seconds.get(task.metadata.message_type, 0.0)
        head.state_id = node.state_id
        self._answerable[task.id] = None
        if len(self._answerable) > 1000:
            del self._answerable[next(iter(self._answerable))]
        if task.parcel.marks:
            node.held = (0, ())
        await self._send_payload(task, task.frame.SerializeToString(), 0)

    async def _send_payload(self, task: Task, head: bytes, offset: int) -> None:
        if not (task.parcel and task.delivery):
            return
        size, held = task.delivery.size, (task.id, task.parcel.marks)
        for frame, sent in task.delivery.carry(head, offset):
            if sent == size and held[1]:
                self._node.held = held
            task.bytes_down += len(frame)
            await self._call.write(frame)
            if task.ended_at or self._service.end:
                return

    async def _read(self) -> None:
        while isinstance(raw := await self._call.read(), bytes):
            if self.closed.done() or not self._take(raw):
                return
            del raw  # or each idle stream would hold a chunk

    def _take(self, raw: bytes) -> bool:
        """Returns whether to go on."""
        frame, data = frames.split(raw, pb.NodeFrame)
        kind, task = frame.WhichOneof("kind"), self._node.task
        if kind == "reply":
            self._open_reply(frame.reply, frame.offset)
        elif kind == "leave":
            self.left = True
            return False
        elif kind == "progress" and task:
            task.report = Report(frame.progress.done, frame.progress.asked)
        if data or kind == "reply":
            self._take_data(data, frame.offset, len(raw))
        if (
            kind != "reply"
            and len(data) < SMALL_CHUNK
            and not (data and self._position == self._size)
        ):
            self._idle_frames += max(1, len(raw) // SMALL_CHUNK)
            age = time.monotonic() - self._opened
            if self._idle_frames > IDLE_FRAMES_AT_ONCE + IDLE_FRAMES_PER_SECOND * age:
                raise WireError("it sends too many frames that nobody asked for")
        return True

    def _open_reply(self, reply: pb.Reply, offset: int) -> None:
        if reply.task_id not in self._answerable:
            raise WireError(f"it replied to task {reply.task_id}, which is not its to answer")
        del self._answerable[reply.task_id]
        task = self._node.task
        if not (task and task.id == reply.task_id and task.parcel):
            # It crossed the task's cancellation, and is read only to be dropped.
            layout = read_layout(reply.message.content)
            self._incoming, self._size = None, payload.total_size(layout, reply.encodings)
            self._position = offset
            return
        now = time.monotonic()
        if offset == 0 or task.upload is None or task.upload.reply != reply:
            spool, senders = self._service.spool, self._service.roster.working
            task.upload = Upload(reply, task.parcel.sources, spool, senders, now)
        task.upload.moved_at = now
        self._incoming, self._size, self._position = task, task.upload.size, task.upload.received

    def _take_data(self, data: memoryview, offset: int, frame_size: int) -> None:
        if offset != self._position:
            raise WireError(f"a chunk starts at byte {offset}, where {self._position} was due")
        if offset + len(data) > self._size:
            raise WireError(f"it sent more than the {self._size} bytes that it announced")
        self._position += len(data)
        task, roster = self._incoming, self._service.roster
        if not (task and (upload := task.upload)):
            return
        task.bytes_up += frame_size
        upload.write(data, time.monotonic())
        if upload.received == upload.size:
            self._incoming = None
            outcome = upload.message(task.metadata)
            task.report = read_report(upload.reply)
            roster.finish(task, outcome, time.monotonic())
