"""The gRPC Grid service, on an event loop in a thread of its own.

That thread alone changes the roster. Other threads hand it work through `submit`.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import grpc

from proxgrid.app.errors import ProxgridError
from proxgrid.app.process import wait_for_turns
from proxgrid.project.bundle import Bundle
from proxgrid.server.admission import Door, Refused
from proxgrid.server.roster import Batch, Node, Roster
from proxgrid.server.spool import Spool
from proxgrid.server.stream import Call, Ending, Stream
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import frames, limits
from proxgrid.wire.limits import WireError
from proxgrid.wire.loop import new_event_loop

log = logging.getLogger("proxgrid")

T = TypeVar("T")
TICK_SECONDS = 0.1
HELLO_SECONDS = 30
FAREWELL_SECONDS = 3
NAMED_NODES = 32
"""Past so many nodes, the log no longer names each one that joins or leaves."""

OPTIONS = [
    *frames.OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", 20_000),
]


class Service:
    spool: Spool
    _welcome: pb.Welcome
    _bundle: Bundle

    def __init__(self, door: Door) -> None:
        self.changed = threading.Condition()
        """Notified when nodes come or go, a batch ends, or `failure` is set."""
        self.roster = Roster(self.notify)
        self.failure: BaseException | None = None
        self.end: pb.End | None = None
        self.last_join = -math.inf
        self.on_tick: list[Callable[[], object]] = []
        self._door = door
        self._streams: dict[Node, Stream] = {}
        self._differing: set[str] = set()
        self._loop = new_event_loop()
        self._loop.call_soon(wait_for_turns, True)
        self._thread = threading.Thread(target=self._loop.run_forever, name="grid", daemon=True)
        self._thread.start()
        self._ticker: asyncio.Task[None] | None = None

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """Take the port, which is returned. Nodes wait until `start`."""

        async def bind() -> int:
            handler: Any = grpc.stream_stream_rpc_method_handler(self._connect)
            handlers = [
                grpc.method_handlers_generic_handler(frames.SERVICE, {frames.METHOD: handler})
            ]
            self._server = grpc.aio.server(handlers=handlers, options=OPTIONS)
            if credentials:
                return self._server.add_secure_port(address, credentials)
            return self._server.add_insecure_port(address)

        try:
            return self._wait(bind())
        except RuntimeError:
            raise ProxgridError(
                f"cannot listen on {address}: the port is in use or reserved, or the host is not "
                f"this machine; choose another with --listen"
            ) from None

    def start(self, welcome: pb.Welcome, bundle: Bundle, spool: Spool) -> None:
        self._welcome, self._bundle, self.spool = welcome, bundle, spool

        async def start() -> None:
            await self._server.start()
            self._ticker = asyncio.create_task(self._tick())

        self._wait(start())

    def stop(self, end: pb.End | None) -> None:
        """With `end`, tell the nodes that the run is over. Without, they wait for it to resume."""
        self._wait(self._stop(end))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def submit(self, batches: list[Batch], on_sent: Callable[[], object]) -> None:
        """`on_sent` is called once, after all the idle streams have begun to send their tasks."""

        def submit() -> None:
            for batch in batches:
                self.roster.submit(batch, time.monotonic())
            self._loop.call_soon(on_sent)

        self._loop.call_soon_threadsafe(submit)

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def notify_soon(self) -> None:
        """From the service's thread: after the work at hand, for which it needs the GIL."""
        self._loop.call_soon(self.notify)

    def fail(self, error: BaseException) -> None:
        """Make the server app's next wait on the Grid raise this."""
        self.failure = self.failure or error
        self.notify()

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _stop(self, end: pb.End | None) -> None:
        self.end, deadline = end, time.monotonic() + FAREWELL_SECONDS
        for stream in self._streams.values():
            stream.wake()
        while end and time.monotonic() < deadline:
            if all(node.absent_at <= time.monotonic() for node in self.roster.present.values()):
                break
            await asyncio.sleep(0.01)
        assert self._ticker
        self._ticker.cancel()
        await self._server.stop(grace=1 if end else None)

    async def _tick(self) -> None:
        beat_at = 0.0
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                now = time.monotonic()
                if self._door.changed():
                    for node, stream in self._streams.items():
                        if not self._door.knows(node.name, stream.secret):
                            log.info("%s was revoked", node.name)
                            stream.left = True
                            stream.close(grpc.StatusCode.UNAUTHENTICATED, "this node was revoked")
                for node in self.roster.tick(now):
                    if not self.end and len(self.roster.nodes) <= NAMED_NODES:
                        log.info("%s is gone (%d connected)", node.name, len(self.roster.present))
                if now >= beat_at:
                    beat_at = now + frames.PING_SECONDS / 2
                    for stream in self._streams.values():
                        stream.beat()
                for function in self.on_tick:
                    function()
        except Exception as error:
            self.fail(error)

    async def _connect(self, _: object, call: Call) -> None:
        try:
            code, reason = await self._serve(call)
        except Refused as refusal:
            code, reason = grpc.StatusCode.UNAUTHENTICATED, str(refusal)
        except (WireError, TimeoutError) as error:
            code, reason = grpc.StatusCode.INVALID_ARGUMENT, str(error) or "no Hello came"
        call.set_code(code)
        call.set_details(reason)

    async def _serve(self, call: Call) -> Ending:
        name, secret, invitation = _credentials(call)
        self._door.admit(name, secret, invitation)
        raw = await asyncio.wait_for(call.read(), HELLO_SECONDS)
        hello = frames.split(raw if isinstance(raw, bytes) else b"", pb.NodeFrame)[0].hello
        if hello.version != limits.PROTOCOL_VERSION:
            return grpc.StatusCode.FAILED_PRECONDITION, (
                f"the server speaks protocol version {limits.PROTOCOL_VERSION} and the node "
                f"{hello.version}; install the same proxgrid on both"
            )
        if not self._door.knows(name, secret):
            raise Refused("this node was revoked")
        node = self.roster.node(name)
        if old := self._streams.get(node):
            if old.secret != secret:
                return grpc.StatusCode.ALREADY_EXISTS, (
                    f"another client is connected as {name!r}; give each its own --name"
                )
            old.close(grpc.StatusCode.ABORTED, "a client with the same state took over")
        stream = self._streams[node] = Stream(self, call, node, secret)
        self._announce(node, hello)
        self.roster.connect(node, stream)
        try:
            return await stream.run(hello, self._welcome_for(node, hello))
        finally:
            if self._streams.get(node) is stream:
                del self._streams[node]
                for_good = stream.left or self.end is not None
                self.roster.disconnect(node, time.monotonic(), for_good=for_good)

    def _announce(self, node: Node, hello: pb.Hello) -> None:
        if node.id not in self.roster.present and not self.end:
            self.last_join, count = time.monotonic(), len(self.roster.present) + 1
            if count <= NAMED_NODES or count % 100 == 0:
                log.info("%s joined (%d connected)", node.name, count)
        differs = hello.app_digest not in ("", self._welcome.app_digest) and not hello.wants_app
        if differs and node.name not in self._differing:
            self._differing.add(node.name)
            log.warning("%s runs an app whose code differs from the server's", node.name)

    def _welcome_for(self, node: Node, hello: pb.Hello) -> pb.Welcome:
        welcome = pb.Welcome(node_id=node.id)
        welcome.MergeFrom(self._welcome)
        if hello.wants_app and hello.app_digest != welcome.app_digest:
            welcome.app.extend(pb.File(path=k, content=x) for k, x in self._bundle.items())
        return welcome


def _credentials(call: Call) -> tuple[str, str, str]:
    given: dict[str, Any] = dict(iter(call.invocation_metadata() or ()))
    secret = given.get(frames.SECRET_KEY, "")
    try:
        name = limits.check_node_name(given.get(frames.NAME_KEY, b"").decode())
    except (WireError, UnicodeDecodeError) as error:
        raise Refused(f"{frames.NAME_KEY}: {error}") from None
    if len(secret) < 32:
        raise Refused(f"{frames.SECRET_KEY} must have at least 32 characters")
    return name, secret, given.get(frames.INVITATION_KEY, "")
