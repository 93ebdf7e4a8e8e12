"""Failures that are told to a person."""

import itertools
import traceback
from pathlib import Path


class ProxgridError(Exception):
    """Its text names the cause and the remedy, and is shown without a traceback."""


def describe(error: BaseException) -> str:
    """The error in a line, and then the frames of its traceback that are not proxgrid's."""
    if isinstance(error, ProxgridError):
        return str(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _ours(frame)]
    return "\n".join([summary, "".join(traceback.format_list(frames[-10:]))]).rstrip()


def _ours(frame: traceback.FrameSummary) -> bool:
    if frame.filename.startswith(("<frozen", "<string>")) or frame.name == "import_module":
        return True
    parts = Path(frame.filename).parts[-4:-1]
    packages = ("app", "clientapp", "serverapp", "client", "server", "wire", "project")
    return any(a == "proxgrid" and b in packages for a, b in itertools.pairwise(parts))
