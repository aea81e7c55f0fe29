"""The arguments that many commands take, and how they reach the server and report errors."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from layerwatch._query.client import Client

# 1 is kept for what a command found.
_ERROR, _PIPE_CLOSED = 2, 141
RUN_HELP = "A run's name, its id, or the start of that."
RunArgument = Annotated[str, Argument(help=RUN_HELP)]
UrlOption = Annotated[
    str | None, Option(envvar="LAYERWATCH_URL", help="The server's HTTP address.")
]
TokenOption = Annotated[
    str | None, Option(envvar="LAYERWATCH_TOKEN", help="If the server needs one.")
]
ProjectOption = Annotated[str | None, Option(help="Only this project.")]
LayerOption = Annotated[str | None, Option(help="Only this layer, or those that match this glob.")]
KindOption = Annotated[str | None, Option(help="Only this kind, such as output or param_grad.")]
StepOption = Annotated[int | None, Option(min=0)]
RankOption = Annotated[int | None, Option(min=0, help="By default, ranks are merged.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
AlertsArgument = Annotated[
    list[str], Argument(help="Their numbers, as `layerwatch alerts` lists them.")
]
NoteOption = Annotated[str, Option("--note", "-m", help="What others should know.")]
UserOption = Annotated[
    str | None, Option(help="Your name, on a server without tokens. By default, your login name.")
]


@contextmanager
def in_one_line() -> Iterator[None]:
    from layerwatch._cli import output
    from layerwatch._query.http import QueryError

    try:
        yield
    except (QueryError, output.CommandError, ValueError) as error:
        output.say(f"layerwatch: {' '.join(str(error).splitlines())}", is_error=True)
        raise typer.Exit(_ERROR) from None
    except OSError as error:
        # Python would try again to write the rest as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(_PIPE_CLOSED) from None
        output.say(f"layerwatch: {error}", is_error=True)
        raise typer.Exit(_ERROR) from None


@contextmanager
def connected(url: str | None, token: str | None) -> Iterator["Client"]:
    from layerwatch._query.client import Client

    with in_one_line(), Client(url, token) as client:
        yield client
