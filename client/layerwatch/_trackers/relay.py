"""Passes a run's news on to one tracker, on a thread of its own."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller

from layerwatch._base.notices import Notices, one_line
from layerwatch._base.text import as_text
from layerwatch._base.worker import Worker
from layerwatch._trackers.summary import LatestSample
from layerwatch._trackers.tracker import Tracker
from layerwatch_proto import tickets
from layerwatch_proto.masking import masked_text
from layerwatch_proto.messages import AlertNote, Series
from layerwatch_proto.parts import Parts

_SUMMARY_SECONDS = 10.0
_MOST_WAITING = 100
# The longest that a run's end waits for it.
_CLOSE_SECONDS, _LOOK_SECONDS = 5.0, 0.5
_Job = Callable[[Tracker], None]


class Relay:
    """The sender thread tells it everything. What the tracker has no room for is left out."""

    def __init__(
        self, name: str, tracker: Tracker, series: Sequence[Series], rank: int, notices: Notices
    ) -> None:
        # The address or the id of the tracker's run, once it is known.
        self.their_run: str | None = None
        self._name = name
        self._tracker = tracker
        self._notices = notices
        # Usually only the first rank has a tracker.
        self._is_expected = rank == 0
        self._sample = LatestSample(series)
        self._worker = Worker("layerwatch-tracker", _MOST_WAITING)
        self._link: tuple[str, str | None] | None = None
        self._summarized_at = -_SUMMARY_SECONDS
        self._is_open = self._is_closed = False
        # The worker's: what has come before the tracker had an active run.
        self._early: list[_Job] = []

    def link(self, run_id: str, dashboard: str | None) -> None:
        url = dashboard and tickets.link(dashboard, run_id, None)
        if self._link != (run_id, url):
            self._link = run_id, url
            self._submit(methodcaller("link", run_id, url))

    def alert(self, note: AlertNote) -> None:
        self._submit(methodcaller("alert", note))

    def add(self, parts: Parts, is_flush: bool) -> None:
        self._sample.add(parts, is_flush)
        is_due = is_flush or time.monotonic() > self._summarized_at + _SUMMARY_SECONDS
        if is_due and (summary := self._sample.take()) is not None:
            self._summarized_at = time.monotonic()
            self._submit(methodcaller("summarize", summary), can_wait=False)

    def look_for_run(self) -> None:
        """Before the run's last batch, which carries the link to one that has only just begun."""
        if self.their_run is None and not self._is_closed:
            self._submit(lambda tracker: None, can_wait=False, size=0)
            self._worker.wait(time.monotonic() + _LOOK_SECONDS)

    def close(self, deadline: float | None) -> None:
        """On the program's thread, once the run's last alerts have come. None does not wait."""
        if self._is_closed:
            return
        self._submit(methodcaller("close"), can_wait=False, size=0)
        self._is_closed = True
        if deadline is None:
            return
        if not self._worker.wait(min(deadline, time.monotonic() + _CLOSE_SECONDS)):
            self._warn("it has not taken everything in time")
        elif not self._is_open and self._is_expected:
            self._warn("the program has had no active run there")

    def _submit(self, job: _Job, can_wait: bool = True, size: int = 1) -> None:
        if not (self._is_closed or self._worker.submit(partial(self._do, job, can_wait), size)):
            self._warn("it is too slow, and misses some news")

    def _do(self, job: _Job, can_wait: bool) -> None:
        try:
            self._is_open = self._is_open or self._tracker.open(self._note_link, self._warn)
            if not self._is_open:
                self._early += [job] * (can_wait and len(self._early) < _MOST_WAITING)
                return
            jobs, self._early = [*self._early, job], []
            for each in jobs:
                each(self._tracker)
        except Exception as error:
            self._warn(f"{type(error).__name__}: {error}")

    def _note_link(self, link: str) -> None:
        self.their_run = as_text(link)

    def _warn(self, cause: str) -> None:
        said = f"{self._name} may lack alerts or summaries: {masked_text(cause)}"
        self._notices.warn(f"tracker {self._name}", one_line(said))
