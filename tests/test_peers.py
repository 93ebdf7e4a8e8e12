"""A peer that breaks the protocol harms only its own node."""

import grpc
import numpy as np
import pytest

from peer import reply_to, values
from proxgrid.v1 import grid_pb2 as pb


def with_many(task, arrays=0, keys=0, values=0):
    reply = reply_to(task)
    first, second = reply.message.content.entries
    for i in range(arrays):
        first.arrays.arrays.add(name=f"x{i}", dtype="bool", shape=[0])
    for i in range(keys):
        second.metrics.items.add(name=f"x{i}", integer=0)
    second.metrics.items[0].integers.values.extend([0] * values)
    return reply


def unchanged(reply):
    reply.encodings.append(pb.ENCODING_UNCHANGED)
    return reply


FAULTS = [
    (lambda p, t: p.send(reply=reply_to(t, [1 << 50])), "over the limit of 1 TiB"),
    (lambda p, t: p.send(reply=reply_to(t, [0, 1 << 62, 1 << 62])), "over the limit of 1 TiB"),
    (lambda p, t: p.send(reply=reply_to(t, [1] * 33)), "over 32 dimensions"),
    (lambda p, t: p.send(reply=reply_to(t, dtype="object")), "dtype object are not supported"),
    (lambda p, t: p.send(reply=with_many(t, arrays=200_000)), "200,001 arrays"),
    (lambda p, t: p.send(reply=with_many(t, keys=200_000)), "200,003 keys"),
    (lambda p, t: p.send(reply=reply_to(t), data=values(1, 5)), "more than the 32 bytes"),
    (
        lambda p, t: (p.send(reply=reply_to(t)), p.send(data=values(1, 2), offset=16)),
        "starts at byte 16, where 0 was due",
    ),
    (lambda p, t: p.send(data=b"unasked"), "more than the"),
    (lambda p, t: p.send(reply=unchanged(reply_to(t, [5]))), "that its task did not have"),
    (
        lambda p, t: p.send(reply=reply_to(pb.Task(id=t.id - 1)), data=values(9)),
        "not its to answer",
    ),
    (lambda p, t: p.send(reply=pb.Reply(task_id=t.id)), "neither content nor an error"),
    (lambda p, t: p.send(reply=with_many(t, values=2_000_001)), "2,000,001 values"),
    (lambda p, t: p.send(raw=b"\x22\x00" * 4_000_000), "too many parts"),
    (lambda p, t: p.send(reply=reply_to(t, [1 << 36])), "no room for a reply"),
    (lambda p, t: p.send(raw=b"\n\xff\xff\x03short"), "not valid protobuf"),
    (lambda p, t: [p.send(progress=pb.Progress()) for _ in range(5000)], "too many frames"),
]


def test_each_broken_rule_fails_one_task_and_the_run_goes_on(lab, peer):
    lab.app(rounds=len(FAULTS), main="options['on_round'] = lambda r, _: wait_for(str(r.number))")
    server = lab.server()
    lab.client("a")
    for number, (misbehave, cause) in enumerate(FAULTS):
        bad = peer("z")
        assert bad.receive().HasField("welcome")
        lab.open(str(number))
        misbehave(bad, bad.task())
        code, details, _ = bad.verdict()
        assert code == grpc.StatusCode.INVALID_ARGUMENT and cause in details
    lab.open(str(len(FAULTS)))
    server.ends()
    for reasons, (_, cause) in zip(lab.rejected(), FAULTS, strict=True):
        assert list(reasons) == ["z"] and cause in reasons["z"]
    assert lab.model()["0"].tolist() == [len(FAULTS)] * 4


def test_a_minimal_node_needs_only_hello_and_reply_in_chunks_of_any_size(lab, peer):
    lab.app(rounds=2, nodes=1, evaluate=0.0)
    server, node = lab.server(), peer("minimal")
    for round in (1, 2):
        task = node.task()
        assert not task.encodings
        reply = reply_to(task)
        reply.message.metadata.src_node_id, reply.work_seconds = 5, float("nan")
        node.send(reply=reply, data=values(round)[:3])
        node.send(data=values(round)[3:], offset=3)
    assert node.verdict()[2][-1].HasField("end")
    server.ends()
    assert lab.trained() == [["minimal"]] * 2
    assert lab.model()["0"].tolist() == [2] * 4


def test_another_protocol_version_and_an_unprintable_name_are_refused(lab, peer):
    lab.app(nodes=1)
    server = lab.server()
    code, details, frames = peer("new", version=2).verdict()
    assert (code, frames) == (grpc.StatusCode.FAILED_PRECONDITION, [])
    assert "version 1 and the node 2" in details
    assert peer("\x1b[2J").verdict()[0] == grpc.StatusCode.UNAUTHENTICATED
    lab.client("a")
    server.ends()
    assert lab.trained() == [["a"]] * 3


@pytest.mark.parametrize("fault", ["stops reading", "never finishes"])
def test_a_node_that_stalls_a_transfer_costs_only_its_own_reply(lab, peer, fault):
    lab.app(rounds=1, size=4_000_000)
    server, stuck, client = lab.server(), peer("z"), lab.client("a")
    if fault == "never finishes":
        stuck.send(reply=reply_to(stuck.task(), [4_000_000]), data=values(1))
    client.says("replied")
    assert server.running
    stuck.close()
    server.ends()
    assert lab.trained() == [["a"]] and list(lab.rejected()[0]) == ["z"]
    assert np.all(lab.model()["0"] == 1)


def test_a_node_that_keeps_losing_its_task_does_not_hold_the_round(lab, peer):
    lab.app(rounds=1, timeout=200.0)
    server = lab.server()
    lab.client("a")
    for _ in range(3):
        crashing = peer("z")
        crashing.task()
        crashing.close()
    peer("z")
    server.ends()
    assert "lost the task 3 times" in lab.rejected()[0]["z"]
