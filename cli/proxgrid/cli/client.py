"""`proxgrid client`."""

import logging
import socket
from pathlib import Path

import click

from proxgrid.cli import options
from proxgrid.cli.options import option

log = logging.getLogger("proxgrid")


@click.command(short_help="Run a node, which trains for a server.")
@click.argument("app", type=options.PATH, required=False, envvar="PROXGRID_APP")
@option(
    "--server",
    metavar="HOST:PORT",
    help="Where the server is.  [default: where it was last, or where the invitation says]",
)
@option("--join", metavar="INVITATION", help="From `proxgrid invite`. Needed the first time only.")
@option("--join-file", type=options.FILE, help="A file that holds the invitation.")
@option("--name", help="The node's name.  [default: the one that it joined by, or the host's]")
@options.node_config
@options.state
@option("--accept-apps", is_flag=True, help="Run whatever code the server sends, in place of APP.")
@option(
    "--auto-partition",
    is_flag=True,
    help="Set partition-id and num-partitions from the node's place among the run's nodes.",
)
@option("--once", is_flag=True, help="Exit when the run ends.")
@option("--insecure", is_flag=True, help="No TLS, for a server that has --insecure too.")
def client(
    app: Path | None,
    server: str | None,
    join: str | None,
    join_file: Path | None,
    name: str | None,
    node_config: tuple[str, ...],
    state: Path,
    accept_apps: bool,
    auto_partition: bool,
    once: bool,
    insecure: bool,
) -> int:
    """Run the client app in the folder APP for a server, run after run.

    It waits for a server that is not there yet, and comes back by itself after any cut.
    """
    if (app is None) != accept_apps:
        raise click.UsageError(
            "give either the folder of an app, or --accept-apps for the server's"
        )
    if insecure and (join or join_file):
        raise click.UsageError("an invitation is for TLS, so it does not go with --insecure")
    from proxgrid.app.process import prepare_daemon

    prepare_daemon(client=True)
    from proxgrid.client.daemon import Client, run_client
    from proxgrid.client.identity import Identity, enrolled_names, node_folder
    from proxgrid.client.reporter import LoggingReporter
    from proxgrid.project.pairs import parse_node_config
    from proxgrid.project.project import read_project
    from proxgrid.project.state import locked, open_state
    from proxgrid.wire.invitation import from_text
    from proxgrid.wire.limits import WireError, check_node_name

    config = parse_node_config(node_config)
    folder = read_project(app).folder if app else None
    join = join_file.read_text("utf-8", errors="replace") if join_file else join
    invitation = None if join is None else from_text(join)
    address = options.address(server, "127.0.0.1") if server else None
    state = open_state(state)
    if name is None:
        known = [] if insecure else enrolled_names(state)
        name = known[0] if len(known) == 1 and not invitation else socket.gethostname()
    try:
        home = node_folder(state, check_node_name(name))
    except WireError as error:
        raise click.UsageError(str(error)) from None
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    busy = f"a client named {name} already runs from {state}; give this one another --name"
    with locked(home / "lock", wait=1, busy=busy):
        identity = Identity(home, name)
        if insecure:
            target = identity.plain_target(address or options.address("127.0.0.1", ""))
        else:
            target = identity.target(address, invitation)
        if dropped := identity.note_config(list(config)):
            log.warning("Last time, this node's --node-config also had %s", ", ".join(dropped))
        if insecure and accept_apps:
            log.warning("Whoever answers at %s can run code on this machine", target.address)
        settings = Client(
            app=folder,
            state=state,
            target=target,
            nodes={name: config},
            once=once,
            auto_partition=auto_partition,
        )
        stopped_by = run_client(settings, LoggingReporter(target.address, identity.admitted))
    return 128 + stopped_by if stopped_by else 0
