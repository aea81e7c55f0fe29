"""The `layerwatch-server` command."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from layerwatch_proto import extras, limits
from layerwatch_server._errors import StartupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """Store what layerwatch clients send, raise alerts, and answer queries."""


@app.command()
def serve(
    data: Annotated[
        Path, typer.Option(envvar="LAYERWATCH_DATA", help="The data folder, made if missing.")
    ] = Path("layerwatch-data"),
    host: Annotated[
        str, typer.Option(envvar="LAYERWATCH_HOST", help="The address on which both ports listen.")
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(envvar="LAYERWATCH_PORT", min=0, max=65535, help="For HTTP. 0 picks one."),
    ] = limits.DEFAULT_HTTP_PORT,
    ingest_port: Annotated[
        int,
        typer.Option(
            envvar="LAYERWATCH_INGEST_PORT", min=0, max=65535, help="For clients. 0 picks one."
        ),
    ] = limits.DEFAULT_INGEST_PORT,
    config: Annotated[
        Path | None,
        typer.Option(envvar="LAYERWATCH_CONFIG", help="A TOML file of rules and destinations."),
    ] = None,
) -> None:
    """Run the server until SIGTERM or Ctrl-C, which commit what has been received."""
    extras.require("server", "the server")
    from layerwatch_server import _serve

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # It would log each request's address, and a destination's is a secret.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    _serve.serve(data.expanduser(), host, port, ingest_port, config and config.expanduser())


def main() -> None:
    try:
        app(prog_name="layerwatch-server")
    except (StartupError, extras.MissingExtraError) as error:
        sys.exit(f"layerwatch-server: {error}")
