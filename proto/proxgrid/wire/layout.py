"""What a message says of its arrays, and so where each lies in the payload.

A run describes the same few models over and over, so both directions are remembered.
"""

import functools
import math
from typing import NamedTuple

from proxgrid.app.array import Form
from proxgrid.app.dtypes import numpy_dtype
from proxgrid.v1 import message_pb2 as pb
from proxgrid.wire import limits
from proxgrid.wire.limits import WireError

Key = tuple[str, str]
"""The name of an array's record, and its own."""


class Slot(NamedTuple):
    key: Key
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    start: int
    """In a payload whose arrays are all raw."""


class Series(NamedTuple):
    """Slots of one dtype with no padding between them, which can share one view of a payload."""

    dtype: str
    shapes: list[tuple[int, ...]]
    start: int


class Layout:
    """Shared by all the messages that describe the same arrays: do not change it."""

    def __init__(self, entries: tuple[bytes, ...]) -> None:
        self.slots: list[Slot] = []
        self.names: dict[str, list[str]] = {}
        """By record."""
        self.size = 0
        """Of the payload, if all its arrays are raw."""
        for entry in map(pb.RecordDict.Entry.FromString, entries):
            record, first = entry.name, len(self.slots)
            for array in entry.arrays.arrays:
                self.slots.append(slot := _slot(record, array, self.size))
                self.size += padded(slot.nbytes)
            names = [slot.key[1] for slot in self.slots[first:]]
            if record in self.names or len(set(names)) < len(names):
                raise WireError("a name is used twice in one record")
            self.names[record] = names
        if self.size > limits.PAYLOAD_BYTES:
            raise WireError(f"a message has {self.size:,} bytes of arrays; the limit is 1 TiB")
        self.keys = [slot.key for slot in self.slots]
        self.series: list[Series] = []
        follows = None
        for _, dtype, shape, nbytes, start in self.slots:
            if (dtype, start) != follows:
                self.series.append(Series(dtype, [], start))
            self.series[-1].shapes.append(shape)
            follows = dtype, start + nbytes


_remembered = functools.lru_cache(maxsize=4)(Layout)


def read_layout(records: pb.RecordDict) -> Layout:
    entries = [x.SerializeToString() for x in records.entries[:] if x.HasField("arrays")]
    return _remembered(tuple(entries))


@functools.lru_cache(maxsize=16)
def describe(
    record: str, names: tuple[str, ...], forms: tuple[Form, ...]
) -> tuple[bytes, list[Key]]:
    """A serialized ArrayRecord of these names and forms, and its arrays' keys."""
    described = pb.ArrayRecord()
    for name, (dtype, shape) in zip(names, forms, strict=True):
        described.arrays.add(name=name, dtype=dtype, shape=shape)
    return described.SerializeToString(), [(record, name) for name in names]


def padded(nbytes: int) -> int:
    return (nbytes + 7) & ~7


def _slot(record: str, array: pb.Array, start: int) -> Slot:
    name, dtype = array.name, array.dtype
    try:
        itemsize = numpy_dtype(dtype).itemsize
    except TypeError as error:
        raise WireError(f"array {name[:80]!r}: {error}") from None
    if len(array.shape) > limits.DIMENSIONS:
        raise WireError(f"array {name[:80]!r} has over {limits.DIMENSIONS} dimensions")
    shape = tuple(array.shape)
    if itemsize * math.prod(filter(None, shape)) > limits.PAYLOAD_BYTES:
        raise WireError(f"array {name[:80]!r} of shape {shape} is over the limit of 1 TiB")
    return Slot((record, name), dtype, shape, itemsize * math.prod(shape), start)
