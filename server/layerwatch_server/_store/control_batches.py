"""The control database's tables for what each batch held, and for those that were lost."""

import json
from collections.abc import Collection, Iterable

from msgspec import Struct

from layerwatch_server._store.sqlite import Tables

# So many batches are remembered one by one, over all streams. That is a few MB.
_KEPT, _FOLDED_AT_ONCE = 1 << 17, 1 << 12
_OF_STREAMS = "WHERE stream IN (SELECT value FROM json_each(?))"
_OVERLAPPING = "WHERE stream = ? AND seq >= ? AND first_seq <= ?"
_TABLES = ("batches", "older_batches", "lost_batches", "damage")


class BatchRow(Struct, frozen=True):
    """The steps and the number of records in a batch, or in all of a stream's older batches."""

    stream: int
    seq: int
    first_step: int
    last_step: int
    records: int | None


class LostRow(Struct, frozen=True):
    """Consecutive batches that the record store lacks, as the table `lost_batches` holds them."""

    stream: int
    first_seq: int
    seq: int
    first_step: int
    last_step: int
    # 0 if it is not known.
    records: int
    since_seq: int
    is_final: bool = False


class Batches(Tables):
    """The statements about what batches held, and which of them the record store lacks."""

    def add(self, stream: int, seq: int, first_step: int, last_step: int, records: int) -> None:
        values = (stream, seq, first_step, last_step, records)
        row = self._database.execute(
            "INSERT INTO batches VALUES (?, ?, ?, ?, ?)", *values
        ).lastrowid
        if row and row % _FOLDED_AT_ONCE == 0:
            self._fold(row - _KEPT)

    def recent(self, streams: Collection[int]) -> list[BatchRow]:
        return self._database.select(BatchRow, "batches", _OF_STREAMS, json.dumps(list(streams)))

    def older(self, streams: Collection[int]) -> list[BatchRow]:
        wanted = json.dumps(list(streams))
        return self._database.select(BatchRow, "older_batches", _OF_STREAMS, wanted)

    def lost(self) -> list[LostRow]:
        return self._database.select(LostRow, "lost_batches", "")

    def await_only(self, lost: Iterable[LostRow]) -> None:
        """In place of all that are not final."""
        with self._database.transaction():
            self._database.execute("DELETE FROM lost_batches WHERE NOT is_final")
            for row in lost:
                self._database.save("lost_batches", row)

    def note_resent(self, stream: int, seq: int) -> None:
        statement = "DELETE FROM lost_batches WHERE stream = ? AND seq <= ? AND NOT is_final"
        self._database.execute(statement, stream, seq)

    def give_up(self, stream: int, first_seq: int, seq: int) -> None:
        """The client no longer has these either."""
        statement = f"UPDATE lost_batches SET is_final = 1 {_OVERLAPPING}"
        self._database.execute(statement, stream, first_seq, seq)

    def give_up_one(self, stream: int, seq: int) -> None:
        """It had records, and has come again with only a gap."""
        statement = """UPDATE lost_batches SET is_final = 1
            WHERE stream = ?1 AND seq = ?2 AND first_seq = ?2"""
        self._database.execute(statement, stream, seq)

    def replace(self, lost: LostRow) -> None:
        """In place of what was known of those batches."""
        place = (lost.stream, lost.first_seq, lost.seq)
        self._database.execute(f"DELETE FROM lost_batches {_OVERLAPPING}", *place)
        self._database.save("lost_batches", lost)

    def forget_deleted(self) -> None:
        for table in _TABLES:
            statement = f"DELETE FROM {table} WHERE stream NOT IN (SELECT number FROM streams)"
            self._database.execute(statement)

    def _fold(self, last_row: int) -> None:
        self._database.execute(
            """INSERT INTO older_batches
                SELECT stream, max(seq), min(first_step), max(last_step), sum(records)
                FROM batches WHERE rowid <= ? GROUP BY stream
            ON CONFLICT DO UPDATE SET seq = excluded.seq, records = records + excluded.records,
                first_step = min(first_step, excluded.first_step),
                last_step = max(last_step, excluded.last_step)""",
            last_row,
        )
        self._database.execute("DELETE FROM batches WHERE rowid <= ?", last_row)
