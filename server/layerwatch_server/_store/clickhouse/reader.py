"""Selects the rows that a commit index covers, each once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array
from layerwatch_server._store.clickhouse.commit_index import CommitIndex, StreamCommit, counts
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.record_reader import RecordReader
from layerwatch_server._store.records import Watermark
from layerwatch_server._store.row_range import SCHEMAS, RowRange, RunTable

# A batch that is sent again has the same rows in the same places.
IDENTITY = ("stream", "seq", "position")
_ORDER = {"parts": "series, step, stream, seq, position", "sketches": "stream, step, seq, position"}


class ClickHouseReader(RecordReader):
    """Reads the rows in ClickHouse that a commit index covers. Any thread may use it."""

    def __init__(self, connections: ConnectionPool, index: CommitIndex) -> None:
        self._connections = connections
        self.index = index

    def watermark(self, stream: int) -> Watermark:
        return self.index.commits.get(stream, StreamCommit()).watermark

    def spans(self, run_table: RunTable) -> Array:
        return self.index.spans(run_table)

    def sorted_stretches(self, whole: RowRange, rows: int) -> Iterator[tuple[int, pa.Table]]:
        for start, end in whole.stretches(self.spans(whole.run_table), rows):
            yield end, self.select(replace(whole, start=start, end=end))

    def select(self, row_range: RowRange) -> pa.Table:
        """Parts come by series, step and stream."""
        table, run = row_range.run_table
        schema = pa.schema(map(SCHEMAS[table].field, row_range.columns))
        while len(row_range.touching(self.spans(row_range.run_table))):
            commits = self.index.of_run(run)
            if not (streams := sorted(commits.keys() & row_range.streams)):
                break
            rows = self._connections.select(self._statement(row_range, streams))
            # Otherwise the rows were being removed while they were read.
            if _epochs(self.index.of_run(run)).items() >= _epochs(commits).items():
                return _distinct(rows, commits).select(schema.names).cast(schema)
        return schema.empty_table()

    def _statement(self, row_range: RowRange, streams: Sequence[int]) -> str:
        (table, run), column = row_range.run_table, row_range.column
        columns = dict.fromkeys([*row_range.columns, *IDENTITY, "epoch"])
        conditions = [f"run = {run}", f"{column} BETWEEN {row_range.start} AND {row_range.end - 1}"]
        conditions.append(_among("stream", streams))
        if row_range.series is not None:
            conditions.append(_among("series", row_range.series.tolist()))
        return f"""SELECT {", ".join(columns)} FROM {self._connections.table(table)}
            WHERE {" AND ".join(conditions)} ORDER BY {_ORDER[table]}"""


def _epochs(commits: Mapping[int, StreamCommit]) -> dict[int, int]:
    return {stream: commit.epoch for stream, commit in commits.items()}


def _among(column: str, rising: Sequence[int]) -> str:
    if len(rising) == rising[-1] - rising[0] + 1:
        return f"{column} BETWEEN {rising[0]} AND {rising[-1]}"
    return f"{column} IN ({', '.join(map(str, rising))})"


def _distinct(rows: pa.Table, commits: Mapping[int, StreamCommit]) -> pa.Table:
    """Copies are neighbours. ClickHouse removes them too, but only as it merges."""
    if not (does_count := counts(rows, commits)).all():
        rows = rows.filter(does_count)
    firsts = run_starts(*(rows[name].to_numpy() for name in IDENTITY))
    return rows if len(firsts) == len(rows) else rows.take(firsts)
