"""The server's commands that work on a data folder."""

import os
from pathlib import Path
from typing import Annotated

import typer

from layerwatch_proto import extras
from layerwatch_server._cli_options import DEFAULT_DATA, Data, Store
from layerwatch_server._errors import StartupError
from layerwatch_server._store.clickhouse import address

app = typer.Typer()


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
