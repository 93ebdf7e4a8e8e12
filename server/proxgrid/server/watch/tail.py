"""Reading a history.jsonl that a server may be writing. A half-written line is not there yet."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import orjson

from proxgrid.server.history import Entry

OPENING = 80
"""So much of a line holds its round and its time, which tell it from a replay of that round."""


class Tail:
    def __init__(self, run_folder: Path) -> None:
        self._path = run_folder / "history.jsonl"
        self._starts = [0]
        self._opening = b""

    def was_cut(self) -> bool:
        """Whether a resumed run has taken back lines that were read."""
        if not self._opening:
            return False
        with _open(self._path) as file:
            file.seek(self._starts[-2])
            replaced = file.read(len(self._opening)) != self._opening
            return replaced or file.seek(0, os.SEEK_END) < self._starts[-1]

    def fresh(self) -> Iterator[Entry]:
        """The lines that have not been read yet."""
        with _open(self._path) as file:
            file.seek(self._starts[-1])
            for line in file:
                if not (entry := _parse(line)):
                    return
                self._starts.append(self._starts[-1] + len(line))
                self._opening = line[:OPENING]
                yield entry

    def entry(self, index: int) -> Entry | None:
        """A line that has been read before."""
        if not 0 <= index < len(self._starts) - 1:
            return None
        with _open(self._path) as file:
            file.seek(self._starts[index])
            return _parse(file.readline())


def last_entry(run_folder: Path) -> Entry | None:
    """It reads only the end of the file."""
    with _open(run_folder / "history.jsonl") as file:
        size, span = file.seek(0, os.SEEK_END), 1 << 16
        while True:
            start = file.seek(max(size - span, 0))
            lines = file.readlines()[1 if start else 0 :]
            if (entry := next(filter(None, map(_parse, reversed(lines))), None)) or not start:
                return entry
            span *= 4


def _open(path: Path) -> BinaryIO:
    return open(path if path.exists() else os.devnull, "rb")


def _parse(line: bytes) -> Entry | None:
    try:
        entry = orjson.loads(line)
    except ValueError:
        return None
    return entry if line.endswith(b"\n") and isinstance(entry, dict) and "nodes" in entry else None
