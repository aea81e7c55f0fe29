"""The batches that a stream's monitor has yet to get, while it is behind."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from layerwatch_proto.messages import Detail
from layerwatch_proto.parts import Parts
from layerwatch_server._alerting.workers.host import BatchNotes
from layerwatch_server._store.records import ORIGIN, StoredBatch, StoredParts

# The store lags by a commit, so only with the latest live batches can a monitor draw level.
_LIVE_BATCHES = 4


class Feed(NamedTuple):
    """One batch, as the detectors get it. It follows the batch `after`."""

    after: int
    seq: int
    stored: StoredParts = StoredParts(Parts(), np.zeros(0, ORIGIN))
    details: Sequence[Detail] = ()
    notes: BatchNotes = BatchNotes()


class Backlog:
    """Holds what was last read from the stores, and the latest batches that came live."""

    def __init__(self) -> None:
        self.stored: deque[Feed] = deque()
        self.live: deque[Feed] = deque(maxlen=_LIVE_BATCHES)

    def fill(
        self,
        after: int,
        last: int,
        batches: Iterable[StoredBatch],
        notes: Iterable[tuple[int, BatchNotes]],
    ) -> None:
        feeds = {seq: Feed(after, seq, stored, details) for seq, stored, details in batches}
        for seq, own in notes:
            feeds[seq] = feeds.get(seq, Feed(after, seq))._replace(notes=own)
        if last > after:
            feeds.setdefault(last, Feed(after, last))
        self.stored = deque(feeds[seq] for seq in sorted(feeds))

    def take(self, after: int) -> Feed | None:
        """The one that follows this batch, if it is here."""
        for feeds in (self.stored, self.live):
            while feeds and feeds[0].seq <= after:
                feeds.popleft()
            if feeds and feeds[0].after <= after:
                return feeds.popleft()
        return None
