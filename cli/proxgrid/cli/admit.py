"""`proxgrid invite` and `proxgrid revoke`."""

from __future__ import annotations

import re
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from proxgrid.cli import options
from proxgrid.cli.options import option

if TYPE_CHECKING:
    from proxgrid.server.tls import Identity

DAY = 86400
SERVER_FILE = "server.json"


def _duration(context: click.Context, parameter: click.Parameter, text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text.strip().lower())):
        raise click.BadParameter(f"{text!r} is no time such as 90s, 30m, 24h or 7d")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": DAY}[match[2]]


@click.command(short_help="Print an invitation with which a node can join.")
@options.state
@option("--uses", type=click.IntRange(min=1), default=1, help="How many nodes it serves.")
@option("--expires", default="24h", callback=_duration, metavar="TIME", help="How long it lasts.")
@option(
    "--address",
    metavar="HOST:PORT",
    help="Where nodes reach the server.  [default: this host's name, and the last port used]",
)
@option("--output", type=options.PATH, metavar="FILE", help="Write it there, with mode 0600.")
@options.site_certificate
def invite(
    state: Path,
    uses: int,
    expires: float,
    address: str | None,
    output: Path | None,
    certificate: Path | None,
    key: Path | None,
) -> None:
    """Print an invitation for `proxgrid client --join`, while the server runs or before.

    Run it on the server's machine, with the server's state folder. It is a secret.
    """
    from proxgrid.project.state import open_state, read_json, replacing

    state = open_state(state)
    last = read_json(state / SERVER_FILE)
    if not last and sys.stderr.isatty():
        click.echo(f"No server has run from {state} yet; this is for the one that will.", err=True)
    if not (certificate or key) and last.get("certificate"):
        certificate, key = Path(last["certificate"]), Path(last["key"])
    text = make_invitation(state, server_identity(state, certificate, key), address, uses, expires)
    if output:
        with replacing(output, secret=True) as draft:
            draft.write_text(text + "\n")
    else:
        click.echo(text)


@click.command(short_help="Cut a node off.")
@click.argument("name")
@options.state
def revoke(name: str, state: Path) -> None:
    """Cut the node NAME off at once. It needs a new invitation to come back."""
    from proxgrid.app.process import printable
    from proxgrid.project.state import open_state
    from proxgrid.server.admission import Admission

    voided = Admission(open_state(state)).revoke(name)
    also = ", and so is the invitation that it used, which had uses left" if voided else ""
    click.echo(printable(f"{name} is revoked{also}"))


def server_identity(state: Path, certificate: Path | None, key: Path | None) -> Identity:
    from proxgrid.server import tls

    if certificate and key:
        return tls.read_identity(certificate, key)
    if certificate or key:
        raise click.UsageError("--certificate and --key go together")
    return tls.own_identity(state)


def remember_server(state: Path, address: str, certificate: Path | None, key: Path | None) -> None:
    """So that `invite` needs none of the server's options."""
    from proxgrid.project.state import write_json

    site = {"certificate": certificate, "key": key}
    paths = {name: str(path.absolute()) for name, path in site.items() if path}
    write_json(state / SERVER_FILE, {"listen": address, **paths})


def make_invitation(
    state: Path, identity: Identity, address: str | None, uses: int, seconds: float
) -> str:
    from proxgrid.project.state import read_json
    from proxgrid.server.admission import Admission
    from proxgrid.wire.invitation import to_text

    address = address or read_json(state / SERVER_FILE).get("listen", "0.0.0.0")
    address = options.address(
        re.sub(r"^(0\.0\.0\.0|\[::\])", socket.gethostname(), address), socket.gethostname()
    )
    return to_text(identity.invitation(address, Admission(state).invite(uses, seconds)))
