"""The daemon's side of a worker: it starts it, gives it one task at a time, and replaces it."""

import asyncio
import contextlib
import marshal
import math
import os
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxgrid.client.orders import HEAD_BYTES, Answer, Order, SharedControl, error_answer
from proxgrid.v1.message_pb2 import (
    ERROR_CODE_APP_CRASHED,
    ERROR_CODE_APP_NOT_LOADED,
    ERROR_CODE_TIMED_OUT,
)

STOP_SECONDS = 1.0
"""How long a cancelled handler, or a worker that is no longer needed, has before it is killed."""


@dataclass(eq=False)
class Turn:
    """A task's turn on a worker, which other nodes of this process may share."""

    task_id: int
    stop_after: float
    """Seconds from `since` until `should_stop()` turns true, in time to reply."""
    since: float | None
    """None if the task's time starts with its handler. It is then ended after `limit` seconds."""
    limit: float | None
    queued: bool = False
    started: float | None = None
    allowance: float = math.inf
    """Once the round is closing, how long the handler may have run."""


class Process(asyncio.SubprocessProtocol):
    """A future of what the worker says gets a string, the cause, if the worker dies first."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = self._loop.create_future()
        self.loaded: asyncio.Future[Any] = self._loop.create_future()
        self._expected = self.loaded
        self._heard = bytearray()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def ask(self, order: Order) -> asyncio.Future[Any]:
        self._expected = self._loop.create_future()
        self._transport.get_pipe_transport(0).write(order.dumps())
        return self._expected

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._heard += data
        if len(self._heard) >= HEAD_BYTES + int.from_bytes(self._heard[:HEAD_BYTES]):
            said, self._heard = marshal.loads(self._heard[HEAD_BYTES:]), bytearray()
            if not self._expected.done():
                self._expected.set_result(said)

    def process_exited(self) -> None:
        self._kill()
        self.exited.set_result(None)
        if not self._expected.done():
            self._expected.set_result(_cause(self._transport.get_returncode()))
        self._transport.close()

    async def end(self, patience: float) -> None:
        if not self.exited.done():
            self._transport.get_pipe_transport(0).close()
            await asyncio.wait([self.exited], timeout=patience)
        if not self.exited.done():
            self._kill()
            await asyncio.wait([self.exited])

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._transport.kill()
            else:
                os.killpg(self._transport.get_pid(), signal.SIGKILL)


class Supervisor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.used = False
        """The worker has run a task, and so may hold something of a run."""
        self.turn: Turn | None = None
        self.control = SharedControl()
        self._environment = environment
        self._folder: Path | None = None
        self._process: Process | None = None
        self._lock = asyncio.Lock()

    async def load(self, folder: Path) -> Process:
        """Replace the worker by one that is loading this app."""
        async with self._lock:
            self._folder = folder
            return await self._start()

    async def close(self) -> None:
        if self._process:
            await self._process.end(STOP_SECONDS if self._process.loaded.done() else 0)

    async def run(self, order: Order, turn: Turn) -> Answer:
        """If this is cancelled, the handler has stopped by the time that it returns."""
        turn.queued = self._lock.locked()
        async with self._lock:
            process = self._process
            if process is None or process.exited.done():
                process = await self._start()
            if not process.loaded.done():
                await asyncio.wait([process.loaded])
            if failure := process.loaded.result():
                await process.end(0)
                return error_answer(turn.task_id, ERROR_CODE_APP_NOT_LOADED, failure)
            self.used, self.turn, turn.started = True, turn, time.monotonic()
            self.control.begin((turn.since or turn.started) + turn.stop_after)
            self.wrap_up(turn, turn.allowance)
            asked = process.ask(order)
            try:
                in_time, _ = await asyncio.wait([asked], timeout=turn.limit)
            finally:
                self.turn = None
                if not asked.done():
                    await self._stop(process, asked)
        if not in_time:
            return error_answer(turn.task_id, ERROR_CODE_TIMED_OUT, f"no reply in {turn.limit:g} s")
        if isinstance(answer := asked.result(), str):
            return error_answer(turn.task_id, ERROR_CODE_APP_CRASHED, answer)
        return Answer(*answer)

    async def _stop(self, process: Process, asked: asyncio.Future[Any]) -> None:
        self.control.stop_at(0)
        try:
            await asyncio.wait([asked], timeout=STOP_SECONDS)
        finally:
            if not asked.done():
                await process.end(0)

    def wrap_up(self, turn: Turn, allowance: float) -> None:
        turn.allowance = allowance
        if turn is self.turn and turn.started and allowance < math.inf:
            self.control.stop_at(turn.started + (allowance if turn.queued else 0))

    async def _start(self) -> Process:
        await self.close()
        _, self._process = await asyncio.get_running_loop().subprocess_exec(
            Process,
            *(sys.executable, "-P", "-u", "-c", "from proxgrid.client.worker import main; main()"),
            *(str(self._folder), self.control.segment.path, str(os.getpid())),
            stderr=None,
            env=dict(self._environment),
            # Ctrl-C then reaches only the daemon, and one signal reaches all that the app started.
            start_new_session=True,
        )
        self.used = False
        return self._process


def _cause(code: int) -> str:
    if code >= 0:
        return f"the app's process exited with status {code}"
    hint = ", which is how the system ends one that runs out of memory" if code == -9 else ""
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"the app's process was killed by {name}{hint}"
