"""The life of a server process: one run, from taking the state's lock to saying how it ended."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from proxgrid.app import Context, UserConfig
from proxgrid.app.errors import ProxgridError, describe
from proxgrid.app.seeding import derive_seed, seed_generators
from proxgrid.project import bundle
from proxgrid.project.project import Project
from proxgrid.project.state import locked
from proxgrid.server.admission import Door
from proxgrid.server.checkpoints import Checkpoints
from proxgrid.server.history import Entry
from proxgrid.server.live import Live
from proxgrid.server.live_grid import LiveGrid, Muster
from proxgrid.server.run_folder import LOCK, CannotStore, Run, Status, open_run
from proxgrid.server.service import Service
from proxgrid.server.spool import Spool
from proxgrid.serverapp import ServerApp
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec

log = logging.getLogger("proxgrid")

Watch = Callable[[Run], contextlib.AbstractContextManager[Callable[[Entry], object]]]
"""Shows a run while it lasts. What it gives is called with each round's line of history."""


@dataclass(frozen=True, kw_only=True)
class Job:
    project: Project
    config: UserConfig
    state: Path
    settings: dict[str, Any]
    """"seed", "compress", and whatever else must be the same for a run to resume."""
    fresh: bool = False
    retry: bool = False
    muster: Muster = field(default_factory=Muster)


@contextlib.contextmanager
def listening(
    state: Path, address: str, door: Door, tls: tuple[bytes, bytes] | None
) -> Iterator[tuple[Service, int]]:
    """A service that holds the state and its port. `tls` is a key and a certificate chain."""
    busy = f"another server is using {state}; stop it, or give this one its own --state"
    with locked(state / LOCK, wait=1, busy=busy):
        service = Service(door)
        try:
            credentials = grpc.ssl_server_credentials([tls]) if tls else None
            yield service, service.listen(address, credentials)
        finally:
            service.close()


def serve(service: Service, job: Job, watch: Watch) -> Run:
    """Run the server app to its end. Raises ProxgridError if the run fails."""
    digest = bundle.digest(job.project, bundle.collect(job.project, "serverapp", "clientapp"))
    files = bundle.collect(job.project, "clientapp")
    seed_generators(derive_seed(job.settings["seed"]))
    app = job.project.load("serverapp", ServerApp)
    wanted = Run(job.state, job.project.name, digest, job.config, job.settings)
    run = open_run(job.state, wanted, fresh=job.fresh, retry=job.retry)
    log.info(
        "%s run %s of %s", "Resuming" if run.starts > 1 else "Starting", run.folder.name, run.app
    )
    if run.starts > 1 and not run.stages:
        log.info("No strategy had begun, so there is no checkpoint: the app starts again")
    checkpoints = Checkpoints(run.folder)
    grid = LiveGrid(service, run, checkpoints, job.muster)
    live = Live(run.folder, service.roster, grid.position)
    service.on_tick = [live.tick, checkpoints.begin]
    welcome = pb.Welcome(run_id=run.id, app_digest=bundle.digest(job.project, files))
    codec.encode_items(job.config, welcome.run_config)
    service.start(welcome, files, Spool(run.folder))
    status: Status = "interrupted"
    with watch(run) as checkpoints.on_commit:
        try:
            status = _drive(app, grid, run)
        finally:
            # Nodes hear of the end first: a server killed in between then has a run to finish.
            told = "the run failed; the server's log says why" if status == "failed" else ""
            service.stop(None if status == "interrupted" else pb.End(failure=told))
            checkpoints.close()
            live.path.unlink(missing_ok=True)
            run.status = status
            run.save()
            if status == "finished":
                checkpoints.delete()
    if run.failure:
        raise ProxgridError(f"the run failed: {run.failure}")
    return run


def _drive(app: ServerApp, grid: LiveGrid, run: Run) -> Status:
    try:
        app(grid, Context(run_id=run.id, run_config=dict(run.config)))
    except CannotStore:
        raise
    except (Exception, SystemExit) as error:
        if not (isinstance(error, SystemExit) and not error.code):
            run.failure = describe(error)
            return "failed"
    return "finished"
