"""Records and messages to protobuf and back. The arrays' values travel apart, as a payload."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from proxgrid.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from proxgrid.app.dtypes import numpy_dtype
from proxgrid.v1 import message_pb2 as pb
from proxgrid.wire import limits
from proxgrid.wire.limits import WireError

Key = tuple[str, str]
"""The name of an array's record, and its own."""

Memo = dict[tuple[str, int], tuple[bytes, dict[Key, Array]]]
"""Lets messages that share an ArrayRecord, and exist together, encode it once."""

_SCALARS = {float: "real", int: "integer", bool: "flag", str: "text", bytes: "blob"}
_LISTS = frozenset(f"{field}s" for field in _SCALARS.values())
_METRICS = frozenset(["real", "integer", "large_integer", "reals", "integers"])


class Slot(NamedTuple):
    """What a message says of one array."""

    key: Key
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


def encode_records(
    records: RecordDict, into: pb.RecordDict, memo: Memo | None = None
) -> dict[Key, Array]:
    """Returns the arrays, in the order of the payload."""
    into.SetInParent()
    memo = {} if memo is None else memo
    arrays: dict[Key, Array] = {}
    keys = len(records)
    for name, record in records.items():
        entry = into.entries.add(name=name)
        if isinstance(record, ArrayRecord):
            if (name, id(record)) not in memo:
                described = _describe(tuple([(k, x.dtype, x.shape) for k, x in record.items()]))
                memo[name, id(record)] = described, {(name, k): x for k, x in record.items()}
            described, named = memo[name, id(record)]
            entry.arrays.MergeFromString(described)
            arrays = arrays | named if arrays else named
        else:
            keys += len(record)
            encode_items(
                record, entry.metrics if isinstance(record, MetricRecord) else entry.config
            )
    _check_counts(len(arrays), keys)
    return arrays


def encode_items(record: Mapping[str, Any], into: pb.MetricRecord | pb.ConfigRecord) -> None:
    into.SetInParent()
    for name, value in record.items():
        item = into.items.add(name=name)
        if isinstance(value, list):
            # Lists can be changed in place, so they are checked again.
            kind = MetricRecord if isinstance(into, pb.MetricRecord) else ConfigRecord
            values: Any = kind({name: value})[name]
            field = getattr(item, _SCALARS[type(values[0]) if values else float] + "s")
            field.SetInParent()
            field.values.extend(values)
        elif type(value) is int and value >= 1 << 63:
            item.large_integer = value
        else:
            setattr(item, _SCALARS[type(value)], value)


def encode_outcome(
    message: Message, into: pb.Message, memo: Memo | None = None
) -> dict[Key, Array]:
    """The content or the error, without the metadata."""
    if message.has_content():
        return encode_records(message.content, into.content, memo)
    into.error.code = message.error.code
    reason = str(message.error.reason or "")[: limits.ERROR_LENGTH]
    into.error.reason = reason.encode(errors="backslashreplace").decode()
    return {}


def encode_metadata(metadata: Metadata, into: pb.Metadata) -> None:
    for field in _METADATA:
        setattr(into, field, getattr(metadata, field))


def read_slots(records: pb.RecordDict) -> list[Slot]:
    """The arrays that are announced, if the message is within the limits."""
    arrays, keys = 0, len(records.entries)
    _check_counts(arrays, keys)
    described = []
    for entry in records.entries:
        if entry.HasField("arrays"):
            arrays += len(entry.arrays.arrays)
            described.append(entry)
        else:
            keys += len(entry.metrics.items) + len(entry.config.items)
    _check_counts(arrays, keys)
    if records.ByteSize() > limits.METRIC_VALUES:
        items = (item for entry in records.entries for item in entry.metrics.items)
        values = sum(len(item.reals.values) + len(item.integers.values) for item in items)
        if values > limits.METRIC_VALUES:
            raise WireError(
                f"a message's metrics have {values:,} values, and the limit is "
                f"{limits.METRIC_VALUES:,}; put large values in an ArrayRecord"
            )
    slots: list[Slot] = []
    for entry in described:
        slots += _slots(entry.SerializeToString())
    return slots


