"""The app that a daemon's workers run: its owner's, or with their consent the server's."""

import asyncio
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

from proxgrid.app.errors import ProxgridError
from proxgrid.app.process import own_variables
from proxgrid.client.supervisor import Supervisor
from proxgrid.project import bundle
from proxgrid.project.project import read_project
from proxgrid.v1 import grid_pb2 as pb

log = logging.getLogger("proxgrid")


class Apps:
    """Each run gets new workers, with the code as it then is."""

    def __init__(self, own: Path | None, downloads: Path, workers: int) -> None:
        self.wants_app = own is None
        self.failure: str | None = None
        """Why the server's app could not be taken."""
        self._folder = own or downloads
        self._loaded = self._on_disk = ""
        self._checked = -1.0
        self._run_id = 0
        self._lock = asyncio.Lock()
        # The app has no use for the invitation.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PROXGRID_JOIN") and name not in own_variables
        }
        environment = _without_spinning(environment, workers)
        self.supervisors = [Supervisor(environment) for _ in range(workers)]

    @property
    def digest(self) -> str:
        if not self.wants_app and time.monotonic() > self._checked + 1:
            self._checked = time.monotonic()
            try:
                project = read_project(self._folder)
                self._on_disk = bundle.digest(project, bundle.collect(project, "clientapp"))
            except (ProxgridError, OSError):
                self._on_disk = "unreadable"
        return self._on_disk

    async def start(self) -> None:
        """Load the owner's app now, so that a broken one is known before the node joins a run."""
        if not self.wants_app:
            processes = [await supervisor.load(self._folder) for supervisor in self.supervisors]
            self._loaded = self.digest
            for process in processes:
                if failure := await asyncio.shield(process.loaded):
                    raise ProxgridError(failure)

    async def prepare(self, welcome: pb.Welcome) -> None:
        async with self._lock:
            if welcome.run_id == self._run_id:
                return
            self._run_id, self.failure, self._checked = welcome.run_id, None, -1.0
            if self.wants_app and welcome.app:
                self._take(welcome)
            elif self.digest != welcome.app_digest:
                log.warning("This node's app differs from the server's; it runs its own")
            if not self.failure:
                await self._reload()

    async def rest(self) -> None:
        """After a run, free what its workers held."""
        async with self._lock:
            for supervisor in self.supervisors:
                if supervisor.used:
                    await supervisor.close()

    async def close(self) -> None:
        await asyncio.gather(*(supervisor.close() for supervisor in self.supervisors))

    async def _reload(self) -> None:
        digest = self.digest
        for supervisor in self.supervisors:
            if supervisor.used or digest != self._loaded:
                await supervisor.load(self._folder)
        self._loaded = digest

    def _take(self, welcome: pb.Welcome) -> None:
        self._on_disk = ""
        try:
            bundle.unpack({file.path: file.content for file in welcome.app}, self._folder)
        except (ProxgridError, OSError) as error:
            self.failure = f"cannot take the server's app: {error}"
        else:
            self._on_disk = welcome.app_digest
            log.info("Took the server's app: %d files", len(welcome.app))


def _without_spinning(given: Mapping[str, str], workers: int) -> dict[str, str]:
    """Idle threads that spin starve other workers. Their number, which results depend on, stays."""
    if workers > 1:
        return {"OMP_WAIT_POLICY": "PASSIVE", **given}
    if "OMP_WAIT_POLICY" in given:
        return dict(given)
    # Another client may run here. This bridges the gap between two of torch's operations.
    return {"GOMP_SPINCOUNT": "1000", **given}
