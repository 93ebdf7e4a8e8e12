"""One task in the worker: from the bytes in the inbox, through the app, to those in the outbox."""

import functools
import math
import time

from proxgrid.app import ConfigRecord, Context, RecordDict
from proxgrid.app.errors import ProxgridError, describe
from proxgrid.app.message import MU_KEY, MessageType
from proxgrid.app.seeding import seed_generators
from proxgrid.client.drift import squared_distances
from proxgrid.client.loans import Loans
from proxgrid.client.orders import Answer, Order, SharedControl, error_answer
from proxgrid.client.segment import Segment
from proxgrid.client.states import States
from proxgrid.clientapp import ClientApp
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.v1.message_pb2 import ERROR_CODE_APP_RAISED
from proxgrid.wire import codec, frames, int8
from proxgrid.wire.limits import WireError
from proxgrid.wire.payload import INT8, RAW, UNCHANGED

_open_segment = functools.lru_cache(maxsize=32)(Segment)


class Handler:
    def __init__(self, app: ClientApp, control: SharedControl) -> None:
        self._app, self._control, self._states = app, control, States()

    def handle(self, order: Order) -> Answer:
        task = pb.Task.FromString(order.task)
        with Loans(_open_segment(order.seat.inbox), _open_segment(order.seat.outbox)) as loans:
            try:
                return self._answer(order, task, loans)
            except WireError as error:
                reason = f"cannot send the reply: {error}"
            except (Exception, SystemExit) as error:
                reason = describe(error)
            return error_answer(task.id, ERROR_CODE_APP_RAISED, reason)

    def _answer(self, order: Order, task: pb.Task, loans: Loans) -> Answer:
        seat, started = order.seat, time.monotonic()
        slots = codec.read_slots(task.message.content)
        arrays = loans.borrow(slots)
        metadata = codec.decode_metadata(task.message.metadata)
        message = codec.decode_message(task.message, metadata, slots, arrays)
        is_train = metadata.message_type.startswith(MessageType.TRAIN)
        with_mu = _configs_with_mu(message.content) if is_train else []
        state = self._states.load(seat.states, task.state_id)
        context = Context(
            seat.run_id, seat.node_id, seat.node_config, state.app, seat.run_config, self._control
        )
        seed_generators(task.seed)
        self._control.start_clock()
        outcome = self._app(message, context)
        if outcome.has_error():
            return error_answer(task.id, outcome.error.code, str(outcome.error.reason or ""))
        if not isinstance(context.state, RecordDict):
            raise ProxgridError(
                f"context.state is a RecordDict, not {type(context.state).__name__}"
            )
        state.app = context.state

        frame = pb.NodeFrame()
        reply = frame.reply
        reply.task_id, reply.download_seconds = task.id, order.download_seconds
        reply.progress.done, reply.progress.asked = self._control.progress
        reply.state_lost = state.lost
        reply.ignored_mu = any(MU_KEY not in config.keys_read for config in with_mu)
        bases = {slot.key: array for slot, array in zip(slots, arrays, strict=True)}
        new = codec.encode_outcome(outcome, reply.message)
        moved = squared_distances(new, bases)
        encodings, parts = [], []
        for key, array in new.items():
            base, owed = bases.get(key), state.owed.pop(key, None)
            if base and not moved.get(key, 0) > 0 and base == array:
                encodings.append(UNCHANGED)
                moved.pop(key, None)
                continue
            if task.compress and (encoded := int8.encode(key[1], array, base, owed)):
                encodings.append(INT8)
                array, state.owed[key] = encoded
            else:
                encodings.append(RAW)
            parts.append(array)
        if any(encodings):
            reply.encodings.extend(encodings)
        if is_train and new and bases:
            reply.drift = math.sqrt(sum(moved.values()))
        keep = [task.state_id, *task.kept_state_ids]
        reply.state_saved = self._states.save(seat.states, task.id, state, keep)
        spans = loans.place(parts)
        reply.work_seconds = time.monotonic() - started
        return Answer(frames.serialize(frame), spans)


def _configs_with_mu(content: RecordDict) -> list[ConfigRecord]:
    found = []
    for record in content.values():
        if type(record) is ConfigRecord and MU_KEY in record:
            if record[MU_KEY]:
                found.append(record)
            record.keys_read.clear()
    return found
