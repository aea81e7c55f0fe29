"""Messages wait here by connection. The one that has cost the least time goes next."""

import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from layerwatch_proto import limits

# Past this, the socket is not read, and TCP makes the clients wait.
_MOST_BYTES = 128 << 20
_OVERHEAD_BYTES = 500


class QueuedMessage(NamedTuple):
    """A message that has been received and not yet decoded, and who sent it."""

    peer: bytes
    # The public key of its token, or nothing without authentication.
    key: bytes
    frame: memoryview


@dataclass
class _PeerQueue:
    """One connection's waiting messages, oldest first."""

    messages: deque[QueuedMessage] = field(default_factory=deque)
    bytes: int = 0


class FairQueue:
    """The messages that wait for the ingest thread, which owns it.

    It uses start-time fair queueing: a connection's next turn is due when the time that its last
    took has been paid off.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._queues: dict[bytes, _PeerQueue] = {}
        self._due: list[tuple[float, bytes]] = []
        # Connections that are passed over for now, with their turns.
        self._parked: dict[bytes, float] = {}
        # In seconds of work: when the latest turn was due, and how far ahead of it others are.
        self._clock = 0.0
        self._debts: dict[bytes, float] = {}
        # For each token, its connections that wait. They share one token's part of the time.
        self._rivals: Counter[bytes] = Counter()

    def __bool__(self) -> bool:
        return bool(self._queues)

    @property
    def is_full(self) -> bool:
        return self.bytes >= _MOST_BYTES

    def add(self, queued: QueuedMessage) -> bool:
        """False if its connection has too much waiting."""
        queue = self._queues.get(queued.peer)
        if queue is None:
            queue = self._queues[queued.peer] = _PeerQueue()
            due = max(self._clock, self._debts.pop(queued.peer, 0.0))
            heapq.heappush(self._due, (due, queued.peer))
            self._rivals[queued.key] += 1
        if queue.bytes >= limits.WAITING_BYTES or len(queue.messages) >= limits.WAITING_MESSAGES:
            return False
        queue.messages.append(queued)
        queue.bytes += len(queued.frame) + _OVERHEAD_BYTES
        self.bytes += len(queued.frame) + _OVERHEAD_BYTES
        return True

    def park(self, is_busy: Callable[[bytes], bool]) -> bool:
        """Pass over the next connections while they are busy. Says whether any other waits."""
        while self._due and is_busy(self._due[0][1]):
            due, peer = heapq.heappop(self._due)
            self._parked[peer] = due
        return bool(self._due)

    def unpark(self, is_busy: Callable[[bytes], bool]) -> None:
        for peer in [each for each in self._parked if not is_busy(each)]:
            heapq.heappush(self._due, (max(self._parked.pop(peer), self._clock), peer))

    @contextmanager
    def next(self) -> Iterator[QueuedMessage]:
        """The block's time is charged to its connection."""
        self._clock, peer = heapq.heappop(self._due)
        queue, started = self._queues[peer], time.perf_counter()
        queued = queue.messages.popleft()
        queue.bytes -= len(queued.frame) + _OVERHEAD_BYTES
        self.bytes -= len(queued.frame) + _OVERHEAD_BYTES
        try:
            yield queued
        finally:
            due = self._clock + (time.perf_counter() - started) * self._rivals[queued.key]
            if queue.messages:
                heapq.heappush(self._due, (due, peer))
            else:
                del self._queues[peer]
                self._rivals[queued.key] -= 1
                self._debts[peer] = due
            if not self._queues or len(self._debts) > limits.LIVE_STREAMS:
                self._debts.clear()
