"""Seeded property tests of the codec, with both ends back to back."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxgrid.app import Array, ArrayRecord, ConfigRecord, Metadata, MetricRecord, RecordDict
from proxgrid.app.dtypes import EXTENDED, NATIVE, numpy_dtype
from proxgrid.server.parcel import Delivery
from proxgrid.server.spool import Spool
from proxgrid.server.upload import Upload
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.wire import codec, frames, int8, payload, recordfile
from proxgrid.wire.layout import read_layout
from proxgrid.wire.limits import WireError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@st.composite
def arrays(draw, dtypes=NATIVE | EXTENDED):
    name = draw(st.sampled_from(sorted(dtypes)))
    shape = draw(st.lists(st.integers(0, 5), max_size=3).map(tuple) | st.just((150_001, 1)))
    dtype, random = numpy_dtype(name), np.random.default_rng(draw(st.integers(0, 99)))
    size = int(np.prod(shape)) * dtype.itemsize
    bits = random.integers(0, 2 if name == "bool" else 256, size, np.uint8)
    return Array.backed_by(bits.view(dtype), name, shape)


def named(values):
    return st.dictionaries(st.text(max_size=4), values, max_size=4)


def alone_or_listed(*kinds):
    return st.one_of(*kinds, *(st.lists(kind, max_size=3) for kind in kinds))


numbers = st.floats(), st.integers(-(2**63), 2**63 - 1)
contents = named(
    named(arrays()).map(ArrayRecord)
    | named(alone_or_listed(*numbers) | st.just(2**64 - 1)).map(MetricRecord)
    | named(alone_or_listed(*numbers, st.booleans(), st.text(), st.binary())).map(ConfigRecord)
).map(RecordDict)


def assert_same(ours, theirs):
    assert repr(ours) == repr(theirs)
    assert list(map(type, ours.values())) == list(map(type, theirs.values()))
    for name, record in ours.array_records.items():
        for key, array in record.items():
            assert array.numpy().tobytes() == theirs[name][key].numpy().tobytes()


@seeded
@given(contents, st.booleans(), st.integers(0, 3))
def test_content_survives_chunks_a_cut_and_the_spool(tmp_path_factory, content, spooled, cut):
    reply = pb.Reply()
    parts = list(codec.encode_records(content, reply.message.content).values())
    spool = Spool(tmp_path_factory.getbasetemp())
    spool._free_bytes *= not spooled
    upload = Upload(pb.Reply.FromString(reply.SerializeToString()), {}, spool, 1, 0)
    for last, source in ((cut, parts), (None, payload.pack(parts))):
        sent = frames.carry(b"", payload.pieces(source), upload.received, upload.size)
        for raw, offset in list(sent)[:last]:
            frame, data = frames.split(raw, pb.NodeFrame)
            assert frame.offset == upload.received and len(data) <= payload.CHUNK_BYTES
            assert raw == pb.NodeFrame(data=bytes(data), offset=frame.offset).SerializeToString()
            upload.write(data, 0)
            assert offset == upload.received
    assert upload.received == upload.size
    assert_same(upload.message(Metadata()).content, content)


@seeded
@given(st.lists(arrays(["float32"]) | arrays(), max_size=8), st.booleans(), st.randoms())
def test_arrays_that_share_memory_make_the_payload_that_lone_ones_do(lone, read, random):
    described = pb.Reply().message.content
    codec.encode_records(RecordDict({"a": ArrayRecord(lone)}), described)
    data = np.frombuffer(b"".join(payload.pieces(lone)), np.uint8)
    shared = payload.unpack(read_layout(described), (lambda a, b: data[a:b]) if read else data)
    assert shared == lone
    copied = ArrayRecord([array.numpy() for array in lone])
    assert b"".join(payload.pieces(copied.values())) == data.tobytes()
    everything = range(len(lone))
    for order in (everything, sorted(random.choices(everything, k=len(lone))), everything[::-1]):
        wanted = b"".join(b"".join(payload.pieces([lone[i]])) for i in order)
        parts = [shared[i] for i in order]
        assert b"".join(payload.pieces(parts)) == wanted
        assert b"".join(payload.pieces(payload.pack(parts))) == wanted


@seeded
@given(st.lists(arrays(), max_size=4), st.binary(max_size=3), st.integers(0, 2))
def test_each_node_of_a_broadcast_gets_the_frames_that_one_alone_would(parts, head, cut):
    delivery = Delivery((), parts)
    alone = list(frames.carry(head, payload.pieces(parts), 0, delivery.size))
    for _ in range(3):
        assert list(delivery.carry(head, 0)) == alone
    offset = alone[min(cut, len(alone) - 1)][1]
    rest = [frames.split(raw, pb.ServerFrame)[1] for raw, _ in delivery.carry(b"", offset)]
    assert b"".join(rest) == b"".join(payload.pieces(parts))[offset:]


def test_the_more_nodes_may_be_sending_the_fewer_replies_stay_in_memory(tmp_path):
    def in_memory(senders, size):
        spool = Spool(tmp_path)
        rooms = [spool.allocate(size, senders) for _ in range(senders)]
        return sum(isinstance(room, np.ndarray) for room in rooms)

    # Of 256 MiB, each sender's buffers take twice the reply, or 12 MiB.
    assert in_memory(4, 52 << 20) == 4
    assert in_memory(16, 16 << 20) == 4
    assert in_memory(32, 2 << 20) == 32
    assert in_memory(32, 4 << 20) == 0


@seeded
@given(contents, st.randoms())
def test_a_record_file_is_read_back_whole_or_not_at_all(tmp_path_factory, content, random):
    path = tmp_path_factory.getbasetemp() / "records"
    with path.open("wb") as file:
        recordfile.write(file, content)
    assert_same(recordfile.read(path), content)
    damaged = bytearray(path.read_bytes())
    damaged[random.randrange(len(damaged))] ^= 1 << random.randrange(8)
    for bad in (damaged, path.read_bytes()[: random.randrange(len(damaged))]):
        path.write_bytes(bad)
        with pytest.raises(WireError):
            recordfile.read(path)


def test_a_mangled_frame_is_decoded_or_refused_and_nothing_else(tmp_path):
    bases = ArrayRecord({"w": np.ones((2, 3)), "n": np.array(1), "b": np.ones(3, "f4")})
    content = RecordDict({"a": bases, "m": MetricRecord({"x": [1]}), "c": ConfigRecord({"y": "z"})})
    frame = pb.NodeFrame(data=bytes(56), reply=pb.Reply(encodings=[0, 1, 2]))
    sources = codec.encode_records(content, frame.reply.message.content)
    random, outcomes = np.random.default_rng(0), {"decoded": 0, "refused": 0}
    for _ in range(20_000):
        raw = bytearray(frame.SerializeToString())
        for place in random.integers(0, len(raw), random.integers(1, 4)):
            raw[place] = random.choice([0, 1, 2, 127, 255, raw[place] ^ 8, raw[place] + 1 & 255])
        try:
            mangled, data = frames.split(bytes(raw), pb.NodeFrame)
            upload = Upload(mangled.reply, sources, Spool(tmp_path), 1, 0)
            if upload.size == len(data):
                upload.write(data, 0)
                message = upload.message(Metadata())
                for record in (
                    message.content.array_records.values() if message.has_content() else ()
                ):
                    record.to_numpy_ndarrays()
                outcomes["decoded"] += 1
        except WireError:
            outcomes["refused"] += 1
    assert min(outcomes.values()) > 1000


@seeded
@given(st.sampled_from(sorted(int8.DTYPES)), st.integers(1024, 70_000), st.integers(0, 99))
def test_an_int8_step_is_within_half_a_level_and_what_it_misses_is_owed(name, count, seed):
    random, dtype = np.random.default_rng(seed), numpy_dtype(name)
    old = random.normal(size=count).astype(dtype)
    new = (old + random.normal(size=count) * (random.random(count) < 0.5) / 4).astype(dtype)
    step, owed = int8.encode("w", Array(new), Array(old))
    assert step.nbytes == count + 4 * -(-count // 256)
    moved = new.astype("f8") - old.astype("f8")
    assert np.abs(owed.numpy()).max() <= np.abs(moved).max() / 254 * 1.001
    result = int8.apply(Array(old), step)
    rounding = {"float16": 4e-3, "bfloat16": 4e-2}.get(name, 1e-6)
    assert np.abs(result.numpy().astype("f8") + owed.numpy() - new.astype("f8")).max() < rounding
    assert result.read(300, 777).tobytes() == result.numpy()[300:777].tobytes()


def test_what_must_travel_exactly_is_not_quantised():
    old = np.random.default_rng(0).normal(size=2000).astype("f4")
    new = old + np.float32(0.01)

    def encodes(new, old=old, name="w"):
        return int8.encode(name, Array(new), Array(old)) is not None

    assert encodes(new) and encodes(new, np.zeros_like(old))
    assert not encodes(new, name="bn.running_mean")
    assert not encodes(np.abs(new), np.abs(old)), "it may be a variance"
    assert not encodes(new[:1000], old[:1000])
    assert not encodes((new * 99).astype("i4"), (old * 99).astype("i4"))
    assert not encodes(new / 1000), "a gradient under the model's name"
    for bad in (np.nan, np.inf):
        spoilt = new.copy()
        spoilt[1500] = bad
        assert not encodes(spoilt) and not encodes(new, spoilt)
