"""Runs users' functions on a thread of their own, so that they hold nothing else up."""

import threading
import time
from collections import deque
from collections.abc import Callable


class Worker:
    """A bounded queue of jobs, whose thread lives only while there is work."""

    def __init__(self, name: str, capacity: int) -> None:
        self._name = name
        self._capacity = capacity
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._size = 0
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], None], size: int) -> bool:
        """False if there is no room. A job must not raise."""
        with self._lock:
            if size and self._size >= self._capacity:
                return False
            self._jobs.append((job, size))
            self._size += size
            if self._thread is not None:
                return True
            thread = self._thread = threading.Thread(None, self._drain, self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                # From Python 3.12 on, no thread starts while the interpreter exits.
                self._drain()
        return True

    def wait(self, deadline: float | None) -> bool:
        """Whether all jobs so far were done in time."""
        thread = self._thread
        if thread is None or thread is threading.current_thread():
            return True
        done = threading.Event()
        self.submit(done.set, 0)
        return done.wait(None if deadline is None else max(deadline - time.monotonic(), 0))

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return
                job, size = self._jobs.popleft()
                self._size -= size
            job()
