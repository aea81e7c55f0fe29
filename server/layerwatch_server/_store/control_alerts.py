"""The control database's tables for alerts, their rules, and their delivery."""

import json
from collections.abc import Collection

from layerwatch_server._store.alert_rows import (
    AlertRow,
    BaselineMark,
    DestinationRow,
    EventRow,
    SilenceRow,
    ToldRow,
    UnattendedAttempt,
)
from layerwatch_server._store.control_runs import IS_ATTENDED
from layerwatch_server._store.rows import StreamRow
from layerwatch_server._store.sqlite import Tables, among, listed

ORDERLY_ENDS = ("finished", "preempted")
_ENDED_WELL = f"ifnull(outcome, '') IN {ORDERLY_ENDS}"


class Alerts(Tables):
    """The statements about alerts, their log of events, and the monitors' saved state."""

    def matching(
        self,
        run: int | None,
        firing: bool | None,
        projects: Collection[str] | None = None,
        from_id: int = 0,
        limit: int = -1,
        is_descending: bool = False,
        resolution: str | None = None,
    ) -> list[AlertRow]:
        of_run = "?1 IS NULL" if run is None else "run = ?1"
        beyond, order = ("<=", "DESC") if is_descending else (">=", "ASC")
        rest = f"""WHERE {of_run} AND (?2 IS NULL OR (resolved IS NULL) = ?2) AND id {beyond} ?4
            AND (?3 IS NULL OR run IN (SELECT number FROM runs WHERE {among("project", 3)}))
            AND (?6 IS NULL OR json_extract(shown, '$.resolution') = ?6)
            ORDER BY id {order} LIMIT ?5"""
        values = (run, firing, listed(projects), from_id, limit, resolution)
        return self._database.select(AlertRow, "alerts", rest, *values)

    def counts(self, run: int) -> dict[str, dict[str, int]]:
        """By severity: all of a run's alerts, those that fire, and those that did to its end."""
        statement = """SELECT json_extract(shown, '$.severity'), count(*), sum(resolved IS NULL),
                sum(json_extract(shown, '$.resolution') IS 'run_ended')
            FROM alerts WHERE run = ? GROUP BY 1"""
        rows = self._database.execute(statement, run).fetchall()
        return {
            name: {row[0]: row[column] for row in rows if row[column]}
            for column, name in enumerate(("raised", "firing", "firing_at_end"), 1)
        }

    def unattended(self) -> list[UnattendedAttempt]:
        statement = f"""SELECT run, attempt, max(last_seen), ifnull(max(last_step), 0),
                min({_ENDED_WELL})
            FROM (SELECT DISTINCT run, attempt FROM alerts WHERE resolved IS NULL)
                JOIN streams USING (run, attempt)
            GROUP BY run, attempt HAVING NOT max({IS_ATTENDED})"""
        return [UnattendedAttempt(*row) for row in self._database.execute(statement).fetchall()]

    def is_last_to_end_well(self, stream: StreamRow) -> bool:
        """Whether all of its attempt's ranks now have, and have been judged to their end."""
        statement = f"""SELECT min({_ENDED_WELL} AND judged >= seq) AND count(*) >= max(world_size)
            FROM streams WHERE run = ? AND attempt = ?"""
        return bool(self._database.execute(statement, stream.run, stream.attempt).fetchone()[0])

    def latest(self, run: int, attempt: int, limit: int) -> list[AlertRow]:
        """Oldest first. Those that fire are chosen before any others."""
        rest = "WHERE run = ? AND attempt = ? ORDER BY resolved IS NULL DESC, id DESC LIMIT ?"
        rows = self._database.select(AlertRow, "alerts", rest, run, attempt, limit)
        return sorted(rows, key=lambda row: row.id or 0)

    def find(self, alert: int) -> AlertRow | None:
        return next(iter(self._database.select(AlertRow, "alerts", "WHERE id = ?", alert)), None)

    def save(self, alert: AlertRow) -> int:
        return self._database.save("alerts", alert)

    def add_event(self, alert: int, event_type: str, time: float, body: object) -> None:
        statement = "INSERT INTO events (alert, type, time, body) VALUES (?, ?, ?, ?)"
        self._database.execute(statement, alert, event_type, time, json.dumps(body))

    def events(self, after: int, limit: int, alert: int | None = None) -> list[EventRow]:
        of_alert = "?3 IS NULL" if alert is None else "alert = ?3"
        rest = f"WHERE id > ?1 AND {of_alert} ORDER BY id LIMIT ?2"
        return self._database.select(EventRow, "events", rest, after, limit, alert)

    def last_event(self) -> int:
        """It may have been deleted with its run."""
        statement = "SELECT ifnull(max(seq), 0) FROM sqlite_sequence WHERE name = 'events'"
        return int(self._database.execute(statement).fetchone()[0])

    def firing_events(self, seen_since: float, up_to: int) -> list[EventRow]:
        """The latest of each alert that fires, in a run that has been heard from since then."""
        rest = """WHERE id IN (
            SELECT (SELECT max(id) FROM events WHERE alert = alerts.id) FROM alerts
            WHERE resolved IS NULL
                AND EXISTS (SELECT 1 FROM streams WHERE run = alerts.run AND last_seen >= ?)
        ) AND id <= ? ORDER BY id"""
        return self._database.select(EventRow, "events", rest, seen_since, up_to)

    def monitor(self, stream: int) -> tuple[bytes, bytes] | tuple[None, None]:
        """The state of its own detectors, and of those that compare it with other ranks."""
        statement = "SELECT state, comparisons FROM monitors WHERE stream = ?"
        return self._database.execute(statement, stream).fetchone() or (None, None)

    def save_monitor(self, stream: int, state: bytes, comparisons: bytes) -> None:
        self._database.execute("REPLACE INTO monitors VALUES (?, ?, ?)", stream, state, comparisons)

    def keep_notes(self, stream: int, seq: int, notes: bytes) -> None:
        self._database.execute("REPLACE INTO batch_notes VALUES (?, ?, ?)", stream, seq, notes)

    def notes(self, stream: int, after_seq: int, last_seq: int) -> list[tuple[int, bytes]]:
        statement = """SELECT seq, notes FROM batch_notes
            WHERE stream = ? AND seq > ? AND seq <= ? ORDER BY seq"""
        return self._database.execute(statement, stream, after_seq, last_seq).fetchall()

    def note_judged(self, stream: int, seq: int) -> None:
        self._database.execute("UPDATE streams SET judged = ? WHERE number = ?", seq, stream)
        self._database.execute("DELETE FROM batch_notes WHERE stream = ? AND seq <= ?", stream, seq)

    def baseline_marks(self, stream: int) -> list[BaselineMark]:
        statement = "SELECT seq, step, action FROM baseline_marks WHERE stream = ? ORDER BY rowid"
        return [BaselineMark(*row) for row in self._database.execute(statement, stream).fetchall()]

    def add_baseline_mark(self, stream: int, mark: BaselineMark) -> None:
        self._database.execute("INSERT INTO baseline_marks VALUES (?, ?, ?, ?)", stream, *mark)

    def drop_monitor(self, stream: int) -> None:
        self._database.execute("DELETE FROM monitors WHERE stream = ?", stream)


