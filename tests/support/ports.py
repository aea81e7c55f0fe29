"""Ports that stay free until the program that is told of them listens, and over its restarts.

One that the system picked and got back could go to any other socket meanwhile. So these lie below
the range that it picks from, and each test process has a block of its own.
"""

import functools
import itertools
import socket
from contextlib import suppress

_BLOCK = 500
_BLOCKS = range(10_000, 32_000, _BLOCK)
_claims = []


def free_port():
    for port in itertools.islice(_own_ports(), _BLOCK):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("every port of this process's block is in use")


@functools.cache
def _own_ports():
    """A block is claimed by listening on its first port for as long as the process lives."""
    for first in _BLOCKS:
        with suppress(OSError):
            _claims.append(socket.create_server(("127.0.0.1", first)))
            return itertools.cycle(range(first + 1, first + _BLOCK))
    raise OSError("every block of ports is claimed")
