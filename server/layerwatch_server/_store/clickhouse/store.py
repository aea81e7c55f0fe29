"""Records in a ClickHouse database."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerwatch_server._store import arrow
from layerwatch_server._store.clickhouse.cleaner import RowCleaner
from layerwatch_server._store.clickhouse.commit_index import (
    CommitIndex,
    Span,
    StreamCommit,
    uncovered,
    with_span,
)
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.clickhouse.reader import IDENTITY, ClickHouseReader
from layerwatch_server._store.clickhouse.row_counter import RowCounter, lacking
from layerwatch_server._store.disk import shortage
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.position import Position
from layerwatch_server._store.record_reader import NO_END, STORED_BYTES, RecordReader
from layerwatch_server._store.records import (
    MOST_ROWS_AT_ONCE,
    Damage,
    DamageError,
    Effort,
    Extract,
    GivenUp,
    StoreError,
    Table,
    Thinning,
    Usage,
    Watermark,
)
from layerwatch_server._store.row_range import SCHEMAS, RowRange, joined, spans_by_run

_FIRST_EPOCH = 1_750_000_000
# In a cluster, a table cannot be read once the part of its latest insert has been emptied. So a
# row for this stream is inserted before any are removed from the ledger.
_NO_STREAM = -1

Commits = dict[int, StreamCommit]
_decode_commit = msgspec.json.Decoder(StreamCommit).decode


class ClickHouseRecords(ClickHouseReader):
    """The record store in ClickHouse. Any thread may use it, and writes take turns."""

    def __init__(self, connections: ConnectionPool) -> None:
        stored = connections.select(
            f"""SELECT stream, argMax(entry, version) AS latest, max(version) AS written
            FROM {connections.table("ledger")} WHERE stream != {_NO_STREAM} GROUP BY stream"""
        ).to_pydict()
        commits = zip(stored["stream"], map(_decode_commit, stored["latest"]), strict=True)
        super().__init__(connections, CommitIndex(dict(commits)))
        self._version: int = max(stored["written"], default=0)
        # One insert at a time, which a quorum of replicas also demands.
        self._writing = threading.RLock()
        self._upkeep = threading.Lock()
        self._cleaner = RowCleaner(connections)
        self._leftovers = {n for n, commit in self.index.commits.items() if commit.has_leftovers}
        self._snapshots: set[object] = set()
        self._counter = RowCounter(connections, self.index)

    def ping(self) -> None:
        self._connections.ping()

    def close(self) -> None:
        self._connections.close()

    def positions(self) -> dict[int, Position | None]:
        return {n: commit.position for n, commit in list(self.index.commits.items())}

    def runs(self) -> set[int]:
        return set(self.index.runs())

    def select(self, row_range: RowRange) -> pa.Table:
        damage = self._counter.damaged.get(row_range.run_table)
        if damage is not None and len(row_range.touching(damage.spans)):
            raise DamageError(str(damage))
        return super().select(row_range)

    def append(
        self,
        tables: Mapping[Table, pa.Table],
        watermarks: Mapping[int, Watermark],
        position: Position | None = None,
        given_up: GivenUp = (),
    ) -> None:
        with self._writing:
            commits = {
                stream: msgspec.structs.replace(
                    self.index.commits.get(stream, StreamCommit()),
                    watermark=mark,
                    position=position,
                )
                for stream, mark in watermarks.items()
            }
            for stream, first, last in given_up:
                known = self.index.commits.get(stream, StreamCommit()).watermark
                void = [*commits[stream].void, *uncovered(known, tables, stream, first, last)]
                commits[stream] = msgspec.structs.replace(commits[stream], void=void)
            for table, rows in tables.items():
                self._insert(table, rows, commits)
            self._commit(commits)

    def take_over(
        self,
        source: RecordReader,
        run: int,
        watermarks: Mapping[int, Watermark],
        advance: Callable[[int], None],
    ) -> None:
        """Copy a run in place of what is here of it. It counts once it has read back the same."""
        self.delete(run)
        self._cleaner.remove_run_if_any(run, at_once=True)
        commits = {stream: StreamCommit(watermark=mark) for stream, mark in watermarks.items()}
        for table in SCHEMAS:
            for stretch in source.all_of((table, run)):
                self._insert(table, rows := source.select(stretch), commits)
                copy = ClickHouseReader(self._connections, CommitIndex(commits)).select(stretch)
                if not _by_identity(copy).equals(_by_identity(rows)):
                    steps = f"steps {stretch.start} to {stretch.end - 1}"
                    raise StoreError(f"its {table} of {steps} did not read back as they were sent")
                advance(len(rows) if table == "parts" else 0)
        self._commit(commits)

    def usage(self, run: int) -> Usage:
        rows = {table: int(self.spans((table, run))["rows"].sum()) for table in SCHEMAS}
        return Usage(rows["parts"], sum(STORED_BYTES[table] * n for table, n in rows.items()))

    def compact(self, is_stopping: Callable[[], bool], effort: Effort = "due") -> bool:
        """ClickHouse sorts and merges by itself."""
        if effort != "parting":
            with self._upkeep:
                self._remove_leftovers()
                self._cleaner.return_space(at_once=effort == "all")
        return False

    def thin(self, run: int, thinning: Thinning) -> None:
        with self._upkeep:
            before = self.index.of_run(run)
            # By the clock, so that an attempt which a crash cut short adds nothing to this one.
            epoch = max([int(time.time()) - _FIRST_EPOCH, *(e.epoch + 1 for e in before.values())])
            judged = {n: max(thinning.judged.get(n, 0), e.thinned_seq) for n, e in before.items()}
            thinning = replace(thinning, judged=judged)
            thinned = {n: StreamCommit(thinned_seq=seq, epoch=epoch) for n, seq in judged.items()}
            for table in SCHEMAS:
                whole = joined(self.spans((table, run)))
                for stretch in self.all_of((table, run)):
                    rows = self.select(stretch)
                    rows = rows.filter(thinning.is_judged(rows))
                    rows = rows.filter(thinning.stays(table, rows, whole))
                    self._insert(table, rows, thinned, epoch)
            with self._writing:
                for table in SCHEMAS:
                    _note_spans(table, self._later(table, run, thinning), thinned)
                self._commit(
                    {
                        stream: msgspec.structs.replace(
                            commit,
                            run=run,
                            watermark=self.watermark(stream),
                            position=self.index.commits[stream].position,
                            void=self.index.commits[stream].void,
                            has_leftovers=True,
                        )
                        for stream, commit in thinned.items()
                    }
                )
            self._remove_leftovers()

    def delete(self, run: int) -> None:
        with self._upkeep:
            gone = StreamCommit(run, has_leftovers=True, is_deleted=True)
            if commits := self.index.of_run(run):
                self._commit(dict.fromkeys(commits, gone))
                self._remove_leftovers()
            else:
                self._cleaner.remove_run_if_any(run, at_once=False)

    def forget(self, streams: Collection[int]) -> None:
        """One whose rows have yet to be removed stays for now."""
        with self._upkeep:
            if gone := set(streams) - self._leftovers:
                with self._writing:
                    self._write_commits({_NO_STREAM: StreamCommit()})
                self._cleaner.remove_commits(gone)
                with self._writing:
                    self.index.forget(gone)

    def damage(self) -> list[Damage]:
        return [
            each for each in list(self._counter.damaged.values()) if self.index.of_run(each.run)
        ]

    def scrub(self, seconds: float) -> None:
        with self._upkeep:
            self._counter.scrub(seconds)

    def verify(self) -> None:
        for run in self.index.runs():
            with self._upkeep:
                self._counter.verify(run)

    def give_up(self, damage: Damage) -> None:
        with self._upkeep, self._writing:
            reader, commits = ClickHouseReader(self._connections, self.index), {}
            for stream, commit in self.index.of_run(damage.run).items():
                commits[stream] = msgspec.structs.replace(
                    commit, spans=commit.spans | {damage.table: []}
                )
            for stretch in reader.all_of((damage.table, damage.run)):
                _note_spans(damage.table, reader.select(stretch), commits)
            self._commit(commits)
            del self._counter.damaged[damage.table, damage.run]

    def stored_runs(self) -> set[int]:
        return self._cleaner.stored_runs().union(self.index.runs())

    @contextmanager
    def extract(
        self, runs: Mapping[int, Sequence[int]], scratch: Path, check_time: Callable[[], None]
    ) -> Iterator[list[Extract]]:
        found: list[Extract] = []
        reader = ClickHouseReader(self._connections, self.index)
        for run, series in runs.items():
            streams, columns = list(self.index.of_run(run)), arrow.WITHOUT_HISTOGRAMS
            whole = RowRange(("parts", run), streams, "step", 0, NO_END, columns, np.unique(series))
            for _, rows in reader.sorted_stretches(whole, MOST_ROWS_AT_ONCE):
                check_time()
                if cause := shortage(scratch):
                    raise StoreError(cause)
                if len(rows):
                    path = scratch / f"{len(found)}.parquet"
                    pq.write_table(arrow.with_split(rows), path, use_dictionary=False)
                    found.append(Extract(path, spans_by_run(rows)[run]))
        yield found

    @contextmanager
    def snapshot(self) -> Iterator[Callable[[Path], None]]:
        def write(folder: Path) -> None:
            with closing(EmbeddedRecords(folder)) as copy:
                for run_table in ((table, run) for run in then.index.runs() for table in SCHEMAS):
                    for stretch in then.all_of(run_table):
                        copy.append({run_table[0]: then.select(stretch)}, {})
                        copy.compact(lambda: False)
                    if damage := lacking(run_table, then.spans(run_table), copy.spans(run_table)):
                        self._counter.damaged[run_table] = damage
                        raise DamageError(str(damage))
                marks: dict[Position | None, dict[int, Watermark]] = {}
                for stream, commit in then.index.commits.items():
                    marks.setdefault(commit.position, {})[stream] = commit.watermark
                for position, own in marks.items():
                    copy.append({}, own, position)
                copy.compact(lambda: False, "all")

        with self._writing:
            then = ClickHouseReader(self._connections, CommitIndex(self.index.commits))
            self._snapshots.add(then)
        try:
            yield write
        finally:
            self._snapshots.remove(then)

    def _insert(self, table: Table, rows: pa.Table, commits: Commits, epoch: int = 0) -> None:
        if len(rows):
            epochs = pa.array(np.full(len(rows), epoch, np.int32))
            with self._writing:
                self._connections.insert(table, rows.append_column("epoch", epochs))
            _note_spans(table, rows, commits)

    def _commit(self, commits: Commits) -> None:
        if not commits:
            return
        with self._writing:
            self._write_commits(commits)
            self.index.update(commits)
            self._leftovers |= {
                stream for stream, commit in commits.items() if commit.has_leftovers
            }

    def _write_commits(self, commits: Commits) -> None:
        # By the clock, so as to outrank a write of a killed server that is still on its way.
        self._version = max(self._version + 1, time.time_ns())
        columns = {
            "stream": pa.array(list(commits), pa.int32()),
            "version": [self._version] * len(commits),
            "entry": list(map(msgspec.json.encode, commits.values())),
        }
        self._connections.insert("ledger", pa.table(columns))

    def _later(self, table: Table, run: int, thinning: Thinning) -> pa.Table:
        """Where the rows are that came after those judged."""
        judged = thinning.judged
        newer = [n for n, seq in judged.items() if self.watermark(n) != Watermark(seq)]
        start = min((judged[stream] for stream in newer), default=0)
        later = RowRange(
            (table, run), newer, "seq", start, NO_END, ("run", "stream", "seq", "step")
        )
        rows = self.select(later)
        return rows.filter(~thinning.is_judged(rows))

    def _remove_leftovers(self) -> None:
        with self._writing:
            due = {} if self._snapshots else {n: self.index.commits[n] for n in self._leftovers}
        if due:
            self._cleaner.remove(due)
            with self._writing:
                commits = self.index.commits
                self._commit(
                    {n: msgspec.structs.replace(commits[n], has_leftovers=False) for n in due}
                )
                self._leftovers -= due.keys()


def _note_spans(table: Table, rows: pa.Table, commits: Commits) -> None:
    for run, spans in spans_by_run(rows).items():
        for stream, *span in spans.tolist():
            commit = commits[stream]
            own = {table: with_span(commit.spans.get(table, []), Span(*span))}
            commits[stream] = msgspec.structs.replace(commit, run=run, spans=commit.spans | own)


def _by_identity(rows: pa.Table) -> pa.Table:
    return rows.take(arrow.order(rows, *IDENTITY))
