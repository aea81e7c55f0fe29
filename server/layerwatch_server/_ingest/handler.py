"""The server's side of the protocol, apart from the socket."""

import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from urllib.parse import urlsplit

from msgspec.structs import replace

from layerwatch_proto import codec, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import (
    ROUTINE_REFUSALS,
    Baseline,
    Batch,
    ClientMessage,
    Declare,
    Hello,
    Profile,
    Refusal,
    Welcome,
)
from layerwatch_server._access import Grant
from layerwatch_server._alerting.engine import AlertEngine
from layerwatch_server._alerting.workers.pool import WorkerPool
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._ingest import registration
from layerwatch_server._ingest.admission import Admission
from layerwatch_server._ingest.commit_group import CommitGroup
from layerwatch_server._ingest.fair_queue import QueuedMessage
from layerwatch_server._ingest.held_replies import HeldReplies, HeldReply
from layerwatch_server._ingest.newcomer import SILENT_SECONDS, Newcomer, Presence
from layerwatch_server._ingest.session import Session
from layerwatch_server._services import Services
from layerwatch_server._store.alert_rows import AlertRow, BaselineAction, Remark
from layerwatch_server._store.rows import RunRow, StreamRow

logger = logging.getLogger("layerwatch_server")

_FORGET_AFTER_SECONDS = 300.0
# After such a pause, as on a stalled disk, heartbeats are waiting to be read.
_HELD_UP_SECONDS = 10.0
_SETTLE_SECONDS = 2.0


