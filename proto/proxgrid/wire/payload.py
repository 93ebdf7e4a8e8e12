"""The run of bytes that follows a message: each array's, in order, padded to a multiple of 8."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from proxgrid.app import Array
from proxgrid.app.array import SMALL_BYTES, Reader, Values, cut, form
from proxgrid.app.dtypes import numpy_dtype
from proxgrid.app.stretches import stretches
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import int8
from proxgrid.wire.layout import Key, Layout, Slot, padded
from proxgrid.wire.limits import WireError

CHUNK_BYTES = 1 << 20
RAW, UNCHANGED, INT8 = pb.ENCODING_RAW, pb.ENCODING_UNCHANGED, pb.ENCODING_INT8

Encodings = Sequence[pb.Encoding.ValueType]

_BYTE, _ZEROS = np.dtype(np.uint8), memoryview(bytes(8))


def as_part(data: bytes | memoryview) -> Array:
    """Bytes as a part of a payload, without a copy."""
    return Array.backed_by(np.frombuffer(data, _BYTE), "uint8", (len(data),))


def digest(array: Array) -> bytes:
    """Tells a changed array from an unchanged one. It is no defence against forgery."""
    if array.nbytes < SMALL_BYTES:
        return xxhash.xxh3_128_digest(array.read().tobytes())
    hasher = xxhash.xxh3_128()
    for piece in array.pieces():
        hasher.update(piece.view(np.uint8).data)
    return hasher.digest()


def sizes(layout: Layout, encodings: Encodings) -> list[int]:
    """The bytes that each array takes in a payload that is not all raw, with its padding."""
    if len(encodings) != len(layout.slots):
        raise WireError(f"there are {len(encodings)} encodings for {len(layout.slots)} arrays")
    return [padded(_size(*pair)) for pair in zip(layout.slots, encodings, strict=True)]


def total_size(layout: Layout, encodings: Encodings) -> int:
    return sum(sizes(layout, encodings)) if encodings else layout.size


def _size(slot: Slot, encoding: int) -> int:
    if encoding == RAW:
        return slot.nbytes
    if encoding == UNCHANGED:
        return 0
    if encoding == INT8 and slot.dtype in int8.DTYPES:
        return int8.encoded_size(slot.nbytes // numpy_dtype(slot.dtype).itemsize)
    raise WireError(f"array {slot.key[1][:80]!r} of {slot.dtype} cannot have encoding {encoding}")


def pieces(parts: Iterable[Array]) -> Iterator[memoryview]:
    """The bytes of a payload, a little at a time."""
    for part in stretches(parts):
        for values in (part.read(),) if part.nbytes < SMALL_BYTES else part.pieces():
            yield values.view(_BYTE).data
        if odd := part.nbytes & 7:
            yield _ZEROS[odd:]


def chunks(pieces: Iterable[memoryview], offset: int = 0) -> Iterator[list[memoryview]]:
    """The same bytes from `offset` on, in lists that are to be joined."""
    chunk: list[memoryview] = []
    room = CHUNK_BYTES
    for piece in pieces:
        if offset:
            piece, offset = piece[offset:], max(0, offset - len(piece))
        while len(piece) >= room:
            yield [*chunk, piece[:room]]
            piece, chunk, room = piece[room:], [], CHUNK_BYTES
        if piece:
            chunk.append(piece)
            room -= len(piece)
    if chunk:
        yield chunk


def pack(parts: Iterable[Array]) -> list[Array]:
    """The same payload with its runs of small parts joined, for sending many times."""
    packed: list[Array] = []
    for small, run in itertools.groupby(stretches(parts), lambda part: part.nbytes < SMALL_BYTES):
        arrays = list(run)
        packed += [as_part(b"".join(pieces(arrays)))] if small and len(arrays) > 1 else arrays
    return packed


def check_bases(layout: Layout, encodings: Encodings, bases: Mapping[Key, Array]) -> None:
    for slot, encoding in zip(layout.slots, encodings, strict=False):
        base = bases.get(slot.key)
        if encoding != RAW and not (base and form(base) == (slot.dtype, slot.shape)):
            raise WireError(f"array {slot.key[1][:80]!r} refers to one that its task did not have")


def unpack(
    layout: Layout,
    payload: Values | Reader,
    encodings: Encodings = (),
    bases: Mapping[Key, Array] | None = None,
) -> list[Array]:
    """The arrays in a payload of uint8, without a copy. Differences are added as they are read."""
    arrays: list[Array] = []
    if not encodings:
        for dtype, shapes, start in layout.series:
            arrays += _window(payload, dtype, shapes, start)
        return arrays
    start = 0
    for slot, encoding in zip(layout.slots, encodings, strict=True):
        key, dtype, shape, _, _ = slot
        size = _size(slot, encoding)
        if encoding == RAW:
            arrays += _window(payload, dtype, [shape], start)
        elif encoding == INT8:
            step = Array.backed_by(payload, "uint8", (size,), start)
            arrays.append(int8.apply((bases or {})[key], step))
        else:
            arrays.append((bases or {})[key])
        start += padded(size)
    return arrays


def _window(
    payload: Values | Reader, name: str, shapes: list[tuple[int, ...]], start: int
) -> list[Array]:
    """Because of the padding, `start` is a whole number of values of any dtype."""
    dtype = numpy_dtype(name)
    size = dtype.itemsize
    if isinstance(payload, np.ndarray):
        return cut(payload.view(dtype), name, shapes, start // size)
    return cut(lambda a, b: payload(a * size, b * size).view(dtype), name, shapes, start // size)
