"""The life of a client process: one node, or many on a few workers, for one run or for ever."""

import asyncio
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxgrid.app import UserConfig
from proxgrid.app.errors import ProxgridError
from proxgrid.app.process import wait_for_turns
from proxgrid.client.apps import Apps
from proxgrid.client.connection import Connection, Target
from proxgrid.client.identity import node_folder
from proxgrid.client.node import Node
from proxgrid.client.reporter import Reporter
from proxgrid.wire.loop import new_event_loop

log = logging.getLogger("proxgrid")

BEAT_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Client:
    app: Path | None
    """None to run the server's."""
    state: Path
    target: Target
    nodes: dict[str, UserConfig]
    """Each node's name and node config."""
    workers: int = 1
    once: bool = False
    auto_partition: bool = False


def run_client(
    client: Client, reporter: Reporter, stop_when: Callable[[], bool] = lambda: False
) -> int:
    """Returns the signal that stopped it, or 0. Raises ProxgridError if it cannot go on."""
    wait_for_turns(True)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(_run(client, reporter, stop_when))


async def _run(client: Client, reporter: Reporter, stop_when: Callable[[], bool]) -> int:
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[int] = loop.create_future()

    def stop(number: int) -> None:
        if not stopped.done():
            stopped.set_result(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: loop.call_soon_threadsafe(stop, number))
    downloads = node_folder(client.state, next(iter(client.nodes))) / "app"
    apps = Apps(client.app, downloads, client.workers)
    connections: list[Connection] = []
    serving = asyncio.create_task(_serve(client, apps, connections, reporter))
    endings: list[asyncio.Future[Any]] = [stopped, serving]
    try:
        while not (stopped.done() or serving.done() or stop_when()):
            await asyncio.wait(endings, timeout=BEAT_SECONDS, return_when="FIRST_COMPLETED")
            for connection in connections:
                connection.beat()
                reporter.beat(connection.node)
        if serving.done():
            serving.result()
            return 0
        await asyncio.gather(*(connection.leave() for connection in connections))
        return stopped.result() if stopped.done() else 0
    finally:
        serving.cancel()
        await asyncio.wait([serving])
        await asyncio.gather(*(connection.node.drop_task() for connection in connections))
        await apps.close()


async def _serve(
    client: Client, apps: Apps, connections: list[Connection], reporter: Reporter
) -> None:
    await apps.start()
    for i, (name, config) in enumerate(client.nodes.items()):
        states = node_folder(client.state, name) / "states"
        node = Node(name, config, states, apps, apps.supervisors[i % client.workers])
        node.auto_partition = client.auto_partition
        connections.append(Connection(node, client.target, reporter))

    async def one_run(connection: Connection) -> str:
        end = await connection.until_end()
        await connection.node.end_run(finished=not end.failure)
        return end.failure

    while True:
        runs = [asyncio.create_task(one_run(connection)) for connection in connections]
        try:
            failure = max(await asyncio.gather(*runs))
        finally:
            for run in runs:
                run.cancel()
        if client.once and failure:
            raise ProxgridError(failure)
        reporter.ended(failure)
        if client.once:
            return
        await apps.rest()
        await asyncio.sleep(0.5)
