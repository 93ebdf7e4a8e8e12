"""The process that loads the app and runs it, so that no crash, fork or held GIL touches gRPC.

It first says why the app did not load, or None, and then answers each Order.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from pathlib import Path

from proxgrid.app.errors import ProxgridError
from proxgrid.app.process import keep_freed_memory, log_to_terminal
from proxgrid.app.seeding import seed_generators
from proxgrid.client.handling import Handler
from proxgrid.client.orders import HEAD_BYTES, Order, SharedControl, dumps
from proxgrid.clientapp import ClientApp
from proxgrid.project.project import read_project


def main() -> None:
    folder, control, daemon, lifeline = sys.argv[1:]
    del sys.argv[1:]
    # The pipes move out of the app's way, and what it prints goes to the daemon's terminal.
    orders, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    ending = threading.Thread(target=_end_with, args=[int(daemon), lifeline], daemon=True)
    ending.start()
    faulthandler.enable()
    keep_freed_memory()
    log_to_terminal()
    seed_generators(0)
    try:
        handler = Handler(
            read_project(Path(folder)).load("clientapp", ClientApp), SharedControl(control)
        )
    except ProxgridError as error:
        answers.write(dumps(str(error)))
        answers.flush()
        return
    said = None
    try:
        while True:
            answers.write(dumps(said))
            answers.flush()
            if not (head := orders.read(HEAD_BYTES)):
                return
            said = tuple(handler.handle(Order.loads(orders.read(int.from_bytes(head)))))
    except ConnectionError:  # The daemon has died.
        ending.join()


def _end_with(daemon: int, lifeline: str) -> None:
    """If the daemon is killed in mid-task, end this process and those that the app started.

    It must be before a restarted daemon saves a state, so Linux is asked to do it the moment that
    the daemon's pipe closes.
    """
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):  # The daemon is dead already, or a sandbox forbids it.
            pipe = os.open(f"/proc/{daemon}/fd/{lifeline}", os.O_RDONLY)
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
            os.read(pipe, 1)
    if sys.platform != "win32":
        while os.getppid() == daemon:
            time.sleep(0.05)
        os.killpg(0, signal.SIGKILL)
