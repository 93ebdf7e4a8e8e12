"""A node's `context.state` and compression feedback, saved under the task that changed them.

Each task names the state to start from, so the changes of a task that failed, was cancelled or is
replayed are never seen again. A node that keeps nothing touches no file.
"""

import copy
import logging
from dataclasses import dataclass, field
from pathlib import Path

from proxgrid.app import Array, ArrayRecord, RecordDict
from proxgrid.project.state import replacing
from proxgrid.v1 import message_pb2 as pb
from proxgrid.v1.grid_pb2 import Task
from proxgrid.wire import codec, recordfile
from proxgrid.wire.layout import Key
from proxgrid.wire.limits import WireError

log = logging.getLogger("proxgrid")


@dataclass
class State:
    app: RecordDict = field(default_factory=RecordDict)
    owed: dict[Key, Array] = field(default_factory=dict)
    """What rounding has kept back from the server so far."""
    lost: bool = False

    def to_records(self) -> RecordDict:
        records = RecordDict({f"app/{name}": record for name, record in self.app.items()})
        for (record, name), array in self.owed.items():
            records.setdefault(f"owed/{record}", ArrayRecord())[name] = array
        return records

    @staticmethod
    def from_records(records: RecordDict) -> "State":
        state = State()
        for key, record in copy.deepcopy(records).items():
            kind, _, name = key.partition("/")
            if kind == "app":
                state.app[name] = record
            else:
                state.owed.update({(name, inner): array for inner, array in record.items()})
        return state


class States:
    def __init__(self) -> None:
        self._path: Path | None = None
        self._records = RecordDict()
        """Those of the last state that was read or written, which is at `_path`."""

    def load(self, folder: str, state_id: int) -> State:
        path = Path(folder, str(state_id)) if state_id else None
        if path != self._path:
            self._path, self._records = None, RecordDict()
            try:
                self._path, self._records = path, recordfile.read(path) if path else RecordDict()
            except (OSError, WireError) as error:
                log.warning("This node's context.state is lost, and starts empty: %s", error)
                return State(lost=True)
        return State.from_records(self._records) if self._records else State()

    def save(self, folder: str, task: Task, state: State) -> bool:
        """Returns whether it differs from the state that was loaded, and so was saved."""
        if not (state.app or state.owed or self._records or state.lost):
            return False
        records = state.to_records()
        if not state.lost and _fingerprint(records) == _fingerprint(self._records):
            return False
        path, keep = Path(folder, str(task.id)), [task.state_id, *task.kept_state_ids]
        path.parent.mkdir(parents=True, exist_ok=True)
        for old in set(path.parent.iterdir()) - {path.with_name(str(id)) for id in keep}:
            old.unlink()
        with replacing(path) as draft, draft.open("wb") as file:
            recordfile.write(file, records)
        self._path, self._records = path, copy.deepcopy(records)
        return True


def _fingerprint(records: RecordDict) -> tuple[bytes, list[int]]:
    described = pb.RecordDict()
    arrays = codec.encode_records(records, described)
    return described.SerializeToString(), list(map(id, arrays.values()))
