"""Memory that a daemon and its workers share, and use again for every task."""

import mmap
import os
import sys
import tempfile

import numpy as np

from proxgrid.app.array import Values


class Segment:
    """A file in memory that either side can grow. The daemon makes it, and a worker opens `path`.

    It has no name in any folder on Linux, so a killed daemon leaves nothing behind, and the small
    /dev/shm of a container does not limit it.
    """

    def __init__(self, path: str | None = None) -> None:
        if path:
            shared_delete = getattr(os, "O_TEMPORARY", 0) | getattr(os, "O_BINARY", 0)
            self._file = open(os.open(path, os.O_RDWR | shared_delete), "r+b", buffering=0)  # noqa: SIM115
        elif sys.platform == "linux":
            self._file = open(os.memfd_create("proxgrid"), "r+b", buffering=0)  # noqa: SIM115
            path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="proxgrid-", buffering=0)  # noqa: SIM115
            path = self._file.name
        self.path: str = path
        self._bytes: Values = np.empty(0, np.uint8)

    def view(self, size: int) -> Values:
        """Its first `size` bytes. Earlier views stay valid, and show the same memory."""
        if size > self._bytes.size:
            if size > self._file.seek(0, os.SEEK_END):
                self._file.seek(size - 1)
                self._file.write(b"\0")
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)
        return self._bytes[:size]

    def __del__(self) -> None:
        self._file.close()