class Policies(Tables):
    """The statements about the rules and detector settings that were set over HTTP."""

    def all(self, kind: str) -> list[tuple[tuple[str, str], str]]:
        statement = "SELECT project, name, body FROM policies WHERE kind = ?"
        return [((p, name), body) for p, name, body in self._database.execute(statement, kind)]

    def put(self, kind: str, project: str, name: str, body: str) -> None:
        self._database.execute(
            "REPLACE INTO policies VALUES (?, ?, ?, ?)", kind, project, name, body
        )

    def remove(self, kind: str, project: str, name: str) -> bool:
        statement = "DELETE FROM policies WHERE kind = ? AND project = ? AND name = ?"
        return self._database.execute(statement, kind, project, name).rowcount > 0


class Silences(Tables):
    """The statements about silences."""

    def active(self, now: float) -> list[SilenceRow]:
        return self._database.select(SilenceRow, "silences", "WHERE until > ? ORDER BY id", now)

    def add(self, silence: SilenceRow) -> int:
        return self._database.save("silences", silence)

    def end(self, silence: int, now: float) -> bool:
        statement = "UPDATE silences SET until = ?1 WHERE id = ?2 AND until > ?1"
        return self._database.execute(statement, now, silence).rowcount > 0


class Deliveries(Tables):
    """The statements about each destination's place in the log, and what it has been told."""

    def destination(self, name: str) -> DestinationRow | None:
        rows = self._database.select(DestinationRow, "destinations", "WHERE name = ?", name)
        return next(iter(rows), None)

    def save(self, destination: DestinationRow) -> None:
        self._database.save("destinations", destination)

    def told(self, destination: str, alert: int) -> ToldRow | None:
        statement = """SELECT id, events.alert, type, time, body, findings
            FROM told JOIN events ON id = event WHERE destination = ? AND told.alert = ?"""
        rows = self._database.execute(statement, destination, alert).fetchall()
        return next((ToldRow(EventRow(*event), findings) for *event, findings in rows), None)

    def note_told(self, destination: str, event: EventRow, findings: object) -> None:
        statement = "REPLACE INTO told (destination, alert, event, findings) VALUES (?, ?, ?, ?)"
        self._database.execute(statement, destination, event.alert, event.id, json.dumps(findings))
