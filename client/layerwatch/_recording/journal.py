"""The meeting point of the host's threads, which write pages, and the sender, which takes them."""

import threading
from collections import Counter, deque
from collections.abc import Callable

from layerwatch._base.text import as_name
from layerwatch._recording.meter import Meter
from layerwatch._recording.page import ENTRY_WIDTH, Page
from layerwatch_proto import limits
from layerwatch_proto.messages import CheckNote, Gap, RecordKind, Series, Skip

# Sizes count numbers held, of which an entry takes about this many with its row.
_NUMBERS_PER_ENTRY = 32
_PAGE_NUMBERS = 1 << 20
_BACKLOG_NUMBERS = 1 << 24


class Journal:
    """Hold `lock` to use `meter` and `page`, or to add a series."""

    def __init__(self) -> None:
        # Reentrant, because a signal handler may log or close in the middle of a hook.
        self.lock = threading.RLock()
        self.meter = Meter()
        self.on_backlog: Callable[[], None] = lambda: None
        self.page = Page()
        # Only ever appended to, so the sender reads it without the lock.
        self.series: list[Series] = []
        self._backlog: deque[tuple[Page, int]] = deque()
        self._backlog_numbers = 0
        self.sealed = 0
        self._taken = 0
        self._spent: list[Page] = []
        self._gaps: list[Gap] = []
        self._checks: list[CheckNote] = []
        self._skips: Counter[tuple[str, str, RecordKind, str]] = Counter()

    def add_series(self, series: Series) -> int | None:
        if len(self.series) >= limits.SERIES_PER_RUN:
            return None
        self.series.append(series)
        return len(self.series) - 1

    def skip(self, reason: str, layer: str, kind: RecordKind, tensor: str) -> None:
        with self.lock:
            self._skips[reason, layer, kind, tensor] += 1

    def note_check(self, note: CheckNote) -> None:
        with self.lock:
            self._checks.append(note)
        self.on_backlog()

    def take_checks(self) -> list[CheckNote]:
        with self.lock:
            notes, self._checks = self._checks, []
        return notes

    def seal_if_full(self) -> None:
        entries = len(self.page.entries) // ENTRY_WIDTH
        if entries * _NUMBERS_PER_ENTRY + self.meter.sampled_values > _PAGE_NUMBERS:
            self.seal()

    def seal(self) -> int:
        """Close the open page, and return the number of pages closed so far.

        With work on a device, only the host's threads may call this.
        """
        with self.lock:
            page, self.page = self.page, Page()
            size = len(page) * _NUMBERS_PER_ENTRY + self.meter.sampled_values
            if self.meter.has_device_work:
                # Freeing pinned memory calls the driver, which the sender must never do.
                self._spent.clear()
            try:
                page.readings = self.meter.seal()
            except Exception:
                self.drop(page, "internal error")
                raise
            if self._backlog and self._backlog_numbers + size > _BACKLOG_NUMBERS:
                self.drop(page, "sender too slow")
            elif page.entries or page.finished_requests:
                self._backlog.append((page, size))
                self._backlog_numbers += size
                self.sealed += 1
                if self._backlog_numbers > _BACKLOG_NUMBERS // 4:
                    self.on_backlog()
            return self.sealed

    def take(self) -> tuple[list[Page], int]:
        """For the sender: the pages whose results are in, and the number taken so far."""
        with self.lock:
            if (
                self.page.entries or self.page.finished_requests
            ) and not self.meter.has_device_work:
                self.seal()
            pages = []
            while self._backlog and self._backlog[0][0].is_ready():
                page, size = self._backlog.popleft()
                self._backlog_numbers -= size
                pages.append(page)
            self._spent += [page for page in pages if page.used_device()]
            self._taken += len(pages)
            return pages, self._taken

    def take_losses(self) -> tuple[list[Gap], list[Skip]]:
        with self.lock:
            gaps, self._gaps = self._gaps, []
            skips, self._skips = self._skips, Counter()
        return gaps, [
            Skip(as_name(reason), as_name(layer), kind, as_name(tensor), count)
            for (reason, layer, kind, tensor), count in skips.items()
        ]

    def drop(self, page: Page, reason: str) -> None:
        if page.entries:
            with self.lock:
                self._gaps.append(Gap(reason, *page.steps(), len(page)))
