"""The course of a learning rate, which tells a schedule from an accident."""

from msgspec import Struct

_CUT_FACTOR = 1e-3
_FADED_SHARE = 0.02
# A rate whose last fall was over this share of its value was already on its way to zero.
_HEADING_DOWN_SHARE = 0.3
# A rise to this many times the peak is a leap. A warm restart only returns to the peak.
_LEAP_FACTOR = 5


class LearningRate(Struct):
    """The history of one parameter group's learning rate: its peak, rises, leaps and cuts."""

    value: float
    peak: float
    # The last change between two samples, and the step of the last that was a rise.
    change: float = 0.0
    rose_at: int | None = None
    # It fell to nearly nothing at once, from this value.
    cut_from: float | None = None
    # The peak before the last rise by a large factor, and the step of that.
    leapt_from: float | None = None
    leapt_at: int | None = None

    @property
    def has_faded(self) -> bool:
        """A schedule has brought it down so far that weights may stand still."""
        return self.cut_from is None and self.value < _FADED_SHARE * self.peak

    def move_to(self, value: float, step: int) -> None:
        last = self.value
        # A line or a cosine that ends at zero was already heading there.
        was_heading_down = -self.change > _HEADING_DOWN_SHARE * last
        if value <= _CUT_FACTOR * last and last > _FADED_SHARE * self.peak and not was_heading_down:
            self.cut_from = last
        elif self.cut_from is not None and value > _CUT_FACTOR * self.cut_from:
            self.cut_from = None
        if value > last:
            self.rose_at = step
        if value > _LEAP_FACTOR * self.peak > 0 and self.change <= 0 < last:
            self.leapt_from, self.leapt_at = self.peak, step
        self.value, self.peak, self.change = value, max(self.peak, value), value - last

    def rose_within(self, steps: int, now: int) -> bool:
        return self.rose_at is not None and now - self.rose_at <= steps
