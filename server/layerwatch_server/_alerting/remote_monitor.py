"""One live stream's detectors, as the ingest thread sees them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from layerwatch_proto.messages import Detail, Mode
from layerwatch_proto.parts import Parts
from layerwatch_server._alerting.attempt import AttemptAlerts
from layerwatch_server._alerting.detector import Settings
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.inputs.reference import Reference
from layerwatch_server._alerting.monitor import Monitor, compares_ranks
from layerwatch_server._alerting.workers.host import Answer, BatchNotes, Times
from layerwatch_server._alerting.workers.pool import Guest, Then, Worker
from layerwatch_server._store.alert_rows import BaselineMark
from layerwatch_server._store.records import StoredParts

_KEYS = itertools.count()
# With this much waiting for the worker, the stream's connection lets others have their turn.
_MOST_BATCHES, _MOST_ROWS = 64, 16_384


class RemoteMonitor:
    """Asks the monitor in a worker, and adds what the comparisons with other ranks find here.

    Each `then` is called later, in the order of the requests, unless it has been closed by then.
    """

    def __init__(
        self,
        worker: Worker,
        guest: Guest,
        attempt: AttemptAlerts,
        comparing: Monitor,
        progressed_at: Callable[[], float],
    ) -> None:
        self.comparing = comparing
        # The last batch that it has been sent.
        self.seq = comparing.seq
        self._worker = worker
        self._guest = guest
        self._attempt = attempt
        self._progressed_at = progressed_at
        self._key = next(_KEYS)
        self._waiting = self._waiting_rows = 0
        self._is_closed = self._has_peers = False

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    @property
    def is_busy(self) -> bool:
        return self._waiting >= _MOST_BATCHES or self._waiting_rows >= _MOST_ROWS

    def open(
        self,
        place: tuple[Mode, int, int, int],
        saved: bytes | None,
        marks: list[BaselineMark],
        reference: Reference | None,
    ) -> None:
        self._has_peers = place[-1] > 1
        self._worker.guests[self._guest] = self._attempt.key
        self._describe()
        self._worker.ask("open", self._key, self._attempt.key, place, saved, [*marks], reference)

    def use(self, chosen: Mapping[str, Settings], then: Then, before: Callable[[], None]) -> None:
        """`before` is called when all earlier requests have been answered."""
        shared = {name: each for name, each in chosen.items() if compares_ranks(name, each)}

        def prepare() -> None:
            self.comparing.use(shared)
            before()

        own = {name: each for name, each in chosen.items() if name not in shared}
        self._ask("use", own, then=then, before=prepare)

    def feed(
        self,
        seq: int,
        stored: StoredParts,
        details: Sequence[Detail],
        notes: BatchNotes,
        times: Times | None,
        then: Then,
    ) -> None:
        self._describe()
        # Histograms are not judged, and only ranks are compared by their shards.
        origins = stored.origins if self._has_peers else stored.origins[:0]
        self.seq, stored = seq, StoredParts(Parts(stored.parts.rows), origins)
        self._ask("feed", seq, stored, details, notes, times, then=then, rows=len(stored.parts))
        self._worker.flush(self._guest)

    def tick(self, times: Times, then: Then) -> None:
        self._ask("tick", times, then=then)

    def mark(self, mark: BaselineMark, then: Then) -> None:
        self._ask("mark", mark, then=then)

    def save(self, then: Then) -> None:
        self._ask("save", then=then)

    def list_findings(self, then: Callable[[list[Change]], None]) -> None:
        def add_own(answer: Answer) -> None:
            then([*answer.findings, *self.comparing.findings()])

        self._ask("list_findings", then=add_own)

    def close(self) -> None:
        self._is_closed, worker = True, self._worker
        attempt = worker.guests.pop(self._guest)
        is_last = attempt not in worker.guests.values()
        if is_last:
            del worker.told[attempt]
        worker.ask("close", self._key, attempt if is_last else None)

    def _ask(
        self,
        name: str,
        *arguments: object,
        then: Then,
        rows: int = 0,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        def take(answer: Answer) -> None:
            self._waiting, self._waiting_rows = self._waiting - 1, self._waiting_rows - rows
            if not self._is_closed:
                before()
                comparing = self.comparing
                comparing.follow(answer.seq, answer.step, self._progressed_at(), answer.digests)
                changes = sorted(answer.changes + comparing.take_changes(), key=attrgetter("step"))
                then(answer._replace(changes=changes))

        self._waiting, self._waiting_rows = self._waiting + 1, self._waiting_rows + rows
        self._worker.ask(name, self._key, *arguments, then=take)

    def _describe(self) -> None:
        """Tell the worker of the series and the layers that are new to it."""
        attempt, layout = self._attempt, self._attempt.layout
        known, now = (
            self._worker.told.get(attempt.key),
            (len(layout.series), len(attempt.described)),
        )
        if known != now:
            names = layout.layers if known is None else dict.fromkeys(attempt.described[known[1] :])
            series = layout.series[known[0] if known else 0 :]
            self._worker.ask("describe", attempt.key, series, [layout.layers[x] for x in names])
            self._worker.told[attempt.key] = now
