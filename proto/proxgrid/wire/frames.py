"""Frames to bytes and back, and the gRPC settings that both ends share.

Protobuf would copy a chunk twice on each side. `data` is field 1 of both frames, so it is put in
front by hand and sliced off again; the bytes are those that protobuf would give.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from proxgrid.app.array import SMALL_BYTES
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec, limits, payload
from proxgrid.wire.limits import WireError
from proxgrid.wire.payload import CHUNK_BYTES

SERVICE, METHOD = "proxgrid.v1.Grid", "Connect"
NAME_KEY, SECRET_KEY, INVITATION_KEY = "proxgrid-name-bin", "proxgrid-secret", "proxgrid-invitation"

PING_SECONDS, PING_TIMEOUT_SECONDS = 2, 5
OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", limits.FRAME_BYTES + 2 * CHUNK_BYTES),
    # gRPC's own threads answer pings, so a process that holds the GIL is not taken for dead.
    ("grpc.keepalive_time_ms", 1000 * PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),
    # Pings that probe the bandwidth queue behind chunks, and would time out on a slow link. A
    # fixed window also bounds what one stream can make its receiver hold.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 2 * CHUNK_BYTES),
]

Frame = TypeVar("Frame", pb.NodeFrame, pb.ServerFrame)
_DATA_TAG, _OFFSET_TAG = 0x0A, 0x10
_TOO_SHORT_FOR_LIMITS = min(limits.ARRAYS, limits.KEYS, limits.METRIC_VALUES)
"""Each thing that is counted takes a byte at least."""


def carry(
    head: bytes, pieces: Iterable[memoryview], offset: int, size: int
) -> Iterator[tuple[bytes, int]]:
    """The frames that send a serialized one (or b"") with its payload from `offset` on.

    Each comes with the offset that follows it. A long payload starts after the first frame, so
    that the peer hears of it soon on a slow link too.
    """
    chunks = payload.chunks(pieces, offset)
    for chunk in chunks if 0 < size - offset <= SMALL_BYTES else itertools.chain([[]], chunks):
        length = sum(map(len, chunk))
        frame = b"".join([_field(_DATA_TAG, length), *chunk, _field(_OFFSET_TAG, offset), head])
        offset += length
        yield frame, offset
        head = b""


def split(raw: bytes, kind: type[Frame]) -> tuple[Frame, memoryview]:
    """The frame, which is within the limits, and its data."""
    try:
        start = stop = 0
        if raw[:1] == b"\n":
            size, start = _varint(raw, 1)
            if (stop := start + size) > len(raw):
                raise IndexError
        if len(raw) - stop > 2 * CHUNK_BYTES:
            _count_parts(raw, stop, len(raw), kind.DESCRIPTOR, 0)
        frame = kind.FromString(raw[stop:])
    except (DecodeError, IndexError):
        raise WireError("a frame is not valid protobuf") from None
    if len(raw) - stop > _TOO_SHORT_FOR_LIMITS:
        head = frame.reply if isinstance(frame, pb.NodeFrame) else frame.task
        codec.check_limits(head.message.content)
    return frame, memoryview(raw)[start:stop] if stop else memoryview(frame.data)


def _count_parts(raw: bytes, at: int, stop: int, kind: Descriptor, count: int) -> int:
    """Refuse a frame of so many tiny parts that parsing it would take thirty times its size."""
    while at < stop:
        tag, at = _varint(raw, at)
        if tag & 7 in (1, 5):
            at += 8 if tag & 7 == 1 else 4
        else:
            number, at = _varint(raw, at)
            if tag & 7 == 2:
                field = kind.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    count = _count_parts(raw, at, at + number, field.message_type, count + 3)
                at += number
        if (count := count + 1) > limits.PARTS:
            raise WireError("a message has too many parts; put large values in an ArrayRecord")
    return count


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = raw[at], at + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise IndexError


def serialize(frame: pb.NodeFrame | pb.ServerFrame) -> bytes:
    raw = frame.SerializeToString()
    if len(raw) > limits.FRAME_BYTES:
        raise WireError(
            f"a message takes {len(raw):,} bytes without its arrays, over the limit of "
            f"{limits.FRAME_BYTES >> 20} MiB; put large values in an ArrayRecord"
        )
    return raw


@functools.lru_cache(maxsize=16)
def _field(tag: int, number: int) -> bytes:
    """Nothing for 0, which is protobuf's default."""
    encoded = bytearray([tag] if number else [])
    while number:
        encoded.append(number & 0x7F | (0x80 if number > 0x7F else 0))
        number >>= 7
    return bytes(encoded)
