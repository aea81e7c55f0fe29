"""Whether a record store and a control store belong together.

Rows name their run, stream and series by the control store's numbers. Beside one that lacks any of
them, those numbers would be handed out again, and a run would read another's rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from layerwatch_server._errors import StartupError
from layerwatch_server._store import migrations
from layerwatch_server._store.control_schema import MIGRATIONS
from layerwatch_server._store.position import Starts, has_table, read_starts
from layerwatch_server._store.records import RecordStore
from layerwatch_server._store.row_range import SCHEMAS
from layerwatch_server._store.sqlite import read_only, refusing
from layerwatch_server._store.sqlite_sum import SumFile, is_empty


@dataclass(frozen=True)
class Numbering:
    """The numbers that a control store has handed out, read without changing or migrating it."""

    path: Path
    starts: Starts = field(default_factory=dict)
    # Of each stream, its run and its last batch.
    runs: Mapping[int, int] = field(default_factory=dict)
    seqs: Mapping[int, int] = field(default_factory=dict)
    # These two count deleted ones too.
    last_run: int = 0
    last_stream: int = 0

    @classmethod
    def of(cls, path: Path) -> Self:
        SumFile(path).require_database()
        if is_empty(path):
            return cls(path)
        with refusing(path), read_only(path) as connection:
            ((version,),) = connection.execute("PRAGMA user_version").fetchall()
            migrations.pending(MIGRATIONS, version, path)
            if not has_table(connection, "streams"):
                return cls(path)
            streams = connection.execute("SELECT number, run, seq FROM streams").fetchall()
            last = dict(connection.execute("SELECT name, seq FROM sqlite_sequence"))
            if not all(isinstance(n, int) for row in (*streams, last.values()) for n in row):
                raise StartupError(f"{path} is damaged: restore a backup")
            runs, seqs = ({row[0]: row[column] for row in streams} for column in (1, 2))
            lasts = (last.get("runs", 0), last.get("streams", 0))
            return cls(path, read_starts(connection), runs, seqs, *lasts)

    def deleted_among(self, runs: set[int]) -> set[int]:
        return {run for run in runs - set(self.runs.values()) if run <= self.last_run}

    def require_agreement(self, records: RecordStore, place: Path | str) -> None:
        if not self._has_seen(records):
            raise StartupError(
                f"{place} has records that {self.path} has never seen, so that is an older copy, "
                f"is damaged or has lost {self.path.name}-wal, or one of the two is another "
                "folder's: put back the files of one moment, or restore a backup"
            )

    def _has_seen(self, records: RecordStore) -> bool:
        positions = records.positions()
        for stream, position in positions.items():
            seq = records.watermark(stream).seq
            if stream > self.last_stream or seq > self.seqs.get(stream, seq):
                return False
            if position is not None and not position.is_in(self.starts):
                return False
        # Version 1 kept no positions, so its rows must at least name the right runs.
        return None not in positions.values() or all(
            self.runs.get(stream, run) == run
            for run in records.runs()
            for table in SCHEMAS
            for stream in records.spans((table, run))["stream"].tolist()
        )
