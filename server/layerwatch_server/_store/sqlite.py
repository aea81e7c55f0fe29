"""A SQLite file that several threads, and other processes, can use at once."""

import json
import secrets
import sqlite3
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from layerwatch_server._errors import StartupError
from layerwatch_server._store import migrations
from layerwatch_server._store.position import CREATE_STARTS, advance, latest, read_starts
from layerwatch_server._store.sqlite_pages import PageSums, checksum_of
from layerwatch_server._store.sqlite_sum import SumFile, Summary, is_empty

_Row = TypeVar("_Row", bound=Struct)
_KEPT_JOURNAL_BYTES = 4 << 20
_BUSY_SECONDS = 30
# How long closing waits for a reader that keeps the log in use.
_CLOSING_MILLISECONDS = 2000


class _Connection(sqlite3.Connection):
    """A connection to which there can be a weak reference."""


class SqliteDatabase:
    """A verified, migrated SQLite file. Any thread may use it, each with a connection of its own.

    With `is_sole_writer`, a commit updates the checksum from the pages that it wrote. Otherwise
    it reads all pages, which suits a small file that other processes write too.
    """

    def __init__(self, path: Path, schema: Sequence[str], is_sole_writer: bool = False) -> None:
        self._path, self._schema = path, schema
        self._is_sole_writer = is_sole_writer
        self._sum = SumFile(path)
        self._pages: PageSums | None = None
        self._start = secrets.token_hex(8)
        self._local = threading.local()
        self._connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._is_closed = False
        # SQLite makes a second writer poll, and one that polls can lose to ingest for long.
        self._writing = threading.RLock()
        self._connecting = threading.Lock()
        with ExitStack() as on_failure, refusing(path):
            on_failure.callback(self._release)
            self._open()
            on_failure.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of it."""
        connection = self._connection
        if connection.in_transaction:
            yield
            return
        with self._writing:
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                before = _changes(connection)
                yield
                # One that changes nothing may still write pages, and no commit may go uncounted.
                if _changes(connection) == before:
                    connection.rollback()
                else:
                    self._commit()

    @contextmanager
    def snapshot(self) -> Iterator[Callable[[Path], None]]:
        """A function that writes the database, as it was on entry, into a folder.

        It fails if what it has read is damaged.
        """

        def write(folder: Path) -> None:
            path = folder / self._path.name
            with refusing(self._path, "copy"), closing(sqlite3.connect(path)) as copy:
                source.backup(copy)
            if noted is not None:
                SumFile(path).write(noted)
            try:
                SqliteDatabase(path, self._schema, self._is_sole_writer).close()
            except StartupError as error:
                raise StartupError(str(error).replace(str(path), str(self._path))) from None

        with closing(sqlite3.connect(self._path, isolation_level=None)) as source:
            with self._writing, refusing(self._path, "copy"):
                noted = self._sum.read()
                source.execute("BEGIN")
                source.execute("SELECT count(*) FROM sqlite_schema").fetchall()
            yield write

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        connection = self._connection
        if connection.in_transaction or statement.startswith(("SELECT", "PRAGMA")):
            return connection.execute(statement, values)
        with self.transaction():
            return connection.execute(statement, values)

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction():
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
        """All threads' connections. It leaves the whole database in its own file."""
        with self._writing:
            if self._is_closed:
                return
            # With no room for that, the log stays, and nothing is lost.
            with suppress(sqlite3.Error):
                self._first.execute(f"PRAGMA busy_timeout = {_CLOSING_MILLISECONDS}")
                self._first.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._release()

    def _open(self) -> None:
        self._sum.require_database()
        with ExitStack() as stack:
            if is_new := is_empty(self._path):
                version = 0
            else:
                version = self._verify(stack.enter_context(read_only(self._path)))
            # While this one is open, the log and its index stay in place.
            self._first = connection = self._connection
            if is_new:
                connection.execute("PRAGMA auto_vacuum = FULL")
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            self.position = latest(read_starts(connection))
        self._checksum(connection)
        if not self.position.commits:
            self._run_script(CREATE_STARTS)
        for number, script in migrations.pending(self._schema, version, self._path):
            self._run_script(f"{script}; PRAGMA user_version = {number}")
        self._write_sum()

    def _verify(self, reader: sqlite3.Connection) -> int:
        """Says the schema's version. Nothing has been written when this refuses."""
        noted = self._sum.read()
        reader.execute("BEGIN")
        ((version,),) = reader.execute("PRAGMA user_version").fetchall()
        migrations.pending(self._schema, version, self._path)
        self._sum.verify(noted, read_starts(reader), reader, lambda: self._checksum(reader))
        reader.rollback()
        return int(version)

    def _run_script(self, script: str) -> None:
        with self._connection:
            self._connection.executescript(f"BEGIN IMMEDIATE; {script};")
            self._commit()

    def _commit(self) -> None:
        position = advance(self._connection, self._start)
        self._connection.commit()
        self.position = position
        self._write_sum()

    def _write_sum(self) -> None:
        connection = self._connection
        if self._pages is not None:
            self._sum.write(Summary(self.position, self._pages.checksum()))
            return
        connection.execute("BEGIN")
        with connection:
            self._sum.write(Summary(latest(read_starts(connection)), self._checksum(connection)))

    def _checksum(self, connection: sqlite3.Connection) -> int:
        ((page_bytes,),) = connection.execute("PRAGMA page_size").fetchall()
        if not self._is_sole_writer:
            return checksum_of(connection.serialize(), page_bytes)
        self._pages = self._pages or PageSums(self._path, page_bytes)
        return self._pages.checksum()

    def _release(self) -> None:
        with self._connecting:
            self._is_closed = True
            for connection in list(self._connections):
                connection.close()
        if self._pages is not None:
            self._pages.close()

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = self._connect()
        connection: sqlite3.Connection = self._local.connection
        return connection

    def _connect(self) -> sqlite3.Connection:
        with self._connecting:
            if self._is_closed:
                raise sqlite3.ProgrammingError(f"{self._path} has been closed")
            connection = _Connection(
                self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connections.add(connection)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute(f"PRAGMA journal_size_limit = {_KEPT_JOURNAL_BYTES}")
        return connection


def _changes(connection: sqlite3.Connection) -> object:
    return connection.total_changes, connection.execute("PRAGMA schema_version").fetchall()


def read_only(path: Path) -> closing[sqlite3.Connection]:
    """Unlike any other connection, it does not fold the log into the file as it closes."""
    address = f"{path.absolute().as_uri()}?mode=ro"
    return closing(sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True))


@contextmanager
def refusing(path: Path, verb: str = "open") -> Iterator[None]:
    """Turns what goes wrong with the file into one line."""
    try:
        yield
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
        log = Path(f"{path}-wal")
        with_log = "" if is_empty(log) else f" with {log.name}"
        cause = " ".join(str(error).split())
        raise StartupError(f"cannot {verb} {path}{with_log}: {cause}") from None


class Tables:
    """The base of classes that hold the statements about some of a database's tables."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database


def among(column: str, parameter: int) -> str:
    """A condition, whose parameter takes what `listed` gives."""
    return f"(?{parameter} IS NULL OR {column} IN (SELECT value FROM json_each(?{parameter})))"


def listed(names: Collection[str] | None) -> str | None:
    return None if names is None else json.dumps(list(names))
