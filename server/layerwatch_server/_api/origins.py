"""Keeps web pages from driving the server, by their own name or by one rebound to its address."""

import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

_AUTHORITY = re.compile(r"(?:([\w.-]+?)\.?|\[([0-9a-f:.]+)\])(?::\d{1,5})?", re.ASCII)


@dataclass(frozen=True)
class Origins:
    """The host names under which the server answers, and the check of a request against them."""

    # Those that the operator gave. A reverse proxy may serve pages under them.
    public_names: frozenset[str]
    # This machine's own, or None if any name will do.
    own_names: frozenset[str] | None

    def check(self, method: str, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        name = host_name(host)
        if self.own_names is not None and not (
            name in self.own_names or name in self.public_names or _is_address(name)
        ):
            cause = f"the server does not go by the name {host[:100]!r}: see `--allowed-host`"
            raise HTTPException(400, cause)
        if "origin" in headers:
            authority = headers["origin"].lower().partition("://")[2]
            is_foreign = authority != host and host_name(authority) not in self.public_names
        else:
            # An image or a script tag sends no origin. Following a link is fine, and so is a
            # notebook's frame around the dashboard, which then changes nothing.
            places = ("document", "iframe") if path == "/" else ("document",)
            is_link = method == "GET" and headers.get("sec-fetch-dest") in places
            is_foreign = (
                headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link
            )
        if is_foreign:
            raise HTTPException(403, "pages of another origin may not use this server")


def host_name(authority: str) -> str:
    """Without the port. Empty if it is not a host."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
