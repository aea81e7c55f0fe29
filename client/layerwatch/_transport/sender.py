"""One run's way out: from its source to the server, the spool and the readers in the process."""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from layerwatch._base.notices import Notices, one_line
from layerwatch._transport.connection import Connections
from layerwatch._transport.source import Draft, LocalReader, Source
from layerwatch._transport.stream import Destination, Stream, hello_of_restart
from layerwatch._transport.thread import sender_thread
from layerwatch_proto import limits
from layerwatch_proto.messages import CHECK_FAILED, Ack, AlertNote, End, Gap, Hello, Welcome

# Taking many steps at once keeps the sender thread's share of the GIL small.
_BUILD_SECONDS = 1.0
# While a flush waits for results from a device.
_POLL_SECONDS = 0.01
# How long an ending run waits for a server that has never answered.
_NEVER_REACHED_SECONDS = 3.0


@dataclass(eq=False)
class Flush:
    """A thread's wish that the source be read, or stored, up to a mark."""

    mark: int
    needs_server: bool = True
    # How the run ended, and its last step.
    ending: tuple[End, int | None] | None = None
    asked_at: float = field(default_factory=time.monotonic)
    # The batch that is waited for, once it has its number.
    target: tuple[Stream, int] | None = None
    done: threading.Event = field(default_factory=threading.Event)
    is_stored: bool = False
    is_abandoned: bool = False


