"""The one thread that serves all of a process's senders, and owns their sockets.

So a run has no thread or socket of its own, however many a sweep leaves open.
"""

import contextlib
import math
import os
import queue
import socket
import threading
import time
from typing import Protocol

import zmq

from layerwatch._transport.connection import Connections


class Job(Protocol):
    """Work that the sender thread comes back to."""

    def work(self, now: float, connections: Connections) -> float | None:
        """The seconds until it is due again, or None once it is done. It must not raise."""

    def on_done(self) -> None:
        """The thread has let go of it, and of the sockets that only it used."""


class SenderThread:
    """Runs jobs in turn. The thread lives only while there are some."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._jobs: dict[Job, None] = {}
        self._added: dict[Job, None] = {}
        self._connections = Connections()
        # It sleeps on the queue, or with a connection, on the sockets. Both suit a signal handler.
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._bell: tuple[socket.socket, socket.socket] | None = None

    @property
    def jobs(self) -> list[Job]:
        with self._lock:
            return list(self._jobs | self._added)

    def add(self, job: Job) -> None:
        """It is due at once, whether it is new or not."""
        with self._lock:
            self._added[job] = None
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="layerwatch-sender", daemon=True)
                # From Python 3.12 on, no thread starts while the interpreter exits.
                with contextlib.suppress(RuntimeError):
                    thread.start()
                    self._thread = thread
        self.wake()

    def wake(self) -> None:
        self._calls.put(None)
        if (bell := self._bell) is not None:
            with contextlib.suppress(OSError):
                bell[0].send(b"\0")

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            with self._lock:
                self._jobs, self._added = self._jobs | self._added, {}
                jobs = list(self._jobs)
            now, due, done = time.monotonic(), math.inf, []
            self._connections.receive(now)
            for job in jobs:
                if (seconds := job.work(now, self._connections)) is None:
                    done.append(job)
                else:
                    due = min(due, now + seconds)
            if not self._connections.close_unused():
                self._close_bell()
            with self._lock:
                self._jobs = {job: None for job in self._jobs if job not in done}
                if is_last_round := not (self._jobs or self._added):
                    self._thread = None
            for job in done:
                job.on_done()
            del jobs, done
            if not is_last_round:
                self._sleep(max(due - time.monotonic(), 0.0) if self._jobs else 0.0)

    def _sleep(self, seconds: float) -> None:
        if sockets := self._connections.awaited():
            if self._bell is None:
                bell = socket.socketpair()
                bell[0].setblocking(False)
                self._bell = bell
            ear = self._bell[1]
            timeout = 0 if not self._calls.empty() else int(seconds * 1000) + 1
            if ear.fileno() in dict(zmq.zmq_poll([*sockets, (ear.fileno(), zmq.POLLIN)], timeout)):
                ear.recv(4096)
        else:
            with contextlib.suppress(queue.Empty):
                self._calls.get(timeout=seconds)
        while not self._calls.empty():
            self._calls.get()

    def _close_bell(self) -> None:
        bell, self._bell = self._bell, None
        for end in bell or ():
            end.close()


_current = SenderThread()
# A fork must neither use nor close its parent's sockets.
_inherited: list[SenderThread] = []


def sender_thread() -> SenderThread:
    return _current


def _after_fork() -> None:
    global _current
    _inherited.append(_current)
    _current = SenderThread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
