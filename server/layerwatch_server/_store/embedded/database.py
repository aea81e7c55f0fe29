"""The DuckDB file: recent rows, watermarks, and the list of segments."""

import itertools
import json
import secrets
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from layerwatch_proto.parts import Array
from layerwatch_server._errors import StartupError
from layerwatch_server._store import migrations
from layerwatch_server._store.embedded import manifest
from layerwatch_server._store.embedded.manifest import (
    NO_SPANS,
    SCHEMAS,
    Generation,
    Manifest,
    Segment,
    Selection,
    Shelf,
    Table,
)
from layerwatch_server._store.embedded.segments import sync
from layerwatch_server._store.records import SPAN, Watermark

FILE_NAME = "records.duckdb"
_MIGRATIONS = [
    """
    -- `early` is JSON, and `spans` an array of SPAN.
    CREATE TABLE watermarks (stream INTEGER PRIMARY KEY, seq BIGINT NOT NULL, early TEXT NOT NULL);
    CREATE TABLE segments (
        number BIGINT NOT NULL, "table" TEXT NOT NULL, run INTEGER NOT NULL,
        bytes BIGINT NOT NULL, unpacked_bytes BIGINT NOT NULL, spans BLOB NOT NULL
    );
    CREATE TABLE generations (number BIGINT NOT NULL);
    """,
]
# Recent rows are soon sealed, and compressing them here would double the cost of an insert.
_COLUMN_TYPES = {
    pa.bool_(): "BOOLEAN NOT NULL",
    pa.int32(): "INTEGER NOT NULL USING COMPRESSION bitpacking",
    pa.uint32(): "UINTEGER NOT NULL USING COMPRESSION bitpacking",
    pa.int64(): "BIGINT NOT NULL USING COMPRESSION bitpacking",
    pa.float64(): "DOUBLE NOT NULL USING COMPRESSION uncompressed",
    pa.large_binary(): "BLOB NOT NULL USING COMPRESSION uncompressed",
}
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MB",
    "checkpoint_threshold": "64MB",
}
# A commit of a whole row group is written once, and not first to the log.
_GROUP_ROWS = 8192
_SPANS = """SELECT run, stream, count(*), min(seq), max(seq), min(step), max(step)
    FROM {} GROUP BY run, stream"""
_USED_BYTES = (
    "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = 'records'"
)
# Ingest waits while the file is written anew.
_QUICKLY_COPIED_BYTES, _READERS_SECONDS = 64 << 20, 1.0
_STREAMED_ROWS = 32_768
# About what a recent row takes in memory.
_ROW_BYTES = 150


