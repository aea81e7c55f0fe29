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


def is_time_to_agree(options: dict[str, Any], steps_taken: int) -> bool:
    """Asking the other ranks waits for the device, so it is done only if asked for, and seldom."""
    return "stop_on" in options and steps_taken % options.get("every", 10) == 0
