"""Records in a DuckDB file."""

from collections.abc import Mapping
from pathlib import Path

import duckdb
import pyarrow as pa

from layerwatch_server._errors import StartupError
from layerwatch_server._store import arrow, migrations
from layerwatch_server._store.records import Scan, StoredParts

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

    def append(self, stored: StoredParts, watermarks: Mapping[int, int]) -> None:
        marks = pa.table({"stream": list(watermarks), "seq": list(watermarks.values())})
        # Closing a cursor rolls back whatever it has not committed.
        with self._database.cursor() as cursor:
            cursor.begin()
            if len(stored.parts):
                cursor.register("arriving", arrow.to_table(stored))
                cursor.execute("INSERT INTO parts BY NAME SELECT * FROM arriving")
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
