"""A server app's messages become tasks: copied as they are now, with ids, seeds and parcels."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable

from proxgrid.app import Array, Message
from proxgrid.app.errors import ProxgridError
from proxgrid.app.seeding import derive_seed
from proxgrid.server.parcel import Compressor, Parcel, exact
from proxgrid.server.roster import Batch, Node, Roster, Task
from proxgrid.server.run_folder import Run
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec, frames
from proxgrid.wire.layout import Key
from proxgrid.wire.limits import WireError


class Dispatcher:
    def __init__(self, run: Run, roster: Roster, kept_states: Callable[[str], set[int]]) -> None:
        self.compressor = Compressor() if run.settings["compress"] else None
        self.timed_by_nodes = False
        self._run, self._roster, self._kept_states = run, roster, kept_states
        self._ids = itertools.count((run.starts << 32) + 1)
        self._seed = run.settings["seed"]
        self._sent: Counter[tuple[int, str]] = Counter()
        self._last_parcel = Parcel({}, [])
        self._places: dict[str, int] = {}

    def reseed(self, seed: int) -> None:
        """A task's seed comes from this, its node, its type and how many such came before it."""
        self._seed = seed
        self._sent.clear()

    def tasks(
        self, messages: Iterable[Message], batch_for: Callable[[Message], Batch]
    ) -> list[Task]:
        if len(self._places) != len(self._roster.nodes):
            names = sorted(node.name for node in list(self._roster.nodes.values()))
            self._places = {name: place for place, name in enumerate(names)}
        memo: codec.Memo = {}
        try:
            made = [self._task(message, batch_for, memo) for message in list(messages)]
        except WireError as error:
            raise ProxgridError(f"cannot send a message: {error}") from None
        # Only a model that all the nodes get is followed with compression.
        broadcast = all(_same(arrays, made[0][1]) for _, arrays in made)
        for task, arrays in made:
            if not arrays:
                task.parcel = Parcel({}, [])
                continue
            if not _same(arrays, self._last_parcel.sources):
                if broadcast and self.compressor:
                    versions = self.compressor.follow(arrays)
                else:
                    versions = list(map(exact, arrays.values()))
                self._last_parcel = Parcel(arrays, versions)
            task.parcel = self._last_parcel
        return [task for task, _ in made]

    def forget(self) -> None:
        self._last_parcel = Parcel({}, [])

    def _task(
        self, message: Message, batch_for: Callable[[Message], Batch], memo: codec.Memo
    ) -> tuple[Task, dict[Key, Array]]:
        if not isinstance(message, Message) or message.has_error():
            raise TypeError(f"the Grid sends a Message with content, not {message!r:.80}")
        metadata, id = message.metadata, next(self._ids)
        metadata.run_id, metadata.message_id = self._run.id, str(id)
        node = self._roster.nodes.get(metadata.dst_node_id)
        node = node or Node(str(metadata.dst_node_id), metadata.dst_node_id)
        kind = node.id, metadata.message_type
        self._sent[kind] += 1
        frame = pb.ServerFrame()
        head = frame.task
        head.id = id
        head.seed = derive_seed(self._seed, node.name, metadata.message_type, self._sent[kind])
        head.kept_state_ids.extend(self._kept_states(node.name))
        head.timed_by_node = self.timed_by_nodes
        head.compress = self.compressor is not None
        head.node_index, head.node_count = self._places.get(node.name, 0), len(self._places)
        codec.encode_metadata(metadata, head.message.metadata)
        arrays = codec.encode_outcome(message, head.message, memo)
        frames.serialize(frame)
        batch = batch_for(message)
        task = Task(id, metadata.for_reply(), frame, None, node, batch)
        batch.tasks.append(task)
        return task, arrays


def _same(ours: dict[Key, Array], theirs: dict[Key, Array]) -> bool:
    if ours is theirs:
        return True
    return list(ours) == list(theirs) and all(map(operator.is_, ours.values(), theirs.values()))
