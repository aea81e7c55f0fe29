"""Keeps a DuckDB file usable: migrated, reopened after a failed write, and not bloated."""

import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from layerwatch_server._errors import StartupError
from layerwatch_server._store import migrations
from layerwatch_server._store.disk import sync

FILE_NAME, LOG_NAME = "records.duckdb", "records.duckdb.wal"
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MB",
    "checkpoint_threshold": "64MB",
}
# A commit of a whole row group is written once, and not first to the log.
_GROUP_ROWS = 8192
_USED_BYTES = (
    "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = 'records'"
)
# What an error says when the file itself may be sound.
_PASSING = (
    "No space left",
    "quota exceeded",
    "Permission denied",
    "Read-only",
    "set lock",
    "Memory",
)
# Ingest waits while the file is written anew.
_QUICKLY_COPIED_BYTES, _READERS_SECONDS = 64 << 20, 1.0


class RecordsFileError(StartupError):
    """The DuckDB file is missing, damaged or out of date, and could be made anew."""

    def __init__(self, fault: str) -> None:
        super().__init__(
            f"{fault}: put the right file back, or restore a backup. To keep what the segments "
            "hold, run `layerwatch-server check --repair`"
        )


class DuckDBFile:
    """An open DuckDB file, whose tables are `records.NAME`.

    Any thread may read it. Write only under `lock`.
    """

    def __init__(
        self,
        folder: Path,
        schema: Sequence[str],
        on_open: Callable[[duckdb.DuckDBPyConnection], None],
    ) -> None:
        self.lock = threading.RLock()
        self._path = folder / FILE_NAME
        self._schema = schema
        self._on_open = on_open
        self._cursors = 0
        self._idle = threading.Condition()
        try:
            self._open()
        except duckdb.Error as error:
            with_log = f" with {LOG_NAME}" if (folder / LOG_NAME).exists() else ""
            fault = f"cannot open {self._path}{with_log}: {first_line(error)}"
            is_passing = any(words in fault for words in _PASSING)
            raise (StartupError if is_passing else RecordsFileError)(fault) from None

    def shrink(self) -> None:
        """DuckDB reuses free blocks but keeps them, so a mostly empty file is written anew."""
        with self.lock:
            # An old reader can prevent a checkpoint.
            with self._writing() as cursor:
                with suppress(duckdb.TransactionException):
                    cursor.execute("CHECKPOINT records")
                ((used,),) = cursor.execute(_USED_BYTES).fetchall()
            if used < _QUICKLY_COPIED_BYTES and self._path.stat().st_size > 2 * used + (1 << 20):
                self._rewrite()

    def _rewrite(self) -> None:
        (scratch := self._path.with_name("scratch")).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            with self.snapshot() as write:
                write(Path(folder))
            with self._idle:
                if not self._idle.wait_for(lambda: not self._cursors, _READERS_SECONDS):
                    return
                self._is_in_doubt = True
                self._connection.close()
                # A log that could not be applied belongs to the old file.
                if not self._path.with_name(LOG_NAME).exists():
                    Path(folder, FILE_NAME).replace(self._path)
                    sync(self._path.parent)
                self._open()

    @contextmanager
    def snapshot(self) -> Iterator[Callable[[Path], None]]:
        def write(folder: Path) -> None:
            copy = f"copy_{secrets.token_hex(4)}"
            with self.cursor() as other:
                other.execute(f"ATTACH {_quoted(folder / FILE_NAME)} AS {copy}")
                try:
                    cursor.execute(f"COPY FROM DATABASE records TO {copy}")
                    cursor.commit()
                    other.execute(f"CHECKPOINT {copy}")
                finally:
                    cursor.close()
                    other.execute(f"DETACH {copy}")

        with self.cursor() as cursor:
            cursor.begin()
            # A transaction takes its view of a database when it first reads from it.
            cursor.execute("SELECT count(*) FROM records.schema_version").fetchall()
            yield write

    def close(self) -> None:
        """It leaves the whole database in its own file, if there is room for that."""
        with self.lock, suppress(duckdb.Error):
            self._connection.execute("CHECKPOINT records")
        self._connection.close()

    @contextmanager
    def cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._idle:
            self._cursors += 1
        try:
            with self._connection.cursor() as cursor:
                yield cursor
        except duckdb.FatalException:
            self._is_in_doubt = True
            raise
        finally:
            with self._idle:
                self._cursors -= 1
                self._idle.notify_all()

    @contextmanager
    def transaction(self) -> Iterator[duckdb.DuckDBPyConnection]:
        # Closing a cursor rolls back whatever it has not committed.
        with self._writing() as cursor:
            cursor.begin()
            yield cursor
            cursor.commit()

    @contextmanager
    def _writing(self) -> Iterator[duckdb.DuckDBPyConnection]:
        self.mend()
        try:
            with self.cursor() as cursor:
                yield cursor
        except duckdb.Error:
            self._is_in_doubt = True
            with suppress(duckdb.Error):
                self.mend()
            raise

    def mend(self) -> None:
        """A failed write can disable DuckDB, and may have been committed: only the file knows."""
        if self._is_in_doubt:
            with self.lock, self._idle:
                if self._is_in_doubt:
                    self._idle.wait_for(lambda: not self._cursors, _READERS_SECONDS)
                    self._connection.close()
                    self._open()

    def _open(self) -> None:
        spill = {"temp_directory": str(self._path.with_name("scratch"))}
        self._connection = duckdb.connect(config=_SETTINGS | spill)
        try:
            options = f"ROW_GROUP_SIZE {_GROUP_ROWS}"
            self._connection.execute(f"ATTACH {_quoted(self._path)} AS records ({options})")
            self._connection.execute("USE records")
            self._migrate()
            self._on_open(self._connection)
            self._is_in_doubt = False
        except BaseException:
            self._connection.close()
            raise

    def _migrate(self) -> None:
        connection = self._connection
        connection.execute("CREATE TABLE IF NOT EXISTS schema_version (version INTEGER NOT NULL)")
        (version,) = connection.execute("SELECT max(version) FROM schema_version").fetchall()[0]
        for number, script in migrations.pending(self._schema, version or 0, self._path):
            connection.begin()
            connection.execute(script)
            connection.execute("INSERT INTO schema_version VALUES (?)", [number])
            connection.commit()


def _quoted(path: Path) -> str:
    return "'{}'".format(str(path.absolute()).replace("'", "''"))


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
