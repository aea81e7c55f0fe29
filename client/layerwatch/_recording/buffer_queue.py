"""Where the program's threads, which fill buffers, meet the sender, which takes them."""

import threading
from collections import Counter, deque
from collections.abc import Callable

from layerwatch._base.text import as_name
from layerwatch._kernels.reducer import Reducer
from layerwatch._kernels.transfer import free_spent_downloads
from layerwatch._recording.buffer import RecordBuffer
from layerwatch._steps.moment import Moment
from layerwatch_proto.messages import CheckNote, Gap, RecordKind, Skip

# Sizes count numbers held. With its row, an entry takes 32, which is this many for each half.
_NUMBERS_PER_ITEM = 16
_BUFFER_NUMBERS = 1 << 20
_QUEUE_NUMBERS = 1 << 24
# What a number in a buffer comes to, with the other buffers that wait and the sender's copies.
_BYTES_PER_NUMBER, _FEWEST_NUMBERS = 256, 1 << 16
_GIVE_WAY_SECONDS, _MOST_WAITS = 0.05, 16


class BufferQueue:
    """The open buffer, the sealed ones, and the notes that travel beside them.

    Hold `lock` to use `open` or `reducer`.
    """

    def __init__(
        self, histograms_every: int, wake_sender: Callable[[], None], most_bytes: int | None = None
    ) -> None:
        """With `most_bytes`, as in serving, `give_way` keeps what waits well within that."""
        # Reentrant, because a signal handler may log or close in the middle of a hook.
        self.lock = threading.RLock()
        self.reducer = Reducer()
        self.open = RecordBuffer()
        self.sealed = 0
        # With this many items among its entries, a buffer is full.
        self.most_items = _BUFFER_NUMBERS // _NUMBERS_PER_ITEM
        self._histograms_every = histograms_every
        # Whether the step with this index gets histograms out of turn.
        self.is_extra: Callable[[int], bool] = lambda index: False
        self._most_numbers, self._most_waiting = _BUFFER_NUMBERS, _QUEUE_NUMBERS
        if most_bytes is not None:
            numbers = most_bytes // _BYTES_PER_NUMBER
            self._most_numbers = min(max(numbers, _FEWEST_NUMBERS), _BUFFER_NUMBERS)
            self.most_items = self._most_numbers // _NUMBERS_PER_ITEM
            self._most_waiting = self._most_numbers * (_QUEUE_NUMBERS // _BUFFER_NUMBERS)
        # Set while the sender has no full buffer to see to.
        self._is_abreast = threading.Event()
        self._is_abreast.set()
        self._gives_way = most_bytes is not None
        # How often it has given way since the sender last built. Past a few, that does not help.
        self._waits = 0
        # Whether the sender should not wait for its usual time.
        self.is_urgent = False
        self._wake_sender = wake_sender
        self._waiting: deque[tuple[RecordBuffer, int]] = deque()
        self._waiting_numbers = self._taken = 0
        self._gaps: list[Gap] = []
        self._checks: list[CheckNote] = []
        self._skips: Counter[tuple[str, str, RecordKind, str]] = Counter()

    @property
    def has_news(self) -> bool:
        has_notes = bool(self._gaps or self._checks or self._skips)
        return has_notes or bool(self.open.entries or self.open.notes or self._waiting)

    def begin(self, moment: Moment) -> RecordBuffer:
        """The open buffer, whose next entries belong to this moment."""
        buffer, every = self.open, self._histograms_every
        if moment is not buffer.moment:
            buffer.moment = moment
            buffer.moments.append((moment, len(buffer.entries)))
            buffer.has_histograms = every > 0 and (
                moment.is_validation or moment.index % every == 0 or self.is_extra(moment.index)
            )
        return buffer

    def skip(self, reason: str, layer: str, kind: RecordKind, tensor: str) -> None:
        with self.lock:
            self._skips[reason, layer, kind, tensor] += 1

    def note_check(self, note: CheckNote) -> None:
        with self.lock:
            self._checks.append(note)
        self._hurry()

    def seal_if_full(self) -> None:
        if (
            len(self.open.entries) * _NUMBERS_PER_ITEM + self.reducer.sampled_values
            > self._most_numbers
        ):
            self.seal()
            if self._gives_way and len(self._waiting) > 1 and not self._waiting[0][0].downloads:
                self._is_abreast.clear()
                self._hurry()

    def give_way(self) -> None:
        """Call without the lock. A loop of mere Python starves the sender, which needs the GIL."""
        if not self._is_abreast.is_set():
            self._waits += 1
            self._is_abreast.wait(_GIVE_WAY_SECONDS if self._waits <= _MOST_WAITS else 0)
            self._is_abreast.set()

    def note_built(self) -> None:
        self._waits = 0
        if len(self._waiting) <= 1:
            self._is_abreast.set()

    def seal(self) -> int:
        """Close the open buffer, and return the number closed so far.

        With work on a device, only the program's threads may call this.
        """
        with self.lock:
            buffer, self.open = self.open, RecordBuffer()
            size = len(buffer.entries) * _NUMBERS_PER_ITEM + self.reducer.sampled_values
            try:
                buffer.results = self.reducer.seal()
            except Exception:
                self.drop(buffer, "internal error")
                raise
            if buffer.is_empty:
                self.drop(buffer, "")
            elif size and self._waiting and self._waiting_numbers + size > self._most_waiting:
                self.drop(buffer, "sender too slow")
            else:
                self._waiting.append((buffer, size))
                self._waiting_numbers += size
                self.sealed += 1
                if self._waiting_numbers > self._most_waiting // 4:
                    self._hurry()
            return self.sealed

    def restart(self, step: int) -> None:
        """What follows belongs to a new attempt, which begins at this step."""
        with self.lock:
            self.seal()
            # In a buffer of its own, which has no size, and so is never dropped.
            self.open.restart_at = step
            self.seal()

    def take(self) -> tuple[list[RecordBuffer], int]:
        """For the sender: buffers of one attempt that are ready, and the number taken so far."""
        with self.lock:
            self.is_urgent = False
            if not (self.open.is_empty or self.reducer.has_device_work):
                self.seal()
            taken: list[RecordBuffer] = []
            while self._waiting and (buffer := self._waiting[0][0]).is_ready():
                if taken and buffer.restart_at is not None:
                    self._hurry()
                    break
                self._waiting_numbers -= self._waiting.popleft()[1]
                taken.append(buffer)
            self._taken += len(taken)
            return taken, self._taken

    def take_notes(self) -> tuple[list[Gap], list[Skip], list[CheckNote]]:
        with self.lock:
            gaps, skips, checks = self._gaps, self._skips, self._checks
            self._gaps, self._skips, self._checks = [], Counter(), []
        named = [
            Skip(as_name(reason), as_name(layer), kind, as_name(tensor), count)
            for (reason, layer, kind, tensor), count in skips.items()
        ]
        return gaps, named, checks

    def drop(self, buffer: RecordBuffer, reason: str) -> None:
        for download in buffer.downloads:
            download.discard()
        if buffer.entries:
            with self.lock:
                self._gaps.append(Gap(reason, *buffer.steps(), len(buffer)))

    def release_devices(self) -> None:
        """Call on one of the program's threads, once nothing more is to be measured."""
        with self.lock:
            if not self.reducer.has_device_work and self.open.is_empty:
                self.reducer.release()
        free_spent_downloads()

    def discard(self) -> None:
        """The sender has stopped, and will take nothing more."""
        with self.lock:
            while self._waiting:
                self.drop(self._waiting.popleft()[0], "closed")

    def _hurry(self) -> None:
        self.is_urgent = True
        self._wake_sender()
