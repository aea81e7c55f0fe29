"""Numbered batches that the server has yet to acknowledge: the older on disk, others in memory."""

import math
import time
from collections import deque

from layerwatch._transport.batch_log import BatchLog
from layerwatch._transport.spool import OwnSpool, Spool
from layerwatch._transport.spool_format import EntryKind, SpoolEntry
from layerwatch_proto import codec
from layerwatch_proto.messages import LOST, Batch, Gap

# What Python spends on a queued batch besides its frame.
_OVERHEAD_BYTES = 300
_RETRY_SECONDS = 2.0


class Backlog:
    """One stream's unacknowledged batches, as a spool holds them."""

    def __init__(self, stream: str, spool: Spool, last_seq: int = 0) -> None:
        self.stream = stream
        self.spool = spool
        self.last_seq = last_seq
        self.acknowledged = 0
        self._stand_ins: dict[int, SpoolEntry] = {}
        self._step = 0

    @property
    def bytes(self) -> int:
        return self.spool.bytes

    def after(self, seq: int) -> SpoolEntry | None:
        """What to send next. A gap stands in for batches that are damaged or gone."""
        if seq >= self.last_seq:
            return None
        found = self._stand_ins.get(seq + 1) or self._find(seq + 1)
        if found is None or found.seq > seq + 1:
            last = self.last_seq if found is None else found.seq - 1
            reason = LOST if seq < self.acknowledged else "missing from the spool"
            gaps = self._missing(reason, seq + 1, last, found.first_step if found else 0)
            batch = Batch(self.stream, last, gaps=gaps, first_seq=seq + 1)
            return SpoolEntry(EntryKind.BATCH, codec.encode(batch), last)
        self._step = max(self._step, found.last_step)
        return found if found.frame else self._gap_for(found, "damaged in the spool")

    def take_fresh(self) -> list[SpoolEntry]:
        """The batches that were numbered since the last call."""
        return []

    def acknowledge(self, seq: int) -> None:
        self.acknowledged = max(self.acknowledged, seq)
        self.spool.release(seq)
        self._stand_ins = {key: each for key, each in self._stand_ins.items() if key > seq}

    def replace_with_gap(self, seq: int, reason: str) -> None:
        """The server refused this batch and stored none of it, so its number is free again."""
        if (refused := self._find(seq)) and refused.seq == seq:
            self._stand_ins[seq] = self._gap_for(refused, reason)

    def _find(self, seq: int) -> SpoolEntry | None:
        return self.spool.find(seq)

    def _missing(self, reason: str, first_seq: int, last_seq: int, next_step: int) -> list[Gap]:
        """A spool does not say what its missing batches held."""
        return [Gap(reason, self._step, max(self._step, next_step), 0)]

    def _gap_for(self, lost: SpoolEntry, reason: str) -> SpoolEntry:
        gap = Gap(reason, lost.first_step, lost.last_step, lost.records)
        is_ending = lost.kind == EntryKind.LAST_BATCH and lost.frame
        end = getattr(codec.decode_from_client(lost.frame), "end", None) if is_ending else None
        batch = Batch(self.stream, lost.seq, gaps=[gap], end=end)
        return SpoolEntry(lost.kind, codec.encode(batch), lost.seq)


class OwnBacklog(Backlog):
    """The backlog that a running process adds to. If the disk fails, memory holds what it can."""

    spool: OwnSpool

    def __init__(self, stream: str, spool: OwnSpool, queue_bytes: int, spool_bytes: int) -> None:
        super().__init__(stream, spool)
        self.spool_error: str | None = None
        self._queue_bytes = queue_bytes
        self._spool_bytes = spool_bytes
        # Each with the time at which it was numbered.
        self._queue: deque[tuple[SpoolEntry, float]] = deque()
        self._queued_bytes = 0
        self._fresh: list[SpoolEntry] = []
        self._retry_at = 0.0
        self._log = BatchLog()

    @property
    def bytes(self) -> int:
        return self.spool.bytes + self._queued_bytes

    @property
    def is_in_memory(self) -> bool:
        """Whether any batch is neither acknowledged nor spooled."""
        return bool(self._queue)

    @property
    def records_in_memory(self) -> int:
        return sum(batch.records for batch, _ in list(self._queue))

    @property
    def records_on_disk(self) -> int:
        return sum(file.records for file in list(self.spool.files))

    def shortage(self) -> str | None:
        """Why there is no room for another batch."""
        if self._queued_bytes >= self._queue_bytes:
            self.spill(0.0)
        if self._queued_bytes >= self._queue_bytes:
            return "queue full"
        if self.spool.files and self.bytes >= self._spool_bytes:
            self.spool.forget_uploaded()
        return "spool full" if self.spool.files and self.bytes >= self._spool_bytes else None

    def add(self, batch: SpoolEntry) -> None:
        self._queue.append((batch, time.monotonic()))
        self._queued_bytes += len(batch.frame) + _OVERHEAD_BYTES
        self._fresh.append(batch)
        self._log.add(batch.first_step, batch.last_step, batch.records)
        self.last_seq = batch.seq

    def take_fresh(self) -> list[SpoolEntry]:
        fresh, self._fresh = self._fresh, []
        return fresh

    def spill(self, age: float) -> float:
        """Move batches of this age to disk, and say in how many seconds the next is due."""
        self._fresh = []
        while self._queue and self._spool_bytes:
            batch, numbered_at = self._queue[0]
            if (wait := max(numbered_at + age, self._retry_at) - time.monotonic()) > 0:
                return wait
            try:
                self.spool.append(batch)
            except OSError as error:
                self.spool_error = error.strerror or str(error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
            else:
                self.spool_error = None
                self._pop()
        return math.inf

    def acknowledge(self, seq: int) -> None:
        super().acknowledge(seq)
        while self._queue and self._queue[0][0].seq <= seq:
            self._pop()

    def close(self) -> None:
        self._retry_at = 0.0
        self.spill(0.0)
        self.spool.close()

    def _find(self, seq: int) -> SpoolEntry | None:
        first = self._queue[0][0] if self._queue else None
        if first is None or seq < first.seq:
            return self.spool.find(seq) or first
        return self._queue[seq - first.seq][0] if seq <= self.last_seq else None

    def _missing(self, reason: str, first_seq: int, last_seq: int, next_step: int) -> list[Gap]:
        return self._log.gaps(reason, first_seq, last_seq)

    def _pop(self) -> None:
        self._queued_bytes -= len(self._queue.popleft()[0].frame) + _OVERHEAD_BYTES