class Database:
    """`manifest` and `watermarks` mirror the file. They change with it, under `lock`."""

    manifest: Manifest
    watermarks: dict[int, Watermark]

    def __init__(self, folder: Path) -> None:
        self.lock = threading.RLock()
        self._cursors = 0
        self._idle = threading.Condition()
        self._path = folder / FILE_NAME
        try:
            self._open()
        except duckdb.Error as error:
            raise StartupError(f"cannot open {self._path}: {first_line(error)}") from None
        numbers = (segment.number for segment in self.manifest.all_segments())
        self.segment_numbers = itertools.count(max(numbers, default=0) + 1)

    def append(self, tables: Mapping[Table, pa.Table], watermarks: Mapping[int, Watermark]) -> None:
        marks = {
            "stream": list(watermarks),
            "seq": [mark.seq for mark in watermarks.values()],
            "early": [json.dumps(mark.early) for mark in watermarks.values()],
        }
        tables = {table: rows for table, rows in tables.items() if len(rows)}
        spans = {table: manifest.spans_by_run(rows) for table, rows in tables.items()}
        with self.lock:
            with self._transaction() as cursor:
                generation = self.manifest.generations[-1]
                for table, rows in tables.items():
                    cursor.from_arrow(rows).insert_into(generation.name(table))
                cursor.register("marks", pa.table(marks))
                cursor.execute("INSERT OR REPLACE INTO records.watermarks SELECT * FROM marks")
            self.watermarks |= watermarks
            for table, rows in tables.items():
                generation.rows += len(rows)
                generation.bytes += rows.nbytes
                for run, new in spans[table].items():
                    known = generation.spans.get((table, run), NO_SPANS)
                    generation.spans[table, run] = manifest.joined(np.concatenate([known, new]))

    def select(self, generation: Generation, selection: Selection) -> pa.Table:
        table, run = selection.shelf
        columns, column, series = selection.columns, selection.column, selection.series
        statement = f"""SELECT {", ".join(columns)} FROM {generation.name(table)}
            WHERE run = {run} AND {column} >= {selection.start} AND {column} < {selection.end}"""
        with self._cursor() as cursor:
            if not np.isin(generation.spans[table, run]["stream"], selection.streams).all():
                statement += _among(cursor, "stream", np.array(selection.streams, np.int32))
            if series is not None:
                statement += _among(cursor, "series", series.astype(np.uint32))
            rows = cursor.sql(statement).to_arrow_table()
        return rows.cast(pa.schema(map(SCHEMAS[table].field, columns)))

    def rows_of(self, generation: Generation, shelf: Shelf) -> Iterator[pa.RecordBatch]:
        """In the order of their arrival."""
        table, run = shelf
        with self._cursor() as cursor:
            rows = cursor.sql(f"SELECT * FROM {generation.name(table)} WHERE run = {run}")
            for batch in rows.to_arrow_reader(_STREAMED_ROWS):
                yield batch.cast(SCHEMAS[table])

    def begin_generation(self) -> None:
        with self.lock:
            known = self.manifest.generations
            generation = Generation(known[-1].number + 1 if known else 1)
            with self._transaction() as cursor:
                for table, schema in SCHEMAS.items():
                    columns = ", ".join(f"{c.name} {_COLUMN_TYPES[c.type]}" for c in schema)
                    cursor.execute(f"CREATE TABLE {generation.name(table)} ({columns})")
                cursor.execute("INSERT INTO records.generations VALUES (?)", [generation.number])
            self.manifest = Manifest((*known, generation), self.manifest.segments)

    def exchange(
        self, new: Sequence[Segment], old: Collection[Segment], sealed: Generation | None = None
    ) -> None:
        """List the new segments in place of the old ones, and of the generation."""
        listed = [
            (s.number, s.table, s.run, s.bytes, s.unpacked_bytes, s.spans.tobytes()) for s in new
        ]
        gone = {segment.number for segment in old}
        with self.lock:
            with self._transaction() as cursor:
                if listed:
                    names = [each.name for each in fields(Segment)]
                    rows = pa.table(list(zip(*listed, strict=True)), names=names)
                    cursor.from_arrow(rows).insert_into("records.segments")
                if gone:
                    cursor.execute("DELETE FROM records.segments WHERE number IN ?", [list(gone)])
                if sealed is not None:
                    for table in SCHEMAS:
                        cursor.execute(f"DROP TABLE {sealed.name(table)}")
                    cursor.execute(
                        "DELETE FROM records.generations WHERE number = ?", [sealed.number]
                    )
            segments = dict(self.manifest.segments)
            for shelf in {(segment.table, segment.run) for segment in (*new, *old)}:
                kept = [each for each in segments.pop(shelf, ()) if each.number not in gone]
                if kept := kept + [each for each in new if (each.table, each.run) == shelf]:
                    segments[shelf] = tuple(kept)
            last_sealed = sealed.number if sealed else 0
            left = tuple(each for each in self.manifest.generations if each.number > last_sealed)
            self.manifest = Manifest(left, segments)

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
                if not self._path.with_name(f"{FILE_NAME}.wal").exists():
                    Path(folder, FILE_NAME).replace(self._path)
                    sync(self._path.parent)
                self._open()

    @contextmanager
    def snapshot(self) -> Iterator[Callable[[Path], None]]:
        def write(folder: Path) -> None:
            copy = f"copy_{secrets.token_hex(4)}"
            with self._cursor() as other:
                other.execute(f"ATTACH {_quoted(folder / FILE_NAME)} AS {copy}")
                try:
                    cursor.execute(f"COPY FROM DATABASE records TO {copy}")
                    cursor.commit()
                    other.execute(f"CHECKPOINT {copy}")
                finally:
                    cursor.close()
                    other.execute(f"DETACH {copy}")

        with self._cursor() as cursor:
            cursor.begin()
            # A transaction takes its view of a database when it first reads from it.
            cursor.execute("SELECT count(*) FROM records.generations").fetchall()
            yield write

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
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
    def _transaction(self) -> Iterator[duckdb.DuckDBPyConnection]:
        # Closing a cursor rolls back whatever it has not committed.
        with self._writing() as cursor:
            cursor.begin()
            yield cursor
            cursor.commit()

    @contextmanager
    def _writing(self) -> Iterator[duckdb.DuckDBPyConnection]:
        self.mend()
        try:
            with self._cursor() as cursor:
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
            self._load()
            self._is_in_doubt = False
            if not self.manifest.generations:
                self.begin_generation()
        except BaseException:
            self._connection.close()
            raise

    def _migrate(self) -> None:
        connection = self._connection
        connection.execute("CREATE TABLE IF NOT EXISTS schema_version (version INTEGER NOT NULL)")
        (version,) = connection.execute("SELECT max(version) FROM schema_version").fetchall()[0]
        for number, script in migrations.pending(_MIGRATIONS, version or 0, self._path):
            connection.begin()
            connection.execute(script)
            connection.execute("INSERT INTO schema_version VALUES (?)", [number])
            connection.commit()

    def _load(self) -> None:
        def rows(statement: str) -> list[tuple[Any, ...]]:
            return self._connection.execute(statement).fetchall()

        segments: dict[Shelf, list[Segment]] = {}
        for number, table, run, size, unpacked, spans in rows("FROM segments ORDER BY number"):
            segment = Segment(number, table, run, size, unpacked, np.frombuffer(spans, SPAN))
            segments.setdefault((table, run), []).append(segment)
        generations = [Generation(number) for (number,) in rows("FROM generations ORDER BY 1")]
        for generation, table in itertools.product(generations, SCHEMAS):
            for run, spans in manifest.of_groups(
                rows(_SPANS.format(generation.name(table)))
            ).items():
                generation.spans[table, run] = spans
                generation.rows += int(spans["rows"].sum())
            generation.bytes = generation.rows * _ROW_BYTES
        self.watermarks = {
            stream: Watermark(seq, tuple(map(tuple, json.loads(early))))
            for stream, seq, early in rows("FROM watermarks")
        }
        self.manifest = Manifest(tuple(generations), {k: tuple(v) for k, v in segments.items()})


def _quoted(path: Path) -> str:
    return "'{}'".format(str(path.absolute()).replace("'", "''"))


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _among(cursor: duckdb.DuckDBPyConnection, column: str, values: Array) -> str:
    if len(values) == values.max() - values.min() + 1:
        return f" AND {column} BETWEEN {values.min()} AND {values.max()}"
    cursor.register(f"wanted_{column}", pa.table({column: values}))
    return f" AND {column} IN (FROM wanted_{column})"
