"""How a run stands now, found without writing anything."""

import sys
from pathlib import Path
from typing import Any

from proxgrid.app.errors import ProxgridError
from proxgrid.project.state import read_json
from proxgrid.server.run_folder import LOCK, Run, list_runs


def find_runs(state: Path, names: tuple[str, ...] = ()) -> list[Path]:
    """The runs with these numbers, names or paths; or all, oldest first and a live one last."""
    folders = list_runs(state.expanduser())

    def find(name: str) -> Path:
        for folder in folders:
            if name == folder.name or folder.name.startswith(f"{name.zfill(4)}-"):
                return folder
        if (Path(name) / "run.json").is_file():
            return Path(name).resolve()
        raise ProxgridError(f"{state} has no run {name}; `proxgrid status` lists the runs")

    if names:
        return list(dict.fromkeys(map(find, names)))
    served = _served(state.expanduser())
    return sorted(folders, key=lambda folder: folder == served)


def read_run(folder: Path) -> Run:
    """A run whose server was killed still says "running", and is given as "interrupted"."""
    run = Run.read(folder)
    if run.status == "running" and folder != _served(folder.parent.parent):
        # It may have ended in between.
        run = Run.read(folder)
        run.status = "interrupted" if run.status == "running" else run.status
    return run


def read_live(run: Run) -> dict[str, Any] | None:
    if run.status != "running":
        return None
    return read_json(run.folder / "live.json") or None


def _served(state: Path) -> Path | None:
    """A server saves its run as it starts, and that may be an old one that it resumes."""
    if not _is_locked(state / LOCK):
        return None
    return max(list_runs(state), key=lambda x: (x / "run.json").stat().st_mtime_ns, default=None)


def _is_locked(path: Path) -> bool:
    """A shared lock, held for an instant, at worst makes a starting server try again."""
    try:
        with path.open("rb") as file:
            if sys.platform == "win32":
                file.read(1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
