"""The client's side of the protocol: greeting, declaring, sending, resending and heartbeats."""

from collections import deque
from collections.abc import Callable

import zmq

from layerwatch._notices import Notices, one_line
from layerwatch._transport.harvest import Source
from layerwatch._transport.outbox import Outbox, in_messages
from layerwatch_proto import codec, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Ack, AlertNote, Declare, Heartbeat, Hello, Refusal, Welcome

_IN_FLIGHT_BYTES = 8 << 20
# After this much silence the client greets again, and the answer says what to resend.
_FIRST_PATIENCE, _LONGEST_PATIENCE = 2.0, 16.0
_WARN_AFTER_SECONDS = 10.0


class Link:
    def __init__(
        self,
        address: str,
        hello: Hello,
        outbox: Outbox,
        source: Source,
        on_alert: Callable[[AlertNote], None],
        notices: Notices,
    ) -> None:
        self.has_been_welcomed = False
        self.refusal: str | None = None
        self._address = address
        self._hello = hello
        self._outbox = outbox
        self._source = source
        self._on_alert = on_alert
        self._notices = notices
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        self.socket.linger = 0
        # Without a connection nothing is queued, so the outbox is the only backlog.
        self.socket.immediate = 1
        self.socket.ipv6 = address.startswith("tcp://[")
        self.socket.maxmsgsize = limits.MESSAGE_BYTES
        self.socket.reconnect_ivl_max = 1000
        self.socket.heartbeat_ivl = int(limits.HEARTBEAT_SECONDS * 1000)
        self.socket.heartbeat_timeout = int(limits.LOST_AFTER_SECONDS * 500)
        self.socket.connect(address)
        self._is_welcomed = False
        self._declared = 0
        self._in_flight: deque[int] = deque()
        self._patience = _FIRST_PATIENCE
        self._sent_at = 0.0
        # When the oldest unanswered message left, and since when there has been no progress.
        self._asked_at: float | None = None
        self._silent_since: float | None = None

    @property
    def awaits_connection(self) -> bool:
        return not self._is_welcomed and self._asked_at is None

    def exchange(self, now: float) -> None:
        self._receive(now)
        if self._asked_at is not None and now - self._asked_at > self._patience:
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
            self._start_over()
        if self.awaits_connection:
            self._send(codec.encode(self._hello), now)
        elif self._is_welcomed:
            self._send_backlog(now)
            if now - self._sent_at > limits.HEARTBEAT_SECONDS:
                self._send(codec.encode(Heartbeat(self._hello.stream)), now)
        if self._silent_since is not None and now - self._silent_since > _WARN_AFTER_SECONDS:
            self.warn(f"the server at {self._address} does not answer; records wait in memory")

    def warn(self, message: str) -> None:
        self._notices.warn("server", message)

    def close(self) -> None:
        self.socket.close()
        self._context.term()

    def _send_backlog(self, now: float) -> None:
        for series in in_messages(self._source.series[self._declared :]):
            if not self._send(
                codec.encode(Declare(self._hello.stream, self._declared, series)), now
            ):
                return
            self._declared += len(series)
        batches, room = self._outbox.batches, _IN_FLIGHT_BYTES - sum(self._in_flight)
        while len(self._in_flight) < len(batches) and room > 0:
            frame = batches[len(self._in_flight)].frame
            if not self._send(frame, now):
                return
            self._in_flight.append(len(frame))
            room -= len(frame)

    def _send(self, frame: bytes, now: float) -> bool:
        if self._silent_since is None:
            self._silent_since = now
        try:
            self.socket.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            return False
        self._sent_at = now
        if self._asked_at is None:
            self._asked_at = now
        return True

    def _receive(self, now: float) -> None:
        while self.socket.poll(0):
            try:
                reply = codec.decode_from_server(self.socket.recv())
            except ProtocolError as error:
                self._note_refusal(f"its answer cannot be read: {error}")
                continue
            if isinstance(reply, Refusal):
                self._on_refusal(reply)
            elif isinstance(reply, Welcome) and not self._is_welcomed:
                self._on_welcome(reply)
            elif isinstance(reply, Ack) and self._is_welcomed:
                self._on_ack(reply, now)

    def _on_welcome(self, welcome: Welcome) -> None:
        outbox = self._outbox
        outbox.acknowledge(welcome.seq)
        if welcome.seq < outbox.last_seq - len(outbox.batches):
            self._notices.warn("server data", "the server has lost this run's earlier records")
            outbox.renumber_after(welcome.seq)
        self._is_welcomed = self.has_been_welcomed = True
        self._declared, self._asked_at, self.refusal = welcome.series, None, None
        self._source.use_baselines(welcome.baselines)
        if welcome.baseline_error is not None:
            cause = one_line(welcome.baseline_error)
            self._notices.warn("baseline", f"{cause}; this run's own calls serve as the baseline")
        if not outbox.batches:
            self._silent_since = None

    def _on_ack(self, ack: Ack, now: float) -> None:
        for alert in ack.alerts:
            self._on_alert(alert)
        before = len(self._outbox.batches)
        self._outbox.acknowledge(ack.seq)
        stored = before - len(self._outbox.batches)
        for _ in range(min(stored, len(self._in_flight))):
            self._in_flight.popleft()
        if stored or not self._in_flight:
            self._patience = _FIRST_PATIENCE
            self._asked_at = self._silent_since = now if self._in_flight else None

    def _on_refusal(self, refusal: Refusal) -> None:
        if refusal.code in ("unknown_stream", "out_of_order"):
            if self._is_welcomed:
                self._start_over()
            return
        if self._is_welcomed and refusal.seq is not None:
            self.warn(f"the server refused a batch, which is dropped: {one_line(refusal.detail)}")
            self._outbox.replace_with_gap(refusal.seq, f"refused: {one_line(refusal.code, 50)}")
            # The pause before the next greeting keeps a server that refuses all from a busy loop.
            self._is_welcomed = False
            self._in_flight.clear()
        else:
            self._note_refusal(refusal.detail)

    def _note_refusal(self, detail: str) -> None:
        if not self._is_welcomed:
            self.refusal = one_line(detail)
        self.warn(f"the server at {self._address} refuses this run: {one_line(detail)}")

    def _start_over(self) -> None:
        self._is_welcomed, self._asked_at = False, None
        self._in_flight.clear()
