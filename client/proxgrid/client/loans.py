"""Arrays that live in shared memory for the length of one task.

The task's arrays are read where the daemon put them, and large new ones are made where the daemon
will send them from. Any that the app still holds afterwards get memory of their own.
"""

import os
import threading
import weakref
from collections.abc import Iterable

import numpy as np

from proxgrid.app import Array
from proxgrid.app.array import SMALL_BYTES, Values, allocator
from proxgrid.app.dtypes import numpy_dtype
from proxgrid.app.stretches import stretches
from proxgrid.client.segment import Segment
from proxgrid.wire import payload
from proxgrid.wire.layout import Layout, padded


class Loans:
    def __init__(self, inbox: Segment, outbox: Segment) -> None:
        self._inbox, self._outbox = inbox, outbox
        self._lent: list[weakref.ref[Array]] = []
        self._placed: dict[int, tuple[weakref.ref[Array], int]] = {}
        self._used = self._room = 0
        self._owner = os.getpid(), threading.get_ident()

    def borrow(self, layout: Layout) -> list[Array]:
        memory = np.frombuffer(self._inbox.view(layout.size), np.uint8)
        if layout.size < SMALL_BYTES:
            return payload.unpack(layout, memory.copy())
        arrays = payload.unpack(layout, memory)
        self._lent += map(weakref.ref, arrays)
        self._room = layout.size
        allocator.set(self._allocate)
        return arrays

    def place(self, parts: Iterable[Array]) -> list[tuple[int, int]]:
        """Where a payload's pieces are in the outbox, after copying in those that were not."""
        spans: list[tuple[int, int]] = []
        copies, first = [], self._used
        for part in stretches(parts):
            size = padded(part.nbytes)
            if (placed := self._placed.get(id(part))) and placed[0]() is part:
                start = placed[1]
            else:
                start, self._used = self._used, self._used + size
                copies.append(part)
            if spans and spans[-1][1] == start:
                spans[-1] = spans[-1][0], start + size
            else:
                spans.append((start, start + size))
        memory = self._outbox.view(self._used)
        for piece in payload.pieces(copies):
            memory[first : first + len(piece)] = piece
            first += len(piece)
        return spans

    def recall(self) -> None:
        """At the end of the task."""
        allocator.set(None)
        self._room = 0  # for a copy of this context that the app keeps
        for reference in self._lent:
            if array := reference():
                array.detach()

    def _allocate(self, array: Array) -> Values | None:
        start, stop = self._used, self._used + padded(array.nbytes)
        if array.nbytes < SMALL_BYTES or stop > self._room:
            return None
        # A DataLoader's forked process, or another thread, must not hand out the same place.
        if self._owner != (os.getpid(), threading.get_ident()):
            return None
        self._used, reference = stop, weakref.ref(array)
        self._lent.append(reference)
        self._placed[id(array)] = reference, start
        place = np.frombuffer(self._outbox.view(self._room), np.uint8)[start:stop]
        place[array.nbytes :] = 0
        return place[: array.nbytes].view(numpy_dtype(array.dtype))
