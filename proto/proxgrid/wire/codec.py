"""Records and messages to protobuf and back. The arrays' values travel apart, as a payload."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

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
from proxgrid.app.array import form
from proxgrid.v1 import message_pb2 as pb
from proxgrid.wire import limits
from proxgrid.wire.layout import Key, Layout, describe
from proxgrid.wire.limits import WireError

Memo = dict[tuple[str, int], tuple[bytes, dict[Key, Array]]]
"""Lets messages that share an ArrayRecord, and exist together, encode it once."""

_SCALARS = {float: "real", int: "integer", bool: "flag", str: "text", bytes: "blob"}
_LISTS = frozenset(f"{field}s" for field in _SCALARS.values())
_METRICS = frozenset(["real", "integer", "large_integer", "reals", "integers"])
_METADATA = [field.name for field in pb.Metadata.DESCRIPTOR.fields]
_metadata_values = operator.attrgetter(*_METADATA)


def encode_records(
    records: RecordDict, into: pb.RecordDict, memo: Memo | None = None
) -> dict[Key, Array]:
    """Returns the arrays, in the order of the payload."""
    into.SetInParent()
    memo = {} if memo is None else memo
    arrays: dict[Key, Array] = {}
    keys, add = 0, into.entries.add
    for name, record in records.items():
        encoded = getattr(add(name=name), record.record_kind)
        keys += 1
        if record.record_kind == "arrays":
            if (name, id(record)) not in memo:
                values = record.values()
                described, own = describe(name, tuple(record), tuple(map(form, values)))
                memo[name, id(record)] = described, dict(zip(own, values, strict=True))
            described, named = memo[name, id(record)]
            encoded.MergeFromString(described)
            arrays = arrays | named if arrays else named
        else:
            keys += len(record)
            encode_items(record, encoded)
    _check_counts(len(arrays), keys)
    return arrays


def encode_items(record: Mapping[str, Any], into: pb.MetricRecord | pb.ConfigRecord) -> None:
    into.SetInParent()
    add = into.items.add
    for name, value in record.items():
        item = add(name=name)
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
    for field, value in zip(_METADATA, _metadata_values(metadata), strict=True):
        setattr(into, field, value)


def decode_records(records: pb.RecordDict, layout: Layout, arrays: Sequence[Array]) -> RecordDict:
    """`arrays` has one for each slot of the layout."""
    decoded: dict[str, Any] = {}
    left = iter(arrays)
    for entry in records.entries[:]:
        name, kind = entry.name, entry.WhichOneof("record")
        if name in decoded:
            raise WireError("a name is used twice in one record")
        if kind == "arrays":
            decoded[name] = ArrayRecord.unchecked(dict(zip(layout.names[name], left, strict=False)))
        elif kind == "metrics":
            decoded[name] = MetricRecord.unchecked(decode_items(entry.metrics))
        elif kind == "config":
            decoded[name] = ConfigRecord.unchecked(decode_items(entry.config))
        else:
            raise WireError(f"the record {name[:80]!r} is of no known kind")
    return RecordDict.unchecked(decoded)


def decode_items(record: pb.MetricRecord | pb.ConfigRecord) -> dict[str, Any]:
    items = {}
    for item in record.items[:]:
        name, field = item.name, item.WhichOneof("value")
        if field is None or (field not in _METRICS and isinstance(record, pb.MetricRecord)):
            raise WireError(f"{name[:80]!r} has no value that its record can hold")
        if name in items:
            raise WireError("a name is used twice in one record")
        value = getattr(item, field)
        items[name] = list(value.values) if field in _LISTS else value
    return items


def decode_message(
    message: pb.Message, metadata: Metadata, layout: Layout, arrays: Sequence[Array]
) -> Message:
    if message.HasField("content"):
        return Message(decode_records(message.content, layout, arrays), metadata=metadata)
    if not message.HasField("error"):
        raise WireError("the message has neither content nor an error")
    error = Error(message.error.code, message.error.reason[: limits.ERROR_LENGTH] or None)
    return Message(error, metadata=metadata)


def decode_metadata(metadata: pb.Metadata) -> Metadata:
    return Metadata(*_metadata_values(metadata))


def check_limits(records: pb.RecordDict) -> None:
    """Of what a peer sent, before it is decoded."""
    arrays, keys = 0, len(records.entries)
    _check_counts(arrays, keys)
    for entry in records.entries:
        arrays += len(entry.arrays.arrays)
        keys += len(entry.metrics.items) + len(entry.config.items)
    _check_counts(arrays, keys)
    items = (item for entry in records.entries for item in entry.metrics.items)
    values = sum(len(item.reals.values) + len(item.integers.values) for item in items)
    if values > limits.METRIC_VALUES:
        raise WireError(
            f"a message's metrics have {values:,} values, and the limit is "
            f"{limits.METRIC_VALUES:,}; put large values in an ArrayRecord"
        )


def _check_counts(arrays: int, keys: int) -> None:
    if arrays > limits.ARRAYS:
        raise WireError(f"a message has {arrays:,} arrays; the limit is {limits.ARRAYS:,}")
    if keys > limits.KEYS:
        raise WireError(f"a message has {keys:,} keys; the limit is {limits.KEYS:,}")
