"""`layerwatch export` and `layerwatch sql`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.progress import FileSizeColumn

from layerwatch._cli import output
from layerwatch._cli.output import CommandError
from layerwatch._query import files
from layerwatch._query.client import Client

STANDARD_STREAM = "-"


def export(
    client: Client, run_id: str, path: Path, form: str | None, is_json: bool, **options: object
) -> None:
    is_piped = str(path) == STANDARD_STREAM
    if is_piped and sys.stdout.isatty():
        raise CommandError("records would garble the terminal: name a file, or pipe them")
    form = files.format_of(path, form or (("jsonl" if is_json else "csv") if is_piped else None))
    with output.progress(FileSizeColumn()) as bar:
        task = bar.add_task("Exporting", total=None)

        def pieces() -> Iterator[bytes]:
            for piece in client._exported(run_id, form, options):
                bar.advance(task, len(piece))
                yield piece

        if is_piped:
            sys.stdout.buffer.writelines(pieces())
            sys.stdout.flush()
            return
        try:
            files.save(pieces(), path)
        except OSError as error:
            raise CommandError(f"{path} cannot be written: {error.strerror}") from None
    size = path.stat().st_size
    if is_json:
        output.print_json({"path": str(path), "format": form, "bytes": size})
    else:
        output.say(f"Wrote {size:,} bytes to {path}.", is_error=True)


def sql(
    client: Client, query: str, runs: list[str], project: str | None, limit: int, is_json: bool
) -> None:
    if query == STANDARD_STREAM:
        try:
            query = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise CommandError("the query is not UTF-8 text: save it in that encoding") from None
    with output.waiting("Querying"):
        result = client.sql(query, runs=runs or None, project=project, limit=limit)
    if is_json:
        output.print_json(result)
    else:
        headings = [column["name"] for column in result["columns"]]
        output.print_table(
            headings, (list(map(_cell, row)) for row in result["rows"]), may_wrap=False
        )
    for line in result.get("damage", ()):
        output.say(f"Left out: {line}", is_error=True)
    if result["truncated"]:
        shown = len(result["rows"])
        output.say(f"These are the first {shown} rows: `--limit` shows more.", is_error=True)


def _cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
