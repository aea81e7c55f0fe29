"""Everything but records, in SQLite: the catalogue of runs, and alerts."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from layerwatch_proto import limits
from layerwatch_proto.messages import Gap, Hello, LayerInfo, Skip
from layerwatch_server._store.control_alerts import Alerts, Deliveries, Policies, Silences
from layerwatch_server._store.control_schema import MIGRATIONS
from layerwatch_server._store.rows import CallRow, GapRow, RunRow, SeriesName, StreamRow
from layerwatch_server._store.sqlite import SqliteDatabase, Tables, among, listed

_Row = TypeVar("_Row")
_OF_RUNS = ("alerts", "calls", "skips", "layers", "series", "streams")
_PROGRESS = (
    "last_seen",
    "seq",
    "last_step",
    "skipped_steps",
    "outcome",
    "detail",
    "is_relayed",
    "cost",
)
_decode_series = msgspec.json.Decoder(list[SeriesName]).decode
_decode_layers = msgspec.json.Decoder(list[LayerInfo]).decode


class DeletedError(LookupError):
    """A run was deleted while it was being read."""


class ControlStore:
    """The SQLite database of all but records and tokens. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._database = SqliteDatabase(path, MIGRATIONS)
        self.transaction = self._database.transaction
        self.snapshot = self._database.snapshot
        self.close = self._database.close
        self.runs = _Runs(self._database)
        self.structure = _Structure(self._database)
        self.notes = _Notes(self._database)
        self.alerts = Alerts(self._database)
        self.policies = Policies(self._database)
        self.silences = Silences(self._database)
        self.deliveries = Deliveries(self._database)


