"""A worker process, as its daemon sees it."""

import asyncio
import contextlib
import marshal
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

from proxgrid.app.process import wait_for_turns
from proxgrid.client.orders import HEAD_BYTES, Order

_MAIN = "from proxgrid.client.worker import main; main()"


class WorkerProcess(asyncio.SubprocessProtocol):
    """Whoever waits for what it says gets a string, the cause, if it dies first."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.loaded: asyncio.Future[str | None] = loop.create_future()
        """Why the app did not load, or None."""
        self.ending = False
        """It takes no more orders, and what it still says is ignored."""
        self._exited: asyncio.Future[None] = loop.create_future()
        self._listener: Callable[[Any], object] | None = self.loaded.set_result
        self._heard = bytearray()
        reading, writing = os.pipe()
        os.close(reading)
        self._lifeline = open(writing, "wb", buffering=0)  # noqa: SIM115
        """The worker dies when this closes, or it would outlive a killed daemon and save its state
        over that of a restarted one. Each has its own: older kernels signal at any reader's close.
        """

    @staticmethod
    async def start(app: str, control: str, environment: Mapping[str, str]) -> "WorkerProcess":
        process = WorkerProcess()
        # The app's threads must not wait: they hand work to each other within a step.
        wait_for_turns(False)
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: process,
                *(sys.executable, "-P", "-u", "-c", _MAIN),
                *(app, control, str(os.getpid()), str(process._lifeline.fileno())),
                stderr=None,
                env=dict(environment),
                # Ctrl-C then reaches only the daemon, and one signal all that the app started.
                start_new_session=True,
            )
        finally:
            wait_for_turns(True)
        return process

    @property
    def ready(self) -> bool:
        return self.loaded.done() and not (self.ending or self.loaded.result())

    def ask(self, order: Order, listener: Callable[[Any], object]) -> None:
        self._listener = listener
        if not self._orders.is_closing():  # or else it has died, and process_exited will say so
            self._orders.write(order.dumps())

    async def end(self, patience: float) -> None:
        if not self._exited.done():
            self.ending = True
            self._orders.close()
            await asyncio.wait([self._exited], timeout=patience)
        if not self._exited.done():
            self.kill()
            await asyncio.wait([self._exited])

    def kill(self) -> None:
        self.ending = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._transport.kill()
            else:
                os.killpg(self._transport.get_pid(), signal.SIGKILL)

    def connection_made(self, transport: Any) -> None:
        self._transport, self._orders = transport, transport.get_pipe_transport(0)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._heard += data
        if len(self._heard) >= HEAD_BYTES + int.from_bytes(self._heard[:HEAD_BYTES]):
            said, self._heard = marshal.loads(self._heard[HEAD_BYTES:]), bytearray()
            if not self.ending:
                self._tell(said)

    def process_exited(self) -> None:
        self.kill()
        self._exited.set_result(None)
        self._tell(_cause(self._transport.get_returncode()))
        self._transport.close()
        self._lifeline.close()

    def _tell(self, said: Any) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener(said)


def _cause(code: int) -> str:
    if code >= 0:
        return f"the app's process exited with status {code}"
    hint = ", which is how the system ends one that runs out of memory" if code == -9 else ""
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"the app's process was killed by {name}{hint}"
