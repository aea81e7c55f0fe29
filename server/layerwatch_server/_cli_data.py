"""The server's commands that work on a data folder."""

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
def check(
    data: Data = DEFAULT_DATA,
    store: Store = "duckdb",
    repair: Annotated[
        bool,
        typer.Option(
            "--repair",
            help="Give up damaged records for good, and leave gaps. Stop the server first.",
        ),
    ] = False,
) -> None:
    """Verify every file, and exit with 1 if any is damaged. The server may be running."""
    extras.require("server", "a check")
    from layerwatch_server._store.folder import require_data_folder
    from layerwatch_server._upkeep import check, commands

    folder, place = data.expanduser(), address.parse(store)
    if repair:
        require_data_folder(folder)
        check.repair(folder, place, print)
    found = commands.check(folder, place)
    for line in (*found.losses, *found.damage):
        print(line)
    if found.damage:
        raise StartupError(
            f"{data} is damaged: put those files back from a backup, delete their runs, or give "
            "their records up with --repair"
        )
    if found.losses:
        raise StartupError(f"{data} has lost records: they are gaps until a job sends them again")
    print(f"{data} is sound: {found.runs:,} runs, with {found.parts:,} parts of records.")


@app.command()
def move(store: Store, data: Data = DEFAULT_DATA) -> None:
    """Move a stopped server's records from DuckDB into ClickHouse. If cut short, run it again."""
    extras.require("server", "a move")
    if (target := address.parse(store)) is None:
        raise StartupError("to go back to DuckDB, use `backup` and `restore`")
    from layerwatch_server._upkeep.move import move

    print(move(data.expanduser(), target))
