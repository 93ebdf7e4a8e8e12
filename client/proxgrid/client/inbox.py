"""A node's copy of its task's arrays, in shared memory.

Each task's payload is written over the last one's, so an unchanged array is simply left there.
"""

from collections import deque

import numpy as np

from proxgrid.app import Array
from proxgrid.app.dtypes import numpy_dtype
from proxgrid.client.segment import Segment
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import int8, payload
from proxgrid.wire.layout import Slot, read_layout
from proxgrid.wire.limits import WireError
from proxgrid.wire.payload import INT8


class Inbox:
    def __init__(self) -> None:
        self.segment = Segment()
        self.held_task_id = 0
        self.received = self.size = 0
        self._held: list[Slot] = []
        self._arriving: tuple[int, list[Slot]] = (0, [])
        self._targets: deque[tuple[memoryview, Slot | None]] = deque()
        """Where the next bytes go; and for a difference, the array to add it to."""
        self._filled = 0

    def open(self, task: pb.Task) -> None:
        layout, encodings = read_layout(task.message.content), task.encodings
        sizes = payload.sizes(layout, encodings) if encodings else []
        self.received, self.size, self._filled = 0, sum(sizes) if sizes else layout.size, 0
        self._targets.clear()
        self._arriving = task.id, layout.slots
        if not layout.slots:
            return
        memory = self.segment.view(layout.size)
        held, self._held, self.held_task_id = self._held, [], 0
        if not sizes:
            self._targets.append((memory, None))
            return
        alike = True
        for i, (slot, encoding, size) in enumerate(
            zip(layout.slots, encodings, sizes, strict=True)
        ):
            alike = alike and i < len(held) and held[i][1:] == slot[1:]
            if encoding and not alike:
                raise WireError(f"array {slot.key[1][:80]!r} refers to one that this node lacks")
            if encoding == INT8 and size:
                self._targets.append((np.empty(size, np.uint8).data, slot))
            elif size:
                self._targets.append((memory[slot.start : slot.start + size], None))

    def write(self, data: memoryview, offset: int) -> bool:
        """Returns whether the payload is now whole."""
        if offset != self.received or offset + len(data) > self.size:
            raise WireError(f"a chunk at byte {offset} does not fit the task")
        self.received += len(data)
        while data:
            target, slot = self._targets[0]
            count = min(len(data), len(target) - self._filled)
            target[self._filled : self._filled + count] = data[:count]
            data, self._filled = data[count:], self._filled + count
            if self._filled == len(target):
                self._targets.popleft()
                self._filled = 0
                if slot:
                    self._add(slot, target)
        if self.received < self.size:
            return False
        if self._arriving[1]:
            self.held_task_id, self._held = self._arriving
        return True

    def forget(self) -> None:
        self.held_task_id, self._held = 0, []

    def _add(self, slot: Slot, step: memoryview) -> None:
        place = self.segment.view(slot.start + slot.nbytes)[slot.start :]
        values, start = np.frombuffer(place, numpy_dtype(slot.dtype)), 0
        base = Array.backed_by(values, slot.dtype, slot.shape)
        for piece in int8.apply(base, payload.as_part(step)).pieces():
            values[start : start + piece.size] = piece
            start += piece.size
