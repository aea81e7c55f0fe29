"""Says who the caller is: by a token, or to the user's own private server by a ticket."""

import ipaddress
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

import httpx

from layerwatch._base import places
from layerwatch_proto import owner_token, tickets


class _Proof(NamedTuple):
    """A ticket, the token that signed it, and the only address to which it may go."""

    owner_token: str
    ticket: str
    host: str


class Auth(httpx.Auth):
    """Sends the given token, and answers a private server's challenge. Any thread may use it.

    The owner's token itself is never sent, since the port may be another user's.
    """

    def __init__(self, token: str | None) -> None:
        self._token = token
        self._may_be_owner = not places.is_chosen_token(token)
        self._proof: _Proof | None = None

    @property
    def owner_token(self) -> str | None:
        """The one that the server has accepted."""
        return self._proof.owner_token if self._proof else None

    @property
    def bearer(self) -> str | None:
        return self._proof.ticket if self._proof else self._token

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        response = yield self._signed(request, sent := self._proof)
        if (instance := _instance(response)) is None:
            # The server has been restarted with `--auth`.
            if sent and response.status_code == httpx.codes.UNAUTHORIZED:
                self._proof = None
                yield self._signed(request, None)
        elif self._may_be_owner and (address := _loopback_address(response)):
            for token in owner_token.find_all():
                proof = _Proof(token, tickets.for_instance(token, instance, address), address[0])
                if _instance((yield self._signed(request, proof))) is None:
                    self._proof = proof
                    return
            self._proof = None

    def _signed(self, request: httpx.Request, proof: _Proof | None) -> httpx.Request:
        request.headers.pop("Authorization", None)
        if bearer := proof.ticket if proof else self._token:
            request.headers["Authorization"] = f"Bearer {bearer}"
        if proof:
            request.url = request.url.copy_with(host=proof.host)
        return request


def _loopback_address(response: httpx.Response) -> tuple[str, int] | None:
    """Not the URL's host: `localhost` has two addresses, and each may be another user's."""
    with suppress(OSError):
        host, port = response.extensions["network_stream"].get_extra_info("server_addr")[:2]
        if port == (response.url.port or 80) and ipaddress.ip_address(host).is_loopback:
            return host, port
    return None


def _instance(response: httpx.Response) -> str | None:
    return tickets.instance_in(response.headers.get("www-authenticate", ""))
