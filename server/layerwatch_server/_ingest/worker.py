"""The ingest thread. While one group's records are written, it checks the next."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, Self

from layerwatch_proto import limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_server._alerting.workers.pool import WorkerPool
from layerwatch_server._ingest.commit_group import CommitGroup
from layerwatch_server._ingest.fair_queue import FairQueue, QueuedMessage
from layerwatch_server._ingest.handler import MessageHandler
from layerwatch_server._ingest.held_replies import Reply
from layerwatch_server._ingest.router import RouterSocket
from layerwatch_server._services import Services
from layerwatch_server._store.disk import shortage

logger = logging.getLogger("layerwatch_server")

_IDLE_SECONDS, _BUSY_SECONDS = 0.1, 0.002
_ROUND_SECONDS, _READING_SECONDS = 0.25, 0.01
# Past either, the next group waits for the one that is being written.
_GROUP_BYTES, _OVERLAP_SECONDS = 16 << 20, 5.0
_BUSY_GROUP_SECONDS = 0.5
_DRAIN_SECONDS = 5.0
_TICK_SECONDS = 0.5
_RECOVERED_SECONDS = 60.0
_TOO_FAST = (
    f"a connection may have {limits.WAITING_MESSAGES} messages or "
    f"{limits.WAITING_BYTES >> 20} MiB waiting: send more once these are acknowledged"
)


class _Writing(NamedTuple):
    """The commit group that the writer thread is storing."""

    group: CommitGroup
    parts: Future[int]
    started: float


class IngestWorker:
    """The ingest thread, which reads the socket, has messages handled, and commits them.

    It runs inside its `with` block, and has a second thread write each group's records.
    """

    def __init__(self, host: str, port: int, services: Services, pool: WorkerPool) -> None:
        self._pool = pool
        self._services = services
        self._health = services.health
        self._router = RouterSocket(host, port, services.verifier, services.health)
        self._handler = MessageHandler(services, pool, self._router.connected_peers)
        self.address = self._router.address
        self._queue = FairQueue()
        self._writer = ThreadPoolExecutor(1, "writer")
        self._writing: _Writing | None = None
        self._ticked_at = self._failed_at = self._grouped_at = 0.0
        # Whoever holds the first may wait for the second, so the thread cannot retake it at once.
        self._turnstile, self._working = threading.Lock(), threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ingest")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Commit what has been received, and stop."""
        self._stopping.set()
        self._thread.join()

    @contextmanager
    def paused(self) -> Iterator[MessageHandler]:
        """Inside the block, both stores hold all that was accepted, and nothing more is."""
        with self._turnstile, self._working:
            with self._recovering():
                self._finish_writing()
            yield self._handler

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._round()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while time.monotonic() < deadline and (self._round() or self._queue):
            pass
        with self.paused():
            self._pool.clear()
            self._writer.shutdown()
            self._router.close()

    def _round(self) -> bool:
        """Whether there was a message."""
        with self._turnstile:
            pass
        with self._working, self._recovering():
            handler = self._handler
            self._queue.unpark(handler.is_busy)
            if self._queue.is_full and not self._has_turn():
                self._pool.wake.wait(_BUSY_SECONDS)
            elif not self._has_turn():
                self._router.wait(_BUSY_SECONDS if self._is_waiting() else _IDLE_SECONDS)
            self._read_router()
            if is_busy := self._has_turn():
                self._receive()
            self._advance_writing()
            if time.monotonic() - self._ticked_at > _TICK_SECONDS:
                self._tick()
            handler.engine.advance(time.time())
            self._send(handler.held.take_due())
            return is_busy or self._is_waiting()
        return True

    def _has_turn(self) -> bool:
        """Whether a message waits that the detectors have room for."""
        return self._queue.park(self._handler.is_busy) and not self._handler.engine.is_full

    def _is_waiting(self) -> bool:
        return bool(self._writing or self._handler.held) or not self._handler.engine.is_idle

    def _read_router(self) -> None:
        deadline = time.monotonic() + _READING_SECONDS
        while not self._queue.is_full and (received := self._router.receive()):
            peer, key, frames = received
            if len(frames) != 1:
                cause = f"a message must be one frame, not {len(frames)}"
                self._router.send(peer, self._handler.refusal(ProtocolError("malformed", cause)))
            elif not self._queue.add(QueuedMessage(peer, key, frames[0].buffer)):
                self._router.send(peer, self._handler.refusal(ProtocolError("too_fast", _TOO_FAST)))
            if time.monotonic() > deadline:
                return

    def _receive(self) -> None:
        self._note_disk()
        deadline = time.monotonic() + _ROUND_SECONDS
        with self._handler.receiving():
            while self._has_turn() and time.monotonic() < deadline:
                with self._queue.next() as queued:
                    self._handler.receive(queued, time.time())
                self._read_router()

    def _advance_writing(self) -> None:
        is_full = self._handler.group.bytes > _GROUP_BYTES
        if writing := self._writing:
            is_overdue = time.monotonic() - writing.started > _OVERLAP_SECONDS
            if not (writing.parts.done() or is_overdue or is_full):
                return
            self._await_writing(writing)
        # A commit has a fixed cost, which a busy server pays less often.
        if (
            self._queue
            and time.monotonic() - self._grouped_at < _BUSY_GROUP_SECONDS
            and not is_full
        ):
            return
        self._start_writing()

    def _start_writing(self) -> None:
        self._grouped_at = time.monotonic()
        group = self._handler.take_group()
        if group.watermarks:
            stores = self._services.stores
            parts = self._writer.submit(group.append_to, stores, stores.control.position)
            self._writing = _Writing(group, parts, time.monotonic())
        else:
            self._answer(group)

    def _finish_writing(self) -> None:
        if self._writing:
            self._await_writing(self._writing)
        self._start_writing()
        if self._writing:
            self._await_writing(self._writing)

    def _await_writing(self, writing: _Writing) -> None:
        self._writing, health = None, self._health
        health.parts_stored += writing.parts.result()
        health.commits += 1
        health.commit_seconds += time.monotonic() - writing.started
        if health.commit_error is not None:
            logger.info("commits succeed again")
            health.commit_error = None
        self._answer(writing.group)

    def _answer(self, group: CommitGroup) -> None:
        self._handler.held.add(group.held)
        self._send(group.replies)

    def _send(self, replies: list[Reply]) -> None:
        for peer, reply in replies:
            self._router.send(peer, reply)

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()
        self._health.waiting_bytes = self._queue.bytes
        self._note_disk()
        self._handler.tick(time.time())
        if self._ticked_at - self._failed_at > _RECOVERED_SECONDS:
            self._health.commit_error = None

    def _note_disk(self) -> None:
        error, health = shortage(self._services.stores.folder), self._health
        if error and not health.disk_error:
            logger.error("the disk is full; clients keep their records until there is room")
        elif health.disk_error and not error:
            logger.info("the disk has room again")
            health.commit_error = None
        health.disk_error = error

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._health.commit_error is None:
                logger.exception("a commit failed; clients will send its batches again")
            self._health.commit_error = f"{type(error).__name__}: {error}"[:500]
            self._failed_at = time.monotonic()
            if self._writing:
                self._writing.parts.exception()
            # Memory may now be ahead of the disk. Every client greets again, and resends.
            self._writing = None
            self._handler = MessageHandler(self._services, self._pool, self._router.connected_peers)
