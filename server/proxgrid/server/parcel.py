"""The arrays of a task, and the fewest bytes that get them to a node."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from proxgrid.app import Array, ArrayRecord, ConfigRecord, RecordDict
from proxgrid.app.array import SMALL_BYTES, Form, form
from proxgrid.wire import frames, int8, payload
from proxgrid.wire.layout import Key, padded
from proxgrid.wire.payload import INT8, RAW, UNCHANGED, Encodings

SHARED_BYTES = 16 << 20


Held = tuple[tuple[Form, bytes], ...]
"""Enough of some arrays to know later that a node holds them: each one's form and digest."""


class Version(NamedTuple):
    """An array as the nodes get it: without compression, the app's own."""

    array: Array
    digest: bytes
    source: bytes
    """The digest of the app's array."""
    previous: bytes = b""
    step: Array | None = None
    """Leads here from the version whose digest is `previous`."""


class Delivery:
    """One payload, for the nodes that lack the same arrays."""

    def __init__(self, encodings: Encodings, parts: list[Array]) -> None:
        self.encodings = encodings if any(encodings) else ()
        self._parts = payload.pack(parts)
        self.size = sum([padded(part.nbytes) for part in self._parts])
        self._sendings = 0
        self._frames: list[tuple[bytes, int]] = []

    def carry(self, head: bytes, offset: int) -> Iterable[tuple[bytes, int]]:
        """As `frames.carry`. From the second node on, a short payload is framed once for all."""
        self._sendings += 1
        pieces = payload.pieces(self._parts)
        if offset or self._sendings == 1 or not SMALL_BYTES < self.size <= SHARED_BYTES:
            return frames.carry(head, pieces, offset, self.size)
        self._frames = self._frames or list(frames.carry(b"", pieces, 0, self.size))
        return [(head, 0), *self._frames[1:]]


@dataclass(eq=False)
class Parcel:
    """Shared by all the tasks of a broadcast, so that it is encoded once."""

    sources: dict[Key, Array]
    """The app's arrays. A reply's differences are added to these, so that no rounding is lost."""
    versions: list[Version]
    marks: Held = field(init=False)
    _by_held: dict[int, tuple[Held, Delivery]] = field(default_factory=dict)
    _by_encodings: dict[Encodings, Delivery] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.marks = tuple([(form(x.array), x.digest) for x in self.versions])

    def for_node(self, held: Held) -> Delivery:
        if id(held) not in self._by_held:
            self._by_held[id(held)] = held, self._plan(held)
        return self._by_held[id(held)][1]

    def _plan(self, held: Held) -> Delivery:
        encodings = [RAW] * len(self.versions)
        parts: list[Array | None] = [version.array for version in self.versions]
        for i, ((had, digest), version) in enumerate(zip(held, self.versions, strict=False)):
            if had != form(version.array):
                break
            if digest == version.digest:
                encodings[i], parts[i] = UNCHANGED, None
            elif digest == version.previous:
                encodings[i], parts[i] = INT8, version.step
        if (key := tuple(encodings)) not in self._by_encodings:
            self._by_encodings[key] = Delivery(key, list(filter(None, parts)))
        return self._by_encodings[key]


def exact(array: Array) -> Version:
    digest = payload.digest(array)
    return Version(array, digest, digest)


class Compressor:
    """Follows the broadcast model with a lossy copy, in steps of int8.

    Each step aims from the copy at the true model, so one step's rounding is made good by the next.
    A node that missed a step is sent the copy itself, and so all nodes start from the same bytes.
    """

    def __init__(self) -> None:
        self._copies: dict[Key, Version] = {}

    def follow(self, sources: dict[Key, Array]) -> list[Version]:
        self._copies.update({key: self._next(key, array) for key, array in sources.items()})
        return [self._copies[key] for key in sources]

    def _next(self, key: Key, array: Array) -> Version:
        version, last = exact(array), self._copies.get(key)
        if last is None or form(last.array) != form(array):
            return version
        if last.source == version.source:
            return last
        if (encoded := int8.encode(key[1], array, last.array)) is None:
            return version
        copy = int8.apply(last.array, encoded[0])
        copy.detach()
        return Version(copy, payload.digest(copy), version.source, last.digest, encoded[0])

    def save(self, state: RecordDict) -> None:
        versions = self._copies.values()
        state["grid/copies"] = ArrayRecord({str(i): x.array for i, x in enumerate(versions)})
        state["grid/sources"] = ConfigRecord(
            {
                "records": [record for record, _ in self._copies],
                "names": [name for _, name in self._copies],
                "digests": [version.source for version in versions],
            }
        )

    def restore(self, state: RecordDict) -> None:
        saved = state["grid/sources"]
        rows = saved["records"], saved["names"], saved["digests"], state["grid/copies"].values()
        self._copies = {
            (record, name): exact(array)._replace(source=source)
            for record, name, source, array in zip(*rows, strict=True)
        }
