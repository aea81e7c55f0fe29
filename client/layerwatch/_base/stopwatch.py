"""What a run costs the program that it watches."""

import time

from layerwatch_proto.messages import Cost

now = time.perf_counter


class Stopwatch:
    """A run's time in its hooks. Each adds its own, since a wrapper would cost more than some."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._made = self._started = self._active_until = now()
        self._reported = 0.0

    def start(self) -> None:
        """The time up to here was setting up."""
        self._started = self._active_until = now()

    def cost(self, device_bytes: int) -> Cost:
        """A run that is left open and idle does not look cheaper."""
        if (seconds := self.seconds) != self._reported:
            self._reported, self._active_until = seconds, now()
        started = self._started
        elapsed = max(self._active_until - started, 0.0)
        return Cost(elapsed, seconds, 0.0, started - self._made, float(device_bytes))
