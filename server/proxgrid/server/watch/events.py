"""TensorBoard's event files."""

import math
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from proxgrid.server.watch.readings import measures
from proxgrid.server.watch.tail import Tail


class Events:
    """Written afresh from the history by each server, so a replayed round appears once."""

    def __init__(self, run_folder: Path) -> None:
        folder = run_folder / "tensorboard"
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = EventFileWriter(str(folder), max_queue_size=1000)
        self._tail, self._step = Tail(run_folder), 0

    def update(self) -> None:
        for entry in self._tail.fresh():
            event = Event(wall_time=entry["time"] + entry["seconds"], step=self._step)
            for key, value in measures(entry).items():
                tag = key if "/" in key else f"round/{key}"
                event.summary.value.add(tag=tag, simple_value=math.nan if value is None else value)
            self._writer.add_event(event)
            self._step += 1
        self._writer.flush()
