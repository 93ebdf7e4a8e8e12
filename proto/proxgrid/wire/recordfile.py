"""A RecordDict in a file, for the server's checkpoints and the nodes' states.

MAGIC, the length of the protobuf RecordDict as 8 little-endian bytes, that RecordDict, its
payload, and the xxh3-128 of all before it.
"""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from proxgrid.app import RecordDict
from proxgrid.v1 import message_pb2 as pb
from proxgrid.wire import codec, payload
from proxgrid.wire.layout import read_layout
from proxgrid.wire.limits import WireError

MAGIC = b"PXGRID\x00\x01"


def write(file: BinaryIO, records: RecordDict) -> None:
    described = pb.RecordDict()
    arrays = codec.encode_records(records, described)
    header = described.SerializeToString()
    header = MAGIC + len(header).to_bytes(8, "little") + header
    hasher = xxhash.xxh3_128(header)
    file.write(header)
    for piece in payload.pieces(arrays.values()):
        hasher.update(piece)
        file.write(piece)
    file.write(hasher.digest())


def read(path: Path) -> RecordDict:
    """Raises WireError if the file is damaged."""
    with path.open("rb") as file:
        size, header = os.fstat(file.fileno()).st_size, file.read(16)
        length = int.from_bytes(header[8:], "little")
        if header[:8] != MAGIC or length > size - 32:
            raise WireError("its start is not that of a proxgrid file")
        header += file.read(length)
        data = np.empty(size - 32 - length, np.uint8)
        file.readinto(data.data)
        hasher = xxhash.xxh3_128(header)
        hasher.update(data.data)
        if file.read() != hasher.digest():
            raise WireError("its checksum does not match")
    described = pb.RecordDict.FromString(header[16:])
    layout = read_layout(described)
    return codec.decode_records(described, layout, payload.unpack(layout, data))
