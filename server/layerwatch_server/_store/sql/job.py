"""What passes between the server and the process that runs a query."""

from typing import Any

from msgspec import Struct

# The process's exit status when it has written why the query failed.
REFUSED = 3


class SqlJob(Struct):
    """A user's query, with its limits and its data, as the child process is given it."""

    query: str
    most_rows: int
    seconds: float
    memory_mb: int
    # The rows of each small table that `views` names.
    tables: dict[str, list[tuple[Any, ...]]]
    # Relative to the folder, whose own name DuckDB might take for a glob.
    files: list[str]
    folder: str = "."
    # Of the files that were left out, for the answer to name.
    damage: list[str] = []
