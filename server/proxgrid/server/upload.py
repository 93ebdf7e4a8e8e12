"""A reply on its way in. It outlives a stream, so that a transfer resumes where it was cut."""

from typing import NoReturn

from proxgrid.app import Array, Message, Metadata
from proxgrid.server.run_folder import storing
from proxgrid.server.spool import Spool, SpoolFile
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec, payload
from proxgrid.wire.layout import Key, read_layout
from proxgrid.wire.limits import WireError


class Upload:
    def __init__(
        self, reply: pb.Reply, bases: dict[Key, Array], spool: Spool, senders: int, now: float
    ) -> None:
        self.reply = reply
        self.seconds = 0.0
        """Spent moving, so that an outage is not taken for a slow link."""
        self.moved_at = now
        self._bases = bases
        self._layout = read_layout(reply.message.content)
        self._encodings = reply.encodings[:]
        self.size = payload.total_size(self._layout, self._encodings)
        if self._encodings:
            payload.check_bases(self._layout, self._encodings, bases)
        self.received = 0
        self._folder = spool.folder
        try:
            self._room = spool.allocate(self.size, senders)
        except OSError as error:
            self._cannot_store(error)

    def write(self, data: memoryview, now: float) -> None:
        self.seconds, self.moved_at = self.seconds + now - self.moved_at, now
        if isinstance(self._room, SpoolFile):
            try:
                self._room.write(self.received, data)
            except OSError as error:
                self._cannot_store(error)
        else:
            self._room.data[self.received : self.received + len(data)] = data
        self.received += len(data)

    def _cannot_store(self, error: OSError) -> NoReturn:
        # A reply about the size of its task is the server's to find room for.
        if self.size <= 2 * sum([x.nbytes for x in self._bases.values()]) + (1 << 20):
            with storing(self._folder):
                raise error
        raise WireError(f"the server has no room for a reply of {self.size:,} bytes")

    def message(self, metadata: Metadata) -> Message:
        arrays = payload.unpack(self._layout, self._room, self._encodings, self._bases)
        return codec.decode_message(self.reply.message, metadata, self._layout, arrays)
