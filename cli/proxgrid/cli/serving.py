"""What `server`, `run` and `demo` share: from the options of a run to its results."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from proxgrid.server.daemon import Job
    from proxgrid.server.history import Entry
    from proxgrid.server.live_grid import Muster
    from proxgrid.server.run_folder import Run
    from proxgrid.server.service import Service

DASHBOARD_PORT = 7471


@dataclass(frozen=True)
class RunOptions:
    """The values of `options.of_a_run`."""

    run_config: tuple[str, ...]
    state: Path
    seed: int
    compress: str | None
    fresh: bool
    retry: bool
    dashboard: str | None
    tensorboard: bool

    def job(self, app: Path, muster: Muster, **settings: Any) -> Job:
        from proxgrid.project.pairs import override
        from proxgrid.project.project import read_project
        from proxgrid.project.state import open_state
        from proxgrid.server.daemon import Job

        project = read_project(app)
        return Job(
            project=project,
            config=override(project.config, self.run_config),
            state=open_state(self.state),
            settings={"seed": self.seed, "compress": self.compress, **settings},
            fresh=self.fresh,
            retry=self.retry,
            muster=muster,
        )

    def serve(self, service: Service, job: Job) -> None:
        from proxgrid.server.daemon import serve
        from proxgrid.server.watch.follower import following
        from proxgrid.server.watch.terminal import watch

        with following(self._dashboard_address(), self.tensorboard) as follow:

            def follow_and_watch(run: Run) -> AbstractContextManager[Callable[[Entry], object]]:
                follow(run.folder)
                return watch(run)

            serve(service, job, follow_and_watch)

    def _dashboard_address(self) -> tuple[str, int] | None:
        from proxgrid.wire.address import parse_address

        if not self.dashboard:
            return None
        try:
            return parse_address(self.dashboard, "127.0.0.1", DASHBOARD_PORT)
        except ValueError as error:
            raise click.UsageError(f"--dashboard: {error}") from None
