"""Room for replies: memory up to a budget, and past it files, so that more nodes cost no memory."""

import errno
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import BinaryIO

import numpy as np

from proxgrid.app.array import SMALL_BYTES, Values

MEMORY_BYTES = 256 << 20
"""For the replies, and for gRPC's buffers of the nodes that are sending them."""
BUFFER_BYTES = 12 << 20
"""What gRPC holds for one node that moves a large model each way."""


class SpoolFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._lock = threading.Lock()

    def write(self, offset: int, data: memoryview) -> None:
        self._file.seek(offset)
        self._file.write(data)
        self._file.flush()

    def __call__(self, start: int, stop: int) -> Values:
        values = np.empty(max(stop - start, 0), np.uint8)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(values.data)  # type: ignore[attr-defined]
        return values


class Spool:
    """Room comes back when the last array in it is dropped, on whichever thread that happens."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._free_bytes = MEMORY_BYTES
        self._freed: deque[int] = deque()
        self._idle_files: list[BinaryIO] = []

    def allocate(self, size: int, senders: int) -> Values | SpoolFile:
        """`senders` is how many nodes may be sending such a reply at once."""
        if size < SMALL_BYTES:
            return np.empty(size, np.uint8)
        while self._freed:
            self._free_bytes += self._freed.pop()
        if size + senders * min(2 * size, BUFFER_BYTES) <= self._free_bytes:
            memory = np.empty(size, np.uint8)
            self._free_bytes -= size
            weakref.finalize(memory, self._freed.append, size)
            return memory
        # Writing over a file's cached pages is many times faster than getting new ones.
        file = self._idle_files.pop() if self._idle_files else self._new_file()
        held = file.truncate(min(size, file.seek(0, os.SEEK_END)))
        # Half of what is free is left for other replies and the checkpoints.
        if size - held > shutil.disk_usage(self.folder).free // 2:
            self._idle_files.append(file)
            raise OSError(errno.ENOSPC, f"too little space is left for a reply of {size:,} bytes")
        spooled = SpoolFile(file)
        weakref.finalize(spooled, self._idle_files.append, file)
        return spooled

    def _new_file(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self.folder)
