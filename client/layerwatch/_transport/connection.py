"""The DEALER socket, with CURVE if there is a token. It finds out why a handshake failed."""

import itertools
import math
import struct

import zmq

from layerwatch_proto import limits, tokens

_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_CHANGES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
# An event and its value. pyzmq's own reader would import asyncio into the training process.
_EVENT = struct.Struct("=HI")
# A server that is stopping also hangs up without a word, but not this often in a row.
_TELLING_HANGUPS = 3
_REOPEN_SECONDS, _REOPEN_REFUSED_SECONDS = 0.5, 10.0
_monitors = itertools.count()


class Connection:
    def __init__(self, address: str, token: str | None) -> None:
        self.address = address
        self.refusal: str | None = None
        self.has_shaken_hands = False
        self._keys = None
        try:
            self._keys = None if token is None else tokens.keys_of(token)
        except ValueError as error:
            self.refusal = str(error)
        self._is_usable = self.refusal is None
        self._hangups = 0
        self._context = zmq.Context()
        self._open()

    def look_after(self, now: float) -> bool:
        """Whether it has broken since the last call."""
        has_broken = False
        while self._monitor.poll(0):
            event, value = _EVENT.unpack(self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_DISCONNECTED:
                has_broken, self._broken_at = True, now
            elif event == zmq.EVENT_CONNECT_RETRIED:
                self._broken_at = math.inf
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.refusal, self._hangups, self._broken_at = None, 0, math.inf
                self.has_shaken_hands = True
            else:
                self.refusal = self.refusal or self._cause(event, value)
        # After a refusal or a garbled frame, ZeroMQ does not try again by itself.
        if now - self._broken_at > (_REOPEN_REFUSED_SECONDS if self.refusal else _REOPEN_SECONDS):
            self.reopen()
        return has_broken

    def reopen(self) -> None:
        self._close_socket()
        self._open()

    def close(self) -> None:
        self._close_socket()
        self._context.term()

    def _cause(self, event: int, value: int) -> str | None:
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return "it does not know the token, which may have been revoked"
        if event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            if value != zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
                return None
            if self._keys is None:
                return "it needs a token: pass `token`, or set LAYERWATCH_TOKEN"
            return "it runs without `--auth`, and a run with a token sends nothing unencrypted"
        self._hangups += 1
        if self._hangups < _TELLING_HANGUPS:
            return None
        if self._keys is None:
            return "it hangs up: it may need a token, or this may not be an ingest port"
        return (
            "it hangs up: the token may be another server's, it may run without `--auth`, "
            "or this may not be an ingest port"
        )

    def _open(self) -> None:
        self.socket = socket = self._context.socket(zmq.DEALER)
        socket.linger = 0
        # Without a connection nothing is queued, so the backlog is the only one.
        socket.immediate = 1
        socket.ipv6 = self.address.startswith("tcp://[")
        socket.maxmsgsize = limits.MESSAGE_BYTES
        socket.reconnect_ivl_max = 1000
        # No ZeroMQ heartbeats: one that falls due on a broken connection can abort the process.
        if self._keys is not None:
            socket.curve_secretkey, socket.curve_publickey = self._keys.secret, self._keys.public
            socket.curve_serverkey = self._keys.server
        self._monitor = socket.get_monitor_socket(
            _FAILURES | _CHANGES, f"inproc://monitor-{next(_monitors)}"
        )
        self._broken_at = math.inf
        if self._is_usable:
            socket.connect(self.address)

    def _close_socket(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(0)
        self.socket.close()
