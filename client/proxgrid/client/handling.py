"""One task in the worker: from the bytes in the inbox, through the app, to those in the outbox."""

import functools
import time

from proxgrid.app import Array, ConfigRecord, Context, RecordDict
from proxgrid.app.errors import ProxgridError, describe
from proxgrid.app.message import MU_KEY, MessageType
from proxgrid.app.seeding import seed_generators
from proxgrid.client import drift
from proxgrid.client.loans import Loans
from proxgrid.client.orders import Answer, Order, SharedControl, error_answer
from proxgrid.client.segment import Segment
from proxgrid.client.states import States
from proxgrid.clientapp import ClientApp
from proxgrid.v1 import grid_pb2 as pb
from proxgrid.v1.message_pb2 import ERROR_CODE_APP_RAISED
from proxgrid.wire import codec, frames, int8
from proxgrid.wire.layout import Key, read_layout
from proxgrid.wire.limits import WireError
from proxgrid.wire.payload import INT8, RAW, UNCHANGED

_open_segment = functools.lru_cache(maxsize=32)(Segment)


class Handler:
    def __init__(self, app: ClientApp, control: SharedControl) -> None:
        self._app, self._control, self._states = app, control, States()

    def handle(self, order: Order) -> Answer:
        task = pb.Task.FromString(order.task)
        loans = Loans(_open_segment(order.seat.inbox), _open_segment(order.seat.outbox))
        try:
            return self._answer(order, task, loans)
        except WireError as error:
            reason = f"cannot send the reply: {error}"
        except (Exception, SystemExit) as error:
            reason = describe(error)
        finally:
            loans.recall()
        return error_answer(task.id, ERROR_CODE_APP_RAISED, reason)

    def _answer(self, order: Order, task: pb.Task, loans: Loans) -> Answer:
        seat, started, encoded = order.seat, time.monotonic(), task.message
        layout = read_layout(encoded.content)
        arrays = loans.borrow(layout)
        metadata = codec.decode_metadata(encoded.metadata)
        message = codec.decode_message(encoded, metadata, layout, arrays)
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
        new = codec.encode_outcome(outcome, reply.message)
        bases = dict(zip(layout.keys, arrays, strict=True))
        changed = {key: x for key, x in new.items() if key not in bases or x != bases[key]}
        if is_train and new and bases:
            reply.drift = drift.distance(changed, bases)
        steps = _steps(changed, bases, state.owed) if task.compress else {}
        state.owed = {key: x for key, x in state.owed.items() if key in steps or key not in new}
        if steps or len(changed) < len(new):
            reply.encodings.extend(
                [INT8 if key in steps else RAW if key in changed else UNCHANGED for key in new]
            )
        reply.state_lost = state.lost
        reply.state_saved = self._states.save(seat.states, task, state)
        if any(progress := self._control.progress):
            reply.progress.done, reply.progress.asked = progress
        if with_mu:
            reply.ignored_mu = any(MU_KEY not in config.keys_read for config in with_mu)
        spans = loans.place((changed | steps).values())
        reply.task_id, reply.download_seconds = task.id, order.download_seconds
        reply.work_seconds = time.monotonic() - started
        return Answer(frames.serialize(frame), spans)


def _steps(
    arrays: dict[Key, Array], bases: dict[Key, Array], owed: dict[Key, Array]
) -> dict[Key, Array]:
    """Those that can travel as int8, encoded. `owed` is brought up to date for them."""
    steps = {}
    for key, array in arrays.items():
        if encoded := int8.encode(key[1], array, bases.get(key), owed.get(key)):
            steps[key], owed[key] = encoded
    return steps


def _configs_with_mu(content: RecordDict) -> list[ConfigRecord]:
    found = []
    for record in content.values():
        if type(record) is ConfigRecord and MU_KEY in record:
            if record[MU_KEY]:
                found.append(record)
            record.keys_read.clear()
    return found
