"""Options that several commands share. Each option has a PROXGRID_* environment variable."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, exists=True, dir_okay=False)


class Option(click.Option):
    def value_from_envvar(self, ctx: click.Context) -> Any:
        # click would cut a repeatable option's variable at each space, even inside quotes.
        value = self.resolve_envvar_value(ctx)
        return [value] if self.multiple and value is not None else value


def option(name: str, *names: str, **settings: Any) -> Callable[[F], F]:
    variable = "PROXGRID_" + name.lstrip("-").replace("-", "_").upper()
    settings.setdefault("show_default", "default" in settings)
    return click.option(name, *names, cls=Option, envvar=variable, show_envvar=True, **settings)


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def address(text: str, default_host: str) -> str:
    from proxgrid.wire.address import parse_address

    try:
        return "{}:{}".format(*parse_address(text, default_host))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


state = option(
    "--state",
    type=PATH,
    default=".proxgrid",
    metavar="DIR",
    help="Where the identity and the runs are kept.",
)
node_config = option(
    "--node-config",
    multiple=True,
    metavar="PAIRS",
    help="""For context.node_config: 'key=value key2="text"'.""",
)
site_certificate: Callable[[Any], Any] = together(
    option(
        "--certificate",
        type=FILE,
        help="The site's own PEM chain, from the server's certificate to the root.",
    ),
    option("--key", type=FILE, help="Its PEM private key."),
)
of_a_run: Callable[[Any], Any] = together(
    option(
        "--run-config",
        multiple=True,
        metavar="PAIRS",
        help="""Overrides of the app's config: 'rounds=20 name="text"'.""",
    ),
    state,
    option("--seed", type=int, default=0, help="Seeds the server app and every task."),
    option(
        "--compress",
        type=click.Choice(["int8"]),
        help="Send model changes as 8 bits a value, with error feedback.",
    ),
    option("--fresh", is_flag=True, help="Start a new run, even if the last could resume."),
    option("--retry", is_flag=True, help="Resume the last run even if it failed."),
    option(
        "--dashboard",
        metavar="HOST:PORT",
        help="Serve a read-only dashboard and /metrics. A bare port is on loopback.",
    ),
    option("--tensorboard", is_flag=True, help="Write TensorBoard events in the run's folder."),
)
