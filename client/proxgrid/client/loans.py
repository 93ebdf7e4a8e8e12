"""Arrays that live in shared memory for the length of one task.

The task's arrays are read where the daemon put them, and large new ones are made where the daemon
will send them from. Any that the app still holds afterwards get memory of their own.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from proxgrid.app import Array
from proxgrid.app.array import Values
from proxgrid.app.dtypes import numpy_dtype
from proxgrid.client.segment import Segment
from proxgrid.wire import payload
from proxgrid.wire.codec import Slot
from proxgrid.wire.payload import SMALL_BYTES, padded


class Loans:
    def __init__(self, inbox: Segment, outbox: Segment) -> None:
        self._inbox, self._outbox = inbox, outbox
        self._lent: list[weakref.ref[Array]] = []
        self._placed: dict[int, tuple[weakref.ref[Array], int]] = {}
        self._used = self._room = 0
        self._owner = os.getpid(), threading.get_ident()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        Array.allocator = None
        for reference in self._lent:
            if array := reference():
                array.detach()

    def borrow(self, slots: Sequence[Slot]) -> list[Array]:
        self._room = sum(payload.sizes(slots))
        memory = self._inbox.view(self._room)
        if self._room < SMALL_BYTES:
            return payload.unpack(slots, memory.copy())
        arrays = payload.unpack(slots, memory)
        self._lent += map(weakref.ref, arrays)
        Array.allocator = self._allocate
        return arrays

    def place(self, parts: Iterable[Array]) -> list[tuple[int, int]]:
        """Where a payload's pieces are in the outbox, after copying in those that were not."""
        Array.allocator = None
        spans: list[tuple[int, int]] = []
        copies, first = [], self._used
        for part in parts:
            reference, start = self._placed.get(id(part), (None, 0))
            if reference is None or reference() is not part:
                start, self._used = self._used, self._used + padded(part.nbytes)
                copies.append(part)
            stop = start + padded(part.nbytes)
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((start, stop))
        memory = self._outbox.view(self._used)
        for chunk in payload.chunks(copies):
            size = sum([piece.size for piece in chunk])
            np.concatenate(chunk, out=memory[first : first + size])
            first += size
        return spans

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
        place = self._outbox.view(self._room)[start:stop]
        place[array.nbytes :] = 0
        return place[: array.nbytes].view(numpy_dtype(array.dtype))
