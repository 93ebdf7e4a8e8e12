"""The `proxgrid` command. Each subcommand imports what it needs only when it runs."""

import os
import signal
import sys
from types import FrameType

import click

from proxgrid.cli.admit import invite, revoke
from proxgrid.cli.client import client
from proxgrid.cli.local import demo, new, run
from proxgrid.cli.server import server
from proxgrid.cli.watch import report, status


class Stopped(KeyboardInterrupt):
    """SIGTERM, which is handled like Ctrl-C."""


@click.group(
    commands=[demo, new, run, server, client, invite, revoke, status, report],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="proxgrid")
def proxgrid() -> None:
    """Federated learning with FedProx.

    Try `proxgrid demo`. Then `proxgrid new myapp` makes an app to edit, `proxgrid run myapp` runs
    it on this machine, and `server` and `client` run it across machines.
    """


def main() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped

    signal.signal(signal.SIGTERM, stop)
    # NumPy's idle threads then spin for 2^18 cycles, and not for 0.1 s after each call or import.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    try:
        sys.exit(proxgrid(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as error:
        sys.exit(128 + (signal.SIGTERM if isinstance(error.__cause__, Stopped) else signal.SIGINT))
    except Exception as error:
        from proxgrid.app.errors import ProxgridError
        from proxgrid.app.process import as_lines

        if not isinstance(error, ProxgridError | OSError):
            raise
        sys.exit(f"Error: {as_lines(str(error))}")
