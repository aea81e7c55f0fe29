"""Which addresses are this machine's loopback, and which user holds a TCP socket there.

Linux tells the user through sock_diag(7). Where it cannot be told, the answers are None.
"""

import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
# It also finds the sockets that are bound to that device.
_LOOPBACK_DEVICE = 1
_ESTABLISHED, _LISTENING = 1, 10
# `nlmsghdr` with `inet_diag_req_v2`; and of the answer, its type, the state and the user.
_REQUEST = struct.Struct("=IHH8x BB2xI 4s16s16sI8s")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xI")
_ROOT = 0


class _Socket(NamedTuple):
    """What the kernel says of one TCP socket."""

    state: int
    uid: int


def is_loopback(host: str) -> bool:
    """By its name alone. The machine's own name counts, since it often stands for loopback."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() in ("localhost", socket.gethostname().lower())
    return address.is_loopback or address.is_unspecified


def is_own_listener(host: str, port: int) -> bool | None:
    """Whether this user is the one who listens there."""
    is_v6 = ":" in host
    # ZeroMQ takes a name for IPv4.
    address = host.strip("[]") if is_v6 or host[0].isdigit() else "127.0.0.1"
    found = _find((address, port), ("::" if is_v6 else "0.0.0.0", 0))
    return found and found.state == _LISTENING and found.uid == os.geteuid()


def is_own_caller(caller: Address, server: Address) -> bool | None:
    """Whether this user made the connection, or root, who can read every file anyway.

    A connection that has been closed no longer says whose it was, so it is nobody's.
    """
    if found := _find(caller, server):
        return found.state == _ESTABLISHED and found.uid in (os.geteuid(), _ROOT)
    # An open connection with no other end here comes from outside, as from the host of a VM.
    own_end = _find(server, caller)
    return None if own_end is None or own_end.state == _ESTABLISHED else False


def _find(local: Address, remote: Address) -> _Socket | None:
    """The socket with these ends, or else the one that listens on `local`."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        header = (_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
        ports = struct.pack("!HH", local[1], remote[1])
        hosts = (socket.inet_pton(family, host) for host, _ in (local, remote))
        wanted = (family, socket.IPPROTO_TCP, _ALL_STATES, ports, *hosts)
        kernel.send(_REQUEST.pack(*header, *wanted, _LOOPBACK_DEVICE, _NO_COOKIE))
        # The kernel answers while it takes the request.
        kind, state, uid = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
        if kind == _SOCK_DIAG_BY_FAMILY:
            return _Socket(state, uid)
    return None
