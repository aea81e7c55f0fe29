"""The `layerwatch` command. Commands import what they need, so that help appears at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from layerwatch_proto import extras

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """See inside PyTorch models while they train or serve."""


@app.command()
def demo() -> None:
    """Train a healthy and two faulty networks against a temporary server, and show what it saw."""
    extras.require("demo", "the demo")
    from layerwatch._demo.show import run_demo

    run_demo()


@app.command()
def sync(
    server: Annotated[
        str | None,
        typer.Option(
            envvar="LAYERWATCH_SERVER",
            help="An ingest address, or `local`. By default, the one that each job was given.",
        ),
    ] = None,
    token: Annotated[
        str | None, typer.Option(envvar="LAYERWATCH_TOKEN", help="If the server authenticates.")
    ] = None,
    spool: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="A copy of a spool folder to read instead."
        ),
    ] = None,
) -> None:
    """Upload what offline or interrupted jobs left in the spool. It is safe to repeat."""
    from layerwatch._sync import sync_all

    raise typer.Exit(0 if sync_all(server, token, spool) else 1)


def main() -> None:
    try:
        app(prog_name="layerwatch")
    except extras.MissingExtraError as error:
        sys.exit(f"layerwatch: {error}")
