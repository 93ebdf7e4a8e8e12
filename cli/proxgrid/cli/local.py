"""`proxgrid run`, `demo` and `new`: an app and all its nodes, from one command."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from proxgrid.cli import options
from proxgrid.cli.options import option
from proxgrid.cli.serving import RunOptions

if TYPE_CHECKING:
    from proxgrid.cli.cluster import Request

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
@option("--ray", metavar="ADDRESS", help="Put the workers on the Ray cluster with this head.")
@option("--ray-cpus", type=click.FloatRange(min=0.01), help="CPUs for each worker.  [default: 1]")
@option("--ray-gpus", type=click.FloatRange(min=0), help="GPUs for each worker.  [default: 0]")
@option(
    "--ray-wait",
    type=click.FloatRange(min=1),
    help="Seconds to wait for room on the cluster.  [default: 30]",
)
def run(
    app: Path,
    ray: str | None,
    ray_cpus: float | None,
    ray_gpus: float | None,
    ray_wait: float | None,
    **given: Any,
) -> None:
    """Run the app in the folder APP: a server and its nodes, over real gRPC.

    Each node's node_config has partition-id and num-partitions.
    """
    request = None
    if ray is not None:
        from proxgrid.cli.cluster import Request

        request = Request(ray, ray_cpus or 1, ray_gpus or 0, ray_wait or 30)
    elif ray_cpus or ray_gpus or ray_wait:
        raise click.UsageError("--ray-cpus, --ray-gpus and --ray-wait need --ray")
    _run(app, request, **given)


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
    _run(STARTERS / template, None, **given)


@click.command(short_help="Make a starter app to edit.")
@click.argument("folder", metavar="DIR", type=options.PATH)
@option("--template", type=TEMPLATES, default="torch", help="Which starter.")
def new(folder: Path, template: str) -> None:
    """Copy a starter app into the folder DIR, which must be new or empty."""
    import importlib.util
    import shlex

    if folder.exists() and (
        not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir())
    ):
        raise click.ClickException(f"{folder} exists and is not an empty folder")
    ignore = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(STARTERS / template, folder, ignore=ignore, dirs_exist_ok=True)
    click.echo(f"Made a {template} app in {folder}. Run it with:\n")
    click.echo(f"    proxgrid run {shlex.quote(str(folder))}")
    if template == "torch" and not importlib.util.find_spec("torch"):
        click.echo("\nIt needs `pip install torch scikit-learn`. --template numpy needs nothing.")


def _run(
    app: Path,
    ray: "Request | None",
    nodes: int,
    workers: int | None,
    node_config: tuple[str, ...],
    **of_a_run: Any,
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
    if ray is None:
        with listening(job.state, "127.0.0.1:0", Door(token), None) as (service, port):
            folder, address = str(job.project.folder), f"127.0.0.1:{port}"
            plan = Plan(folder, str(job.state), address, token.hex(), configs, workers)
            with local_host(plan, service.fail):
                run.serve(service, job)
        return

    from proxgrid.cli.cluster import connected, ray_hosts
    from proxgrid.server.tls import AUTHORITY, new_identity

    tls = new_identity()
    with (
        connected(ray.address) as here,
        listening(job.state, f"{here}:0", Door(token), (tls.key, tls.chain)) as (service, port),
    ):
        roots = tls.chain.decode()
        plan = Plan(None, "", f"{here}:{port}", token.hex(), configs, workers, roots, AUTHORITY)
        with ray_hosts(ray, plan, service.fail):
            run.serve(service, job)
