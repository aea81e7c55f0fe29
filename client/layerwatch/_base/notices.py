"""What layerwatch tells the user. It logs, because a filter can make `warnings.warn` raise."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

logger = logging.getLogger("layerwatch")

# Told the name of a value that is not stored, and why.
Refuse = Callable[[str, str], None]

_MOST_SUBJECTS = 100
_DELIBERATE = "_layerwatch_deliberate"
_Arguments = ParamSpec("_Arguments")
_Error = TypeVar("_Error", bound=Exception)


def deliberate(error: _Error) -> _Error:
    """Mark an error that the user asked for, so that the guard lets it through."""
    vars(error)[_DELIBERATE] = True
    return error


def is_deliberate(error: Exception) -> bool:
    return _DELIBERATE in vars(error)


class Notices:
    """Tells the user each thing once."""

    def __init__(self) -> None:
        self._said: dict[str, set[str]] = {}

    def warn(self, topic: str, message: str, about: str = "") -> None:
        """Topics are few. What they are `about` may be the user's names, so that has a limit."""
        subjects = self._said.setdefault(topic, set())
        if about not in subjects and len(subjects) < _MOST_SUBJECTS:
            subjects.add(about)
            is_last = len(subjects) == _MOST_SUBJECTS
            logger.warning("layerwatch: %s%s", message, " (no more like this are shown)" * is_last)

    def internal_error(self, error: Exception) -> None:
        """The one guard's report. The project's tests fail on any record at this level."""
        if is_deliberate(error):
            raise error
        if "internal error" not in self._said:
            self._said["internal error"] = set()
            logger.error(
                "layerwatch: an internal error cost some records; your program is unaffected. "
                "Further errors are only counted.",
                exc_info=error,
            )


# For what concerns no one run.
process_notices = Notices()


def guarded(function: Callable[_Arguments, object]) -> Callable[_Arguments, None]:
    """As in a hook, an error of layerwatch's is logged, and never reaches the program."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            process_notices.internal_error(error)

    return call


def one_line(text: object, limit: int = 300) -> str:
    """Text that is safe to print in a terminal."""
    printable = "".join(c if c.isprintable() else " " for c in str(text)[: 10 * limit])
    return " ".join(printable.split())[:limit]
