"""What stands in for the owner's token over HTTP, where anyone might be listening on the port.

Each is signed with the token, which cannot be found from it.
"""

import hmac
import re
import socket
import time
from typing import TextIO
from urllib.parse import quote

# A link may be saved in a log or a notebook. On a terminal, only its user sees it.
SAVED_SECONDS, TERMINAL_SECONDS = 15 * 60, 7 * 86_400
BROWSER_SECONDS = 30 * 86_400
PREFIX = "lwt_"
_TIMED = re.compile(rf"{PREFIX}([0-9]{{1,12}})_[0-9a-f]+")
_CHALLENGE = re.compile(r'Bearer realm="owner", instance="([0-9a-f]+)"')
_SIGNATURE_BYTES = 16


def challenge(instance: str) -> str:
    """The `WWW-Authenticate` header of a private server."""
    return f'Bearer realm="owner", instance="{instance}"'


def instance_in(header: str) -> str | None:
    match = _CHALLENGE.fullmatch(header)
    return match and match[1]


def for_instance(token: str, instance: str, address: tuple[str, int]) -> str:
    """It holds for one start of one server, so whoever else gets it at that address gains nothing.

    Machines that share a home folder share the token too, and each has its own loopback.
    """
    host, port = address
    return PREFIX + _signature(token, f"instance {instance} {socket.gethostname()} {host} {port}")


def for_seconds(token: str, seconds: int) -> str:
    """It holds over restarts, as a browser needs."""
    return _until(token, int(time.time()) + seconds)


def is_current(token: str, ticket: str) -> bool:
    """Whether it is one that `for_seconds` made of this token, and has time left."""
    match = _TIMED.fullmatch(ticket)
    if match is None or int(match[1]) < time.time():
        return False
    return hmac.compare_digest(ticket, _until(token, int(match[1])))


def link(url: str, run_id: str | None, token: str | None, output: TextIO | None = None) -> str:
    """To the dashboard. With the owner's token, it signs in. `output` is where it will be printed.

    The ticket stands in the fragment, which a browser does not send.
    """
    place = "" if run_id is None else f"runs/{quote(run_id, safe='')}"
    if token is None:
        return f"{url}/#/{place}"
    seconds = TERMINAL_SECONDS if output is not None and output.isatty() else SAVED_SECONDS
    return f"{url}/#/{place}?ticket={for_seconds(token, seconds)}"


def _until(token: str, end: int) -> str:
    return f"{PREFIX}{end}_{_signature(token, f'until {end}')}"


def _signature(token: str, text: str) -> str:
    return hmac.digest(token.encode(), text.encode(), "sha256")[:_SIGNATURE_BYTES].hex()
