"""What apps handle: arrays, records and messages, and the apps' own routing."""

import copy
import pickle
import tracemalloc
from collections import UserDict

import numpy as np
import pytest
import torch

from proxgrid.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from proxgrid.app.array import PIECE_BYTES
from proxgrid.app.dtypes import EXTENDED, NATIVE, PACKED, numpy_dtype
from proxgrid.app.errors import ProxgridError
from proxgrid.clientapp import ClientApp
from proxgrid.serverapp import ServerApp
from standin import StandInGrid, echo

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::2, 1],
    "0-d": lambda x: x[1, 1],
    "empty": lambda x: x[:0],
}


def random_bits(dtype):
    """The bytes of a 4 by 6 array, with NaNs of many kinds among the floats."""
    shape = (4, 6 * numpy_dtype(dtype).itemsize)
    return np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, shape, np.uint8)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", sorted((NATIVE | EXTENDED) - {PACKED}))
def test_numpy_arrays_come_back_bit_for_bit(dtype, view):
    given = view(random_bits(dtype).view(numpy_dtype(dtype)))
    back = pickle.loads(pickle.dumps(Array(given))).numpy()
    assert (back.dtype, back.shape, back.tobytes()) == (given.dtype, given.shape, given.tobytes())
    assert back.flags.writeable


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", sorted(NATIVE | EXTENDED))
def test_tensors_come_back_bit_for_bit(dtype, view):
    bits = random_bits(dtype)
    given = view(torch.from_numpy(bits).view(getattr(torch, dtype)))
    array = Array(given)
    back = array.torch()
    assert (array.dtype, back.dtype, back.shape) == (dtype, given.dtype, given.shape)
    wanted = view(bits.view(f"u{given.itemsize}")).tobytes()
    assert array.numpy().tobytes() == Array(back).numpy().tobytes() == wanted


def test_parameters_and_big_endian_arrays_give_their_values():
    assert Array(torch.nn.Parameter(torch.ones(2))) == Array(np.float32([1, 1]))
    assert Array(np.array([1, 2], ">i4")) == Array(np.int32([1, 2]))


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ([1.0], "not from list"),
        (np.array(["a"]), "dtype str32"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, np.complex128), "dtype complex128"),
        (torch.eye(2).to_sparse(), "to_dense"),
    ],
)
def test_what_an_array_cannot_hold_is_refused_with_its_name(given, error):
    with pytest.raises(TypeError, match=f"'layer'.*{error}"):
        ArrayRecord({"layer": given})


@pytest.mark.parametrize(
    "given", [np.zeros(3), torch.zeros(3), torch.zeros(3, dtype=torch.bfloat16)]
)
def test_no_writes_reach_an_array(given):
    record = ArrayRecord([given])
    given += 1
    for taken in (
        record["0"].numpy(),
        record["0"].torch(),
        record.to_numpy_ndarrays()[0],
        record.to_torch_state_dict()["0"],
    ):
        taken[:] = 2
    assert record["0"].torch().tolist() == [0, 0, 0]


def test_arrays_are_equal_by_dtype_shape_and_bits():
    nan = np.float32([np.nan, 0])
    assert Array(nan) == Array(nan.copy())
    for other in (np.float32([np.nan, -0.0]), nan.view(np.int32), nan.reshape(1, 2)):
        assert Array(nan) != Array(other)


