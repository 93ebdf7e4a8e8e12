"""Memory that a daemon and its workers share, and use again for every task."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref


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
            self._file = open(_memory_file(), "r+b", buffering=0)  # noqa: SIM115
            path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="proxgrid-", buffering=0)  # noqa: SIM115
            path = self._file.name
        weakref.finalize(self, self._file.close)
        self.path: str = path
        self._bytes = memoryview(bytearray())

    def view(self, size: int) -> memoryview:
        """Its first `size` bytes. Earlier views stay valid, and show the same memory."""
        if size > len(self._bytes):
            if size > self._file.seek(0, os.SEEK_END):
                self._file.seek(size - 1)
                self._file.write(b"\0")
            self._bytes = memoryview(mmap.mmap(self._file.fileno(), size))
        return self._bytes[:size]


def _memory_file() -> int:
    """conda's and other portable builds of Python have no os.memfd_create."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"proxgrid", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"no shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor
