"""The run of bytes that follows a message: each array's, in order, padded to a multiple of 8."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from proxgrid.app import Array
from proxgrid.app.array import Reader, Values
from proxgrid.app.dtypes import numpy_dtype
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import int8, limits
from proxgrid.wire.codec import Key, Slot
from proxgrid.wire.limits import WireError

CHUNK_BYTES = 1 << 20
SMALL_BYTES = 1 << 16
"""Below this, copying an array costs less than keeping track of it."""
RAW, UNCHANGED, INT8 = pb.ENCODING_RAW, pb.ENCODING_UNCHANGED, pb.ENCODING_INT8

Encodings = Sequence[pb.Encoding.ValueType]
Chunk = list[Values]
"""Arrays of uint8, to be joined."""

_ZEROS = np.zeros(8, np.uint8)


def padded(nbytes: int) -> int:
    return (nbytes + 7) & ~7


def as_part(data: Values) -> Array:
    """Flat bytes as a part of a payload, without a copy."""
    return Array.backed_by(data, "uint8", data.shape)


def digest(array: Array) -> bytes:
    """Tells a changed array from an unchanged one. It is no defence against forgery."""
    if array.nbytes < SMALL_BYTES:
        return xxhash.xxh3_128_digest(array.read().tobytes())
    hasher = xxhash.xxh3_128()
    for piece in array.pieces():
        hasher.update(piece.view(np.uint8).data)
    return hasher.digest()


def sizes(slots: Sequence[Slot], encodings: Encodings = ()) -> list[int]:
    """The bytes that each array takes in the payload, with its padding."""
    if not encodings:
        found = [padded(slot.nbytes) for slot in slots]
    elif len(encodings) == len(slots):
        found = [padded(_size(*pair)) for pair in zip(slots, encodings, strict=True)]
    else:
        raise WireError(f"there are {len(encodings)} encodings for {len(slots)} arrays")
    if sum(found) > limits.PAYLOAD_BYTES:
        raise WireError(f"a message has {sum(found):,} bytes of arrays; the limit is 1 TiB")
    return found


def _size(slot: Slot, encoding: int) -> int:
    if encoding == RAW:
        return slot.nbytes
    if encoding == UNCHANGED:
        return 0
    if encoding == INT8 and slot.dtype in int8.DTYPES:
        return int8.encoded_size(slot.nbytes // numpy_dtype(slot.dtype).itemsize)
    raise WireError(f"array {slot.key[1][:80]!r} of {slot.dtype} cannot have encoding {encoding}")


def chunks(parts: Iterable[Array], offset: int = 0) -> Iterator[Chunk]:
    """The payload from `offset`, a multiple of 8, on."""
    chunk: Chunk = []
    room = CHUNK_BYTES
    for part in parts:
        nbytes, at = part.nbytes, offset
        if not (offset or nbytes & 7) and nbytes < room:
            chunk.append(part.read().view(np.uint8))
            room -= nbytes
            continue
        offset = max(0, offset - padded(nbytes))
        while at < nbytes:
            itemsize = nbytes // part.size
            data = part.read(at // itemsize, (at + room) // itemsize).view(np.uint8)
            chunk.append(data)
            if data.size & 7:
                chunk.append(_ZEROS[data.size & 7 :])
            at += data.size
            room -= padded(data.size)
            if not room:
                yield chunk
                chunk, room = [], CHUNK_BYTES
    if room < CHUNK_BYTES:
        yield chunk


def announced(chunks: Iterator[Chunk], size: int) -> Iterator[Chunk]:
    """At least one chunk, the first of which goes with the message.

    That is empty if the payload is long, so that the peer hears of it soon on a slow link too.
    """
    return chunks if 0 < size <= SMALL_BYTES else itertools.chain([[]], chunks)


def pack(parts: Iterable[Array]) -> list[Array]:
    """The same payload with its runs of small parts joined, for sending many times."""
    packed: list[Array] = []
    for small, run in itertools.groupby(parts, lambda part: part.nbytes < SMALL_BYTES):
        packed += (as_part(np.concatenate(chunk)) for chunk in chunks(run)) if small else run
    return packed


def check_bases(slots: Sequence[Slot], encodings: Encodings, bases: Mapping[Key, Array]) -> None:
    for slot, encoding in zip(slots, encodings, strict=False):
        base = bases.get(slot.key)
        if encoding != RAW and not (base and (base.dtype, base.shape) == (slot.dtype, slot.shape)):
            raise WireError(f"array {slot.key[1][:80]!r} refers to one that its task did not have")


def unpack(
    slots: Sequence[Slot],
    payload: Values | Reader,
    encodings: Encodings = (),
    bases: Mapping[Key, Array] | None = None,
) -> list[Array]:
    """The arrays in a payload of uint8, without a copy. Differences are added as they are read."""
    arrays, start = [], 0
    for slot, encoding in zip(slots, encodings or [RAW] * len(slots), strict=True):
        key, dtype, shape, size = slot
        if encoding == RAW:
            array = Array.backed_by(_window(payload, start, size, dtype), dtype, shape)
        else:
            array, size = (bases or {})[key], _size(slot, encoding)
            if encoding == INT8:
                step = Array.backed_by(_window(payload, start, size, "uint8"), "uint8", (size,))
                array = int8.apply(array, step)
        arrays.append(array)
        start += padded(size)
    return arrays


def _window(payload: Values | Reader, start: int, nbytes: int, name: str) -> Values | Reader:
    dtype = numpy_dtype(name)
    if isinstance(payload, np.ndarray):
        return payload[start : start + nbytes].view(dtype)
    return lambda a, b: payload(start + a * dtype.itemsize, start + b * dtype.itemsize).view(dtype)
