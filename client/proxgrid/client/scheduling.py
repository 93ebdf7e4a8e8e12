"""How a daemon and its workers share cores with whatever else the machine runs."""

import contextlib
import os
import sys
from collections.abc import Mapping

_ours_to_choose = False
with contextlib.suppress(OSError):  # A sandbox may forbid either call.
    if sys.platform == "linux":
        _ours_to_choose = os.sched_getscheduler(0) == os.SCHED_OTHER


def wait_for_turns(waits: bool) -> None:
    """Whether this thread, and those it starts, let others finish their turn when they wake.

    A message wakes three threads of a daemon in a row. Each would stop a training step, or a
    server on the same machine in mid-broadcast. Their share of the processor is the same.
    """
    if sys.platform == "linux" and _ours_to_choose:
        policy = os.SCHED_BATCH if waits else os.SCHED_OTHER
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, os.sched_param(0))


def worker_environment(given: Mapping[str, str], workers: int) -> dict[str, str]:
    """Idle threads that spin starve other workers. Their number, which results depend on, stays."""
    if workers > 1:
        return {"OMP_WAIT_POLICY": "PASSIVE", **given}
    if "OMP_WAIT_POLICY" in given:
        return dict(given)
    # Another client may run here. This bridges the gap between two of torch's operations.
    return {"GOMP_SPINCOUNT": "1000", **given}
