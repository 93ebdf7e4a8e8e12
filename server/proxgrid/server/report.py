"""What a node says of its work on a task."""

import math
from typing import NamedTuple

from proxgrid.v1 import grid_pb2 as pb


class Report(NamedTuple):
    """See Reply and Progress in grid.proto. Until the reply comes, only the progress is known."""

    done: float = 0.0
    asked: float = 0.0
    download_seconds: float = 0.0
    work_seconds: float = 0.0
    drift: float | None = None
    state_saved: bool = False
    state_lost: bool = False
    ignored_mu: bool = False


def read_report(reply: pb.Reply) -> Report:
    progress, download, work = reply.progress, reply.download_seconds, reply.work_seconds
    return Report(
        progress.done,
        progress.asked,
        download if 0 <= download < math.inf else 0.0,
        work if 0 <= work < math.inf else 0.0,
        reply.drift if reply.HasField("drift") else None,
        reply.state_saved,
        reply.state_lost,
        reply.ignored_mu,
    )
