"""Records in a DuckDB file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import duckdb
import msgspec
import pyarrow as pa

from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import Parts
from layerwatch_server._errors import StartupError
from layerwatch_server._store import arrow, migrations
from layerwatch_server._store.records import Scan, StoredParts, StoredSketches

# `parts` has no key or index, which would slow inserts, and holds no NaN or NULL number.
_MIGRATIONS = [
    """
    CREATE TABLE parts (
        run INTEGER NOT NULL, stream INTEGER NOT NULL, seq BIGINT NOT NULL,
        shard INTEGER NOT NULL, shards INTEGER NOT NULL, may_be_split BOOLEAN NOT NULL,
        series UINTEGER NOT NULL, step BIGINT NOT NULL, time DOUBLE NOT NULL,
        numel BIGINT NOT NULL, zeros BIGINT NOT NULL, nans BIGINT NOT NULL, infs BIGINT NOT NULL,
        mean DOUBLE NOT NULL, spread DOUBLE NOT NULL, min DOUBLE NOT NULL, max DOUBLE NOT NULL,
        abs_mean DOUBLE NOT NULL, weight_l2 DOUBLE NOT NULL,
        histogram BLOB NOT NULL USING COMPRESSION zstd
    );
    -- `sketch` is a Sketch message as msgpack. `position` is its place in its batch.
    CREATE TABLE sketches (
        run INTEGER NOT NULL, stream INTEGER NOT NULL, seq BIGINT NOT NULL,
        position INTEGER NOT NULL, series UINTEGER NOT NULL, step BIGINT NOT NULL,
        sketch BLOB NOT NULL USING COMPRESSION zstd
    );
    CREATE TABLE watermarks (stream INTEGER PRIMARY KEY, seq BIGINT NOT NULL);
    """,
]
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_READ = """
    WITH chosen AS NOT MATERIALIZED (
        SELECT parts.* FROM parts
        JOIN wanted_streams USING (stream)
        SEMI JOIN wanted_series USING (series)
        WHERE run = $run AND step >= $step AND step < $end AND step < wanted_streams.end_step
            AND (step > $step OR series >= $series)
    ), keys AS (
        SELECT DISTINCT step, series FROM chosen ORDER BY step, series LIMIT $keys
    )
    SELECT {columns} FROM chosen SEMI JOIN keys USING (step, series)
    ORDER BY step, series, stream, seq
"""
_OF_BATCHES = "WHERE stream = $stream AND seq > $after AND seq <= $last ORDER BY seq"
# Rows are only ever appended, so `rowid` is the order in which they arrived.
_REPLAY_PARTS = f"SELECT * REPLACE (''::BLOB AS histogram) FROM parts {_OF_BATCHES}, rowid"
_REPLAY_SKETCHES = f"SELECT seq, sketch FROM sketches {_OF_BATCHES}, position"
_REPLAYED_AT_ONCE = 64
_decode_sketch = msgspec.msgpack.Decoder(Sketch).decode


class DuckDBRecords:
    def __init__(self, path: Path) -> None:
        try:
            self._database = duckdb.connect(path, config=_SETTINGS)
        except duckdb.Error as error:
            raise StartupError(f"cannot open {path}: {str(error).splitlines()[0]}") from None
        try:
            self._migrate(path)
        except BaseException:
            self._database.close()
            raise

    def append(
        self, stored: StoredParts, sketches: Sequence[StoredSketches], watermarks: Mapping[int, int]
    ) -> None:
        marks = pa.table({"stream": list(watermarks), "seq": list(watermarks.values())})
        # Closing a cursor rolls back whatever it has not committed.
        with self._database.cursor() as cursor:
            cursor.begin()
            if len(stored.parts):
                cursor.register("arriving", arrow.to_table(stored))
                cursor.execute("INSERT INTO parts BY NAME SELECT * FROM arriving")
            if any(batch.sketches for batch in sketches):
                cursor.register("sketched", arrow.of_sketches(sketches))
                cursor.execute("INSERT INTO sketches BY NAME SELECT * FROM sketched")
            cursor.register("marks", marks)
            cursor.execute("INSERT OR REPLACE INTO watermarks SELECT * FROM marks")
            cursor.commit()

    def watermark(self, stream: int) -> int:
        with self._database.cursor() as cursor:
            row = cursor.execute("SELECT seq FROM watermarks WHERE stream = ?", [stream]).fetchone()
        return int(row[0]) if row else 0

    def read(self, scan: Scan) -> StoredParts:
        streams = {"stream": list(scan.streams), "end_step": list(scan.streams.values())}
        step, series = scan.first_key
        columns = "*" if scan.histograms else "* REPLACE (''::BLOB AS histogram)"
        values = {"run": scan.run, "step": step, "series": series, "keys": scan.keys}
        values["end"] = max(scan.streams.values())
        with self._database.cursor() as cursor:
            cursor.register("wanted_streams", pa.table(streams))
            cursor.register("wanted_series", pa.table({"series": pa.array(scan.series, "uint32")}))
            table = cursor.sql(_READ.format(columns=columns), params=values).to_arrow_table()
        return arrow.from_table(table)

    def replay(
        self, stream: int, after_seq: int
    ) -> Iterator[tuple[int, StoredParts, list[Sketch]]]:
        for after in range(after_seq, self.watermark(stream), _REPLAYED_AT_ONCE):
            values = {"stream": stream, "after": after, "last": after + _REPLAYED_AT_ONCE}
            with self._database.cursor() as cursor:
                stored = arrow.from_table(cursor.sql(_REPLAY_PARTS, params=values).to_arrow_table())
                sketches: dict[int, list[Sketch]] = {}
                for seq, sketch in cursor.execute(_REPLAY_SKETCHES, values).fetchall():
                    sketches.setdefault(seq, []).append(_decode_sketch(sketch))
            seqs = stored.origins["seq"]
            for seq in sorted({*seqs[run_starts(seqs)].tolist(), *sketches}):
                own = slice(*seqs.searchsorted([seq, seq + 1]))
                parts = StoredParts(Parts(stored.parts.rows[own]), stored.origins[own])
                yield seq, parts, sketches.get(seq, [])

    def latest_sketches(self, stream: int, limit: int) -> list[Sketch]:
        statement = "SELECT sketch FROM sketches WHERE stream = ? ORDER BY seq DESC, position DESC"
        with self._database.cursor() as cursor:
            rows = cursor.execute(f"{statement} LIMIT ?", [stream, limit]).fetchall()
        return [_decode_sketch(sketch) for (sketch,) in reversed(rows)]

    def close(self) -> None:
        self._database.close()

    def _migrate(self, path: Path) -> None:
        database = self._database
        database.execute("CREATE TABLE IF NOT EXISTS schema_version (version INTEGER NOT NULL)")
        (version,) = database.execute("SELECT max(version) FROM schema_version").fetchall()[0]
        for number, script in migrations.pending(_MIGRATIONS, version or 0, path):
            database.begin()
            database.execute(script)
            database.execute("INSERT INTO schema_version VALUES (?)", [number])
            database.commit()
