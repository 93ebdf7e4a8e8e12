"""Frames to bytes and back, and the gRPC settings that both ends share.

Protobuf would copy a chunk twice on each side. `data` is field 1 of both frames, so it is put in
front by hand and sliced off again; the bytes are those that protobuf would give.
"""

from typing import TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import limits
from proxgrid.wire.limits import WireError
from proxgrid.wire.payload import CHUNK_BYTES, Chunk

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


def join(head: bytes, chunk: Chunk, offset: int) -> tuple[bytes, int]:
    """A frame from a serialized one (or b"") and a chunk, and the offset of the next chunk."""
    size = sum([piece.size for piece in chunk])
    start = _field(_OFFSET_TAG, offset) if offset else b""
    pieces = [piece.data for piece in chunk]
    return b"".join([_field(_DATA_TAG, size), *pieces, start, head]), offset + size


def split(raw: bytes, kind: type[Frame]) -> tuple[Frame, memoryview]:
    """The frame, and its data."""
    try:
        start = stop = 0
        if raw[:1] == b"\n":
            size, start = _varint(raw, 1)
            if (stop := start + size) > len(raw):
                raise IndexError
        if len(raw) - stop > 2 * CHUNK_BYTES:
            _count_parts(raw, stop, len(raw), kind.DESCRIPTOR, 0)
        frame = kind.FromString(raw[stop:])
        return frame, memoryview(raw)[start:stop] if stop else memoryview(frame.data)
    except (DecodeError, IndexError):
        raise WireError("a frame is not valid protobuf") from None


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


def _field(tag: int, number: int) -> bytearray:
    encoded = bytearray([tag])
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return encoded
