"""The client's side of the protocol: greeting, declaring, sending, resending and heartbeats."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import zmq
from msgspec.structs import replace

from layerwatch._base.notices import one_line
from layerwatch._transport.backlog import Backlog
from layerwatch._transport.connection import Connection
from layerwatch._transport.sizes import in_messages
from layerwatch_proto import codec, limits
from layerwatch_proto.messages import (
    FINAL_REFUSALS,
    ROUTINE_REFUSALS,
    Ack,
    Declare,
    Heartbeat,
    Hello,
    Refusal,
    Series,
    ServerMessage,
    Welcome,
)

_IN_FLIGHT_BYTES, _IN_FLIGHT_BATCHES = 4 << 20, 256
# After this much silence the client greets again, and the answer says what to resend.
_FIRST_PATIENCE, _LONGEST_PATIENCE = 2.0, 16.0
_WARN_AFTER_SECONDS = 10.0


class Link:
    """One stream's conversation with the server."""

    def __init__(
        self,
        connection: Connection,
        hello: Hello,
        series: Sequence[Series],
        backlog: Backlog,
        warn: Callable[[str, str, str], None],
        on_welcome: Callable[[Welcome], None] = lambda welcome: None,
        on_ack: Callable[[Ack], None] = lambda ack: None,
    ) -> None:
        self.connection = connection
        self.has_been_welcomed = self.was_told_to_wait = False
        # Why the server does not take this stream's batches, if it has said so.
        self.refusal: str | None = None
        self._tell_welcome = on_welcome
        self._tell_ack = on_ack
        self._hello = hello
        self._series = series
        self._backlog = backlog
        self._warn = warn
        self.is_welcomed = False
        self._declared = self._sent_seq = 0
        # The number and the size of each.
        self._in_flight: deque[tuple[int, int]] = deque()
        self._patience = _FIRST_PATIENCE
        self._sent_at = 0.0
        # When the oldest unanswered message left, and since when there has been no progress.
        self._asked_at: float | None = None
        self._silent_since: float | None = None
        connection.receivers[hello.stream] = self

    @property
    def wants_to_greet(self) -> bool:
        return not self.is_welcomed and self._asked_at is None

    def receive(self, reply: ServerMessage, now: float) -> None:
        if isinstance(reply, Refusal):
            self._on_refusal(reply, now)
        elif isinstance(reply, Ack):
            self._on_ack(reply, now)
        elif not self.is_welcomed:
            self._on_welcome(reply)

    def start_over(self) -> None:
        self.is_welcomed, self._asked_at = False, None
        self._in_flight.clear()

    def close(self) -> None:
        del self.connection.receivers[self._hello.stream]

    def exchange(self, now: float) -> None:
        """Send what is due. Call it after the connection's `receive`."""
        if self.connection.refusal is not None:
            self._note_refusal("handshake", self.connection.refusal)
        if self._asked_at is not None and now - self._asked_at > self._patience:
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
            self.start_over()
            # The connection may be dead without TCP's knowing, or stuck in a garbled frame.
            if now - self.connection.heard_at > limits.LOST_AFTER_SECONDS / 2:
                self.connection.heard_at = now
                self.connection.reopen()
        if self.wants_to_greet:
            self._send(codec.encode(replace(self._hello, sent=time.time())), now)
        elif self.is_welcomed and self._declare(now):
            self._send_backlog(now)
            self._send_early(now)
            if now - self._sent_at > limits.HEARTBEAT_SECONDS:
                self._send(codec.encode(Heartbeat(self._hello.stream)), now)
        is_silent = self._silent_since and now - self._silent_since > _WARN_AFTER_SECONDS
        if is_silent and self.refusal is None:
            address = self.connection.address
            self._warn(
                "server", f"the server at {address} does not answer; records wait for it", ""
            )

    def _declare(self, now: float) -> bool:
        for series in in_messages(self._series[self._declared :]):
            declaration = Declare(self._hello.stream, self._declared, series)
            if not self._send(codec.encode(declaration), now):
                return False
            self._declared += len(series)
        return True

    def _send_backlog(self, now: float) -> None:
        room = _IN_FLIGHT_BYTES - sum(size for _, size in self._in_flight)
        # A spool that cannot be read now may be later.
        with suppress(OSError):
            while room > 0 and len(self._in_flight) < _IN_FLIGHT_BATCHES:
                batch = self._backlog.after(self._sent_seq)
                if batch is None or not self._send(batch.frame, now):
                    return
                self._in_flight.append((batch.seq, len(batch.frame)))
                self._sent_seq, room = batch.seq, room - len(batch.frame)

    def _send_early(self, now: float) -> None:
        """Behind a long backlog, new records also go ahead as copies, so that they can be read."""
        backlog, fresh = self._backlog, self._backlog.take_fresh()
        if fresh and (
            fresh[0].seq - self._sent_seq > _IN_FLIGHT_BATCHES
            or backlog.bytes - sum(len(each.frame) for each in fresh) > 3 * _IN_FLIGHT_BYTES
        ):
            for batch in fresh:
                if batch.records and batch.seq > self._sent_seq:
                    copy = replace(codec.decode_from_client(batch.frame), early=True)
                    self._send(codec.encode(copy), now)

    def _send(self, frame: bytes, now: float) -> bool:
        if self._silent_since is None:
            self._silent_since = now
        try:
            self.connection.socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            return False
        self._sent_at = now
        if self._asked_at is None:
            self._asked_at = now
        return True

    def _on_welcome(self, welcome: Welcome) -> None:
        self._tell_welcome(welcome)
        self._backlog.acknowledge(welcome.seq)
        self.is_welcomed = self.has_been_welcomed = True
        self._declared, self._sent_seq, self._asked_at = welcome.series, welcome.seq, None
        if welcome.seq >= self._backlog.last_seq:
            self._silent_since = self.refusal = None

    def _on_ack(self, ack: Ack, now: float) -> None:
        self._tell_ack(ack)
        self._backlog.acknowledge(ack.seq)
        if not self.is_welcomed:
            return
        self._sent_seq, before = max(self._sent_seq, ack.seq), len(self._in_flight)
        while self._in_flight and self._in_flight[0][0] <= ack.seq:
            self._in_flight.popleft()
        if len(self._in_flight) < before or not before:
            self._patience, self.refusal = _FIRST_PATIENCE, None
            self._asked_at = self._silent_since = now if self._in_flight else None

    def _on_refusal(self, refusal: Refusal, now: float) -> None:
        if refusal.code in ROUTINE_REFUSALS:
            if self.is_welcomed:
                self.start_over()
        elif refusal.code not in FINAL_REFUSALS:
            if refusal.code == "too_fast":
                self.was_told_to_wait = True
            else:
                self._note_refusal(refusal.code, refusal.detail)
            self._pause(now)
        elif self.is_welcomed and refusal.seq is not None:
            cause = one_line(refusal.detail)
            self._warn(
                "refused batch", f"the server refused a batch, which is dropped: {cause}", ""
            )
            with suppress(OSError):
                self._backlog.replace_with_gap(refusal.seq, f"refused: {refusal.code}")
            self._pause(now)
        else:
            self._note_refusal(refusal.code, refusal.detail)

    def _note_refusal(self, topic: str, detail: str) -> None:
        self.refusal = one_line(detail)
        self._warn(
            "refusal",
            f"the server at {self.connection.address} refuses this run: {self.refusal}",
            topic,
        )

    def _pause(self, now: float) -> None:
        """The wait before the next greeting keeps a server that refuses all from a busy loop."""
        self.start_over()
        self._asked_at = now
