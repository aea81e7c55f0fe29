"""A SQLite file that several threads, and other processes, can use at once."""

import json
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from layerwatch_server._errors import StartupError
from layerwatch_server._store import migrations

_Row = TypeVar("_Row", bound=Struct)
_KEPT_JOURNAL_BYTES = 4 << 20


class SqliteDatabase:
    """A migrated SQLite file. Any thread may use it, each with a connection of its own."""

    def __init__(self, path: Path, schema: Sequence[str]) -> None:
        self._path = path
        self._local = threading.local()
        # SQLite makes a second writer poll, and one that polls can lose to ingest for long.
        self._writing = threading.RLock()
        try:
            self.execute("PRAGMA auto_vacuum = FULL")
            self.execute("PRAGMA journal_mode = WAL")
            (version,) = self.execute("PRAGMA user_version").fetchone()
            for number, script in migrations.pending(schema, version, path):
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT;"
                )
        except sqlite3.Error as error:
            raise StartupError(f"cannot open {path}: {error}") from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of it."""
        if self._connection.in_transaction:
            yield
            return
        with self._writing:
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:
                yield

    @contextmanager
    def snapshot(self) -> Iterator[Callable[[Path], None]]:
        """A function that writes the database, as it was on entry, into a folder."""

        def write(folder: Path) -> None:
            with closing(sqlite3.connect(folder / self._path.name)) as copy:
                source.backup(copy)

        with closing(sqlite3.connect(self._path, isolation_level=None)) as source:
            source.execute("BEGIN")
            source.execute("SELECT count(*) FROM sqlite_schema").fetchall()
            yield write

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        with nullcontext() if statement.startswith(("SELECT", "PRAGMA")) else self._writing:
            return self._connection.execute(statement, values)

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(statement, rows)

    def select(self, row_type: type[_Row], table: str, rest: str, *values: object) -> list[_Row]:
        statement = f"SELECT {', '.join(row_type.__struct_fields__)} FROM {table} {rest}"
        return [row_type(*row) for row in self.execute(statement, *values)]

    def save(self, table: str, row: Struct) -> int:
        """Insert the row, or replace the one with its key. A key of None is given a new one."""
        fields = row.__struct_fields__
        statement = (
            f"REPLACE INTO {table} ({', '.join(fields)}) VALUES ({', '.join('?' * len(fields))})"
        )
        return self.execute(statement, *astuple(row)).lastrowid or 0

    def close(self) -> None:
        """This thread's connection. The others close with their threads."""
        self._connection.close()

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            self._local.connection.execute("PRAGMA synchronous = FULL")
            self._local.connection.execute(f"PRAGMA journal_size_limit = {_KEPT_JOURNAL_BYTES}")
        connection: sqlite3.Connection = self._local.connection
        return connection


class Tables:
    """The base of classes that hold the statements about some of a database's tables."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database


def among(column: str, parameter: int) -> str:
    """A condition, whose parameter takes what `listed` gives."""
    return f"(?{parameter} IS NULL OR {column} IN (SELECT value FROM json_each(?{parameter})))"


def listed(names: Collection[str] | None) -> str | None:
    return None if names is None else json.dumps(list(names))
