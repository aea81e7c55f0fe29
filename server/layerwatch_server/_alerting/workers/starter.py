"""A small process that forks the workers, so that each starts at once and shares its imports.

The server cannot fork them itself, since it has threads and open databases.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from layerwatch_server._alerting.workers import host

_BUFFER_BYTES = 4 << 20


class Starter:
    """The server's end of it. If the process is missing or has died, it is started afresh."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)

    def fork(self) -> None:
        """Call before any thread is started, and any file opened. It spares a second of imports."""
        self.close()
        self._socket, theirs = socket.socketpair()
        if not os.fork():
            self._socket.close()
            _run(theirs)
        theirs.close()

    def start_worker(self) -> Connection:
        """The worker's first message is its process id."""
        ours, theirs = socket.socketpair()
        # A batch that fits is handed over without a switch of processes for each piece.
        with suppress(OSError):
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        with theirs:
            try:
                socket.send_fds(self._socket, [b"w"], [theirs.fileno()])
            except OSError:
                self._spawn()
                socket.send_fds(self._socket, [b"w"], [theirs.fileno()])
        return Connection(ours.detach())

    def close(self) -> None:
        self._socket.close()

    def _spawn(self) -> None:
        self.close()
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=theirs.fileno())


def _run(requests: socket.socket) -> NoReturn:
    # A signal to the whole group must leave the server its workers while it stops.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()
    with suppress(OSError):
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            with Connection(descriptors[0]) as connection, suppress(OSError):
                if not os.fork():
                    requests.close()
                    _work(connection)
    os._exit(0)


def _work(connection: Connection) -> NoReturn:
    try:
        connection.send(os.getpid())
        host.serve(connection)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    _run(socket.socket(fileno=sys.stdin.fileno()))
