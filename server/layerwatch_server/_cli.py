"""The `layerwatch-server` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from layerwatch_proto import extras, limits
from layerwatch_server import _cli_data, _cli_tokens, _logs
from layerwatch_server._cli_options import DEFAULT_DATA, Data, Store
from layerwatch_server._errors import StartupError
from layerwatch_server._store.clickhouse import address

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(_cli_data.app)
app.add_typer(_cli_tokens.app, name="token")


@app.callback()
def _commands() -> None:
    """Store what layerwatch clients send, raise alerts, and answer queries."""
    # Other users of the machine must not read what any command writes.
    os.umask(0o077)


@app.command()
def serve(
    data: Data = DEFAULT_DATA,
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
    store: Store = "duckdb",
    config: Annotated[
        Path | None,
        typer.Option(envvar="LAYERWATCH_CONFIG", help="A TOML file of rules and settings."),
    ] = None,
    auth: Annotated[
        bool | None,
        typer.Option(
            envvar="LAYERWATCH_AUTH",
            help="Share it by tokens, or open it to every user of this machine. "
            "With neither, it serves only you.",
        ),
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure",
            envvar="LAYERWATCH_INSECURE",
            help="As --no-auth, and allow --host and --allowed-host to open it to the network.",
        ),
    ] = False,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(
            envvar="LAYERWATCH_ALLOWED_HOST",
            help="A further name by which browsers and clients reach the server. Repeat it.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            envvar="LAYERWATCH_WORKERS",
            min=1,
            help="The most processes for the detectors. By default one a core, up to 32.",
        ),
    ] = None,
    log_format: Annotated[_logs.Format, typer.Option(envvar="LAYERWATCH_LOG_FORMAT")] = "text",
) -> None:
    """Run the server until SIGTERM or Ctrl-C, which commit what has been received."""
    extras.require("server", "the server")
    from layerwatch_server._serve import Options, serve

    _logs.configure(log_format)
    places = (data.expanduser(), host, port, ingest_port, config and config.expanduser())
    names = [name for each in allowed_host or () for name in each.replace(",", " ").split()]
    serve(Options(*places, auth, insecure, names, address.parse(store), workers))


def main() -> None:
    if sys.platform == "win32":
        sys.exit("layerwatch-server: the server needs Linux or macOS: run it in WSL or in Docker")
    try:
        app(prog_name="layerwatch-server")
    except (StartupError, extras.MissingExtraError) as error:
        sys.exit(f"layerwatch-server: {error}")
