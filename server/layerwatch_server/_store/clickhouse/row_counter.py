"""Finds rows that a commit covers and ClickHouse no longer has.

ClickHouse keeps checksums of its own, but sets a broken part aside and answers without it.
"""

import time

import numpy as np

from layerwatch_proto.parts import Array
from layerwatch_server._store.clickhouse.commit_index import CommitIndex
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.clickhouse.reader import ClickHouseReader
from layerwatch_server._store.records import Damage
from layerwatch_server._store.row_range import NO_SPANS, SCHEMAS, RunTable, joined, spans_by_run

_ROUND_SECONDS = 86_400.0


class RowCounter:
    """Holds each run's rows against its commits. One thread at a time may use it."""

    def __init__(self, connections: ConnectionPool, index: CommitIndex) -> None:
        self.damaged: dict[RunTable, Damage] = {}
        self._connections, self._index = connections, index
        self._due: list[int] = []
        self._next_round = 0.0

    def scrub(self, seconds: float) -> None:
        """Counts the newest runs first, and each once a day. Copies of rows can hide a lack."""
        now = time.monotonic()
        if not self._due and now >= self._next_round:
            self._due, self._next_round = self._index.runs(), now + _ROUND_SECONDS
        while self._due and time.monotonic() < now + seconds:
            run = self._due[-1]
            if any(
                (table, run) in self.damaged or self._has_fewer((table, run)) for table in SCHEMAS
            ):
                self.verify(run)
            self._due.pop()

    def verify(self, run: int) -> None:
        """Reads all of its rows."""
        reader = ClickHouseReader(self._connections, CommitIndex(self._index.of_run(run)))
        for run_table in ((table, run) for table in SCHEMAS):
            stretches = map(reader.select, reader.all_of(run_table))
            found = [spans_by_run(rows).get(run, NO_SPANS) for rows in stretches]
            spans = np.concatenate([NO_SPANS, *found])
            if damage := lacking(run_table, reader.spans(run_table), spans):
                self.damaged[run_table] = damage
            else:
                self.damaged.pop(run_table, None)

    def _has_fewer(self, run_table: RunTable) -> bool:
        (table, run), expected = run_table, self._index.spans(run_table)["rows"].sum()
        statement = f"SELECT count() AS n FROM {self._connections.table(table)} WHERE run = {run}"
        return bool(expected and self._connections.select(statement)["n"][0].as_py() < expected)


def lacking(run_table: RunTable, expected: Array, found: Array) -> Damage | None:
    """Of each stream that lacks rows, it gives their number, and all of the stream's steps."""
    if not len(expected):
        return None
    (table, run), spans = run_table, joined(expected)
    for stream, rows in found[["stream", "rows"]].tolist():
        spans["rows"][spans["stream"] == stream] -= rows
    spans = spans[spans["rows"] > 0]
    place = f"ClickHouse's table `{table}`"
    return Damage(run, table, place, "has lost rows", spans) if len(spans) else None
