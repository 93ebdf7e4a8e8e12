"""The tests' harness of real processes, in a folder that is removed afterwards."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from lab import Lab, until
from relay import Relay

__all__ = ["Relay", "scratch_lab", "until"]


@contextlib.contextmanager
def scratch_lab():
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent, prefix=".run-") as folder:
        lab = Lab(Path(folder))
        try:
            yield lab
        finally:
            with contextlib.redirect_stdout(io.StringIO()):
                lab.close()
