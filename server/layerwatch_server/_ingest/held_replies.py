"""Answers that wait for the detectors, so that a job which has flushed has had its alerts."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from layerwatch_proto.messages import Ack, ServerMessage, Welcome
from layerwatch_server._ingest.session import Session

Reply = tuple[bytes, ServerMessage]
# Their batches are stored, and will be judged in any case.
_LONGEST_SECONDS = 5.0


class HeldReply(NamedTuple):
    """A welcome, or else an acknowledgement, of a stream's batches up to `seq`."""

    peer: bytes
    session: Session
    seq: int
    welcome: Welcome | None = None

    def reply(self) -> Reply:
        peer, session = self.peer, self.session
        if self.welcome is not None:
            return peer, self.welcome
        alerts = [] if peer == session.relay else session.alerts.notes()
        return peer, Ack(session.stream.key, self.seq, alerts, session.alerts.accepted)


class HeldReplies:
    """Those whose batches have been committed. The ingest thread owns it."""

    def __init__(self) -> None:
        self._held: list[tuple[float, HeldReply]] = []

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, replies: Iterable[HeldReply]) -> None:
        due = time.monotonic() + _LONGEST_SECONDS
        self._held += [(due, each) for each in replies]

    def take_due(self) -> list[Reply]:
        now, held, self._held, replies = time.monotonic(), self._held, [], []
        for due, each in held:
            if due < now or each.seq <= each.session.stream.judged:
                replies.append(each.reply())
            else:
                self._held.append((due, each))
        return replies
