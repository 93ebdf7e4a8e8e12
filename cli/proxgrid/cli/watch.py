"""`proxgrid status` and `proxgrid report`. Neither writes in the state folder."""

from pathlib import Path

import click

from proxgrid.cli import options
from proxgrid.cli.options import option


@click.command(short_help="Show the live or last run, its nodes, and earlier runs.")
@options.state
@option("--json", "as_json", is_flag=True, help="Print it all as one JSON object.")
def status(state: Path, as_json: bool) -> None:
    """Show the run that is under way or else the last, its nodes, and the earlier runs."""
    import json

    from proxgrid.server.watch import status as view
    from proxgrid.server.watch.standing import find_runs

    found = view.status(find_runs(state))
    if as_json:
        # A config may hold inf or nan, which JSON can only give as text.
        click.echo(json.dumps(json.loads(json.dumps(found), parse_constant=str), indent=1))
    else:
        click.echo(view.as_text(found) if found["run"] else _no_runs(state))


@click.command(short_help="Write one HTML page for one run, or several overlaid.")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@options.state
@option("--output", type=options.PATH, default="report.html", metavar="FILE", help="The page.")
def report(runs: tuple[str, ...], state: Path, output: Path) -> None:
    """Write a self-contained HTML page for the last run, or for the RUNs overlaid.

    A RUN is a number, as in `proxgrid report 3 4 5`, a run's name, or the path of its folder.
    """
    from proxgrid.server.watch import page
    from proxgrid.server.watch.standing import find_runs

    folders = find_runs(state, runs)
    if not folders:
        raise click.ClickException(_no_runs(state))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page.html(page.report_data(folders if runs else folders[-1:])), "utf-8")
    click.echo(f"The report is in {click.format_filename(output)}")


def _no_runs(state: Path) -> str:
    return f"There are no runs in {click.format_filename(state)}; --state names another folder"
