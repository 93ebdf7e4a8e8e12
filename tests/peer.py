"""A node made of gRPC and the generated code alone, which does whatever a test says."""

import queue

import grpc
import numpy as np

from proxgrid.v1 import grid_pb2 as pb


class Peer:
    def __init__(self, address, name, *, version=1, secret="s" * 32, invitation="", roots=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if roots:
            options.append(("grpc.default_authority", "proxgrid"))
            self.channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(roots), options
            )
        else:
            self.channel = grpc.insecure_channel(address, options)
        self._outgoing = queue.SimpleQueue()
        self._call = self.channel.stream_stream("/proxgrid.v1.Grid/Connect")(
            iter(self._outgoing.get, None),
            metadata=[
                ("proxgrid-name-bin", name.encode()),
                ("proxgrid-secret", secret),
                ("proxgrid-invitation", invitation),
            ],
            wait_for_ready=True,
            timeout=200,
        )
        self.send(hello=pb.Hello(version=version, wants_app=True))

    def send(self, raw=None, **fields):
        self._outgoing.put(pb.NodeFrame(**fields).SerializeToString() if raw is None else raw)

    def receive(self):
        return pb.ServerFrame.FromString(next(self._call))

    def task(self):
        while not (frame := self.receive()).HasField("task"):
            pass
        return frame.task

    def verdict(self):
        """The status with which the server ends the stream, and the frames before it."""
        frames = []
        try:
            while True:
                frames.append(self.receive())
        except (grpc.RpcError, StopIteration):
            return self._call.code(), self._call.details(), frames

    def close(self):
        self._outgoing.put(None)
        self.channel.close()


def reply_to(task, shape=(4,), dtype="float64"):
    """A Reply that announces one array."""
    reply = pb.Reply(task_id=task.id)
    entries = reply.message.content.entries
    entries.add(name="arrays").arrays.arrays.add(name="0", dtype=dtype, shape=shape)
    entries.add(name="metrics").metrics.items.add(name="num-examples", integer=1)
    return reply


def values(value, count=4):
    return np.full(count, float(value)).tobytes()
