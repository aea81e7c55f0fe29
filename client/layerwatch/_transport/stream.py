"""A stream is what one process sends for one attempt of a run."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from layerwatch._base import places
from layerwatch._base.notices import Notices
from layerwatch._transport.backlog import OwnBacklog
from layerwatch._transport.connection import Connections
from layerwatch._transport.link import Link
from layerwatch._transport.outbox import Outbox
from layerwatch._transport.spool import OwnSpool
from layerwatch_proto.messages import Ack, Gap, Hello, Series, Welcome

# A batch that is acknowledged within this time never touches the disk. A busy server is slower.
_SPOOL_AFTER_SECONDS, _SPOOL_CONNECTED_SECONDS = 0.25, 1.0
_last_start = 0.0


@dataclass(frozen=True)
class Destination:
    """Where a run's batches go, and how much may wait for them."""

    # As the user gave it, which the spool keeps, and as it is reached. Offline, that is None.
    server: str
    address: str | None
    token: str | None
    queue_bytes: int
    spool_bytes: int
    hello: Hello


class Stream:
    """One attempt's batches, from numbering to acknowledgement. The sender thread owns it."""

    def __init__(
        self,
        destination: Destination,
        hello: Hello,
        series: Sequence[Series],
        notices: Notices,
        on_drop: Callable[[Gap], None],
        on_welcome: Callable[["Stream", Welcome], None],
        on_ack: Callable[["Stream", Ack], None],
    ) -> None:
        spool = OwnSpool(places.spool_folder(), destination.server, hello, series)
        sizes = (destination.queue_bytes, destination.spool_bytes)
        self.backlog = OwnBacklog(hello.stream, spool, *sizes)
        self.outbox = Outbox(self.backlog, on_drop)
        self.has_been_welcomed = False
        self._destination = destination
        self._hello = hello
        self._series = series
        self._notices = notices
        self._on_welcome = on_welcome
        self._on_ack = on_ack
        self._link: Link | None = None

    @property
    def is_offline(self) -> bool:
        return self._destination.address is None

    @property
    def owner_token(self) -> str | None:
        return self._link.connection.owner_token if self._link else None

    @property
    def is_delivered(self) -> bool:
        """Offline, that is to the spool."""
        if self.is_offline:
            return not self.backlog.is_in_memory
        return self.has_stored(self.backlog.last_seq)

    @property
    def has_hope(self) -> bool:
        """Whether a server has answered, and has not refused."""
        return self.has_been_welcomed or (self._link is not None and self._link.was_told_to_wait)

    def has_stored(self, seq: int) -> bool:
        return self.has_been_welcomed and self.backlog.acknowledged >= seq

    def exchange(self, now: float, connections: Connections, is_flush: bool) -> float:
        """Send and spool what is due, and say in how many seconds more will be."""
        address, token = self._destination.address, self._destination.token
        if self._link is None and address is not None:
            facts = (self._hello, self._series, self.backlog, self._notices.warn)
            callbacks = (self._welcome, lambda ack: self._on_ack(self, ack))
            self._link = Link(connections.take(address, token), *facts, *callbacks)
        age = 0.0
        if self._link is not None:
            self._link.exchange(now)
            # Whoever flushes may be about to end.
            if not is_flush:
                age = _SPOOL_CONNECTED_SECONDS if self._link.is_welcomed else _SPOOL_AFTER_SECONDS
        return self.backlog.spill(age)

    def close(self) -> None:
        """Leave the rest in the spool, and let go of the connection. `exchange` opens it again."""
        if self._link is not None:
            self._link.close()
            self._link = None
        self.backlog.close()

    def _welcome(self, welcome: Welcome) -> None:
        self.has_been_welcomed = True
        if welcome.seq < self.backlog.acknowledged:
            self._notices.warn("server data", "the server has lost this run's earlier records")
            self.outbox.describe_again()
        self._on_welcome(self, welcome)


def start_time() -> float:
    """The server orders a process's attempts by it, so it rises even if the clock is set back."""
    global _last_start
    _last_start = max(time.time(), _last_start + 1e-6)
    return _last_start


def hello_of_restart(first: Hello, number: int, step: int) -> Hello:
    """Ranks that go back together count their restarts alike, and so open one attempt."""
    launch = first.launch and f"{first.launch}-{number}"
    stream = secrets.token_hex(16)
    return replace(first, stream=stream, start_step=step, launch=launch, started=start_time())
