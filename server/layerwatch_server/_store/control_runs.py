"""The control database's tables for runs and their streams."""

import json
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

from layerwatch_proto import limits
from layerwatch_server._store.rows import RunRow, StreamRow
from layerwatch_server._store.sqlite import Tables, among, listed

_Row = TypeVar("_Row")
_OF_RUNS = ("alerts", "calls", "skips", "layers", "series", "configs", "streams")
# Of a stream: the detectors are still to hear of it.
IS_ATTENDED = "(is_followed AND (outcome IS NULL OR judged < seq))"
_PROGRESS = (
    "last_seen",
    "seq",
    "judged",
    "first_step",
    "first_taken",
    "last_step",
    "own_recorded",
    "skipped_steps",
    "outcome",
    "detail",
    "is_relayed",
    "cost",
)


class DeletedError(LookupError):
    """A run was deleted while it was being read."""


class Runs(Tables):
    """The statements about runs and their streams."""

    def find(self, run_id: str) -> RunRow | None:
        return next(iter(self._database.select(RunRow, "runs", "WHERE id = ?", run_id)), None)

    def asked_as(self, run_id: str) -> list[RunRow]:
        """The run with this id, and then those whose jobs asked for it and were given another."""
        rest = "WHERE id = ?1 OR asked_id = ?1 ORDER BY id != ?1, number"
        return self._database.select(RunRow, "runs", rest, run_id)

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
                f"DELETE FROM baseline_marks WHERE stream IN ({streams})",
                f"DELETE FROM batch_notes WHERE stream IN ({streams})",
                f"DELETE FROM monitors WHERE stream IN ({streams})",
                f"DELETE FROM unchecked_streams WHERE stream IN ({streams})",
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
        for table in ("streams", "configs", "layers", "alerts"):
            self._database.execute(
                f"UPDATE {table} SET attempt = -1 - attempt WHERE run = ? AND attempt >= ?",
                *(run, attempt),
            )
            self._database.execute(
                f"UPDATE {table} SET attempt = -attempt WHERE run = ? AND attempt < 0", run
            )

    def save(self, run: RunRow) -> int:
        return self._database.save("runs", run)

    def save_config(self, run: int, attempt: int, config: str) -> None:
        self._database.execute("REPLACE INTO configs VALUES (?, ?, ?)", run, attempt, config)

    def config(self, run: int, attempt: int) -> str | None:
        statement = "SELECT config FROM configs WHERE run = ? AND attempt = ?"
        return next((text for (text,) in self._database.execute(statement, run, attempt)), None)

    def find_stream(self, key: str) -> StreamRow | None:
        return next(iter(self._database.select(StreamRow, "streams", "WHERE key = ?", key)), None)

    def streams(self, run: int) -> list[StreamRow]:
        rest = "WHERE run = ? ORDER BY attempt, rank"
        return _existing(self._database.select(StreamRow, "streams", rest, run))

    def noted_batches(self) -> dict[int, int]:
        """The number of each stream's last one."""
        return dict(self._database.execute("SELECT number, seq FROM streams"))

    def followed_streams(self) -> list[StreamRow]:
        return self._database.select(StreamRow, "streams", f"WHERE {IS_ATTENDED}")

    def stop_following(self, stream: int) -> None:
        self._database.execute("UPDATE streams SET is_followed = 0 WHERE number = ?", stream)

    def add_stream(self, stream: StreamRow) -> StreamRow:
        stream.number = self._database.save("streams", stream)
        return stream

    def unchecked_streams(self) -> list[StreamRow]:
        rest = "WHERE number IN (SELECT stream FROM unchecked_streams)"
        return self._database.select(StreamRow, "streams", rest)

    def save_first_step(self, stream: int, step: int | None) -> None:
        with self._database.transaction():
            self._database.execute(
                "UPDATE streams SET first_step = ? WHERE number = ?", step, stream
            )
            self._database.execute("DELETE FROM unchecked_streams WHERE stream = ?", stream)

    def save_environment(self, stream: StreamRow) -> None:
        statement = "UPDATE streams SET environment = ? WHERE number = ?"
        self._database.execute(statement, stream.environment, stream.number)

    def save_progress(self, streams: Iterable[StreamRow]) -> None:
        changes = ", ".join(f"{name} = ?" for name in _PROGRESS)
        self._database.execute_many(
            f"UPDATE streams SET {changes}, is_followed = 1 WHERE number = ?",
            map(attrgetter(*_PROGRESS, "number"), streams),
        )


def _existing(rows: list[_Row]) -> list[_Row]:
    if not rows:
        raise DeletedError
    return rows
