"""Says who the caller is: by a token, or to the user's own private server by a ticket."""

import ipaddress
from collections.abc import Generator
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
        response = yield self._signed(request, self._proof)
        if self._proof and _instance(response) is None and response.status_code == 401:
            # The server has been restarted with `--auth`.
            self._proof = None
            yield self._signed(request, None)
        elif self._may_be_owner and (instance := _instance(response)):
            # Not the URL's host: `localhost` has two addresses, and each may be another user's.
            host, port = response.extensions["network_stream"].get_extra_info("server_addr")[:2]
            is_direct = request.url.scheme == "http" and port == (request.url.port or 80)
            if is_direct and ipaddress.ip_address(host).is_loopback:
                for token in owner_token.find_all():
                    proof = _Proof(token, tickets.for_instance(token, instance, (host, port)), host)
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


def _instance(response: httpx.Response) -> str | None:
    return tickets.instance_in(response.headers.get("www-authenticate", ""))