class Sender:
    """Delivers one run's drafts. Its work is done on the sender thread, which any other may ask.

    Without a destination, it only feeds the reader, and turns failed checks into alerts.
    """

    def __init__(
        self,
        source: Source,
        destination: Destination | None,
        reader: LocalReader,
        on_welcome: Callable[[Welcome, str | None], None],
        on_alert: Callable[[AlertNote], None],
        notices: Notices,
    ) -> None:
        self.destination = destination
        self.dashboard = self._on_its_host(limits.DEFAULT_HTTP_PORT)
        # The token that the server has answered to, if it is the user's own private one.
        self.owner_token: str | None = None
        # The time that the sender thread has spent on this run.
        self.seconds = 0.0
        self._source = source
        self._reader = reader
        self._tell_welcome = on_welcome
        self._on_alert = on_alert
        self._notices = notices
        # The last is the current attempt's. The others have yet to be delivered.
        self._streams = [] if destination is None else [self._open(destination, destination.hello)]
        self._asked: deque[Flush] = deque()
        self._flushes: list[Flush] = []
        self._restarts = self._dropped = self._local_alerts = self._accepted = 0
        self._built_at = self._began_work = 0.0
        self._has_ended = self._is_stopping = False
        self._stopped = threading.Event()
        sender_thread().add(self)

    def ask(self, flush: Flush) -> Flush:
        self._asked.append(flush)
        sender_thread().add(self)
        return flush

    def wait(self, flush: Flush, timeout: float | None) -> bool:
        if self.destination is None and timeout is not None:
            timeout = max(timeout, _BUILD_SECONDS)
        try:
            flush.done.wait(timeout)
        finally:
            flush.is_abandoned = True
        return flush.is_stored

    def wait_for_end(self, flush: Flush, deadline: float) -> bool:
        """As `wait`, with less patience for a server that has never answered."""
        first = min(deadline, flush.asked_at + _NEVER_REACHED_SECONDS)
        if not flush.done.wait(first - time.monotonic()) and all(
            each.is_offline or each.has_hope for each in list(self._streams)
        ):
            flush.done.wait(deadline - time.monotonic())
        return flush.is_stored

    def stop(self) -> None:
        """Leave what is not stored in the spool, and do nothing more."""
        self._is_stopping = True
        sender_thread().add(self)
        self._stopped.wait(1.0)

    def say_what_is_left(self) -> None:
        backlogs = [stream.backlog for stream in list(self._streams)]
        if self.destination is None:
            return
        lost = self._dropped + sum(each.records_in_memory for each in backlogs)
        address, has_files = self.destination.address, any(each.spool.files for each in backlogs)
        cause = "it is offline" if address is None else f"{address} lacks some records"
        facts = [f"the run has ended, and {cause}"]
        if has_files:
            spooled, folder = (
                sum(each.records_on_disk for each in backlogs),
                backlogs[0].spool.folder,
            )
            facts.append(f"{spooled} records wait in {folder}: `layerwatch sync` uploads them")
        if lost or not has_files:
            facts.append(f"{lost} records are lost{self._spool_fault()}")
        self._notices.warn("left", "; ".join(facts))

    def work(self, now: float, connections: Connections) -> float | None:
        self._began_work, is_stopping = time.thread_time(), self._is_stopping
        try:
            return self._work(now, connections, is_stopping)
        except Exception as error:
            self._notices.internal_error(error)
            return None if is_stopping else _BUILD_SECONDS
        finally:
            self.seconds += time.thread_time() - self._began_work

    def on_done(self) -> None:
        if self._is_stopping and self not in sender_thread().jobs:
            self._stopped.set()

    def _work(self, now: float, connections: Connections, is_stopping: bool) -> float | None:
        while self._asked:
            self._flushes.append(self._asked.popleft())
        is_due = now - self._built_at >= _BUILD_SECONDS
        self._built_at = now if is_due else self._built_at
        has_news = self._source.has_news or any(s.outbox.has_unnumbered for s in self._streams)
        if self._unread_flushes() or self._source.is_urgent or (is_due and has_news):
            self._build()
            # Each build stops at the end of an attempt.
            while is_stopping and self._source.is_urgent:
                self._build()
        if is_stopping:
            self._rest()
            return None
        is_flush = any(flush.needs_server for flush in self._flushes)
        # The newest comes first, so that the run never looks ended between two attempts.
        dues = [stream.exchange(now, connections, is_flush) for stream in self._streams[::-1]]
        for stream in self._streams[:-1]:
            if stream.is_delivered and not stream.is_offline:
                stream.close()
                self._streams.remove(stream)
        self._settle_flushes()
        if self._has_ended and not self._flushes and all(s.is_delivered for s in self._streams):
            self._rest()
            return None
        if self._unread_flushes():
            return _POLL_SECONDS
        return min([*dues, self._built_at + _BUILD_SECONDS - now])

    def _rest(self) -> None:
        self._reader.rest()
        for stream in self._streams:
            stream.close()

    def _unread_flushes(self) -> list[Flush]:
        return [each for each in self._flushes if each.target is None and not each.done.is_set()]

    def _build(self) -> None:
        waiting = self._unread_flushes()
        is_flush = any(flush.needs_server for flush in waiting)
        draft = self._source.build(is_flush)
        try:
            self._reader.add(draft, is_flush)
        except Exception as error:
            self._notices.internal_error(error)
        if self.destination is None:
            self._tell_locally(draft)
        else:
            if draft.restart_at is not None:
                self._restart(self.destination, draft.restart_at)
            seconds = self.seconds + time.thread_time() - self._began_work
            cost, links = replace(draft.cost, sender_seconds=seconds), self._reader.links()
            self._streams[-1].outbox.add(dataclasses.replace(draft, cost=cost, links=links))
        for flush in waiting:
            if draft.mark >= flush.mark:
                self._note_read(flush)

    def _note_read(self, flush: Flush) -> None:
        stream = self._streams[-1] if self._streams else None
        if flush.ending is not None:
            if stream is not None:
                stream.outbox.finish(*flush.ending)
            self._has_ended, flush.ending = True, None
        if stream is None or not flush.needs_server:
            flush.is_stored = True
            flush.done.set()
        elif stream.is_offline or not stream.outbox.has_unnumbered:
            flush.target = stream, stream.backlog.last_seq

    def _settle_flushes(self) -> None:
        for flush in self._flushes:
            if flush.target is not None:
                stream, seq = flush.target
                is_first = stream not in self._streams[1:]
                flush.is_stored = is_first and stream.has_stored(seq)
                if flush.is_stored or stream.is_offline:
                    flush.done.set()
        self._flushes = [
            each
            for each in self._flushes
            if not each.done.is_set() and (each.ending or not each.is_abandoned)
        ]

    def _restart(self, destination: Destination, step: int) -> None:
        self._restarts += 1
        old = self._streams[-1]
        new = self._open(destination, hello_of_restart(destination.hello, self._restarts, step))
        new.outbox.continue_from(old.outbox)
        old.outbox.finish(End("finished", f"the run went back to step {step}"), None)
        old.backlog.close()
        self._streams.append(new)

    def _open(self, destination: Destination, hello: Hello) -> Stream:
        callbacks = (self._on_drop, self._on_welcome, self._on_ack)
        return Stream(destination, hello, self._source.series, self._notices, *callbacks)

    def _tell_locally(self, draft: Draft) -> None:
        for gap in draft.gaps:
            self._on_drop(gap)
        for note in draft.checks:
            if note.state == "firing":
                self._local_alerts += 1
                facts = (note.severity, note.state, note.step, note.layer, note.message)
                self._on_alert(AlertNote(self._local_alerts, CHECK_FAILED, *facts))

    def _on_ack(self, stream: Stream, ack: Ack) -> None:
        if stream is self._streams[-1]:
            for note in ack.alerts:
                self._on_alert(note)
            if ack.accepted > self._accepted:
                self._source.accept()
            self._accepted = ack.accepted

    def _on_welcome(self, stream: Stream, welcome: Welcome) -> None:
        self.dashboard = welcome.public_url or self._on_its_host(welcome.http_port)
        self.owner_token = stream.owner_token
        self._tell_welcome(welcome, self.dashboard)
        self._source.use_baselines(welcome)
        if welcome.baseline_error is not None:
            cause = one_line(welcome.baseline_error)
            self._notices.warn("baseline", f"{cause}; this run's own calls serve as the baseline")

    def _on_drop(self, gap: Gap) -> None:
        self._dropped += gap.records
        self._notices.warn(
            "drop",
            f"dropping records from step {gap.first_step} on ({gap.reason}{self._spool_fault()}); "
            "all are counted",
        )

    def _on_its_host(self, port: int) -> str | None:
        address = self.destination and self.destination.address
        return (
            f"http://{address.removeprefix('tcp://').rpartition(':')[0]}:{port}"
            if address
            else None
        )

    def _spool_fault(self) -> str:
        for stream in self._streams[-1:]:
            if error := stream.backlog.spool_error:
                return f", since {stream.backlog.spool.folder} cannot be used: {error}"
        return ""
