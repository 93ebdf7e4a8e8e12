"""How each of proxgrid's processes sets itself up."""

import contextlib
import ctypes
import logging
import os
import sys
import time

own_variables: set[str] = set()
"""Those that `prepare_daemon` has set, for this process's gRPC and not for an app's."""

_ours_to_choose = False
with contextlib.suppress(OSError):  # A sandbox may forbid either call.
    if sys.platform == "linux":
        _ours_to_choose = os.sched_getscheduler(0) == os.SCHED_OTHER


def printable(text: str) -> str:
    """Text from anywhere, with whatever a terminal would act on written out as an escape."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def as_lines(text: str) -> str:
    """Printable text whose later lines are indented, so that none can pass for a line of ours."""
    return "\n    ".join(map(printable, text.split("\n")))


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._clear = "\x1b[K" if sys.stderr.isatty() else ""

    def emit(self, record: logging.LogRecord) -> None:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        line = f"{self._clear}{time.strftime('%H:%M:%S')} {level}{as_lines(record.getMessage())}\n"
        try:
            # Looked up each time, because the live view takes it over.
            sys.stderr.write(line)
            sys.stderr.flush()
        except OSError:
            pass  # A closed pipe or a full disk under the log must not end a run.


def log_to_terminal() -> None:
    logger = logging.getLogger("proxgrid")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, where it would return them and fault them in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((mmap_max, 0), (trim_threshold, -1), (arena_max, 1)):
            libc.mallopt(option, value)


def wait_for_turns(waits: bool) -> None:
    """Whether this thread, and those it starts, let others finish their turn when they wake.

    A message wakes three threads of a daemon in a row. Each would stop a training step, or
    another daemon in mid-broadcast. Their share of the processor is the same.
    """
    if sys.platform == "linux" and _ours_to_choose:
        policy = os.SCHED_BATCH if waits else os.SCHED_OTHER
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, os.sched_param(0))


def prepare_daemon(*, client: bool = False) -> None:
    """Call this before importing gRPC."""
    settings = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}
    if client and sys.platform == "linux":
        # The thread that waits for gRPC then reads the socket itself, as it did before gRPC 1.80.
        settings["GRPC_EXPERIMENTS"] = "-event_engine_client"
    for name in settings.keys() - os.environ.keys():
        os.environ[name] = settings[name]
        own_variables.add(name)
    keep_freed_memory()
    log_to_terminal()
    if sys.platform != "win32":
        import resource

        # Each node takes a few descriptors.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
