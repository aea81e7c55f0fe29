"""The ingest thread. What arrives during one commit makes up the next, so commits group."""

import logging
import threading
import time
from functools import partial
from typing import Self

import zmq

from layerwatch_proto import codec, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_server._alerting.rulebook import Rulebook
from layerwatch_server._errors import StartupError, address_error
from layerwatch_server._ingest.health import IngestHealth
from layerwatch_server._ingest.intake import Intake
from layerwatch_server._store.folder import Stores

logger = logging.getLogger("layerwatch_server")

_IDLE_MILLISECONDS = 100
_GROUP_BYTES = 32 << 20
_GROUP_SECONDS = 0.25
# Messages that ZeroMQ holds for each client. Past it, TCP makes the client wait.
_QUEUED_PER_CLIENT = 64
_DRAIN_SECONDS = 5.0
_TICK_SECONDS = 0.5


class Listener:
    def __init__(
        self, host: str, port: int, stores: Stores, rulebook: Rulebook, health: IngestHealth
    ) -> None:
        self._new_intake = partial(Intake, stores, rulebook, health)
        self._health = health
        self._intake = self._new_intake()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger = 1000
        self._socket.rcvhwm = _QUEUED_PER_CLIENT
        self._socket.maxmsgsize = limits.FRAME_BYTES
        self._socket.heartbeat_ivl = int(limits.LOST_AFTER_SECONDS * 1000)
        self._socket.heartbeat_timeout = int(limits.LOST_AFTER_SECONDS * 5000)
        self._socket.ipv6 = ":" in host
        try:
            self._socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise StartupError(address_error(host, port, "--ingest-port", error.errno)) from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._ticked_at = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ingest")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Commit what has been received, and stop."""
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._socket.poll(_IDLE_MILLISECONDS)
            self._take_group()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while time.monotonic() < deadline and self._socket.poll(0):
            self._take_group()
        self._socket.close()
        self._context.term()

    def _take_group(self) -> None:
        try:
            self._receive_waiting()
            replies = self._intake.commit(time.time())
            if time.monotonic() - self._ticked_at > _TICK_SECONDS:
                self._ticked_at = time.monotonic()
                self._intake.tick(time.time())
        except Exception as error:
            if self._health.store_error is None:
                logger.exception("a commit failed; clients will send its batches again")
            self._health.store_error = f"{type(error).__name__}: {error}"[:500]
            # Memory may now be ahead of the disk. Every client greets again, and resends.
            self._intake = self._new_intake()
            return
        for peer, reply in replies:
            self._socket.send_multipart([peer, codec.encode(reply)])

    def _receive_waiting(self) -> None:
        deadline, size = time.monotonic() + _GROUP_SECONDS, 0
        while size < _GROUP_BYTES and time.monotonic() < deadline:
            try:
                peer, *frames = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return
            size += sum(map(len, frames))
            if len(frames) == 1:
                self._intake.receive(peer.bytes, frames[0].buffer, time.time())
            else:
                cause = f"a message must be one frame, not {len(frames)}"
                self._intake.refuse(peer.bytes, ProtocolError("malformed", cause))
