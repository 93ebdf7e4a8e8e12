"""A run on the server's terminal, or in its log."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator

from proxgrid.server.history import Entry
from proxgrid.server.run_folder import Run
from proxgrid.server.watch.readings import duration, number, scalars
from proxgrid.server.watch.tail import Tail, last_entry

log = logging.getLogger("proxgrid")


@contextlib.contextmanager
def watch(run: Run) -> Iterator[Callable[[Entry], object]]:
    """What it gives is called on the checkpoints' thread, for which the next round waits."""

    def log_round(entry: Entry) -> None:
        if (numbers := _numbers(entry)) or entry["round"]:
            total = run.stages[entry["stage"] - 1]["rounds"]
            tasks, failed = len(entry["nodes"]), sum(bool(x["rejected"]) for x in entry["nodes"])
            counted = f"{tasks - failed} of {tasks} replies counted" if failed else None
            text = "  ".join(filter(None, [numbers, entry["note"] or counted]))
            log.info("Round %d/%d (%.3g s)  %s", entry["round"], total, entry["seconds"], text)

    began = time.monotonic()
    on_screen = sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    try:
        if on_screen:
            from proxgrid.server.watch.screen import showing

            with showing(run) as show_round:
                yield show_round
        else:
            yield log_round
    finally:
        if run.status == "interrupted":
            log.info("Interrupted; the same command resumes the run")
    if run.status == "finished" and (last := last_entry(run.folder)):
        took, results = duration(time.monotonic() - began), "" if on_screen else _numbers(last)
        log.info(
            "Finished after round %d, in %s%s", last["round"], took, results and f":  {results}"
        )
    if run.status == "finished" or any(
        x["round"] and not x["note"] for x in Tail(run.folder).fresh()
    ):
        so_far = "" if run.status == "finished" else " so far"
        for what, name in (("model", "model.safetensors"), ("best model", "best.safetensors")):
            if (run.folder / name).exists():
                log.info("The %s%s is in %s", what, so_far, run.folder / name)


def _numbers(entry: Entry) -> str:
    return "  ".join(f"{key} {number(x)}" for key, x in scalars(entry).items())
