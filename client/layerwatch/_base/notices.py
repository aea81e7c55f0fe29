"""What layerwatch tells the user. It logs, because a filter can make `warnings.warn` raise."""

import logging
from collections.abc import Callable
from typing import TypeVar

logger = logging.getLogger("layerwatch")

# Told the name of a value that is not stored, and why.
Refuse = Callable[[str, str], None]

_MOST_TOPICS = 100
_DELIBERATE = "_layerwatch_deliberate"
_Error = TypeVar("_Error", bound=Exception)


def deliberate(error: _Error) -> _Error:
    """Mark an error that the user asked for, so that the guard lets it through."""
    vars(error)[_DELIBERATE] = True
    return error


def is_deliberate(error: Exception) -> bool:
    return _DELIBERATE in vars(error)


class Notices:
    """Says each thing once."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if self._is_new(topic):
            logger.warning("layerwatch: %s", message)

    def internal_error(self, error: Exception) -> None:
        """The one guard's report. The project's tests fail on any record at this level."""
        if is_deliberate(error):
            raise error
        if self._is_new("internal error"):
            logger.error(
                "layerwatch: an internal error cost some records; your program is unaffected. "
                "Further errors are only counted.",
                exc_info=error,
            )

    def _is_new(self, topic: str) -> bool:
        if topic in self._topics or len(self._topics) >= _MOST_TOPICS:
            return False
        self._topics.add(topic)
        return True


warn_once_per_process = Notices().warn


def one_line(text: object, limit: int = 300) -> str:
    """Text that is safe to print in a terminal."""
    printable = "".join(c if c.isprintable() else " " for c in str(text)[: 10 * limit])
    return " ".join(printable.split())[:limit]
