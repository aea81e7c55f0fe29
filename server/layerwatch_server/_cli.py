"""The `layerwatch-server` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from layerwatch_proto import extras, limits
from layerwatch_server import _cli_tokens, _logs
from layerwatch_server._cli_options import DEFAULT_DATA, Data, Store
from layerwatch_server._errors import StartupError
from layerwatch_server._store.clickhouse import address

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(_cli_tokens.app, name="token")


@app.callback()
def _commands() -> None:
    """Store what layerwatch clients send, raise alerts, and answer queries."""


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
        bool, typer.Option(envvar="LAYERWATCH_AUTH", help="Require tokens, on both ports.")
    ] = False,
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure",
            envvar="LAYERWATCH_INSECURE",
            help="Serve others without --auth.",
        ),
    ] = False,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(
            envvar="LAYERWATCH_ALLOWED_HOST",
            help="A further name by which browsers and clients reach the server. Repeat it.",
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
    serve(Options(*places, auth, insecure, names, address.parse(store)))


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    data: Data = DEFAULT_DATA,
    store: Store = "duckdb",
) -> None:
    """Copy the data as it is at one moment. The server may be running."""
    extras.require("server", "a backup")
    from layerwatch_server._upkeep.commands import back_up

    back_up(data.expanduser(), folder.expanduser().absolute(), address.parse(store))
    print(f"Backed up {data} to {folder}.")


@app.command()
def restore(
    folder: Annotated[Path, typer.Argument(help="What `backup` wrote.")], data: Data = DEFAULT_DATA
) -> None:
    """Check a backup, and copy it into a new or empty data folder."""
    extras.require("server", "a restore")
    from layerwatch_server._upkeep.backup import restore

    restore(folder.expanduser(), data.expanduser())
    print(f"Restored {folder} to {data}.")


@app.command()
def move(store: Store, data: Data = DEFAULT_DATA) -> None:
    """Move a stopped server's records from DuckDB into ClickHouse. If cut short, run it again."""
    extras.require("server", "a move")
    if (target := address.parse(store)) is None:
        raise StartupError("to go back to DuckDB, use `backup` and `restore`")
    from layerwatch_server._upkeep.move import move

    os.umask(0o077)
    print(move(data.expanduser(), target))


def main() -> None:
    try:
        app(prog_name="layerwatch-server")
    except (StartupError, extras.MissingExtraError) as error:
        sys.exit(f"layerwatch-server: {error}")
