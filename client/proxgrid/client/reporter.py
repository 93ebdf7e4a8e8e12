"""What a client daemon tells its owner."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable

from proxgrid.app.process import printable
from proxgrid.client.node import Assignment, Node
from proxgrid.v1 import grid_pb2 as pb

log = logging.getLogger("proxgrid")

QUIET_SECONDS = 0.25
"""Of replies that follow each other faster than this, only the first is logged."""


class Reporter:
    """Says nothing, as suits the nodes of a local run, whose server speaks for them."""

    def joined(self, node: Node, welcome: pb.Welcome) -> None:
        pass

    def waiting(self, reason: str) -> None:
        pass

    def replied(self, assignment: Assignment) -> None:
        pass

    def beat(self, node: Node) -> None:
        pass

    def ended(self, failure: str) -> None:
        pass


class LoggingReporter(Reporter):
    """A line for each event, each reason once; and on a terminal, the progress of the task."""

    def __init__(self, address: str, on_joined: Callable[[], object]) -> None:
        self._address, self._on_joined = address, on_joined
        self._reasons: set[str] = set()
        self._errors_shown: deque[str] = deque(maxlen=8)
        self._quiet_until = 0.0
        self._on_terminal = sys.stderr.isatty()

    def joined(self, node: Node, welcome: pb.Welcome) -> None:
        self._on_joined()
        self._reasons.clear()
        log.info("Connected to %s as %s", self._address, node.name)

    def waiting(self, reason: str) -> None:
        if reason not in self._reasons and len(self._reasons) < 20:
            self._reasons.add(reason)
            log.info("Waiting for the server at %s: %s", self._address, reason)

    def replied(self, assignment: Assignment) -> None:
        assert assignment.answer
        error, now = assignment.answer.error, time.monotonic()
        if error is None and now >= self._quiet_until:
            self._quiet_until = now + QUIET_SECONDS
            log.info("%s: replied after %.3g s", _title(assignment), now - assignment.arrived)
        elif error is not None:
            shown = error in self._errors_shown
            if not shown:
                self._errors_shown.append(error)
            log.warning(
                "%s failed: %s", _title(assignment), error.partition("\n")[0] if shown else error
            )

    def beat(self, node: Node) -> None:
        if self._on_terminal and node.assignment and (progress := node.progress()) is not None:
            doing = "working" if node.assignment.turn else "receiving"
            if progress.asked > 0:
                doing = f"{progress.done / progress.asked:.0%} done"
            seconds = time.monotonic() - node.assignment.arrived
            text = f"{_title(node.assignment)}: {doing}, {seconds:.0f} s"
            sys.stderr.write(f"\x1b[K{printable(text)}\r")
            sys.stderr.flush()

    def ended(self, failure: str) -> None:
        log.info("The run has ended%s", f": {failure}" if failure else "")


def _title(assignment: Assignment) -> str:
    metadata = assignment.task.message.metadata
    kind = metadata.message_type[:40]
    return f"Round {metadata.group_id[:20]}, {kind}" if metadata.group_id else kind
