"""A node's copy of its task's arrays, in shared memory.

Each task's payload is written over the last one's, so an unchanged array is simply left there.
"""

import itertools
from collections import deque

import numpy as np

from proxgrid.app.array import Values
from proxgrid.client.segment import Segment
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec, int8, payload
from proxgrid.wire.codec import Slot
from proxgrid.wire.limits import WireError
from proxgrid.wire.payload import INT8, UNCHANGED


class Inbox:
    def __init__(self) -> None:
        self.segment = Segment()
        self.held_task_id = 0
        self.received = self.size = 0
        self._held: list[Slot] = []
        self._arriving: tuple[int, list[Slot]] = (0, [])
        self._targets: deque[tuple[Values, Slot | None, Values]] = deque()
        """Where the next bytes go; and for a difference, the array to add it to and its place."""
        self._filled = 0

    def open(self, task: pb.Task) -> None:
        slots, encodings = codec.read_slots(task.message.content), task.encodings
        full = payload.sizes(slots)
        sizes = payload.sizes(slots, encodings) if encodings else full
        self.received, self.size, self._filled = 0, sum(sizes), 0
        self._targets.clear()
        self._arriving = task.id, slots
        if not slots:
            return
        memory = self.segment.view(sum(full))
        held, self._held, self.held_task_id = self._held, [], 0
        if not encodings and self.size:
            self._targets.append((memory, None, memory))
        alike = True
        starts = itertools.accumulate(full, initial=0)
        for i, (encoding, slot, start) in enumerate(zip(encodings, slots, starts, strict=False)):
            alike = alike and i < len(held) and held[i][1:] == slot[1:]
            if encoding and not alike:
                raise WireError(f"array {slot.key[1][:80]!r} refers to one that this node lacks")
            if encoding != UNCHANGED and sizes[i]:
                place = memory[start : start + full[i]]
                if encoding == INT8:
                    self._targets.append((np.empty(sizes[i], np.uint8), slot, place))
                else:
                    self._targets.append((place, None, place))

    def write(self, data: memoryview, offset: int) -> bool:
        """Returns whether the payload is now whole."""
        if offset != self.received or offset + len(data) > self.size:
            raise WireError(f"a chunk at byte {offset} does not fit the task")
        self.received += len(data)
        while data:
            target, slot, place = self._targets[0]
            count = min(len(data), target.size - self._filled)
            target.data[self._filled : self._filled + count] = data[:count]
            data, self._filled = data[count:], self._filled + count
            if self._filled == target.size:
                self._targets.popleft()
                self._filled = 0
                if slot:
                    _add(slot, place, target)
        if self.received < self.size:
            return False
        if self._arriving[1]:
            self.held_task_id, self._held = self._arriving
        return True

    def forget(self) -> None:
        self.held_task_id, self._held = 0, []


def _add(slot: Slot, place: Values, step: Values) -> None:
    (base,) = payload.unpack([slot], place)
    start = 0
    for piece in int8.apply(base, payload.as_part(step)).pieces():
        place[start : start + piece.nbytes] = piece.view(np.uint8)
        start += piece.nbytes
