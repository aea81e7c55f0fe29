"""Writes to a terminal or a pipe. Users' text only ever arrives there as text."""

import io
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

Cell = str | Text
# A pipe has no width, and whoever reads it wants a line for each row.
_UNBOUNDED = 100_000
_OF_PARAMETERS = ("param", "param_grad", "update")
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


class CommandError(Exception):
    """One line that says what to do."""


class _Console(Console):
    """A rich console that leaves a closed pipe to the command."""

    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which here means that an alert was found."""
        raise BrokenPipeError


def console(is_error: bool = False) -> Console:
    stream = sys.stderr if is_error else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return _Console(
        file=stream,
        width=None if stream.isatty() else _UNBOUNDED,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


def visible(text: object) -> str:
    """With control codes written out, as in a Python string."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def styled(text: object, style: str = "") -> Text:
    return Text(visible(text), style)


def say(*pieces: Cell, is_error: bool = False) -> None:
    console(is_error).print(Text.assemble(*map(_as_text, pieces)), soft_wrap=True)


def print_json(content: object, indent: int | None = 2) -> None:
    print(json.dumps(content, indent=indent), flush=True)


def print_table(
    headings: Sequence[Cell | Column], rows: Iterable[Sequence[Cell]], may_wrap: bool = True
) -> None:
    """If its cells may not wrap, a line that is too long is left to the terminal."""
    columns = [
        c if isinstance(c, Column) else Column(_as_text(c), overflow="fold") for c in headings
    ]
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*map(_as_text, row))
    out = console()
    out.width = out.width if may_wrap else _UNBOUNDED
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), flush=True)


def numbers(heading: str) -> Column:
    return Column(styled(heading), justify="right", no_wrap=True)


@contextmanager
def progress(*columns: ProgressColumn) -> Iterator[Progress]:
    """On standard error, if that is a terminal. It leaves nothing behind."""
    shown = (TextColumn("{task.description}", markup=False), BarColumn(), *columns)
    with Progress(
        *shown,
        TimeElapsedColumn(),
        console=console(is_error=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        yield bar


@contextmanager
def waiting(description: str) -> Iterator[None]:
    with progress() as bar:
        bar.add_task(description, total=None)
        yield


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def ago(moment: float) -> str:
    seconds = time.time() - moment
    return next((f"{seconds // n:.0f} {unit} ago" for unit, n in _UNITS if seconds >= n), "now")


def series_name(layer: str, kind: str, tensor: str) -> str:
    if kind == "metric" or (kind == "signal" and not layer):
        return tensor
    root = "(input)" if kind == "input" else "(model)"
    if tensor == "0" or (tensor == kind and not layer):
        return layer or root
    if not layer:
        return f"{root} {tensor}"
    # A tuple's second member must not read as a child called `1`.
    return f"{layer}.{tensor}" if kind in _OF_PARAMETERS else f"{layer}[{tensor}]"


def _as_text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else styled(cell)
