"""A run on the server's terminal."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from proxgrid.server.history import Entry, metrics_of
from proxgrid.server.run_folder import Run

log = logging.getLogger("proxgrid")


@contextlib.contextmanager
def watch(run: Run) -> Iterator[Callable[[Entry], object]]:
    def show(entry: Entry) -> None:
        metrics = metrics_of(entry)
        numbers = "  ".join(f"{k} {x:.4g}" for k, x in metrics.items() if not isinstance(x, list))
        if entry["round"] or numbers:
            total = run.stages[entry["stage"] - 1]["rounds"]
            text = "  ".join(filter(None, [numbers, entry["note"]]))
            log.info("Round %d/%d (%.3g s)  %s", entry["round"], total, entry["seconds"], text)

    try:
        yield show
    finally:
        if run.status == "interrupted":
            log.info("Interrupted; the same command resumes the run")
    if (run.folder / "model.safetensors").exists():
        log.info("The model is in %s", run.folder / "model.safetensors")
