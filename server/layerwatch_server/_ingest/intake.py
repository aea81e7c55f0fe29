"""The server's side of the protocol, apart from the socket."""

import logging
import weakref

from layerwatch_proto import codec
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import (
    Ack,
    Batch,
    ClientMessage,
    Declare,
    Hello,
    Refusal,
    ServerMessage,
    Welcome,
)
from layerwatch_server._alerting.engine import Engine
from layerwatch_server._alerting.rulebook import Rulebook
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._ingest import writer
from layerwatch_server._ingest.health import IngestHealth
from layerwatch_server._ingest.registration import register
from layerwatch_server._ingest.session import Accepted, Session
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import StreamRow

logger = logging.getLogger("layerwatch_server")

Reply = tuple[bytes, ServerMessage]

_FORGET_AFTER_SECONDS = 300.0
# These ask the client to greet again. They are no fault of its own.
_ROUTINE = ("unknown_stream", "out_of_order")


class Intake:
    """Answers wait for `commit`, so nothing is acknowledged that is not stored."""

    def __init__(self, stores: Stores, rulebook: Rulebook, health: IngestHealth) -> None:
        self._stores = stores
        self._health = health
        self._engine = Engine(stores, rulebook, health.rule_errors)
        self._has_revived = False
        self._sessions: dict[str, Session] = {}
        self._catalogues: weakref.WeakValueDictionary[int, Catalogue] = (
            weakref.WeakValueDictionary()
        )
        self._accepted: list[Accepted] = []
        self._heard: dict[str, Session] = {}
        self._to_acknowledge: dict[str, Session] = {}
        self._replies: list[Reply] = []

    def receive(self, peer: bytes, frame: bytes | memoryview, now: float) -> None:
        message = None
        try:
            message = codec.decode_from_client(frame)
            self._handle(peer, message, now)
        except ProtocolError as error:
            if message is not None:
                error.stream, error.seq = message.stream, getattr(message, "seq", None)
            self.refuse(peer, error)

    def refuse(self, peer: bytes, error: ProtocolError) -> None:
        count = self._health.refused[error.code] = self._health.refused[error.code] + 1
        detail = str(error)[:500]
        # Only the 1st, 2nd, 4th, 8th... of each code, so that a flood cannot fill the log.
        if error.code not in _ROUTINE and count.bit_count() == 1:
            logger.warning("refused a message (%s, number %d): %r", error.code, count, detail)
        self._replies.append((peer, Refusal(error.code, detail, error.stream, error.seq)))

    def commit(self, now: float) -> list[Reply]:
        if self._heard:
            writer.commit(self._stores, self._accepted, self._heard.values(), now)
        if self._accepted:
            self._health.parts_stored += sum(len(each.stored.parts) for each in self._accepted)
            self._health.store_error = None
        replies = self._replies
        for key, session in self._to_acknowledge.items():
            replies.append((session.peer, Ack(key, session.accepted_seq, session.alerts.notes())))
        self._accepted, self._heard, self._to_acknowledge, self._replies = [], {}, {}, []
        return replies

    def tick(self, now: float) -> None:
        """Let the alerts see time pass, also for runs that have not come back since a restart."""
        control = self._stores.control
        if not self._has_revived:
            for stream in control.runs.followed_streams():
                self._session(stream, now)
            self._has_revived = True
        if not self._sessions:
            return
        with control.transaction():
            for key, session in list(self._sessions.items()):
                session.alerts.tick(now)
                if now - max(session.stream.last_seen, session.opened) > _FORGET_AFTER_SECONDS:
                    session.alerts.save(now)
                    control.runs.stop_following(session.stream.number)
                    del self._sessions[key]

    def _handle(self, peer: bytes, message: ClientMessage, now: float) -> None:
        key = message.stream
        if isinstance(message, Hello):
            self._greet(peer, message, now)
        session = self._sessions.get(key)
        # A session that was revived for the alerts' sake has yet to be greeted.
        if session is None or not (session.peer or isinstance(message, Hello)):
            raise ProtocolError("unknown_stream", "the stream must send a hello first")
        session.peer, session.stream.last_seen = peer, now
        self._heard[key] = session
        if isinstance(message, Hello):
            return
        if isinstance(message, Declare):
            session.declare(message)
        elif isinstance(message, Batch) and (accepted := session.accept(message)):
            self._accepted.append(accepted)
        self._to_acknowledge[key] = session

    def _greet(self, peer: bytes, hello: Hello, now: float) -> None:
        session = self._session(register(self._stores.control, hello, now), now)
        counts = (session.stream.attempt, session.accepted_seq, len(session.declared))
        baselines = session.alerts.greet()
        self._replies.append(
            (peer, Welcome(hello.stream, *counts, baselines, session.alerts.baseline_error))
        )

    def _session(self, stream: StreamRow, now: float) -> Session:
        if stream.key not in self._sessions:
            catalogue = self._catalogues.get(stream.run)
            if catalogue is None:
                catalogue = Catalogue(self._stores.control, stream.run, stream.attempt)
                self._catalogues[stream.run] = catalogue
            alerts = self._engine.follow(stream, catalogue, now)
            stored_seq = self._stores.records.watermark(stream.number)
            self._sessions[stream.key] = Session(stream, catalogue, alerts, stored_seq, now)
        return self._sessions[stream.key]
