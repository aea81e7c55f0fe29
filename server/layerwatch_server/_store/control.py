"""Everything but records, in SQLite: the catalogue of runs, and alerts."""

import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from layerwatch_proto import limits
from layerwatch_proto.messages import LOST, Gap, LayerInfo, Skip
from layerwatch_server._store.control_alerts import Alerts, Deliveries, Policies, Silences
from layerwatch_server._store.control_batches import Batches
from layerwatch_server._store.control_runs import Runs
from layerwatch_server._store.control_schema import MIGRATIONS
from layerwatch_server._store.position import Position
from layerwatch_server._store.rows import CallRow, GapRow, SeriesName
from layerwatch_server._store.sqlite import SqliteDatabase, Tables, among, listed

# What has been handed out to jobs and to readers of the alerts' events.
_PUBLIC_NUMBERS = ("alerts", "events", "silences")
# More of those than a server makes between a backup and the end of its folder.
_RESTORE_LEAP = 1_000_000
_decode_series = msgspec.json.Decoder(list[SeriesName]).decode
_decode_layers = msgspec.json.Decoder(list[LayerInfo]).decode
_OF_RUN = "WHERE stream IN (SELECT number FROM streams WHERE run = ?1)"
# A run's gaps: what its clients dropped, what lies in damaged files, and what the store has lost.
_GAPS = f"""(
    SELECT stream, reason, first_step, last_step, records, rowid AS place FROM gaps {_OF_RUN}
    UNION ALL SELECT stream, reason, first_step, last_step, records, -1 FROM damage {_OF_RUN}
    UNION ALL SELECT stream, '{LOST}', min(first_step), max(last_step), sum(records), 0
        FROM lost_batches {_OF_RUN} GROUP BY stream, since_seq
)"""


class ControlStore:
    """The SQLite database of all but records and tokens. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._database = SqliteDatabase(path, MIGRATIONS, is_sole_writer=True)
        self.transaction = self._database.transaction
        self.snapshot = self._database.snapshot
        self.close = self._database.close
        self.runs = Runs(self._database)
        self.structure = _Structure(self._database)
        self.notes = _Notes(self._database)
        self.batches = Batches(self._database)
        self.alerts = Alerts(self._database)
        self.policies = Policies(self._database)
        self.silences = Silences(self._database)
        self.deliveries = Deliveries(self._database)

    @property
    def position(self) -> Position:
        """That of its last commit."""
        return self._database.position

    def bytes_of(self, runs: Collection[int]) -> int:
        """About what their names, gaps, calls and events take here."""
        statement = """SELECT total(bytes) FROM run_bytes
            WHERE run IN (SELECT value FROM json_each(?))"""
        return int(self._database.execute(statement, json.dumps(list(runs))).fetchall()[0][0])

    def forget_deleted(self) -> None:
        """What is still noted of the runs that are gone."""
        with self.transaction():
            self._database.execute(
                "DELETE FROM run_bytes WHERE run NOT IN (SELECT number FROM runs)"
            )
            self.batches.forget_deleted()

    def skip_numbers(self) -> None:
        """After a restore, past those that the lost folder may have handed out."""
        with self.transaction():
            for table in _PUBLIC_NUMBERS:
                statement = "UPDATE sqlite_sequence SET seq = seq + ? WHERE name = ?"
                if not self._database.execute(statement, _RESTORE_LEAP, table).rowcount:
                    statement = "INSERT INTO sqlite_sequence VALUES (?, ?)"
                    self._database.execute(statement, table, _RESTORE_LEAP)


class _Structure(Tables):
    """The statements about a run's series and layers."""

    def series(self, run: int) -> list[SeriesName]:
        """A series' number is its position here."""
        # As one value, since each row would hand the interpreter over to another thread.
        statement = """SELECT json_group_array(json_array(phase, layer, kind, tensor))
            FROM (SELECT * FROM series WHERE run = ? ORDER BY number)"""
        return _decode_series(self._database.execute(statement, run).fetchall()[0][0])

    def listed_series(self, run: int, kind: str | None) -> list[tuple[Any, ...]]:
        """Those of records, each with its run and its number before its name."""
        statement = """SELECT json_group_array(json_array(run, number, phase, layer, kind, tensor))
            FROM series WHERE run = ? AND kind = ifnull(?, nullif(kind, 'state'))"""
        ((text,),) = self._database.execute(statement, run, kind).fetchall()
        return msgspec.json.decode(text, type=list[tuple[Any, ...]])

    def add_series(self, run: int, first_number: int, names: Sequence[SeriesName]) -> None:
        rows = [(run, number, *name) for number, name in enumerate(names, first_number)]
        self._database.execute_many("INSERT INTO series VALUES (?, ?, ?, ?, ?, ?)", rows)

    def layers(self, run: int, attempt: int, offset: int = 0, limit: int = -1) -> list[LayerInfo]:
        statement = """SELECT '[' || ifnull(group_concat(info), '') || ']' FROM (
            SELECT info FROM layers WHERE run = ? AND attempt = ?
            ORDER BY position, name LIMIT ? OFFSET ?)"""
        ((text,),) = self._database.execute(statement, run, attempt, limit, offset).fetchall()
        return _decode_layers(text)

    def save_layers(self, run: int, attempt: int, layers: Iterable[LayerInfo]) -> None:
        """A rank on which a layer has yet to run does not undo what another has seen."""
        self._database.execute_many(
            """INSERT INTO layers VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
                SET position = excluded.position, has_run = excluded.has_run, info = excluded.info
                WHERE excluded.has_run >= has_run""",
            [
                (
                    run,
                    attempt,
                    a.name,
                    a.index,
                    a.order is not None,
                    msgspec.json.encode(a).decode(),
                )
                for a in layers
            ],
        )


