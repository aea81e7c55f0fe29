"""What DuckDB holds: recent rows, watermarks, and the list of segments."""

import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from layerwatch_proto.parts import Array
from layerwatch_server._store.arrow import WITHOUT_HISTOGRAMS
from layerwatch_server._store.embedded.duckdb_file import DuckDBFile
from layerwatch_server._store.embedded.manifest import Generation, Manifest, Segment
from layerwatch_server._store.position import Position
from layerwatch_server._store.records import SPAN, Table, Watermark
from layerwatch_server._store.row_range import (
    NO_SPANS,
    SCHEMAS,
    RowRange,
    RunTable,
    joined,
    of_groups,
    spans_by_run,
)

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
    """
    -- A stream's row with the highest `turn` counts: to add one costs far less than to replace one.
    -- `start` and `commits` are the control store's position at that time.
    CREATE TABLE marks AS SELECT
        0::BIGINT AS turn, stream, seq, early, NULL::TEXT AS start, NULL::BIGINT AS commits
        FROM watermarks;
    DROP TABLE watermarks;
    ALTER TABLE marks RENAME TO watermarks;
    ALTER TABLE segments ADD COLUMN checksum TEXT;
    -- The highest number that has ever been listed.
    CREATE TABLE last_segment AS SELECT ifnull(max(number), 0) AS number FROM segments;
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
_SPANS = """SELECT run, stream, count(*), min(seq), max(seq), min(step), max(step)
    FROM {} GROUP BY run, stream"""
_MARKS = pa.schema(
    {"turn": "int64", "stream": "int32", "seq": "int64"}
    | {"early": "string", "start": "string", "commits": "int64"}
)
# With so many outdated rows, the table of watermarks is written anew.
_MOST_OUTDATED_MARKS = 50_000
_STREAMED_ROWS = 32_768
# About what a recent row takes in memory.
_ROW_BYTES = 150


class RecordDatabase:
    """The embedded store's DuckDB tables: recent rows, watermarks and the list of segments.

    These attributes mirror the file. They change with it, under its lock.
    """

    manifest: Manifest
    watermarks: dict[int, Watermark]
    positions: dict[int, Position | None]
    last_segment: int
    _turn: int
    _mark_rows: int

    def __init__(self, folder: Path) -> None:
        self.file = DuckDBFile(folder, _MIGRATIONS, self._load)
        if not self.manifest.generations:
            self.begin_generation()

    def append(
        self,
        tables: Mapping[Table, pa.Table],
        watermarks: Mapping[int, Watermark],
        position: Position | None,
    ) -> None:
        tables = {table: rows for table, rows in tables.items() if len(rows)}
        spans = {table: spans_by_run(rows) for table, rows in tables.items()}
        positions = dict.fromkeys(watermarks, position)
        with self.file.lock:
            with self.file.transaction() as cursor:
                generation = self.manifest.generations[-1]
                for table, rows in tables.items():
                    cursor.from_arrow(rows).insert_into(generation.name(table))
                if self._mark_rows > len(self.watermarks) + _MOST_OUTDATED_MARKS:
                    cursor.execute("DELETE FROM records.watermarks")
                    self._mark_rows = 0
                    self._add_marks(cursor, self.watermarks, self.positions)
                self._add_marks(cursor, watermarks, positions)
            for table, rows in tables.items():
                generation.rows += len(rows)
                generation.bytes += rows.nbytes
                for run, new in spans[table].items():
                    known = generation.spans.get((table, run), NO_SPANS)
                    generation.spans[table, run] = joined(np.concatenate([known, new]))
            # Last, since a reader that sees a watermark takes the rows up to it to be there.
            self.watermarks |= watermarks
            self.positions |= positions

    def forget(self, streams: Collection[int]) -> None:
        with self.file.lock:
            with self.file.transaction() as cursor:
                cursor.execute("DELETE FROM records.watermarks WHERE stream IN ?", [list(streams)])
            for stream in streams:
                self.watermarks.pop(stream, None)
                self.positions.pop(stream, None)

    def save_checksums(self, checksums: Mapping[int, str]) -> None:
        """By the segments' numbers."""
        with self.file.lock, self.file.transaction() as cursor:
            known = pa.table({"number": list(checksums), "checksum": list(checksums.values())})
            cursor.register("known", known)
            cursor.execute(
                """UPDATE records.segments SET checksum = known.checksum FROM known
                WHERE segments.number = known.number"""
            )

    def select(self, generation: Generation, row_range: RowRange) -> pa.Table:
        table, run = row_range.run_table
        columns, column, series = row_range.columns, row_range.column, row_range.series
        statement = f"""SELECT {", ".join(columns)} FROM {generation.name(table)}
            WHERE run = {run} AND {column} >= {row_range.start} AND {column} < {row_range.end}"""
        with self.file.cursor() as cursor:
            if not np.isin(generation.spans[table, run]["stream"], row_range.streams).all():
                statement += _among(cursor, "stream", np.array(row_range.streams, np.int32))
            if series is not None:
                statement += _among(cursor, "series", series.astype(np.uint32))
            rows = cursor.sql(statement).to_arrow_table()
        return rows.cast(pa.schema(map(SCHEMAS[table].field, columns)))

    def parts_of(
        self, generation: Generation, runs: Sequence[int], series: Array, steps: range
    ) -> pa.Table:
        """Of any of these runs and series, without their histograms."""
        statement = f"""SELECT {", ".join(WITHOUT_HISTOGRAMS)} FROM {generation.name("parts")}
            WHERE step >= {steps.start} AND step < {steps.stop}"""
        with self.file.cursor() as cursor:
            statement += _among(cursor, "run", np.array(runs, np.int32))
            statement += _among(cursor, "series", series.astype(np.uint32))
            return cursor.sql(statement).to_arrow_table()

    def rows_of(self, generation: Generation, run_table: RunTable) -> Iterator[pa.RecordBatch]:
        """In the order of their arrival."""
        table, run = run_table
        with self.file.cursor() as cursor:
            rows = cursor.sql(f"SELECT * FROM {generation.name(table)} WHERE run = {run}")
            for batch in rows.to_arrow_reader(_STREAMED_ROWS):
                yield batch.cast(SCHEMAS[table])

    def begin_generation(self) -> None:
        with self.file.lock:
            known = self.manifest.generations
            generation = Generation(known[-1].number + 1 if known else 1)
            with self.file.transaction() as cursor:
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
            (s.number, s.table, s.run, s.bytes, s.unpacked_bytes, s.spans.tobytes(), s.checksum)
            for s in new
        ]
        gone = {segment.number for segment in old}
        with self.file.lock:
            with self.file.transaction() as cursor:
                last = max([self.last_segment, *(segment.number for segment in new)])
                if listed:
                    cursor.execute("UPDATE records.last_segment SET number = ?", [last])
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
            for run_table in {(segment.table, segment.run) for segment in (*new, *old)}:
                kept = [each for each in segments.pop(run_table, ()) if each.number not in gone]
                if kept := kept + [each for each in new if (each.table, each.run) == run_table]:
                    segments[run_table] = tuple(kept)
            last_sealed = sealed.number if sealed else 0
            left = tuple(each for each in self.manifest.generations if each.number > last_sealed)
            self.manifest, self.last_segment = Manifest(left, segments), last

    def _add_marks(
        self,
        cursor: duckdb.DuckDBPyConnection,
        watermarks: Mapping[int, Watermark],
        positions: Mapping[int, Position | None],
    ) -> None:
        self._turn += 1
        self._mark_rows += len(watermarks)
        rows = [
            (self._turn, n, mark.seq, json.dumps(mark.early), *(positions[n] or (None, None)))
            for n, mark in watermarks.items()
        ]
        if rows:
            marks = pa.table(list(zip(*rows, strict=True)), schema=_MARKS)
            cursor.from_arrow(marks).insert_into("records.watermarks")

    def _load(self, connection: duckdb.DuckDBPyConnection) -> None:
        def rows(statement: str) -> list[tuple[Any, ...]]:
            return connection.execute(statement).fetchall()

        segments: dict[RunTable, list[Segment]] = {}
        for row in rows("FROM segments ORDER BY number"):
            number, table, run, size, unpacked, spans, checksum = row
            segment = Segment(
                number, table, run, size, unpacked, np.frombuffer(spans, SPAN), checksum
            )
            segments.setdefault((table, run), []).append(segment)
        generations = [Generation(number) for (number,) in rows("FROM generations ORDER BY 1")]
        for generation, table in itertools.product(generations, SCHEMAS):
            # DuckDB verifies a block as it reads it, and a bad one would stop sealing for all runs.
            rows(f"SELECT bit_xor(hash(COLUMNS(*))) FROM {generation.name(table)}")
            for run, spans in of_groups(rows(_SPANS.format(generation.name(table)))).items():
                generation.spans[table, run] = spans
                generation.rows += int(spans["rows"].sum())
            generation.bytes = generation.rows * _ROW_BYTES
        marks = rows("SELECT stream, seq, early, start, commits FROM watermarks ORDER BY turn")
        ((self._turn,),) = rows("SELECT ifnull(max(turn), 0) FROM watermarks")
        self._mark_rows = len(marks)
        self.watermarks = {
            stream: Watermark(seq, tuple(map(tuple, json.loads(early))))
            for stream, seq, early, _, _ in marks
        }
        self.positions = {n: Position(start, at) if start else None for n, _, _, start, at in marks}
        ((self.last_segment,),) = rows("FROM last_segment")
        self.manifest = Manifest(tuple(generations), {k: tuple(v) for k, v in segments.items()})


def _among(cursor: duckdb.DuckDBPyConnection, column: str, values: Array) -> str:
    if len(values) == values.max() - values.min() + 1:
        return f" AND {column} BETWEEN {values.min()} AND {values.max()}"
    cursor.register(f"wanted_{column}", pa.table({column: values}))
    return f" AND {column} IN (FROM wanted_{column})"
