"""`proxgrid run`, `demo` and `new`: an app on this machine."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from proxgrid.cli import options
from proxgrid.cli.options import option
from proxgrid.cli.serving import RunOptions

STARTERS = Path(__file__).parent / "starters"
TEMPLATES = click.Choice(["numpy", "torch"])

local_nodes: Callable[[Any], Any] = options.together(
    option("--nodes", type=click.IntRange(min=1), default=4, help="How many nodes to run."),
    option(
        "--workers",
        type=click.IntRange(min=1),
        help="How many processes the nodes share.  [default: one a core, from 4 to 8]",
    ),
    options.node_config,
    options.of_a_run,
)


@click.command(short_help="Run an app's server and nodes on this machine.")
@click.argument("app", type=options.PATH, envvar="PROXGRID_APP")
@local_nodes
def run(app: Path, **given: Any) -> None:
    """Run the app in the folder APP: a server and its nodes, over real gRPC.

    Each node's node_config has partition-id and num-partitions.
    """
    _run(app, **given)


@click.command(short_help="Run a starter app on this machine.")
@option("--template", type=TEMPLATES, default="numpy", help="Which starter.")
@local_nodes
def demo(template: str, **given: Any) -> None:
    """Run a starter app on this machine.

    numpy is softmax regression on synthetic data. torch is a small CNN on handwritten digits.
    """
    import importlib.util

    if template == "torch" and not all(map(importlib.util.find_spec, ("torch", "sklearn"))):
        raise click.ClickException("the torch starter needs: pip install torch scikit-learn")
    _run(STARTERS / template, **given)


@click.command(short_help="Make a starter app to edit.")
@click.argument("folder", metavar="DIR", type=options.PATH)
@option("--template", type=TEMPLATES, default="torch", help="Which starter.")
def new(folder: Path, template: str) -> None:
    """Copy a starter app into the folder DIR, which must be new or empty."""
    import shlex

    if folder.exists() and (
        not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir())
    ):
        raise click.ClickException(f"{folder} exists and is not an empty folder")
    ignore = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(STARTERS / template, folder, ignore=ignore, dirs_exist_ok=True)
    click.echo(f"Made a {template} app in {folder}. Run it with:\n")
    click.echo(f"    proxgrid run {shlex.quote(str(folder))}")


def _run(
    app: Path, nodes: int, workers: int | None, node_config: tuple[str, ...], **of_a_run: Any
) -> None:
    from proxgrid.app.process import prepare_daemon

    prepare_daemon()
    from proxgrid.cli.launcher import Plan, local_host
    from proxgrid.project.pairs import parse_node_config
    from proxgrid.server.admission import Door
    from proxgrid.server.daemon import listening
    from proxgrid.server.live_grid import Muster

    shared = parse_node_config(node_config)
    configs = {
        f"node-{i:0{len(str(nodes - 1))}}": {"partition-id": i, "num-partitions": nodes, **shared}
        for i in range(nodes)
    }
    run = RunOptions(**of_a_run)
    job = run.job(
        app, Muster(frozenset(configs), exact=True), nodes=nodes, **{"node-config": shared}
    )
    token = os.urandom(16)
    workers = min(nodes, workers or min(max(os.cpu_count() or 1, 4), 8))
    with listening(job.state, "127.0.0.1:0", Door(token), None) as (service, port):
        plan = Plan(
            str(job.project.folder),
            str(job.state),
            f"127.0.0.1:{port}",
            token.hex(),
            configs,
            workers,
        )
        with local_host(plan, service.fail):
            run.serve(service, job)
