"""How the owner of a private server is known over HTTP: by their token, or by a ticket."""

import hmac

from fastapi import APIRouter, HTTPException
from starlette.types import Scope

from layerwatch_proto import loopback, tickets
from layerwatch_server._access import Owner
from layerwatch_server._api.parameters import TheServices

router = APIRouter(include_in_schema=False)


def is_owners_ticket(owner: Owner, instance: str, ticket: str, scope: Scope) -> bool:
    """Tickets show in logs, notebooks and commands' arguments, so another user's does not count."""
    caller, server = tuple(scope["client"]), tuple(scope["server"])
    for_instance = tickets.for_instance(owner.token, instance, server)
    is_signed = hmac.compare_digest(ticket.encode(), for_instance.encode())
    if not (is_signed or tickets.is_current(owner.token, ticket)):
        return False
    return loopback.is_own_caller(caller, server) is not False


def refusal(owner: Owner, bearer: str) -> str:
    cause = f"this server is private to the user {owner.name!r}"
    if bearer and not bearer.startswith(tickets.PREFIX):
        cause += ", and takes only that user's token"
    return (
        f"{cause}. They get a token from `layerwatch token`, and can share it with `--auth`. "
        'Others can start their own, as with `watch(server="local")`'
    )


@router.post("/tickets")
async def renew(services: TheServices) -> dict[str, str]:
    """The dashboard trades a link's ticket for one that it keeps, and one for a further link."""
    if (owner := services.verifier.owner) is None:
        raise HTTPException(404, "only a private server has tickets")
    return {
        "browser": tickets.for_seconds(owner.token, tickets.BROWSER_SECONDS),
        "link": tickets.for_seconds(owner.token, tickets.SAVED_SECONDS),
    }
