"""Cuts connections for which ZeroMQ holds too much memory.

ZeroMQ limits a frame, and hands a message over only when all its frames are in, so a message
that never ends would fill the memory unseen. Linux says how much each connection has sent.
"""

import fcntl
import logging
import socket
import struct
import sys
import termios
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from layerwatch_server._health import HealthState

logger = logging.getLogger("layerwatch_server")

_CONNECTION_BYTES, _TOTAL_BYTES = 40 << 20, 512 << 20
_POLL_SECONDS = 0.02
# `tcpi_bytes_received`, in `struct tcp_info`.
_RECEIVED = struct.Struct("=128xQ")
# More than ZMTP and CURVE add to a frame.
_FRAMING_BYTES = 64


class MemoryLimiter:
    """The thread that cuts connections whose unfinished messages take too much memory."""

    def __init__(self, router: zmq.Socket[bytes], health: HealthState) -> None:
        self._monitor = router.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._health = health
        self._lock = threading.Lock()
        self._handed_over: Counter[int] = Counter()
        # For each connection's descriptor, how many of its bytes are no longer ZeroMQ's.
        self._settled: dict[int, int] = {}
        self._closed: set[int] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="memory-limit")
        self._thread.start()

    def note_handed_over(self, frames: list[zmq.Frame]) -> None:
        size = sum(map(len, frames)) + _FRAMING_BYTES * len(frames)
        with self._lock, suppress(zmq.ZMQError):
            self._handed_over[int(frames[-1].get(zmq.SRCFD))] += size

    def is_open(self, descriptor: int) -> bool:
        return descriptor not in self._closed

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._monitor.close(0)

    def _run(self) -> None:
        # The pause grows with the number of connections, so that looking stays cheap.
        while not self._stopping.wait(_POLL_SECONDS + 0.001 * len(self._settled)):
            while self._monitor.poll(0):
                event = recv_monitor_message(self._monitor)
                self._settled.pop(int(event["value"]), None)
                if event["event"] == zmq.EVENT_ACCEPTED:
                    self._settled[int(event["value"])] = 0
                    self._closed.discard(int(event["value"]))
                else:
                    self._closed.add(int(event["value"]))
            with self._lock:
                handed_over, self._handed_over = self._handed_over, Counter()
            if sys.platform == "linux":
                self._check(handed_over)

    def _check(self, handed_over: Counter[int]) -> None:
        held: Counter[int] = Counter()
        for descriptor, settled in self._settled.items():
            with suppress(OSError, struct.error), _borrowed(descriptor) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size)
                (unread,) = struct.unpack("i", fcntl.ioctl(connection, termios.FIONREAD, bytes(4)))
                taken = _RECEIVED.unpack(info)[0] - unread
                self._settled[descriptor] = min(settled + handed_over[descriptor], taken)
                held[descriptor] = taken - self._settled[descriptor]
        total = held.total()
        for descriptor, size in held.most_common():
            if size <= _CONNECTION_BYTES and total <= _TOTAL_BYTES:
                return
            total -= size
            del self._settled[descriptor]
            with suppress(OSError), _borrowed(descriptor) as connection:
                # Without a reset, a sender that faces a full window would wait for a minute.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.shutdown(socket.SHUT_RDWR)
            if self._health.count_refusal("hoarding"):
                logger.warning("cut a connection that held too much", extra={"bytes": size})


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Not a copy: were the number now a database's, closing a copy would release its lock."""
    connection = socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0, descriptor)
    try:
        yield connection
    finally:
        connection.detach()