def test_an_array_backed_by_a_reader_is_read_in_pieces_until_it_is_detached():
    source, reads = np.arange(PIECE_BYTES // 2 + 2, dtype=np.int32), []

    def read(start, stop):
        reads.append(stop - start)
        return source[start:stop]

    array, wanted = (
        Array.backed_by(read, "int32", (2, source.size // 2)),
        source.reshape(2, -1).copy(),
    )
    assert array == Array(wanted)
    assert max(reads) == PIECE_BYTES // 4
    array.detach()
    source[-1] = 0
    assert np.array_equal(array.numpy(), wanted)
    assert array != Array(source.reshape(2, -1))


def test_an_array_record_keeps_names_and_order():
    layer = torch.nn.BatchNorm1d(2)
    record = ArrayRecord(layer.state_dict())
    assert list(record.to_torch_state_dict()) == list(layer.state_dict())
    assert record.count_bytes() == 4 * 2 * 4 + 8
    listed = ArrayRecord([np.array(i) for i in range(12)])
    assert list(listed) == [str(i) for i in range(12)]
    assert listed.to_numpy_ndarrays() == list(range(12))


@pytest.mark.parametrize("seed", range(10))
def test_a_list_of_mixed_arrays_gives_what_each_gives_alone(seed):
    random, given = np.random.default_rng(seed), []
    for dtype in random.choice([*sorted(NATIVE), "bfloat16", ">i4"], 12):
        values = random.integers(0, 100, (4, random.choice([6, 3000, 20_000])))
        values = values.astype(dtype if dtype == ">i4" else numpy_dtype(dtype))
        given += [np.asarray(VIEWS[view](values)) for view in random.choice(list(VIEWS), 4)]
    record, alone = ArrayRecord(given), [Array(values) for values in given]
    for values in given:
        values[...] = 0
    assert list(record.values()) == alone == list(pickle.loads(pickle.dumps(record)).values())
    for ours, theirs in zip(record.to_numpy_ndarrays(), alone, strict=True):
        assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.numpy().tobytes())


def test_one_array_that_is_kept_or_pickled_does_not_take_its_record_along():
    tracemalloc.start()
    kept = ArrayRecord([np.full(1000, i) for i in range(1000)])["500"]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500_000, "of 8 MB"
    assert kept == Array(np.full(1000, 500)) and len(pickle.dumps(kept)) < 9000


def test_a_mapping_may_give_each_array_in_the_same_buffer():
    class Lazy(UserDict):
        buffer = np.zeros(1)

        def __getitem__(self, key):
            self.buffer[0] = self.data[key]
            return self.buffer

    assert ArrayRecord(Lazy(a=1, b=2)).to_numpy_ndarrays() == [1, 2]


def test_keep_input_false_empties_the_source():
    given = [np.ones(2)]
    record = ArrayRecord(numpy_ndarrays=given, keep_input=False)
    assert (given, len(record)) == ([], 1)
    assert (len(record.to_numpy_ndarrays(keep_input=False)), len(record)) == (1, 0)


def test_one_array_is_not_taken_for_a_list_of_its_rows():
    with pytest.raises(TypeError, match="not from one ndarray"):
        ArrayRecord(np.ones((2, 2)))


def test_numpy_and_torch_numbers_become_plain_ones():
    given = [np.float32(0.5), torch.tensor(2), np.arange(2), (1, 2.5), [np.int8(3)], []]
    record = MetricRecord(dict(zip("abcdef", given, strict=True)))
    assert repr(list(record.values())) == "[0.5, 2, [0, 1], [1.0, 2.5], [3], []]"
    record = ConfigRecord({"a": np.True_, "b": np.str_("x"), "c": [b"y"]})
    assert repr(list(record.values())) == "[True, 'x', [b'y']]"


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *[(MetricRecord, x) for x in (True, "1", None, [[1]], np.ones((1, 1)), 2**64, [2**63])],
        *[(ConfigRecord, x) for x in (None, {"a": 1}, [1, "a"], [True, 1], 1j)],
        (RecordDict, {"a": 1}),
        (RecordDict, RecordDict()),
    ],
)
def test_records_refuse_other_values_by_key(kind, value):
    with pytest.raises(TypeError, match=rf"{kind.__name__}\['x'\]"):
        kind({"x": value})


def test_keys_are_strings_and_a_missing_one_shows_those_there_are():
    with pytest.raises(TypeError, match="keys are strings, not 1"):
        MetricRecord({1: 1})
    with pytest.raises(KeyError, match=r"has the keys \['loss'\]"):
        MetricRecord({"loss": 1})["los"]


def test_a_record_shares_no_list_with_its_source_or_a_deep_copy():
    given = [1]
    record = ConfigRecord({"x": given})
    given.append(2)
    copy.deepcopy(record)["x"].append(3)
    assert record["x"] == [1]


def test_the_views_of_a_record_dict_show_one_kind_and_write_through():
    records = RecordDict({"a": ArrayRecord(), "m": MetricRecord(), "c": ConfigRecord()})
    records.metric_records["n"] = MetricRecord()
    del records.config_records["c"]
    assert (list(records), list(records.metric_records)) == (["a", "m", "n"], ["m", "n"])
    assert "m" not in records.array_records
    with pytest.raises(TypeError, match="must be a MetricRecord"):
        records.metric_records["x"] = ConfigRecord()


