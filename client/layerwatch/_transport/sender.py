"""The sender's thread, which does all encoding and owns the socket and the spool."""

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

import zmq

from layerwatch._base.notices import Notices, one_line
from layerwatch._base.places import OFFLINE
from layerwatch._transport.backlog import OwnBacklog
from layerwatch._transport.connection import Connection
from layerwatch._transport.harvest import HARVEST_SECONDS, POLL_SECONDS, Source
from layerwatch._transport.link import Link
from layerwatch._transport.outbox import Outbox
from layerwatch_proto import limits
from layerwatch_proto.messages import AlertNote, End, Gap, Hello, Welcome

# How long `close` waits for a server that has never answered.
_NEVER_REACHED_SECONDS = 3.0
# A batch that is acknowledged within this time never touches the disk. A busy server is slower.
_SPOOL_AFTER_SECONDS, _SPOOL_CONNECTED_SECONDS = 0.25, 1.0


class _Flush:
    def __init__(
        self, mark: int, ending: tuple[End, int | None] | None = None, needs_server: bool = True
    ) -> None:
        self.mark = mark
        self.needs_server = needs_server
        self.ending = ending
        self.seq: int | None = None
        self.done = threading.Event()
        self.is_stored = self.is_abandoned = False


class Sender:
    def __init__(
        self,
        address: str,
        token: str | None,
        hello: Hello,
        source: Source,
        backlog: OwnBacklog,
        on_alert: Callable[[AlertNote], None],
        notices: Notices,
    ) -> None:
        self._address = address
        self._source = source
        self._backlog = backlog
        self._notices = notices
        self._outbox = Outbox(backlog, self._on_drop)
        self._link: Link | None = None
        self.dashboard: str | None = None
        if address != OFFLINE:
            self.dashboard = self._on_its_host(limits.DEFAULT_HTTP_PORT)
            connection = Connection(address, token)
            self._link = Link(connection, hello, source.series, backlog, notices.warn)
            self._link.on_welcome, self._link.on_alert = self._on_welcome, on_alert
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
                self._link is None or self._link.has_been_welcomed
            ):
                request.done.wait(deadline - time.monotonic())
        finally:
            self._is_stopping = True
            self._ring()
        self._thread.join(1.0)
        if not request.is_stored:
            self._say_what_is_left()
        return request.is_stored

    def _say_what_is_left(self) -> None:
        backlog, link = self._backlog, self._link
        lost, spooled = backlog.records_in_memory + self._dropped, backlog.records_on_disk
        cause = "it is offline" if link is None else f"{self._address} lacks some records"
        facts = [f"the run has ended, and {cause}"]
        if backlog.spool.files:
            facts.append(
                f"{spooled} records wait in {backlog.spool.folder}: `layerwatch sync` uploads them"
            )
        if lost or not backlog.spool.files:
            facts.append(f"{lost} records are lost{self._spool_fault()}")
        self._notices.warn("left", "; ".join(facts))

    def _spool_fault(self) -> str:
        error = self._backlog.spool_error
        return f", since {self._backlog.spool.folder} cannot be used: {error}" if error else ""

    def _await(self, request: _Flush, timeout: float | None) -> bool:
        try:
            self._request(request).done.wait(timeout)
        finally:
            request.is_abandoned = True
        return request.is_stored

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
                if self._link is not None:
                    self._link.exchange(now)
                due = self._backlog.spill(self._age_to_spool())
                self._settle_flushes()
                due = min(due, harvested_at + HARVEST_SECONDS - time.monotonic())
                self._wait(POLL_SECONDS if is_flush else due)
            except Exception as error:
                self._notices.internal_error(error)
                time.sleep(HARVEST_SECONDS)
        try:
            self._last_harvest()
        except Exception as error:
            self._notices.internal_error(error)
        if self._link is not None:
            self._link.connection.close()
        self._bell.close()
        self._ear.close()

    def _age_to_spool(self) -> float:
        # Whoever flushes may be about to end.
        if self._link is None or any(flush.needs_server for flush in self._flushes):
            return 0.0
        return _SPOOL_CONNECTED_SECONDS if self._link.is_welcomed else _SPOOL_AFTER_SECONDS

    def _last_harvest(self) -> None:
        """A `close` with no patience still leaves everything in the spool."""
        self._flushes += self._requests
        if any(flush.seq is None for flush in self._flushes):
            self._harvest()
        self._backlog.close()

    def _harvest(self) -> None:
        waiting = [flush for flush in self._flushes if flush.seq is None]
        harvest = self._source.harvest(any(flush.needs_server for flush in waiting))
        self._outbox.add(harvest)
        for flush in waiting:
            if harvest.mark >= flush.mark:
                if not flush.needs_server:
                    flush.is_stored = True
                    flush.done.set()
                if flush.ending:
                    self._outbox.finish(*flush.ending)
                if self._link is None or not self._outbox.has_unnumbered:
                    flush.seq = self._backlog.last_seq

    def _settle_flushes(self) -> None:
        link, acknowledged = self._link, self._backlog.acknowledged
        for flush in self._flushes:
            if flush.seq is None:
                continue
            if link is not None and link.has_been_welcomed and acknowledged >= flush.seq:
                flush.is_stored = True
            if flush.is_stored or link is None:
                flush.done.set()
        self._flushes = [f for f in self._flushes if not f.done.is_set() and not f.is_abandoned]

    def _wait(self, seconds: float) -> None:
        poller = zmq.Poller()
        poller.register(self._ear, zmq.POLLIN)
        if self._link is not None:
            poller.register(self._link.connection.socket, self._link.awaited_events)
        if self._ear.fileno() in dict(poller.poll(int(max(seconds, 0) * 1000) + 1)):
            self._ear.recv(4096)

    def _on_welcome(self, welcome: Welcome) -> None:
        if welcome.seq < self._backlog.acknowledged:
            self._notices.warn("server data", "the server has lost this run's earlier records")
            self._outbox.describe_again()
        self.dashboard = welcome.public_url or self._on_its_host(welcome.http_port)
        self._source.use_baselines(welcome.baselines)
        if welcome.baseline_error is not None:
            cause = one_line(welcome.baseline_error)
            self._notices.warn("baseline", f"{cause}; this run's own calls serve as the baseline")

    def _on_its_host(self, port: int) -> str:
        return f"http://{self._address.removeprefix('tcp://').rpartition(':')[0]}:{port}"

    def _on_drop(self, gap: Gap) -> None:
        self._dropped += gap.records
        self._notices.warn(
            "drop",
            f"dropping records from step {gap.first_step} on ({gap.reason}{self._spool_fault()}); "
            "all are counted",
        )
