"""The process that follows a run for the dashboard and TensorBoard, clear of the server's GIL.

It takes its port and says so on standard output. On standard input it is then told the run's
folder, and null at the end. If the server dies without a word, it exits at once.
"""

import contextlib
import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from proxgrid.app.errors import ProxgridError

log = logging.getLogger("proxgrid")

SECONDS = 0.25
PARTING_SECONDS = 30


@contextlib.contextmanager
def following(
    address: tuple[str, int] | None, tensorboard: bool
) -> Iterator[Callable[[Path], None]]:
    """Gives a function to call with the run's folder, once there is one."""
    if not (address or tensorboard):
        yield lambda folder: None
        return
    plan = json.dumps([os.getpid(), address, tensorboard])
    command = [sys.executable, "-P", "-m", __name__, plan]
    pipe = subprocess.PIPE
    # In a session of its own, Ctrl-C does not reach it before it has seen how the run ended.
    with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        assert process.stdout

        def tell(word: str | None) -> None:
            assert process.stdin
            with contextlib.suppress(OSError):  # A run goes on without its dashboard.
                process.stdin.write(json.dumps(word).encode() + b"\n")

        def follow(folder: Path) -> None:
            tell(str(folder))
            if address:
                log.info("The dashboard is at http://%s:%d", address[0], said["port"])
            if tensorboard:
                log.info("For TensorBoard: tensorboard --logdir %s", folder.parent)

        try:
            said = json.loads(process.stdout.readline() or "{}")
            if "port" not in said:
                raise ProxgridError(said.get("error", "the dashboard's process did not start"))
            yield follow
        finally:
            try:
                tell(None)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(PARTING_SECONDS)
            finally:
                process.kill()


def main() -> None:
    server, address, tensorboard = json.loads(sys.argv[1])
    words: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for job in (lambda: _listen(words), lambda: _end_with(server)):
        threading.Thread(target=job, daemon=True).start()
    from proxgrid.server.watch.dashboard import Dashboard

    try:
        if tensorboard:
            from proxgrid.server.watch.events import Events
        dashboard = Dashboard(*address) if address else None
    except ImportError as error:
        return _say(error=f"--tensorboard needs `pip install tensorboard` ({error})")
    except OSError as error:
        return _say(
            error=f"the dashboard cannot listen on {address[0]}:{address[1]}: "
            f"{error.strerror or error}; give --dashboard another address"
        )
    _say(port=dashboard.server_address[1] if dashboard else None)
    if sys.platform != "win32":
        os.nice(5)
    if dashboard:
        threading.Thread(target=dashboard.serve_forever, daemon=True).start()
    if (folder := words.get()) is None:
        return
    if dashboard:
        dashboard.follow(Path(folder))
    events = Events(Path(folder)) if tensorboard else None
    ended = False
    while not ended:
        with contextlib.suppress(queue.Empty):
            ended = words.get(timeout=SECONDS) is None
        if events:
            events.update()
        if dashboard and not ended:
            dashboard.update(time.monotonic() + 2 * SECONDS)
    if dashboard:
        dashboard.linger()


def _say(**word: object) -> None:
    print(json.dumps(word), flush=True)


def _listen(words: "queue.SimpleQueue[str | None]") -> None:
    # Unbuffered, because a buffer's lock that this thread held would break the exit.
    for line in open(0, "rb", buffering=0):  # noqa: SIM115
        words.put(json.loads(line))
    os._exit(0)


def _end_with(server: int) -> None:
    """The end of standard input is not enough: a fork of the server app would hold it open."""
    while sys.platform == "win32" or os.getppid() == server:
        time.sleep(0.1)
    os._exit(0)


if __name__ == "__main__":
    main()
