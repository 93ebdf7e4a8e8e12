"""A node's stream to the server, dialled again for as long as it takes."""

import asyncio
import contextlib
import logging
import os
import random
import time
from dataclasses import dataclass
from typing import Protocol

import grpc

from proxgrid.app.errors import ProxgridError
from proxgrid.client.node import Assignment, Node
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import frames
from proxgrid.wire.limits import WireError

log = logging.getLogger("proxgrid")

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.1, 1.5
FINAL = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
)

Call = grpc.aio.StreamStreamCall[bytes, bytes]


@dataclass(frozen=True)
class Target:
    address: str
    secret: str
    invitation: bytes = b""
    roots: bytes = b""
    """In PEM. Without any, the connection is plain text."""
    authority: str = ""

    def channel(self) -> grpc.aio.Channel:
        options = [
            *frames.OPTIONS,
            ("grpc.keepalive_permit_without_calls", 1),
            # http_proxy is meant for the web, and would capture even 127.0.0.1.
            ("grpc.enable_http_proxy", int("grpc_proxy" in os.environ)),
            # Despite its name, this bounds one attempt to connect.
            ("grpc.min_reconnect_backoff_ms", 4000),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.enable_retries", 0),
        ]
        if not self.roots:
            return grpc.aio.insecure_channel(f"dns:///{self.address}", options)
        options.append(("grpc.default_authority", self.authority))
        credentials = grpc.ssl_channel_credentials(self.roots)
        return grpc.aio.secure_channel(f"dns:///{self.address}", credentials, options)


class Listener(Protocol):
    def joined(self, node: Node, welcome: pb.Welcome) -> None: ...
    def waiting(self, reason: str) -> None: ...
    def replied(self, assignment: Assignment) -> None: ...


class Connection:
    def __init__(self, node: Node, target: Target, listener: Listener) -> None:
        self.node = node
        self._target, self._listener = target, listener
        self._progress_due = self._leaving = False
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._replaced_at: list[float] = []
        self._reading: asyncio.Task[pb.End | None] | None = None

    def beat(self) -> None:
        if self.node.progress() is not None:
            self._progress_due = True
            self.node.woken.set()

    async def leave(self) -> None:
        """Tell the server, if it can be told at once, not to wait for this node."""
        self._leaving = True
        self.node.woken.set()
        if self._reading:
            await asyncio.wait([self._reading], timeout=0.5)

    async def until_end(self) -> pb.End:
        """Serve the server until it ends its run."""
        while True:
            try:
                # A new channel looks the name up anew, where gRPC would wait half a minute.
                async with self._target.channel() as channel:
                    if end := await self._converse(channel):
                        return end
                reason = "it closed the stream"
            except grpc.aio.AioRpcError as error:
                reason = self._explain(error)
            except WireError as error:
                reason = f"it broke the protocol: {error}"
                await self.node.drop_task()
            if self._leaving:
                await asyncio.Future()
            self._listener.waiting(reason)
            await asyncio.sleep(self._retry_seconds * random.uniform(0.5, 1))
            self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)

    async def _converse(self, channel: grpc.aio.Channel) -> pb.End | None:
        metadata = grpc.aio.Metadata(
            (frames.NAME_KEY, self.node.name.encode()),
            (frames.SECRET_KEY, self._target.secret),
            (frames.INVITATION_KEY, self._target.invitation.hex()),
        )
        method: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
        method = channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
        call, welcomed = method(metadata=metadata), asyncio.Event()
        writing = asyncio.create_task(self._write(call, welcomed))
        self._reading = asyncio.create_task(self._read(call, welcomed))
        try:
            return await self._reading
        finally:
            writing.cancel()
            call.cancel()

    async def _read(self, call: Call, welcomed: asyncio.Event) -> pb.End | None:
        node = self.node
        while isinstance(raw := await call.read(), bytes):
            frame, data = frames.split(raw, pb.ServerFrame)
            kind = frame.WhichOneof("kind")
            if (kind == "welcome") == welcomed.is_set():
                raise WireError("a stream starts with one Welcome")
            if kind == "task":
                await node.take_task(frame.task)
            elif kind == "welcome":
                self._listener.joined(node, frame.welcome)
                await node.welcome(frame.welcome)
                self._retry_seconds = FIRST_RETRY_SECONDS
                welcomed.set()
            elif kind == "wrap_up":
                node.wrap_up(frame.wrap_up)
            elif kind == "cancel":
                await node.drop_task()
            elif kind == "end":
                return frame.end
            if data or kind == "task":
                node.take_data(data, frame.offset)
        return None

    async def _write(self, call: Call, welcomed: asyncio.Event) -> None:
        node = self.node
        # The reader is told why a call has ended.
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            await call.write(pb.NodeFrame(hello=node.hello()).SerializeToString())
            await welcomed.wait()
            while not self._leaving:
                node.woken.clear()
                assignment = node.assignment
                if assignment and assignment.send_from is not None and assignment.answer:
                    await self._send_reply(call, assignment)
                elif self._progress_due:
                    self._progress_due = False
                    await call.write(pb.NodeFrame(progress=node.progress()).SerializeToString())
                else:
                    await node.woken.wait()
            await call.write(pb.NodeFrame(leave=pb.Leave()).SerializeToString())

    async def _send_reply(self, call: Call, assignment: Assignment) -> None:
        answer, offset, assignment.send_from = assignment.answer, assignment.send_from, None
        assert answer and offset is not None
        pieces = self.node.reply_pieces(answer)
        for frame, _ in frames.carry(answer.frame, pieces, offset, sum(map(len, pieces))):
            await call.write(frame)
            if self.node.assignment is not assignment or self._leaving:
                break
        self._listener.replied(assignment)

    def _explain(self, error: grpc.aio.AioRpcError) -> str:
        code, details = error.code(), error.details() or ""
        if code in FINAL:
            raise ProxgridError(f"the server refused {self.node.name}: {details}")
        if code is grpc.StatusCode.ABORTED:
            self._replaced_at = [*self._replaced_at[-2:], time.monotonic()]
            if len(self._replaced_at) == 3 and self._replaced_at[0] > time.monotonic() - 30:
                raise ProxgridError(
                    f"another client runs as {self.node.name} on a copy of this state folder; "
                    f"give each machine a state folder and an invitation of its own"
                )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return "what answers there is not a proxgrid server"
        if code is not grpc.StatusCode.UNAVAILABLE:
            return details or code.name
        for sign, meaning in _SIGNS:
            if sign in details.lower():
                return meaning
        if "failed to connect" in details and not self._target.roots:
            return "it hangs up at once; if it uses TLS, replace --insecure by --join INVITATION"
        return "the connection was lost"


_OTHER_SERVER = (
    "its certificate is not from the server that invited this node; "
    "`proxgrid invite` must be given that server's --state"
)
_SIGNS = [
    ("refused", "nothing listens there"),
    ("resolv", "its name does not resolve"),
    ("lookup", "its name does not resolve"),
    ("wrong_version_number", "it does not use TLS; plain text needs --insecure on both sides"),
    ("certificate", _OTHER_SERVER),
    ("verification", _OTHER_SERVER),
    ("unreachable", "there is no route to it"),
    ("no route", "there is no route to it"),
    ("timed out", "it does not answer; check the address and any firewall"),
    ("timeout", "it does not answer; check the address and any firewall"),
]
