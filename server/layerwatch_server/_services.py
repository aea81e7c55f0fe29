"""What ingest, upkeep and the API share."""

from dataclasses import dataclass

from layerwatch_server._access import Gate
from layerwatch_server._alerting.rulebook import Rulebook
from layerwatch_server._delivery.dispatch import Dispatch
from layerwatch_server._health import Health
from layerwatch_server._settings import Settings
from layerwatch_server._store.folder import Stores


@dataclass(frozen=True)
class Services:
    stores: Stores
    gate: Gate
    rulebook: Rulebook
    dispatch: Dispatch
    settings: Settings
    health: Health
    # Its own, which a `public_url` outranks.
    url: str