def test_a_reply_goes_back_to_where_its_message_came_from():
    message = Message(RecordDict(), 7, "query.size", group_id="3", ttl=5)
    message.metadata.message_id = "41"
    metadata = Message(RecordDict(), reply_to=message).metadata
    assert (metadata.src_node_id, metadata.dst_node_id, metadata.ttl) == (7, 0, 5)
    assert (metadata.reply_to_message_id, metadata.group_id) == ("41", "3")
    assert metadata.message_type == "query.size"


def test_a_message_has_content_or_an_error():
    message = Message(RecordDict(), 7, "train")
    failed = Message(Error(100, "no data"), reply_to=message)
    assert (message.has_content(), failed.has_content(), failed.error.code) == (True, False, 100)
    with pytest.raises(ValueError, match="no data"):
        _ = failed.content
    with pytest.raises(ValueError, match="has no error"):
        _ = message.error


@pytest.mark.parametrize(
    ("arguments", "options", "error"),
    [
        (({}, 7, "train"), {}, "not dict"),
        ((RecordDict(),), {}, "needs reply_to"),
        ((Error(1), 7, "train"), {}, "needs reply_to"),
        ((RecordDict(), 7, "fit"), {}, "'fit' is no message type"),
        ((RecordDict(), 7, "train.a b"), {}, "no message type"),
        ((RecordDict(), 7, "train"), {"ttl": 0}, "ttl must be"),
        ((RecordDict(), 7, "train"), {"error": Error(1)}, "not both"),
    ],
)
def test_a_mistaken_message_is_refused(arguments, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        Message(*arguments, **options)


def call(app, message_type="train"):
    return app(Message(RecordDict(), 1, message_type), Context())


def answering(text):
    return lambda message, context: Message(Error(100, text), reply_to=message)


def test_a_client_app_routes_by_type_and_action():
    app = ClientApp()
    app.train()(answering("train"))
    app.evaluate()(answering("evaluate"))
    app.query("size")(answering("query.size"))
    for message_type in ("train", "evaluate", "query.size"):
        assert call(app, message_type).error.reason == message_type
    with pytest.raises(ProxgridError, match=r"no @app\.query\(\) handler"):
        call(app, "query")
    with pytest.raises(ValueError, match=r"already has an @app\.train\(\)"):
        app.train()(answering("again"))
    with pytest.raises(TypeError, match="with its parentheses"):
        app.query(answering("bare"))


def test_the_lifespan_is_around_the_apps_mods_and_those_around_the_handlers():
    events = []

    def mod(name):
        def around(message, context, call_next):
            events.append(name)
            reply = call_next(message, context)
            events.append(f"/{name}")
            return reply

        return around

    app = ClientApp(mods=[mod("a"), mod("b")])
    app.train(mods=[mod("c")])(answering("done"))

    @app.lifespan()
    def lifespan(context):
        events.append("life")
        yield
        events.append("/life")

    assert call(app).error.reason == "done"
    assert events == ["life", "a", "b", "c", "/c", "/b", "/a", "/life"]


def test_a_handler_or_mod_that_returns_no_message_is_named():
    def forgetful(message, context, call_next=None):
        return None

    app = ClientApp()
    app.train()(forgetful)
    app.evaluate(mods=[forgetful])(answering("unheard"))
    for message_type in ("train", "evaluate"):
        with pytest.raises(ProxgridError, match="forgetful returned NoneType"):
            call(app, message_type)


def test_a_lifespan_ends_even_if_the_app_raises():
    app, context = ServerApp(), Context()
    app.main()(lambda grid, context: 1 / 0)

    @app.lifespan()
    def lifespan(context):
        yield
        context.state["ended"] = ConfigRecord()

    with pytest.raises(ZeroDivisionError):
        app(StandInGrid(0, echo), context)
    assert "ended" in context.state
    with pytest.raises(TypeError, match="must yield once"):
        app.lifespan()(lambda context: None)


def test_an_array_takes_its_values_by_keyword():
    assert Array(ndarray=np.ones(2, np.float32)) == Array(torch_tensor=torch.ones(2))
    with pytest.raises(TypeError, match="not from both"):
        Array(np.ones(2), torch_tensor=torch.ones(2))


def test_a_copy_of_a_subclass_keeps_its_attributes_and_has_items_of_its_own():
    class Tagged(MetricRecord):
        def __init__(self, items=None):
            super().__init__(items)
            self.kind = "train"

    record = Tagged({"a": 1})
    other = record.copy()
    other["b"] = 2
    assert (type(other), other.kind, list(other), list(record)) == (
        Tagged,
        "train",
        ["a", "b"],
        ["a"],
    )
