"""A run's folder: the one record of the run, which every view of it reads.

run.json            what was run, and how it stands
history.jsonl       one line for each committed round
live.json           the round under way and its nodes, while a server runs it
model.safetensors   the last model; best.safetensors is the best, if one was asked for
checkpoints/        until the run finishes
"""

import contextlib
import dataclasses
import datetime
import itertools
import json
import logging
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from proxgrid.app import ArrayRecord, UserConfig
from proxgrid.app.errors import ProxgridError
from proxgrid.project import state

log = logging.getLogger("proxgrid")

LOCK = "server.lock"
"""In the state folder. The server that is running holds it."""

Status = Literal["running", "interrupted", "finished", "failed"]


class CannotStore(ProxgridError):
    """The machine's fault and not the app's, so the run is interrupted and not failed."""


@contextlib.contextmanager
def storing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotStore(
            f"cannot write to {folder}: {error.strerror or error}. The committed rounds are safe: "
            f"put that right, and the same command resumes the run"
        ) from None


@dataclass
class Run:
    """What run.json holds. "running" without a live server means that it was killed."""

    folder: Path
    app: str
    app_digest: str
    config: UserConfig
    settings: dict[str, Any]
    """The server's options that change the result."""
    id: int = field(default_factory=lambda: secrets.randbits(53))
    created: str = field(default_factory=lambda: _now().isoformat(timespec="seconds"))
    status: Status = "running"
    failure: str | None = None
    starts: int = 0
    """How many server processes have worked on it."""
    stages: list[dict[str, Any]] = field(default_factory=list)
    """The "strategy" and the number of "rounds" of each call of `Strategy.start`."""
    format: int = state.FORMAT

    @staticmethod
    def read(folder: Path) -> "Run":
        document = state.read_json(folder / "run.json")
        state.check_format(document, folder)
        try:
            return Run(folder, **document)
        except TypeError as error:
            raise ProxgridError(f"{folder / 'run.json'} is damaged: {error}") from None

    def save(self) -> None:
        document = dataclasses.asdict(self)
        del document["folder"]
        with storing(self.folder):
            state.write_json(self.folder / "run.json", document)

    def save_model(self, name: str, model: ArrayRecord) -> None:
        import safetensors

        check_names(model)
        values = {key: array.read() for key, array in model.items()}
        specs = {
            key: safetensors.TensorSpec(
                dtype=array.dtype,
                shape=array.shape,
                data_ptr=values[key].ctypes.data,
                data_len=array.nbytes,
            )
            for key, array in model.items()
        }
        # safetensors sorts the arrays, so their order is kept beside them.
        order = {"order": json.dumps(list(model))}
        with storing(self.folder), state.replacing(self.folder / name) as draft:
            try:
                safetensors.serialize_file(specs, draft, order)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from None


def check_names(model: ArrayRecord) -> None:
    """safetensors writes an array of this name, and then cannot read the file."""
    if "__metadata__" in model:
        raise ProxgridError("rename the model's array '__metadata__': safetensors reserves that")


def list_runs(state_folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path.parent for path in state_folder.glob("runs/*/run.json")), key=_number)


def open_run(state_folder: Path, wanted: Run, *, fresh: bool, retry: bool) -> Run:
    """The last run that is the same as `wanted`, if it was interrupted, or else a new one."""
    runs = (Run.read(folder) for folder in reversed([] if fresh else list_runs(state_folder)))
    run, reason = None, None
    for earlier in runs:
        difference = _difference(earlier, wanted)
        if (
            not difference
            and earlier.status != "finished"
            and (earlier.status != "failed" or retry)
        ):
            run = earlier
            break
        how = {"finished": "finished", "failed": "failed"}.get(earlier.status, "was interrupted")
        if how != "finished":
            how += f", but {difference}" if difference else " (--retry would resume it)"
        reason = reason or f"the last one, {earlier.folder.name}, {how}"
        if not difference:
            break
    if run is None:
        if reason:
            log.info("Starting a new run: %s", reason)
        run = dataclasses.replace(wanted, folder=_new_folder(state_folder / "runs"))
    run.status, run.failure, run.starts = "running", None, run.starts + 1
    run.save()
    return run


def _difference(earlier: Run, wanted: Run) -> str | None:
    if earlier.app != wanted.app and earlier.app_digest != wanted.app_digest:
        return f"its app was {earlier.app}"
    if earlier.app_digest != wanted.app_digest:
        return "the app's code has changed"
    was, now = (
        {**run.config, **{f"--{k}": x for k, x in run.settings.items()}}
        for run in (earlier, wanted)
    )
    changed = [key for key in {**was, **now} if repr(was.get(key)) != repr(now.get(key))]
    return " and ".join(f"its {key} was {was.get(key)!r}" for key in changed) or None


def _new_folder(runs: Path) -> Path:
    # The number orders the runs whatever the clock does, and is short enough to type.
    number = max(map(_number, runs.glob("*")), default=0) + 1
    folder = runs / f"{number:04}-{_now():%Y%m%d-%H%M%S}"
    folder.mkdir(parents=True)
    state.sync(runs)
    return folder


def _number(folder: Path) -> int:
    return int("".join(itertools.takewhile(str.isdecimal, folder.name)) or 0)


def _now() -> datetime.datetime:
    return datetime.datetime.now().astimezone()
