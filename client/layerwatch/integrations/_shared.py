"""What the callbacks have in common."""

import inspect
import os
from typing import Any

import layerwatch


def checked(options: dict[str, Any]) -> dict[str, Any]:
    """A misspelt option raises now, and not once training starts."""
    inspect.signature(layerwatch.watch).bind(None, None, **options)
    return options


def resumed_id(saved: str | None) -> str | None:
    """An id that the job was given outranks the one in its checkpoint."""
    return os.environ.get("LAYERWATCH_RUN_ID") or saved
