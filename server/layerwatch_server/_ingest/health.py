"""What the server has done since it started, for the API to read."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class IngestHealth:
    parts_stored: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    # Why the last commit failed, until one succeeds.
    store_error: str | None = None
    config_error: str | None = None
    rule_errors: dict[str, str] = field(default_factory=dict)
