"""The process that hosts the nodes of `proxgrid run`. It ends when its standard input does."""

import contextlib
import ctypes
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from proxgrid.app import UserConfig
from proxgrid.app.errors import ProxgridError


@dataclass(frozen=True)
class Plan:
    app: str | None
    """None to take the server's."""
    state: str
    address: str
    token: str
    nodes: dict[str, UserConfig]
    workers: int
    roots: str = ""
    authority: str = ""


@contextlib.contextmanager
def local_host(plan: Plan, on_failure: Callable[[ProxgridError], object]) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", "proxgrid.cli.launcher"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as host:
        assert host.stdin
        host.stdin.write(json.dumps(dataclasses.asdict(plan)).encode() + b"\n")
        host.stdin.flush()

        def report() -> None:
            assert host.stdout
            said = host.stdout.read().decode(errors="replace")
            if code := host.wait():
                on_failure(ProxgridError(said or f"the nodes' process exited with status {code}"))

        watcher = threading.Thread(target=report, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            host.terminate()
            watcher.join()


def main() -> None:
    from proxgrid.app.process import prepare_daemon

    if sys.platform == "linux":
        # Die with the thread in `local_host`, before a restart can share the nodes' states. The end
        # of standard input would come late, or never if a fork of the server app held it open.
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
    prepare_daemon(client=True)
    from proxgrid.client.connection import Target
    from proxgrid.client.daemon import Client, run_client
    from proxgrid.client.reporter import Reporter

    plan = Plan(**json.loads(sys.stdin.buffer.readline()))
    orphaned = threading.Thread(target=os.read, args=[0, 1], daemon=True)
    orphaned.start()
    token = bytes.fromhex(plan.token)
    client = Client(
        app=Path(plan.app) if plan.app else None,
        state=Path(plan.state),
        target=Target(plan.address, plan.token, token, plan.roots.encode(), plan.authority),
        nodes=plan.nodes,
        workers=plan.workers,
        once=True,
    )
    try:
        stopped_by = run_client(client, Reporter(), stop_when=lambda: not orphaned.is_alive())
    except ProxgridError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(1)
    sys.exit(128 + stopped_by if stopped_by else 0)


if __name__ == "__main__":
    main()
