"""Which replies count, and why the others do not."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from proxgrid.app import ArrayRecord, Message, MetricRecord, RecordDict
from proxgrid.app.array import Form, form
from proxgrid.app.dtypes import PACKED, numpy_dtype
from proxgrid.serverapp.strategy.blocks import Block, blocks, round_into, spoilt

Reject = Callable[[Message, str], None]

_NOT_REAL = ("complex64", PACKED)
"""Arrays of any other dtype can be converted to the model's."""


@dataclass(frozen=True, slots=True)
class Update:
    """A train reply with a positive weight and the model's names and shapes."""

    message: Message
    arrays: ArrayRecord
    weight: float


def weight_of(content: RecordDict, key: str) -> object:
    """The value under `key` in the first MetricRecord that has one."""
    for record in content.values():
        if type(record) is MetricRecord and key in record:
            return record[key]
    return None


def weighted(replies: Iterable[Message], key: str, reject: Reject) -> list[tuple[Message, float]]:
    """The replies that have a positive weight, with it, in the order of the nodes' names."""
    kept: list[tuple[Message, float]] = []
    for reply in sorted(replies, key=lambda x: (x.metadata.src_node_name, x.metadata.src_node_id)):
        if reply.has_error():
            reject(reply, reply.error.reason or f"error {reply.error.code}")
        elif (weight := weight_of(reply.content, key)) is None:
            reject(reply, f"its reply has no {key!r} in a MetricRecord, to weight it by")
        elif not isinstance(weight, int | float):
            reject(reply, f"its {key!r} is a list, not a number")
        elif not 0 <= weight < math.inf:
            reject(reply, f"its {key!r} is {weight}, not a finite number from 0 up")
        elif weight > 0:
            kept.append((reply, weight))
    return kept


def reject_weightless(replies: Iterable[Message], key: str, reject: Reject) -> None:
    """A weight of 0 is no fault, and is named only when no other reply is left."""
    for reply in replies:
        if reply.has_content() and weight_of(reply.content, key) == 0:
            reject(reply, f"its {key!r} is 0")


def well_shaped(
    replies: Sequence[tuple[Message, float]], key: str, sent: ArrayRecord | None, reject: Reject
) -> tuple[ArrayRecord, list[Update]]:
    """The model to go by (the one sent, or else the commonest kind), and the replies like it."""
    updates = []
    for reply, weight in replies:
        records = {k: x for k, x in reply.content.items() if type(x) is ArrayRecord}
        if key in records or len(records) == 1:
            updates.append(Update(reply, records.get(key, next(iter(records.values()))), weight))
        else:
            reject(reply, f"its reply has no ArrayRecord named {key!r}")
    if not updates:
        return ArrayRecord(), []
    if sent is None:
        kinds = [frozenset((k, x.shape) for k, x in update.arrays.items()) for update in updates]
        sent = updates[kinds.index(Counter(kinds).most_common(1)[0][0])].arrays
    wanted, kept = _forms(sent), []
    for update in updates:
        if (found := _forms(update.arrays)) != wanted and (reason := _misfit(wanted, found)):
            reject(update.message, reason)
        else:
            kept.append(update)
    return sent, kept


def finite(
    updates: Sequence[Update], like: ArrayRecord, sent: ArrayRecord | None, reject: Reject
) -> list[Update]:
    """The updates that, in the model's dtypes, are finite wherever the sent model is."""

    def bad(block: Block, arrays: ArrayRecord) -> bool:
        values = block.read(arrays)
        dtype = "float32" if block.dtype == "complex64" else block.dtype
        return spoilt(round_into(np.empty(values.size, numpy_dtype(dtype)), values), block, sent)

    def first_bad(arrays: ArrayRecord) -> str | None:
        suspects = (name for block in blocks(like) if bad(block, arrays) for name in block.names)
        for name in suspects:
            if any(bad(block, arrays) for block in blocks({name: like[name]})):
                return name
        return None

    kept = []
    with np.errstate(all="ignore"):
        for update in updates:
            if (name := first_bad(update.arrays)) is None:
                kept.append(update)
            else:
                reject(update.message, f"its array {name!r} has NaN or infinity")
    return kept


def _forms(arrays: ArrayRecord) -> dict[str, Form]:
    return dict(zip(arrays, map(form, arrays.values()), strict=True))


def _misfit(wanted: dict[str, Form], found: dict[str, Form]) -> str | None:
    for name, (_, shape) in wanted.items():
        if name not in found:
            return f"its reply lacks the array {name!r}"
        if found[name][1] != shape:
            return f"its array {name!r} has shape {found[name][1]}, not {shape}"
    for name, (dtype, _) in found.items():
        if name not in wanted:
            return f"its array {name!r} is not in the model"
        if dtype in _NOT_REAL and dtype != wanted[name][0]:
            return f"its array {name!r} has dtype {dtype}, not {wanted[name][0]}"
    return None
