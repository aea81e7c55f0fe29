"""What layerwatch needs of a tracker."""

from collections.abc import Callable
from typing import Protocol

from layerwatch._trackers.summary import Summary
from layerwatch_proto.messages import AlertNote

# Told the address of the tracker's own run, and why something could not be sent.
OnLink = Callable[[str], None]
OnError = Callable[[str], None]


class Tracker(Protocol):
    """One run of a tracker. Its methods are called on a thread of their own, and may be slow."""

    def open(self, on_link: OnLink, on_error: OnError) -> bool:
        """False while the program has no active run there."""

    def link(self, run_id: str, url: str | None) -> None: ...

    def alert(self, note: AlertNote) -> None: ...

    def summarize(self, summary: Summary) -> None: ...

    def close(self) -> None:
        """Returns once everything has been handed over."""
