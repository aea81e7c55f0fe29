"""What ingest has done since the server started. One thread writes it, and the API reads it."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class IngestHealth:
    parts_stored: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    # Why the last commit failed, until one succeeds.
    store_error: str | None = None
    rule_errors: dict[str, str] = field(default_factory=dict)
