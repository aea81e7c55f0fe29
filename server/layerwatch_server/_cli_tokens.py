"""`layerwatch-server token`. It works on the data folder, whether a server is running or not."""

import json
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from layerwatch_proto import limits
from layerwatch_proto.tokens import keys_of
from layerwatch_server._cli_options import DEFAULT_DATA, Data
from layerwatch_server._errors import StartupError
from layerwatch_server._store.access import FILE_NAME, AccessStore, Role, TokenRow

app = typer.Typer(no_args_is_help=True, help="Create, list and revoke tokens.")


@app.command()
def create(
    project: Annotated[list[str], typer.Option(help="Repeat it for several, or give '*' for all.")],
    role: Annotated[Role, typer.Option(help="Each includes those before it.")],
    user: Annotated[str | None, typer.Option(help="The owner of the runs that it makes.")] = None,
    data: Data = DEFAULT_DATA,
) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    for flag, name in (*(("--project", each) for each in project), ("--user", user)):
        if name is not None and not (0 < len(name) <= limits.NAME_CHARS and name.isprintable()):
            raise StartupError(f"{flag} takes 1 to {limits.NAME_CHARS} printable characters")
    with closing(AccessStore(data.expanduser())) as store:
        token, row = store.create(list(dict.fromkeys(project)), role, user, time.time())
    print(token)
    print(f"Its id is {row.id}.", file=sys.stderr)


@app.command("list")
def list_tokens(
    data: Data = DEFAULT_DATA,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each token's id, projects, role and user."""
    with closing(_existing(data)) as store:
        tokens = list(map(_shown, store.all()))
    if as_json:
        print(json.dumps(tokens))
        return
    table = Table("id", "role", "user", "projects", "created", "revoked", box=None)
    for each in tokens:
        times = [
            t and time.strftime("%F %R", time.localtime(t))
            for t in (each["created"], each["revoked"])
        ]
        cells = (each["id"], each["role"], each["user"], ", ".join(each["projects"]), *times)
        table.add_row(*(Text(cell or "") for cell in cells))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@app.command()
def revoke(
    id: Annotated[str, typer.Argument(help="As `list` shows it, or the token itself.")],
    data: Data = DEFAULT_DATA,
) -> None:
    """End a token at once, also for the connections that are open."""
    with closing(_existing(data)) as store:
        with suppress(ValueError):
            id = row.id if (row := store.find(keys_of(id).public)) else id
        if not store.revoke(id, time.time()):
            raise StartupError("there is no such token: `layerwatch-server token list` shows them")
    print(f"Revoked {id}.")


def _existing(data: Path) -> AccessStore:
    if not (data.expanduser() / FILE_NAME).exists():
        raise StartupError(f"{data} is not a data folder: name the server's with --data")
    return AccessStore(data.expanduser())


def _shown(row: TokenRow) -> dict[str, Any]:
    names = ("id", "role", "user", "created", "revoked")
    return {name: getattr(row, name) for name in names} | {"projects": json.loads(row.projects)}
