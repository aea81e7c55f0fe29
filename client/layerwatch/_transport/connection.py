"""The DEALER socket, with CURVE if the server has tokens. It finds out why a handshake failed."""

import itertools
import math
import struct
import time
from typing import Any, Protocol

import zmq

from layerwatch._base.notices import process_notices
from layerwatch._transport.credentials import Credentials
from layerwatch_proto import codec, limits, tokens
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Refusal, ServerMessage

_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_CHANGES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
# An event and its value. pyzmq's own reader would import asyncio into the training process.
_EVENT = struct.Struct("=HI")
# A server that is stopping also hangs up without a word, but not this often in a row.
_TELLING_ROUNDS = 3
_REOPEN_SECONDS, _RETRY_SECONDS, _REOPEN_REFUSED_SECONDS = 0.5, 1.0, 10.0
_monitors = itertools.count()


class Receiver(Protocol):
    """One stream's end of a connection."""

    @property
    def wants_to_greet(self) -> bool: ...

    def receive(self, reply: ServerMessage, now: float) -> None: ...

    def start_over(self) -> None:
        """The connection has broken, and what was in flight is lost."""


class Connection:
    """One socket to one server, which several streams may share. One thread uses it."""

    def __init__(self, address: str, token: str | None) -> None:
        self.address = address
        self.refusal: str | None = None
        self.has_shaken_hands = False
        self.heard_at = time.monotonic()
        # By their streams' keys.
        self.receivers: dict[str, Receiver] = {}
        self._has_token = token is not None
        self._credentials = Credentials(address, token)
        # Rounds in a row in which all credentials failed, and whether the server's kind differed.
        self._failed_rounds, self._is_mismatch = 0, False
        self._is_connected, self._reopen_at = False, math.inf
        self._context = zmq.Context()
        self._open()
        self._connect()

    @property
    def owner_token(self) -> str | None:
        """While a reply is read: the token that it answers to, if it is the user's private one."""
        return None if self._credentials.is_given else self._credentials.token

    @property
    def awaited_events(self) -> int:
        is_waiting = any(each.wants_to_greet for each in self.receivers.values())
        return zmq.POLLIN | (zmq.POLLOUT if is_waiting else 0)

    def awaited(self) -> list[tuple[Any, int]]:
        """With the monitor, so that the next credentials are tried at once."""
        return [(self.socket, self.awaited_events), (self._monitor, zmq.POLLIN)]

    def receive(self, now: float) -> None:
        """Hand each reply to its stream, and mend the socket if it has broken."""
        while self.socket.poll(0):
            self.heard_at = now
            try:
                reply = codec.decode_from_server(self.socket.recv())
            except ProtocolError as error:
                reply = Refusal(error.code, f"its answer cannot be read: {error}")
            for key, receiver in list(self.receivers.items()):
                if reply.stream in (None, key):
                    receiver.receive(reply, now)
        self._look_after(now)

    def _look_after(self, now: float) -> None:
        while self._monitor.poll(0):
            event, value = _EVENT.unpack(self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._on_handshake()
            elif event == zmq.EVENT_CONNECT_RETRIED:
                self._reopen_at = math.inf
                if self._credentials.has_left_private:
                    # Whoever listens there next may be another user.
                    self._credentials.begin_again()
                    self.reopen()
            elif event == zmq.EVENT_DISCONNECTED and self._is_connected:
                # After a garbled frame, ZeroMQ does not try again by itself.
                self._is_connected, self._reopen_at = False, now + _REOPEN_SECONDS
                self._start_over()
            elif not self._is_connected:
                self._on_failed_handshake(event, value, now)
        if now >= self._reopen_at:
            self.reopen()

    def reopen(self) -> None:
        self._disconnect()
        self._connect()

    def close(self) -> None:
        self._close_socket()
        self._context.term()

    def _start_over(self) -> None:
        for receiver in self.receivers.values():
            receiver.start_over()

    def _on_handshake(self) -> None:
        self._credentials.note_success()
        self.refusal, self._failed_rounds, self._is_mismatch = None, 0, False
        self.has_shaken_hands = self._is_connected = True
        self._reopen_at = math.inf

    def _on_failed_handshake(self, event: int, value: int, now: float) -> None:
        self._disconnect()
        self._reopen_at = now
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self.refusal = "it does not know the token, which may have been revoked"
            self._reopen_at += _REOPEN_REFUSED_SECONDS
            return
        self._is_mismatch |= self._credentials.is_given and (event, value) == (
            zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL,
            zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH,
        )
        if not self._credentials.advance():
            self._failed_rounds += 1
            if self._failed_rounds >= _TELLING_ROUNDS:
                self.refusal = self.refusal or self._cause()
                self._reopen_at += _RETRY_SECONDS

    def _cause(self) -> str:
        if self._has_token and self._is_mismatch:
            return "it runs without `--auth`, and a run with a token sends nothing unencrypted"
        if self._has_token:
            return (
                "it hangs up: the token may be another server's, it may run without `--auth`, "
                "or this may not be an ingest port"
            )
        if self._is_mismatch:
            return (
                "it is private to another user, or needs a token: pass `token` or set "
                'LAYERWATCH_TOKEN, or use `server="local"` for one of your own'
            )
        return (
            "it hangs up: it may be another user's, it may need a token, "
            "or this may not be an ingest port"
        )

    def _disconnect(self) -> None:
        self._close_socket()
        self._open()
        self._is_connected, self._reopen_at = False, math.inf
        self._start_over()

    def _open(self) -> None:
        self.socket = socket = self._context.socket(zmq.DEALER)
        socket.linger = 0
        # Without a connection nothing is queued, so the backlog is the only one.
        socket.immediate = 1
        socket.ipv6 = self.address.startswith("tcp://[")
        socket.maxmsgsize = limits.MESSAGE_BYTES
        socket.reconnect_ivl_max = 1000
        # No ZeroMQ heartbeats: one that falls due on a broken connection can abort the process.
        self._monitor = socket.get_monitor_socket(
            _FAILURES | _CHANGES, f"inproc://monitor-{next(_monitors)}"
        )

    def _connect(self) -> None:
        if (token := self._credentials.token) is not None:
            try:
                keys = tokens.keys_of(token)
            except ValueError as error:
                self.refusal = str(error)
                return
            self.socket.curve_secretkey, self.socket.curve_publickey = keys.secret, keys.public
            self.socket.curve_serverkey = keys.server
        self.socket.connect(self.address)

    def _close_socket(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(0)
        self.socket.close()


class Connections:
    """The sender thread's connections, which streams with the same server and token share."""

    def __init__(self) -> None:
        # Each with its server and token, and the number of streams that it has been given.
        self._uses: dict[Connection, tuple[tuple[str, str | None], int]] = {}

    def take(self, address: str, token: str | None) -> Connection:
        """A server counts a connection's streams for a while after their end, so each has few."""
        most = limits.STREAMS_PER_CONNECTION // 2
        usable = (
            (each, streams)
            for each, (key, streams) in self._uses.items()
            if key == (address, token) and streams < most
        )
        connection, streams = next(usable, None) or (Connection(address, token), 0)
        self._uses[connection] = (address, token), streams + 1
        return connection

    def receive(self, now: float) -> None:
        for connection in self._uses:
            try:
                connection.receive(now)
            except Exception as error:
                process_notices.internal_error(error)

    def awaited(self) -> list[tuple[Any, int]]:
        return [pair for each in self._uses for pair in each.awaited()]

    def close_unused(self) -> bool:
        """Says whether any are left."""
        for connection in [each for each in self._uses if not each.receivers]:
            del self._uses[connection]
            connection.close()
        return bool(self._uses)
