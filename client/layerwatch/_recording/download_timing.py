"""When a device's results leave for the host."""

from collections import deque

_REMEMBERED_STEPS = 16


class DownloadTiming:
    """Chooses the one pause in each step at which a device's results are downloaded.

    A step pauses at its end and at each `log`, and the last of those serves for all. It is taken to
    come as early as it has in any recent step, so results wait, for the next step or a flush, only
    when a loop leaves out a `log` that it has always made.
    """

    def __init__(self) -> None:
        self._recent: deque[int] = deque([1], _REMEMBERED_STEPS)
        self._step: int | None = None
        self._pauses = 0

    def is_due(self, step: int) -> bool:
        """Call at each pause that has results waiting, with the latest step among them."""
        if step != self._step:
            if self._pauses:
                self._recent.append(self._pauses)
            self._step, self._pauses = step, 0
        self._pauses += 1
        return self._pauses >= min(self._recent)