class _Runs(Tables):
    """The statements about runs and their streams."""

    def find(self, run_id: str) -> RunRow | None:
        return next(iter(self._database.select(RunRow, "runs", "WHERE id = ?", run_id)), None)

    def numbered(self, number: int) -> RunRow:
        return _existing(self._database.select(RunRow, "runs", "WHERE number = ?", number))[0]

    def newest(
        self, projects: Collection[str] | None, from_number: int = limits.LARGEST_COUNT
    ) -> Iterator[RunRow]:
        """Of these projects, or with None, of all."""
        rest = f"WHERE number <= ?1 AND {among('project', 2)} ORDER BY number DESC LIMIT 200"
        while runs := self._database.select(RunRow, "runs", rest, from_number, listed(projects)):
            yield from runs
            from_number = runs[-1].number - 1

    def numbers(self, projects: Collection[str] | None) -> dict[str, list[int]]:
        """By project."""
        statement = f"""SELECT project, json_group_array(number) FROM runs
            WHERE {among("project", 1)} GROUP BY project"""
        rows = self._database.execute(statement, listed(projects))
        return {project: json.loads(numbers) for project, numbers in rows}

    def due_for_thinning(self, project: str, silent_since: float) -> list[RunRow]:
        rest = """WHERE project = ? AND (SELECT max(last_seen) FROM streams WHERE run = runs.number)
            BETWEEN ifnull(thinned, 0) AND ?"""
        return self._database.select(RunRow, "runs", rest, project, silent_since)

    def note_thinned(self, run: int, now: float) -> None:
        self._database.execute("UPDATE runs SET thinned = ? WHERE number = ?", now, run)

    def add(self, hello: Hello, created: float, owner: str | None, token: str | None) -> int:
        cursor = self._database.execute(
            """INSERT INTO runs (id, name, project, mode, config, tags, created, owner, token)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            *(hello.run, hello.name, hello.project, hello.mode, hello.config),
            *(json.dumps(hello.tags), created, owner, token),
        )
        return cursor.lastrowid or 0

    def delete(self, run: int) -> None:
        """With all that belongs to it here. It stays among `deleted` until its records are gone."""
        alerts, streams = (
            "SELECT id FROM alerts WHERE run = ?1",
            "SELECT number FROM streams WHERE run = ?1",
        )
        with self._database.transaction():
            for statement in (
                f"DELETE FROM told WHERE alert IN ({alerts})",
                f"DELETE FROM events WHERE alert IN ({alerts})",
                f"DELETE FROM gaps WHERE stream IN ({streams})",
                f"DELETE FROM monitors WHERE stream IN ({streams})",
                *(f"DELETE FROM {table} WHERE run = ?1" for table in _OF_RUNS),
                "DELETE FROM runs WHERE number = ?1",
                "REPLACE INTO deleted_runs VALUES (?1)",
            ):
                self._database.execute(statement, run)

    def deleted(self) -> list[int]:
        return [number for (number,) in self._database.execute("SELECT number FROM deleted_runs")]

    def forget_deleted(self, run: int) -> None:
        self._database.execute("DELETE FROM deleted_runs WHERE number = ?", run)

    def insert_attempt(self, run: int, attempt: int) -> None:
        """Free its number, by moving it and each later one up."""
        # By way of negative numbers, so that no key is ever held twice.
        for table in ("streams", "layers", "alerts"):
            self._database.execute(
                f"UPDATE {table} SET attempt = -1 - attempt WHERE run = ? AND attempt >= ?",
                *(run, attempt),
            )
            self._database.execute(
                f"UPDATE {table} SET attempt = -attempt WHERE run = ? AND attempt < 0", run
            )

    def save(self, run: RunRow) -> int:
        return self._database.save("runs", run)

    def find_stream(self, key: str) -> StreamRow | None:
        return next(iter(self._database.select(StreamRow, "streams", "WHERE key = ?", key)), None)

    def streams(self, run: int) -> list[StreamRow]:
        rest = "WHERE run = ? ORDER BY attempt, rank"
        return _existing(self._database.select(StreamRow, "streams", rest, run))

    def noted_batches(self) -> dict[int, int]:
        """The number of each stream's last one."""
        return dict(self._database.execute("SELECT number, seq FROM streams"))

    def last_stream_number(self) -> int:
        """Deleted streams count too."""
        statement = "SELECT ifnull(max(seq), 0) FROM sqlite_sequence WHERE name = 'streams'"
        return int(self._database.execute(statement).fetchall()[0][0])

    def followed_streams(self) -> list[StreamRow]:
        return self._database.select(StreamRow, "streams", "WHERE outcome IS NULL AND is_followed")

    def stop_following(self, stream: int) -> None:
        self._database.execute("UPDATE streams SET is_followed = 0 WHERE number = ?", stream)

    def add_stream(self, hello: Hello, run: int, attempt: int, started: float, now: float) -> None:
        self._database.execute(
            """INSERT INTO streams (key, run, attempt, launch, rank, world_size, start_step,
                environment, started, last_seen, baseline, is_relayed)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            *(hello.stream, run, attempt, hello.launch, hello.rank, hello.world_size),
            *(hello.start_step, json.dumps(hello.environment), started, now),
            *(hello.baseline, hello.relayed),
        )

    def save_progress(self, streams: Iterable[StreamRow]) -> None:
        changes = ", ".join(f"{name} = ?" for name in _PROGRESS)
        self._database.execute_many(
            f"UPDATE streams SET {changes}, is_followed = 1 WHERE number = ?",
            map(attrgetter(*_PROGRESS, "number"), streams),
        )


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
            row = GapRow(stream, gap.reason, gap.first_step, gap.last_step, gap.records)
            self._database.save("gaps", row)

    def gaps(self, run: int, limit: int) -> list[GapRow]:
        rest = "WHERE stream IN (SELECT number FROM streams WHERE run = ?) ORDER BY rowid LIMIT ?"
        return self._database.select(GapRow, "gaps", rest, run, limit)

    def dropped(self, run: int) -> dict[str, int]:
        statement = """SELECT reason, total(records) FROM gaps
            WHERE stream IN (SELECT number FROM streams WHERE run = ?) GROUP BY reason"""
        return {reason: int(count) for reason, count in self._database.execute(statement, run)}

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


def _existing(rows: list[_Row]) -> list[_Row]:
    if not rows:
        raise DeletedError
    return rows