def decode_records(
    records: pb.RecordDict, slots: Sequence[Slot], arrays: Sequence[Array]
) -> RecordDict:
    """`arrays` has one for each slot."""
    decoded: dict[str, Any] = {}
    start = 0
    for entry in records.entries:
        kind = entry.WhichOneof("record")
        record: Any
        if kind == "arrays":
            stop = start + len(entry.arrays.arrays)
            record = ArrayRecord.unchecked({slots[i].key[1]: arrays[i] for i in range(start, stop)})
            start = stop
        elif kind == "metrics":
            record = MetricRecord.unchecked(decode_items(entry.metrics))
        elif kind == "config":
            record = ConfigRecord.unchecked(decode_items(entry.config))
        else:
            raise WireError(f"the record {entry.name[:80]!r} is of no known kind")
        decoded[entry.name] = record
    _check_unique(decoded, records.entries)
    return RecordDict.unchecked(decoded)


def decode_items(record: pb.MetricRecord | pb.ConfigRecord) -> dict[str, Any]:
    items = {}
    for item in record.items:
        field = item.WhichOneof("value")
        if field is None or (isinstance(record, pb.MetricRecord) and field not in _METRICS):
            raise WireError(f"{item.name[:80]!r} has no value that its record can hold")
        value = getattr(item, field)
        items[item.name] = list(value.values) if field in _LISTS else value
    _check_unique(items, record.items)
    return items


def decode_message(
    message: pb.Message, metadata: Metadata, slots: Sequence[Slot], arrays: Sequence[Array]
) -> Message:
    if message.HasField("error"):
        error = Error(message.error.code, message.error.reason[: limits.ERROR_LENGTH] or None)
        return Message(error, metadata=metadata)
    if not message.HasField("content"):
        raise WireError("the message has neither content nor an error")
    return Message(decode_records(message.content, slots, arrays), metadata=metadata)


def decode_metadata(metadata: pb.Metadata) -> Metadata:
    return Metadata(**{field: getattr(metadata, field) for field in _METADATA})


_METADATA = tuple(field.name for field in pb.Metadata.DESCRIPTOR.fields)


# A run describes the same few models over and over, so both directions are remembered.
@functools.lru_cache(maxsize=4)
def _describe(arrays: tuple[tuple[str, str, tuple[int, ...]], ...]) -> bytes:
    record = pb.ArrayRecord()
    for name, dtype, shape in arrays:
        record.arrays.add(name=name, dtype=dtype, shape=shape)
    return record.SerializeToString()


@functools.lru_cache(maxsize=4)
def _slots(serialized: bytes) -> list[Slot]:
    entry = pb.RecordDict.Entry.FromString(serialized)
    record, slots = entry.name, {}
    for array in entry.arrays.arrays:
        name, dtype = array.name, array.dtype
        try:
            itemsize = numpy_dtype(dtype).itemsize
        except TypeError as error:
            raise WireError(f"array {name[:80]!r}: {error}") from None
        if len(array.shape) > limits.DIMENSIONS:
            raise WireError(f"array {name[:80]!r} has over {limits.DIMENSIONS} dimensions")
        shape = tuple(array.shape)
        if itemsize * math.prod(filter(None, shape)) > limits.PAYLOAD_BYTES:
            raise WireError(f"array {name[:80]!r} of shape {shape} is over the limit of 1 TiB")
        slots[name] = Slot((record, name), dtype, shape, itemsize * math.prod(shape))
    _check_unique(slots, entry.arrays.arrays)
    return list(slots.values())


def _check_counts(arrays: int, keys: int) -> None:
    if arrays > limits.ARRAYS:
        raise WireError(f"a message has {arrays:,} arrays; the limit is {limits.ARRAYS:,}")
    if keys > limits.KEYS:
        raise WireError(f"a message has {keys:,} keys; the limit is {limits.KEYS:,}")


def _check_unique(decoded: Mapping[str, object], entries: Sequence[object]) -> None:
    if len(decoded) != len(entries):
        raise WireError("a name is used twice in one record")
