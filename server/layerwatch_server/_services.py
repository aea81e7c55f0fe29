"""What ingest, upkeep and the API share."""

from dataclasses import dataclass

from layerwatch_server._access import TokenVerifier
from layerwatch_server._alerting.rule_registry import RuleRegistry
from layerwatch_server._delivery.dispatcher import Dispatcher
from layerwatch_server._health import HealthState
from layerwatch_server._settings import ServerSettings
from layerwatch_server._store.folder import Stores


@dataclass(frozen=True)
class Services:
    """The long-lived objects that ingest, upkeep and the API share between their threads."""

    stores: Stores
    verifier: TokenVerifier
    rule_registry: RuleRegistry
    dispatcher: Dispatcher
    settings: ServerSettings
    health: HealthState
    # Its own, which a `public_url` outranks.
    url: str
