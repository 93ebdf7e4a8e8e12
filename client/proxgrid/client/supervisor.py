"""Gives a worker one task at a time, and replaces it when it dies.

- Turns wait in line, for the one before them and for a worker that has loaded the app.
- A turn that has begun ends only when the worker answers or is dead, so no two handlers overlap.
- A turn that is withdrawn or late is asked to stop, and after STOP_SECONDS its worker is killed.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxgrid.client.orders import Answer, Order, SharedControl, error_answer
from proxgrid.client.worker_process import WorkerProcess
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
    order: Order
    on_answer: Callable[[], object]
    stop_after: float
    """Seconds from `since` until `should_stop()` turns true, in time to reply."""
    since: float | None
    """None if the task's time starts with its handler. It is then ended after `limit` seconds."""
    limit: float | None
    queued: bool = False
    started: float = 0.0
    allowance: float = math.inf
    """Once the round is closing, how long the handler may have run."""
    answer: Answer | None = None

    def fail(self, code: int, reason: str) -> None:
        self.answer = error_answer(self.task_id, code, reason)
        self.on_answer()


class Supervisor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.used = False
        """The worker has run a task, and so may hold something of a run."""
        self.turn: Turn | None = None
        self.control = SharedControl()
        self._environment = environment
        self._folder: Path | None = None
        self._process: WorkerProcess | None = None
        self._replacing = asyncio.Lock()
        self._waiting: deque[Turn] = deque()
        self._preparing: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stopped: asyncio.Future[None] | None = None
        """There while the turn is being stopped."""

    async def load(self, folder: Path) -> WorkerProcess:
        """Replace the worker by one that is loading this app. The turns so far are given up."""
        while self._waiting:
            self._waiting.popleft().fail(ERROR_CODE_APP_NOT_LOADED, "another run has begun")
        async with self._replacing:
            self._folder = folder
            return await self._start()

    async def close(self) -> None:
        async with self._replacing:
            await self._end()

    def submit(self, turn: Turn) -> None:
        turn.queued = bool(self.turn or self._waiting)
        self._waiting.append(turn)
        self._advance()

    async def withdraw(self, turn: Turn) -> None:
        """Its handler has stopped by the time that this returns."""
        if turn is self.turn:
            await asyncio.wait([self._stop()])
        elif turn in self._waiting:
            self._waiting.remove(turn)

    def wrap_up(self, turn: Turn, allowance: float) -> None:
        turn.allowance = allowance
        if turn is self.turn and not self._stopped:
            self.control.stop_at(turn.started + (allowance if turn.queued else 0))

    def _advance(self) -> None:
        if self.turn or self._preparing or not self._waiting:
            return
        if not (self._process and self._process.ready):
            self._preparing = asyncio.create_task(self._prepare())
            return
        turn = self.turn = self._waiting.popleft()
        self.used, turn.started = True, time.monotonic()
        self.control.begin((turn.since or turn.started) + turn.stop_after)
        if turn.allowance < math.inf:
            self.wrap_up(turn, turn.allowance)
        if turn.limit is not None:
            self._timer = asyncio.get_running_loop().call_later(turn.limit, self._stop)
        self._process.ask(turn.order, self._answered)

    def _answered(self, said: Any) -> None:
        turn, stopped = self.turn, self._stopped
        assert turn
        if self._timer:
            self._timer.cancel()
        self.turn = self._stopped = self._timer = None
        if stopped:
            stopped.set_result(None)
            # The answer to a withdrawn turn is never sent.
            turn.fail(ERROR_CODE_TIMED_OUT, f"no reply in {turn.limit or 0:g} s")
        elif isinstance(said, str):
            turn.fail(ERROR_CODE_APP_CRASHED, said)
        else:
            turn.answer = Answer(*said)
            turn.on_answer()
        self._advance()

    def _stop(self) -> asyncio.Future[None]:
        if not self._stopped:
            assert self._process
            if self._timer:
                self._timer.cancel()
            loop = asyncio.get_running_loop()
            self.control.stop_at(0)
            self._timer = loop.call_later(STOP_SECONDS, self._process.kill)
            self._stopped = loop.create_future()
        return self._stopped

    async def _prepare(self) -> None:
        """Get a worker that has loaded the app, or fail the first turn with the reason."""
        try:
            async with self._replacing:
                process = self._process
                if process is None or process.ending:
                    process = await self._start()
            if failure := await asyncio.shield(process.loaded):
                await process.end(0)
                # That it was replaced while it loaded is no fault of the app's.
                failure = failure if process is self._process else None
        except OSError as error:
            failure = f"cannot start a worker: {error}"
        finally:
            self._preparing = None
        if failure and self._waiting:
            self._waiting.popleft().fail(ERROR_CODE_APP_NOT_LOADED, failure)
        self._advance()

    async def _start(self) -> WorkerProcess:
        await self._end()
        folder, control = str(self._folder), self.control.segment.path
        self._process = await WorkerProcess.start(folder, control, self._environment)
        self.used = False
        return self._process

    async def _end(self) -> None:
        if process := self._process:
            await process.end(STOP_SECONDS if process.loaded.done() else 0)
            self._process = None