class _Notes(Tables):
    """The statements about what batches say besides their records: gaps, skips and calls."""

    def add_gaps(self, stream: int, gaps: Iterable[Gap]) -> None:
        for gap in gaps:
            self.add_gap(GapRow(stream, gap.reason, gap.first_step, gap.last_step, gap.records))

    def add_gap(self, gap: GapRow) -> None:
        self._database.save("gaps", gap)

    def gaps(self, run: int, limit: int) -> list[GapRow]:
        """The server's own come first, so that a client's many cannot crowd them out."""
        return self._database.select(GapRow, _GAPS, "ORDER BY place LIMIT ?2", run, limit)

    def dropped(self, run: int) -> dict[str, int]:
        statement = f"SELECT reason, total(records) FROM {_GAPS} GROUP BY reason"
        return {reason: int(count) for reason, count in self._database.execute(statement, run)}

    def show_damage(self, gaps: Iterable[GapRow]) -> None:
        """In place of that which was shown before."""
        with self._database.transaction():
            self._database.execute("DELETE FROM damage")
            for gap in gaps:
                self._database.save("damage", gap)

    def add_skips(self, run: int, skips: Iterable[Skip]) -> None:
        self._database.execute_many(
            f"""INSERT INTO skips VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
                SET count = min(count + excluded.count, {limits.LARGEST_COUNT})""",
            [(run, s.reason, s.layer, s.kind, s.tensor, s.count) for s in skips],
        )

    def skips(self, run: int, limit: int) -> list[Skip]:
        return self._database.select(Skip, "skips", "WHERE run = ? LIMIT ?", run, limit)

    def skipped(self, run: int) -> dict[str, int]:
        statement = "SELECT reason, total(count) FROM skips WHERE run = ? GROUP BY reason"
        return {reason: int(count) for reason, count in self._database.execute(statement, run)}

    def add_call(self, call: CallRow) -> None:
        self._database.save("calls", call)

    def thin_calls(self, run: int, kept: int) -> None:
        """Of the calls that were only their window's most extreme, the highest scores stay."""
        self._database.execute(
            """DELETE FROM calls WHERE id IN (SELECT id FROM calls
                WHERE run = ? AND reason = 'extreme' ORDER BY score DESC LIMIT -1 OFFSET ?)""",
            *(run, kept),
        )

    def calls(
        self,
        run: int,
        label: str | None,
        reasons: Collection[str] | None,
        steps: tuple[int, int],
        from_id: int,
        limit: int,
    ) -> list[CallRow]:
        rest = f"""WHERE run = ?1 AND id >= ?2 AND (?3 IS NULL OR label = ?3)
            AND (?5 IS NULL OR {among("reason", 5)}) AND step BETWEEN ?6 AND ?7
            ORDER BY id LIMIT ?4"""
        values = (run, from_id, label, limit, listed(reasons), *steps)
        return self._database.select(CallRow, "calls", rest, *values)
