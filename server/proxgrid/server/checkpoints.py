"""Rounds that last: history lines and checkpoints, written while the next round runs.

- A checkpoint's rename is the commit. A resumed run cuts the history back to its round.
- Writing begins when the next tasks have left, which it would hold up, or at the service's tick.
- A commit waits for the one before it, so a kill costs two rounds at most.
- The newest two checkpoints of a stage are kept, with the newest whose round had a usable reply,
  and the newest that is known to be on the disk itself. One is flushed there every SYNC_SECONDS,
  which bounds what a power cut costs beyond a kill.
"""

import logging
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import orjson

from proxgrid.app import ConfigRecord, RecordDict
from proxgrid.app.array import SMALL_BYTES
from proxgrid.app.errors import ProxgridError
from proxgrid.app.process import wait_for_turns
from proxgrid.project.state import sync
from proxgrid.server import history
from proxgrid.server.history import Entry
from proxgrid.server.run_folder import storing
from proxgrid.serverapp.round import Restored, Round
from proxgrid.wire import recordfile
from proxgrid.wire.limits import WireError

log = logging.getLogger("proxgrid")

SYNC_SECONDS = 1.0


@dataclass(eq=False)
class Checkpoint:
    path: str
    """No Path, which takes longer to make than a small checkpoint does to write."""
    stage: int
    round: int
    node_states: dict[str, int]
    useful: bool
    """Its round had a usable reply."""


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.on_commit: Callable[[Entry], object] = lambda entry: None
        """Called on the writer's thread."""
        self._folder = run_folder / "checkpoints"
        self._folder.mkdir(exist_ok=True)
        self._history_path = run_folder / "history.jsonl"
        self._history_path.touch()
        self._spare = str(self._folder / "spare")
        self._kept: list[Checkpoint] = []
        """Oldest first. Replaced, never changed, because the writer's thread prunes it."""
        self._synced: Checkpoint | None = None
        self._synced_at = time.monotonic()
        self._rounds: dict[int, list[Round]] = defaultdict(list)
        self._recover()
        self._history = self._history_path.open("ab", buffering=0)
        self._writer = ThreadPoolExecutor(1, "checkpoints", wait_for_turns, (True,))
        self._beginning = threading.Lock()
        self._due: tuple[Entry, RecordDict] | None = None
        self._writing: Future[None] | None = None

    def restore(self, stage: int) -> Restored | None:
        """What an earlier server process committed of this stage."""
        if not (rounds := self._rounds.pop(stage, None)):
            return None
        path = self._path(stage, rounds[-1].number)
        try:
            return Restored(rounds, recordfile.read(Path(path)))
        except (OSError, WireError) as error:
            raise _cannot_resume(f"{path} is damaged: {error}") from None

    def kept_states(self, node: str) -> set[int]:
        """The node's states that a resumed run could ask for."""
        return {x.node_states[node] for x in self._kept if node in x.node_states}

    def commit(self, entry: Entry, state: RecordDict, node_states: dict[str, int]) -> None:
        self.wait()
        state["grid/states"] = ConfigRecord.unchecked(dict(node_states))
        stage, number = entry["stage"], entry["round"]
        new = Checkpoint(self._path(stage, number), stage, number, node_states, not entry["note"])
        self._kept = [*self._kept, new]
        self._due = entry, state

    def begin(self) -> None:
        """Start on the last commit, if it is still to do. Any thread may call this."""
        with self._beginning:
            due, self._due = self._due, None
            if due:
                self._writing = self._writer.submit(self._write, *due)

    def wait(self) -> None:
        """Until the last commit is done."""
        self.begin()
        writing, self._writing = self._writing, None
        if writing and (error := writing.exception()):
            with storing(self._folder):
                raise error

    def sync(self) -> None:
        self.wait()
        if (
            self._kept
            and self._synced is not self._kept[-1]
            and os.path.exists(self._kept[-1].path)
        ):
            with storing(self._folder):
                self._sync(self._kept[-1])

    def close(self) -> None:
        self.begin()
        self._writer.shutdown()
        self._history.close()

    def delete(self) -> None:
        shutil.rmtree(self._folder)

    def _path(self, stage: int, number: int) -> str:
        return f"{self._folder}{os.sep}{stage:03}-{number:09}.checkpoint"

    def _write(self, entry: Entry, state: RecordDict) -> None:
        line = orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
        while line:
            line = line[self._history.write(line) :]
        # Writing over a pruned checkpoint is many times faster than filling a new file.
        with open(os.open(self._spare, _OVERWRITE, 0o666), "wb", SMALL_BYTES) as file:
            try:
                recordfile.write(file, state)
                file.truncate()
            except OSError:
                os.unlink(self._spare)
                raise
        newest = self._kept[-1]
        os.replace(self._spare, newest.path)
        if time.monotonic() - self._synced_at >= SYNC_SECONDS:
            self._sync(newest)
        useful = next((x for x in reversed(self._kept) if x.useful), None)
        for old in self._kept[:-2]:
            if old.stage == newest.stage and old not in (self._synced, useful):
                os.replace(old.path, self._spare)
                self._kept = [x for x in self._kept if x is not old]
        self.on_commit(entry)

    def _sync(self, checkpoint: Checkpoint) -> None:
        for path in (self._history_path, Path(checkpoint.path), self._folder):
            sync(path)
        self._synced, self._synced_at = checkpoint, time.monotonic()

    def _recover(self) -> None:
        """Go back to the newest checkpoint that is whole, has its history, and is worth it."""
        lines = self._read_history()
        damaged: list[Path] = []
        unwanted: list[Checkpoint] = []
        for path in sorted(self._folder.glob("*.checkpoint"), reverse=True):
            stage, number = map(int, path.stem.split("-"))
            try:
                states = dict(recordfile.read(path)["grid/states"])
                if (stage, number) not in lines:
                    raise WireError("history.jsonl has no whole line for its round")
            except (OSError, WireError) as error:
                log.warning("Passing over the checkpoint %s: %s", path.name, error)
                damaged.append(path)
                continue
            useful = not lines[stage, number][0].note
            checkpoint = Checkpoint(str(path), stage, number, states, useful)
            # Rounds in which no reply was usable are done again.
            (self._kept if self._kept or checkpoint.useful else unwanted).append(checkpoint)
        self._kept = (self._kept or unwanted)[::-1]
        if damaged and not self._kept:
            raise _cannot_resume(f"no checkpoint in {self._folder} can be used")
        for path in damaged:
            path.replace(path.with_suffix(".damaged"))
        for checkpoint in set(unwanted) - set(self._kept):
            os.unlink(checkpoint.path)
        end = 0
        if self._kept:
            # A killed server's last checkpoint may be in the system's cache only.
            self._sync(newest := self._kept[-1])
            end = lines[newest.stage, newest.round][1]
        os.truncate(self._history_path, end)
        for (stage, _), (record, line_end) in lines.items():
            if line_end <= end:
                self._rounds[stage].append(record)

    def _read_history(self) -> dict[tuple[int, int], tuple[Round, int]]:
        """By stage and round: each whole line, and the byte at which it ends."""
        lines, end = {}, 0
        with self._history_path.open("rb") as file:
            for number, line in enumerate(file, 1):
                end += len(line)
                if not line.endswith(b"\n"):
                    break
                try:
                    entry = orjson.loads(line)
                    lines[entry["stage"], entry["round"]] = history.as_round(entry), end
                except (ValueError, LookupError, TypeError):
                    log.warning("Line %d of history.jsonl is damaged; its metrics are lost", number)
        return lines


_OVERWRITE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)


def _cannot_resume(reason: str) -> ProxgridError:
    return ProxgridError(f"cannot resume: {reason}. --fresh starts a new run and leaves this one")
