"""What each project holds."""

import math
from collections.abc import Collection
from typing import Any

from layerwatch_server._settings import ServerSettings
from layerwatch_server._store.folder import Stores


def projects(
    stores: Stores, settings: ServerSettings, names: Collection[str] | None
) -> list[dict[str, Any]]:
    """Those of these that have runs, or with None, all that do."""
    found = []
    for name, runs in sorted(stores.control.runs.numbers(names).items()):
        usage, storage = stores.usage(runs), settings.storage(name)
        found.append(
            {
                "name": name,
                "runs": len(runs),
                "parts": usage.parts,
                "bytes": usage.bytes,
                "quota_bytes": _if_set(storage.quota_gb, 1e9),
                "thin_after_days": _if_set(storage.thin_after_days, 1),
            }
        )
    return found


def _if_set(value: float | None, unit: float) -> float | None:
    return None if value is None or math.isinf(value * unit) else value * unit
