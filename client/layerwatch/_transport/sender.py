"""The sender's thread, which does all encoding and owns the socket."""

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

import zmq

from layerwatch._notices import Notices
from layerwatch._transport.harvest import HARVEST_SECONDS, POLL_SECONDS, Source
from layerwatch._transport.link import Link
from layerwatch._transport.outbox import Outbox
from layerwatch_proto.messages import AlertNote, End, Gap, Hello

# How long `close` waits for a server that has never answered.
_NEVER_REACHED_SECONDS = 3.0


class _Flush:
    def __init__(
        self, mark: int, ending: tuple[End, int | None] | None = None, needs_server: bool = True
    ) -> None:
        self.mark = mark
        self.needs_server = needs_server
        self.ending = ending
        self.seq: int | None = None
        self.done = threading.Event()
        self.is_abandoned = False


class Sender:
    def __init__(
        self,
        address: str,
        hello: Hello,
        source: Source,
        queue_bytes: int,
        on_alert: Callable[[AlertNote], None],
        notices: Notices,
    ) -> None:
        self._address = address
        self._source = source
        self._notices = notices
        self._outbox = Outbox(hello.stream, queue_bytes, self._on_drop)
        self._link = Link(address, hello, self._outbox, source, on_alert, notices)
        self._requests: deque[_Flush] = deque()
        self._flushes: list[_Flush] = []
        self._dropped = 0
        self._is_stopping = self._is_hurried = False
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="layerwatch-sender", daemon=True)
        self._thread.start()

    def flush(self, mark: int, timeout: float | None) -> bool:
        """Wait until the server has stored the source up to this mark."""
        return self._await(_Flush(mark), timeout)

    def catch_up(self, mark: int, timeout: float) -> bool:
        """Wait only until the source has been read up to this mark."""
        return self._await(_Flush(mark, needs_server=False), timeout)

    def hurry(self) -> None:
        """Harvest now, since the source is filling up."""
        self._is_hurried = True
        self._ring()

    def close(self, mark: int, end: End, step: int | None, timeout: float) -> bool:
        request = self._request(_Flush(mark, (end, step)))
        deadline = time.monotonic() + timeout
        try:
            if not request.done.wait(min(timeout, _NEVER_REACHED_SECONDS)) and (
                self._link.has_been_welcomed
            ):
                request.done.wait(deadline - time.monotonic())
        finally:
            self._is_stopping = True
            self._ring()
        self._thread.join(1.0)
        if not request.done.is_set() and not self._thread.is_alive():
            cause = self._link.refusal or "it did not answer in time"
            lost = self._outbox.records + self._dropped
            self._notices.warn(
                "lost", f"the run ended with {lost} records not stored at {self._address}: {cause}"
            )
        return request.done.is_set()

    def _await(self, request: _Flush, timeout: float | None) -> bool:
        try:
            return self._request(request).done.wait(timeout)
        finally:
            request.is_abandoned = True

    def _request(self, request: _Flush) -> _Flush:
        self._requests.append(request)
        self._ring()
        return request

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"\0")

    def _run(self) -> None:
        harvested_at = 0.0
        while not self._is_stopping:
            try:
                while self._requests:
                    self._flushes.append(self._requests.popleft())
                now = time.monotonic()
                is_flush = any(flush.seq is None for flush in self._flushes)
                if is_flush or self._is_hurried or now - harvested_at >= HARVEST_SECONDS:
                    harvested_at, self._is_hurried = now, False
                    self._harvest()
                self._link.exchange(now)
                self._settle_flushes()
                due = harvested_at + HARVEST_SECONDS - time.monotonic()
                self._wait(POLL_SECONDS if is_flush else due)
            except Exception as error:
                self._notices.internal_error(error)
                time.sleep(HARVEST_SECONDS)
        self._link.close()
        self._bell.close()
        self._ear.close()

    def _harvest(self) -> None:
        waiting = [flush for flush in self._flushes if flush.seq is None]
        harvest = self._source.harvest(any(flush.needs_server for flush in waiting))
        self._outbox.add(harvest)
        for flush in waiting:
            if harvest.mark >= flush.mark:
                if not flush.needs_server:
                    flush.done.set()
                if flush.ending:
                    self._outbox.finish(*flush.ending)
                if not self._outbox.has_unnumbered:
                    flush.seq = self._outbox.last_seq

    def _settle_flushes(self) -> None:
        batches = self._outbox.batches
        for flush in self._flushes:
            is_stored = flush.seq is not None and (not batches or batches[0].seq > flush.seq)
            if is_stored and self._link.has_been_welcomed:
                flush.done.set()
        self._flushes = [f for f in self._flushes if not f.done.is_set() and not f.is_abandoned]

    def _wait(self, seconds: float) -> None:
        poller = zmq.Poller()
        poller.register(self._ear, zmq.POLLIN)
        events = zmq.POLLIN | (zmq.POLLOUT if self._link.awaits_connection else 0)
        poller.register(self._link.socket, events)
        if self._ear.fileno() in dict(poller.poll(int(max(seconds, 0) * 1000) + 1)):
            self._ear.recv(4096)

    def _on_drop(self, gap: Gap) -> None:
        self._dropped += gap.records
        self._notices.warn(
            "drop",
            f"dropping records from step {gap.first_step} on ({gap.reason}); all are counted",
        )
