"""A reply on its way in. It outlives a stream, so that a transfer resumes where it was cut."""

from proxgrid.app import Array, Message, Metadata
from proxgrid.server.spool import Spool, SpoolFile
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec, payload
from proxgrid.wire.codec import Key


class Upload:
    def __init__(self, reply: pb.Reply, bases: dict[Key, Array], spool: Spool, now: float) -> None:
        self.reply = reply
        self.started = now
        self._bases = bases
        self._slots = codec.read_slots(reply.message.content)
        self._encodings = list(reply.encodings)
        self.size = sum(payload.sizes(self._slots, self._encodings))
        payload.check_bases(self._slots, self._encodings, bases)
        self.received = 0
        self._room = spool.allocate(self.size)

    def write(self, data: memoryview) -> None:
        if isinstance(self._room, SpoolFile):
            self._room.write(self.received, data)
        else:
            self._room.data[self.received : self.received + len(data)] = data
        self.received += len(data)

    def message(self, metadata: Metadata) -> Message:
        arrays = payload.unpack(self._slots, self._room, self._encodings, self._bases)
        return codec.decode_message(self.reply.message, metadata, self._slots, arrays)
