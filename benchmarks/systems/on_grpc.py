"""The floor: bare gRPC that broadcasts, collects and averages in float32, and checks nothing.

`on_grpc.py ADDRESS` serves, and `ADDRESS NODE` trains.
"""

import asyncio
import sys

import grpc
import numpy as np
from work import Clock, Work, step, weight

CHUNK = 1 << 18
work = Work.given()


async def serve(address):
    model, clock = np.concatenate(list(work.initial())), Clock()
    total, streams, over = np.empty_like(model), asyncio.Queue(), asyncio.Event()
    all_weight = sum(map(weight, range(work.nodes)))

    async def connect(_, call):
        await call.write(str(model.size).encode())
        streams.put_nowait((int(await call.read()), call))
        await over.wait()

    async def exchange(node, call, chunks):
        for chunk in chunks:
            await call.write(chunk)
        for start in range(0, model.size, CHUNK):
            values = np.frombuffer(await call.read(), np.float32)
            total[start : start + CHUNK] += values * (weight(node) / all_weight)

    methods = {"Connect": grpc.stream_stream_rpc_method_handler(connect)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", methods)])
    server.add_insecure_port(address)
    await server.start()
    nodes = [await streams.get() for _ in range(work.nodes)]
    clock.tick()
    for _ in range(work.all_rounds):
        chunks = [model[start : start + CHUNK].tobytes() for start in range(0, model.size, CHUNK)]
        total.fill(0)
        await asyncio.gather(*(exchange(node, call, chunks) for node, call in nodes))
        model, total = total, model
        clock.tick()
    over.set()
    clock.report(work, np.split(model, work.arrays))
    await server.stop(1)


async def train(address, node):
    async with grpc.aio.insecure_channel(address) as channel:
        call = channel.stream_stream("/Bare/Connect")(wait_for_ready=True)
        await call.write(str(node).encode())
        model = np.empty(int(await call.read()), np.float32)
        for _ in range(work.all_rounds):
            for start in range(0, model.size, CHUNK):
                model[start : start + CHUNK] = np.frombuffer(await call.read(), np.float32)
            model += step(node)
            for start in range(0, model.size, CHUNK):
                await call.write(model[start : start + CHUNK].tobytes())
        await call.read()


asyncio.run(serve(sys.argv[1]) if len(sys.argv) == 2 else train(sys.argv[1], int(sys.argv[2])))
