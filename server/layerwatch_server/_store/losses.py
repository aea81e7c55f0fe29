"""Finds the batches that the control store has noted and the record store lacks, as gaps.

After a crash between the two commits, the client sends them again, and the gap closes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from layerwatch_proto.messages import LOST, Gap
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.control_batches import BatchRow, LostRow
from layerwatch_server._store.damage import GIVEN_UP
from layerwatch_server._store.records import RecordStore


class _Accounts:
    """What the control store has noted of some streams, to hold against the record store."""

    def __init__(
        self, control: ControlStore, records: RecordStore, runs: Mapping[int, int]
    ) -> None:
        self._control, self._records, self._runs = control, records, runs
        self._older = {row.stream: row for row in control.batches.older(runs)}
        self._recent: dict[int, list[BatchRow]] = defaultdict(list)
        for batch in control.batches.recent(runs):
            self._recent[batch.stream].append(batch)
        self.known: dict[int, list[LostRow]] = defaultdict(list)
        for row in control.batches.lost():
            self.known[row.stream].append(row)

    def lacking(self, stream: int) -> list[LostRow]:
        """The batches past its watermark, but for those that have been given up."""
        mark, final = self._records.watermark(stream), [r for r in self.known[stream] if r.is_final]
        since = mark.seq + 1

        def is_lacking(seq: int) -> bool:
            return not (mark.covers(seq) or any(r.first_seq <= seq <= r.seq for r in final))

        found = [
            LostRow(stream, b.seq, b.seq, b.first_step, b.last_step, b.records or 0, since)
            for b in self._recent[stream]
            if is_lacking(b.seq)
        ]
        if (older := self._older.get(stream)) and is_lacking(older.seq):
            steps = self._stored(stream)[1]
            first = older.first_step if steps is None else steps + 1
            count = self.unexplained(stream, [*final, *found])
            if count or first <= older.last_step:
                span = (min(first, older.last_step), older.last_step)
                found.append(LostRow(stream, since, older.seq, *span, count, since))
        return found

    def unexplained(self, stream: int, lost: Collection[LostRow]) -> int:
        """How many records are neither stored nor in a gap. 0 if that cannot be known."""
        counts, run = [batch.records for batch in self.noted(stream)], self._runs[stream]
        if None in counts or self._control.runs.numbered(run).thinned is not None:
            return 0
        gaps = [gap for gap in self._control.notes.gaps(run, -1) if gap.stream == stream]
        explained = sum(gap.records for gap in gaps if gap.reason == GIVEN_UP)
        explained += sum(row.records for row in lost)
        return max(sum(filter(None, counts)) - explained - self._stored(stream)[0], 0)

    def noted(self, stream: int) -> list[BatchRow]:
        return [*filter(None, [self._older.get(stream)]), *self._recent[stream]]

    def _stored(self, stream: int) -> tuple[int, int | None]:
        """Its number of records, and its last step."""
        spans = self._records.spans(("parts", self._runs[stream]))
        spans = spans[spans["stream"] == stream]
        return int(spans["rows"].sum()), max(spans["last_step"].tolist(), default=None)


def note_losses(control: ControlStore, records: RecordStore, runs: Mapping[int, int]) -> list[str]:
    """Describes those that are news. `runs` has the run of each stream."""
    noted = control.runs.noted_batches()
    behind = {n: run for n, run in runs.items() if records.watermark(n).seq < noted[n]}
    accounts = _Accounts(control, records, behind)
    found = {stream: accounts.lacking(stream) for stream in behind}
    lost = {row for rows in found.values() for row in rows}
    awaited = {row for rows in accounts.known.values() for row in rows if not row.is_final}
    if lost != awaited:
        control.batches.await_only(lost)
    news = {stream: rows for stream, rows in found.items() if set(rows) - awaited}
    return list(_described(control, news, runs))


def note_holes(control: ControlStore, records: RecordStore, runs: Mapping[int, int]) -> None:
    """For a store that was pieced together, and may lack records before its watermarks too."""
    accounts = _Accounts(control, records, runs)
    for stream in runs:
        if count := accounts.unexplained(stream, accounts.known[stream]):
            noted = accounts.noted(stream)
            steps = (min(b.first_step for b in noted), max(b.last_step for b in noted))
            control.notes.add_gaps(stream, [Gap(GIVEN_UP, *steps, count)])


def note_stand_in(
    control: ControlStore, stream: int, seqs: tuple[int, int], gaps: list[Gap], step: int
) -> list[Gap]:
    """Takes a batch that stands for others, and gives the gaps that are left to be added.

    `step` is the first that the stream has yet to record.
    """
    if len(gaps) == 1 and (gap := gaps[0]).reason == LOST and gap.records:
        span = (gap.first_step, gap.last_step, gap.records)
        control.batches.replace(LostRow(stream, *seqs, *span, seqs[0], is_final=True))
        return []
    control.batches.give_up(stream, *seqs)
    return [gap if gap.records else _begun_at(gap, step) for gap in gaps]


def _begun_at(gap: Gap, step: int) -> Gap:
    """A client that has no count does not know where the gap begins either."""
    first = min(max(gap.first_step, step - 1), step)
    return replace(gap, first_step=first) if first <= gap.last_step else gap


def _described(
    control: ControlStore, lost: Mapping[int, list[LostRow]], runs: Mapping[int, int]
) -> Iterator[str]:
    by_run: dict[int, list[LostRow]] = defaultdict(list)
    for stream, rows in lost.items():
        by_run[runs[stream]] += rows
    for run, rows in by_run.items():
        is_counted = all(row.records for row in rows)
        count = f"{sum(row.records for row in rows):,}" if is_counted else "the"
        steps = f"{min(r.first_step for r in rows)} to {max(r.last_step for r in rows)}"
        yield f"{count} records of steps {steps} of the run {control.runs.numbered(run).id!r}"
