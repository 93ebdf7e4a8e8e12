"""`proxgrid server`."""

import logging
import sys
from pathlib import Path
from typing import Any

import click

from proxgrid.cli import options
from proxgrid.cli.admit import DAY, make_invitation, remember_server, server_identity
from proxgrid.cli.options import option
from proxgrid.cli.serving import RunOptions

log = logging.getLogger("proxgrid")


@click.command(short_help="Serve one run of an app to nodes on other machines.")
@click.argument("app", type=options.PATH, envvar="PROXGRID_APP")
@option(
    "--listen",
    metavar="HOST:PORT",
    help="Where nodes connect.  [default: 0.0.0.0:7470, or 127.0.0.1:7470 with --insecure]",
)
@option("--insecure", is_flag=True, help="No TLS, and any node may join.")
@option(
    "--gather",
    type=click.FloatRange(min=0),
    default=0,
    metavar="SECONDS",
    help="Start only once no new node has joined for this long.",
)
@options.of_a_run
@options.site_certificate
def server(
    app: Path,
    listen: str | None,
    insecure: bool,
    gather: float,
    certificate: Path | None,
    key: Path | None,
    **of_a_run: Any,
) -> None:
    """Serve one run of the app in the folder APP, and exit at its end.

    If the last run in the state folder was interrupted, the same command resumes it.
    """
    from proxgrid.app.process import prepare_daemon

    prepare_daemon()
    from proxgrid.server.admission import Admission, Door
    from proxgrid.server.daemon import listening
    from proxgrid.server.live_grid import Muster

    if insecure and (certificate or key):
        raise click.UsageError("--insecure turns TLS off, so it takes no --certificate or --key")
    default_host = "127.0.0.1" if insecure and not listen else "0.0.0.0"
    address = options.address(listen or default_host, default_host)
    run = RunOptions(**of_a_run)
    job = run.job(app, Muster(quiet_seconds=gather))
    identity = None if insecure else server_identity(job.state, certificate, key)
    door = Admission(job.state) if identity else Door()
    tls = (identity.key, identity.chain) if identity else None
    with listening(job.state, address, door, tls) as (service, port):
        address = f"{address.rpartition(':')[0]}:{port}"
        remember_server(job.state, address, certificate, key)
        log.info("Listening on %s, %s", address, "with TLS" if tls else "in plain text, to anyone")
        if identity and isinstance(door, Admission) and not door.nodes:
            # An invitation is a secret, so it goes to a terminal and never to a log.
            if sys.stderr.isatty():
                invitation = make_invitation(job.state, identity, None, uses=1, seconds=DAY)
                paste = f"proxgrid client --accept-apps --join {invitation}"
                click.echo(f"\nOn another machine, to run this app there:\n\n{paste}\n", err=True)
            log.info("Each node needs an invitation: proxgrid invite --state %s", job.state)
        run.serve(service, job)
