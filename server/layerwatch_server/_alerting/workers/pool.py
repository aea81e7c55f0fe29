"""The server's end of its workers. Nothing here waits for one."""

import logging
import os
import pickle
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from layerwatch_server._alerting.workers.host import Answer
from layerwatch_server._alerting.workers.starter import Starter

logger = logging.getLogger("layerwatch_server")

# One that owes an answer for this long is killed. The largest batch takes far less.
_HUNG_SECONDS = 120.0
_MOST_BY_DEFAULT = 32
Then = Callable[[Answer], None]


def usual_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_BY_DEFAULT)


class Guest(Protocol):
    """A stream whose monitor a worker holds."""

    def lose_worker(self, is_suspect: bool) -> None:
        """It has died. If `is_suspect`, that was while it worked on this stream's batch."""


class _Sent(NamedTuple):
    """A list of requests that awaits its answers."""

    thens: list[Then | None]
    bytes: int
    # The stream whose batch is among them.
    guest: Guest | None


class Worker:
    """One process, with a thread to write to it and one to read. The ingest thread owns it."""

    def __init__(self, connection: Connection, wake: threading.Event) -> None:
        # Each with its attempt's key. By that key: how many series and descriptions it has had.
        self.guests: dict[Guest, int] = {}
        self.told: dict[int, tuple[int, int]] = {}
        self.waiting_bytes = 0
        self.pid: int | None = None
        self.is_dead = False
        self._requests: list[tuple[str, tuple[Any, ...]]] = []
        self._thens: list[Then | None] = []
        self._sent: deque[_Sent] = deque()
        self._heard_at = time.monotonic()
        self._outgoing: SimpleQueue[bytes] = SimpleQueue()
        self._incoming: deque[bytes] = deque()
        threading.Thread(target=self._talk, args=(connection, wake), daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not (self._sent or self._requests)

    @property
    def has_answers(self) -> bool:
        return bool(self._incoming)

    @property
    def is_hung(self) -> bool:
        return bool(self._sent) and time.monotonic() - self._heard_at > _HUNG_SECONDS

    @property
    def suspect(self) -> Guest | None:
        return self._sent[0].guest if self._sent else None

    def ask(self, name: str, *arguments: object, then: Then | None = None) -> None:
        """For a method of `Host`. Requests are answered in their order, once they are flushed."""
        self._requests.append((name, arguments))
        self._thens.append(then)

    def flush(self, guest: Guest | None = None) -> None:
        if self._requests:
            frame = pickle.dumps(self._requests, pickle.HIGHEST_PROTOCOL)
            self._heard_at = self._heard_at if self._sent else time.monotonic()
            self._sent.append(_Sent(self._thens, len(frame), guest))
            self.waiting_bytes += len(frame)
            self._requests, self._thens = [], []
            self._outgoing.put(frame)

    def take_answers(self, errors: dict[str, str]) -> None:
        for _ in range(len(self._incoming)):
            (answers, own), sent = pickle.loads(self._incoming.popleft()), self._sent.popleft()
            self.waiting_bytes -= sent.bytes
            self._heard_at = time.monotonic()
            errors |= own
            for then, answer in zip(sent.thens, answers, strict=True):
                if then is not None:
                    then(answer)

    def end(self) -> None:
        # Its id may be another's once it has died.
        if self.pid is not None and not self.is_dead:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._outgoing.put(b"")

    def _talk(self, connection: Connection, wake: threading.Event) -> None:
        writer = threading.Thread(target=self._write, args=(connection,), daemon=True)
        writer.start()
        with suppress(EOFError, OSError):
            self.pid = connection.recv()
            while True:
                self._incoming.append(connection.recv_bytes())
                wake.set()
        self.is_dead = True
        wake.set()
        writer.join()
        connection.close()

    def _write(self, connection: Connection) -> None:
        with suppress(OSError):
            while frame := self._outgoing.get():
                connection.send_bytes(frame)
            with socket.socket(fileno=os.dup(connection.fileno())) as own:
                own.shutdown(socket.SHUT_RDWR)


class WorkerPool:
    """Starts workers as streams need them, up to a number. The ingest thread owns it."""

    def __init__(self, starter: Starter, most: int) -> None:
        self.workers: list[Worker] = []
        # Set whenever a worker has answered or died.
        self.wake = threading.Event()
        self._starter = starter
        self._most = most

    def choose(self) -> Worker:
        """The one with the fewest streams."""
        if len(self.workers) < self._most and all(each.guests for each in self.workers):
            self.workers.append(Worker(self._starter.start_worker(), self.wake))
        return min(self.workers, key=lambda each: len(each.guests))

    def flush(self) -> None:
        for each in self.workers:
            each.flush()

    def bury(self) -> int:
        """Hand back the streams of those that are dead or hang. Says how many those were."""
        gone = [x for x in self.workers if (x.is_dead or x.is_hung) and not x.has_answers]
        for worker in gone:
            facts = {"pid": worker.pid, "streams": len(worker.guests)}
            logger.warning("a worker has died or hangs, and another takes over", extra=facts)
            self.workers.remove(worker)
            worker.end()
            for guest in list(worker.guests):
                guest.lose_worker(guest is worker.suspect)
        return len(gone)

    def clear(self) -> None:
        workers, self.workers = self.workers, []
        for each in workers:
            each.end()