class MessageHandler:
    """Checks and answers clients' messages, and collects their batches in a commit group.

    Answers leave with their group, so nothing is acknowledged that is not stored. The ingest thread
    owns it. Other threads use it only inside `IngestWorker.paused`.
    """

    def __init__(
        self, services: Services, pool: WorkerPool, connected_peers: Callable[[], set[bytes]]
    ) -> None:
        self.group = CommitGroup()
        self.held = HeldReplies()
        self._connected_peers = connected_peers
        self._services = services
        self._stores = stores = services.stores
        self._health = health = services.health
        self.engine = AlertEngine(stores, services.rule_registry, health, pool)
        self._admission = Admission(stores, services.verifier, services.settings, health)
        self._has_revived = False
        self._sessions: dict[str, Session] = {}
        self._catalogues: weakref.WeakValueDictionary[int, Catalogue] = (
            weakref.WeakValueDictionary()
        )
        self._open_streams: Counter[bytes | None] = Counter()
        self._followed: Counter[str] = Counter()
        self._ticked_at = math.inf
        self._heard: dict[str, Session] = {}
        self._to_acknowledge: dict[tuple[bytes, str], Session] = {}
        # By connection: its stream that has given the detectors enough for now.
        self._busy: dict[bytes, Session] = {}

    def is_busy(self, peer: bytes) -> bool:
        if peer in self._busy and not self._busy[peer].alerts.is_busy:
            del self._busy[peer]
        return peer in self._busy

    @contextmanager
    def receiving(self) -> Iterator[None]:
        with self._stores.control.transaction():
            yield
            self._stores.control.runs.save_progress(each.stream for each in self._heard.values())
        self._heard = {}

    def receive(self, queued: QueuedMessage, now: float) -> None:
        """Call inside `receiving`."""
        message = None
        try:
            grant = self._admission.writer(queued.key)
            message = codec.decode_from_client(queued.frame)
            self._handle(queued.peer, grant, message, now)
            self.group.bytes += len(queued.frame)
        except ProtocolError as error:
            if message is not None:
                error.stream, error.seq = message.stream, getattr(message, "seq", None)
            self.group.replies.append((queued.peer, self.refusal(error)))

    def refusal(self, error: ProtocolError) -> Refusal:
        detail = str(error)[:500]
        if self._health.count_refusal(error.code) and error.code not in ROUTINE_REFUSALS:
            facts = {"code": error.code, "count": self._health.refused[error.code]}
            logger.warning("refused a message", extra=facts | {"detail": detail})
        return Refusal(error.code, detail, error.stream, error.seq)

    def take_group(self) -> CommitGroup:
        group, self.group = self.group, CommitGroup()
        for (peer, _), session in self._to_acknowledge.items():
            group.held.append(HeldReply(peer, session, session.watermark.seq))
        self._to_acknowledge = {}
        return group

    def tick(self, now: float) -> None:
        """Let the alerts see time pass, also for runs that have not come back since a restart."""
        control = self._stores.control
        self._revive(now)
        self.engine.sweep(now)
        self._health.live_streams = sum(not s.stream.outcome for s in self._sessions.values())
        was_held_up, self._ticked_at = now - self._ticked_at > _HELD_UP_SECONDS, now
        if not self._sessions:
            return
        with control.transaction():
            for session in list(self._sessions.values()):
                if was_held_up:
                    session.alerts.silence.note_deafness(now)
                silent = now - max(session.stream.last_seen, session.opened)
                if silent <= _FORGET_AFTER_SECONDS:
                    session.alerts.tick(now)
                elif session.alerts.save():
                    control.runs.stop_following(session.stream.number)
                    self._drop(session)

    def relabel(self, run: RunRow) -> None:
        for session in self._sessions_of(run.number):
            session.alerts.relabel(run)

    def close_alert(self, alert: AlertRow, remark: Remark) -> None:
        self.engine.close(alert, remark)

    def mark_baseline(self, run: int, action: BaselineAction, now: float) -> bool:
        """False if none of the run's processes is live."""
        self._revive(now)
        self.engine.settle(now, _SETTLE_SECONDS)
        live = [each for each in self._sessions_of(run) if each.stream.outcome is None]
        with self._stores.control.transaction():
            for session in live:
                session.alerts.mark_baseline(action, now)
        self.engine.settle(now, _SETTLE_SECONDS)
        return bool(live)

    def forget(self, run: int) -> None:
        for session in self._sessions_of(run):
            self._drop(session)

    def _handle(self, peer: bytes, grant: Grant, message: ClientMessage, now: float) -> None:
        key = message.stream
        if isinstance(message, Hello):
            self._greet(peer, grant, message, now)
        session = self._sessions.get(key)
        # Another project's stream gets the same answer as none.
        if session is None or session.greeter is None or not grant.sees(session.project):
            raise ProtocolError("unknown_stream", "the stream must send a hello first")
        is_silent = now - session.spoke_at > SILENT_SECONDS
        if peer == session.relay:
            session.stream.is_relayed |= is_silent
        else:
            if is_silent:
                session.alerts.silence.note_held_back(now)
            session.stream.is_relayed, session.spoke_at, session.speaker = False, now, peer
        session.stream.last_seen = now
        self._heard[key] = session
        if isinstance(message, Hello):
            return
        if isinstance(message, Declare):
            session.declare(message)
        elif isinstance(message, Batch):
            self._take(session, message, now)
            if session.alerts.is_busy:
                self._busy[peer] = session
        self._to_acknowledge[peer, key] = session

    def _take(self, session: Session, batch: Batch, now: float) -> None:
        if batch.seq > session.watermark.seq:
            try:
                self._admission.require_room(session.project, now)
            except ProtocolError:
                session.alerts.silence.note_held_back(now)
                raise
        if accepted := session.accept(batch):
            self.group.add(self._stores.control, session, accepted, now)

    def _greet(self, peer: bytes, grant: Grant, hello: Hello, now: float) -> None:
        if not grant.sees(hello.project):
            own = ", ".join(map(repr, sorted(grant.projects or ())))
            cause = f"the token is for {own}, and not for the project {hello.project!r}"
            raise ProtocolError("forbidden", cause)
        control = self._stores.control
        stream = registration.find(control, hello)
        if hello.stream not in self._sessions:
            self._require_room_for_stream(peer, hello.project)
        if stream is None:
            self._admission.require_room(hello.project, now)
            self._revive(now)
            presence = partial(self._presence, cache(self._connected_peers))
            newcomer = Newcomer(hello, now, presence)
            stream = registration.register(control, newcomer, grant, self._insert_attempt)
        session = self._session(stream, now)
        self._open_streams.subtract([session.greeter])
        self._open_streams.update([peer])
        session.greeter = peer
        if hello.relayed:
            session.relay, baselines, tables = peer, list[Baseline](), list[Profile]()
        else:
            baselines, tables = session.alerts.greet()
        counts = (session.stream.attempt, session.watermark.seq, len(session.declared))
        dashboard = (urlsplit(self._services.url).port or 80, self._services.settings.public_url)
        welcome = Welcome(
            hello.stream, *counts, baselines, tables, session.alerts.baseline_error, *dashboard
        )
        if (run := control.runs.numbered(stream.run)).id != hello.run:
            welcome = replace(welcome, run=run.id, id_reason=run.id_reason)
        self.group.held.append(HeldReply(peer, session, welcome.seq, welcome))

    def _revive(self, now: float) -> None:
        if not self._has_revived:
            for stream in self._stores.control.runs.followed_streams():
                self._session(stream, now)
            self._has_revived = True

    def _presence(self, connected: Callable[[], set[bytes]], stream: StreamRow) -> Presence | None:
        session = self._sessions.get(stream.key)
        if session is None or session.stream.is_relayed:
            return None
        if session.speaker is None:
            return Presence(session.opened, None)
        return Presence(session.spoke_at, session.speaker in connected())

    def _require_room_for_stream(self, peer: bytes, project: str) -> None:
        if self._open_streams[peer] >= limits.STREAMS_PER_CONNECTION:
            cause = f"a connection carries at most {limits.STREAMS_PER_CONNECTION} streams"
            raise ProtocolError("too_fast", cause)
        if (
            self._followed[project] >= limits.LIVE_STREAMS // 2
            or len(self._sessions) >= limits.LIVE_STREAMS
        ):
            cause = f"at most {limits.LIVE_STREAMS} streams are live, or half that in one project"
            raise ProtocolError("unavailable", cause)

    def _insert_attempt(self, run: int, attempt: int) -> None:
        self.engine.insert_attempt(run, attempt)
        for session in self._sessions_of(run):
            session.stream.attempt += session.stream.attempt >= attempt

    def _sessions_of(self, run: int) -> list[Session]:
        return [each for each in self._sessions.values() if each.stream.run == run]

    def _drop(self, session: Session) -> None:
        session.alerts.close()
        del self._sessions[session.stream.key]
        self._followed[session.project] -= 1
        self._open_streams -= Counter([session.greeter])

    def _session(self, stream: StreamRow, now: float) -> Session:
        if stream.key not in self._sessions:
            control = self._stores.control
            catalogue = self._catalogues.get(stream.run)
            if catalogue is None:
                catalogue = Catalogue(control, stream.run, stream.attempt)
                self._catalogues[stream.run] = catalogue
            alerts = self.engine.follow(stream, catalogue, now)
            project = control.runs.numbered(stream.run).project
            watermark = self._stores.records.watermark(stream.number)
            self._sessions[stream.key] = Session(stream, project, catalogue, alerts, watermark, now)
            self._followed[project] += 1
        return self._sessions[stream.key]
