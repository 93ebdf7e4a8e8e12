"""What `server`, `run` and `demo` share: from the options of a run to its results."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from proxgrid.server.daemon import Job
    from proxgrid.server.live_grid import Muster
    from proxgrid.server.service import Service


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
        from proxgrid.server.watch.terminal import watch

        serve(service, job, watch)
