"""A schedule that is meant for epochs, and is stepped after each batch."""

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.steps import Step

# Three drops to a tenth are a common schedule, and end between these shares of the peak. There,
# the run must go on for this many times as long again.
_DEAD_SHARE, _FAINT_SHARE, _FAINT_FACTOR = 5e-4, 1.1e-3, 3
# Schedules count up to some hundreds of epochs.
_LATEST_DEATH = 1000
_FEWEST_DEAD_STEPS = 50
# A cosine rises from its lowest point as a square does: four times as far in twice the steps.
_SQUARE_LOW, _SQUARE_HIGH = 3.5, 4.01
_ADVICE = "Call `scheduler.step()` once an epoch, or give the schedule its length in steps."


class HastySchedule(Detector[Settings]):
    """The learning rate has died early while the run goes on, or a cosine has run past its end."""

    name = "hasty_schedule"
    plot = Plot.of_signal(signals.LEARNING_RATE, field="max")
    defaults = Settings()
    caused_by = ()
    worsens = True

    peak: float = 0.0
    recent: list[float] = []
    # How often it has fallen since the peak. One cut to nothing is no schedule.
    falls: int = 0
    died_at: int | None = None
    rebounds: int = 0

    def on_step(self, step: Step) -> None:
        if (rates := step.signal(signals.LEARNING_RATE)) is None:
            return
        rate, age = rates.max, step.number
        self.falls = 0 if rate >= self.peak else self.falls + (rate < self.recent[-1])
        self.peak, self.recent = max(self.peak, rate), [*self.recent[-3:], rate]
        if self._has_rebounded() and age < 3 * _LATEST_DEATH:
            self.rebounds += 1
            if self.rebounds == 2:
                said = "fell along a cosine to its end and rose again, twice"
                self._fire("cosine", age, f"{said} by step {age}", rate)
        if rate > _FAINT_SHARE * self.peak or self.falls < 2:
            self.died_at = None
            self.clear(age)
            return
        died_at = self.died_at = age if self.died_at is None else self.died_at
        # A schedule that ends at zero does so as the run ends.
        factor = _FAINT_FACTOR if rate > _DEAD_SHARE * self.peak else 1
        goes_on = age - died_at >= max(factor * died_at, _FEWEST_DEAD_STEPS)
        if goes_on and died_at <= _LATEST_DEATH and not self.progress.has_converged:
            said = f"fell from {number(self.peak)} to nearly nothing by step {died_at}"
            self._fire("", age, f"{said}, and is {number(rate)} at step {age}", rate)

    def _has_rebounded(self) -> bool:
        if len(self.recent) < 4:
            return False
        before, first, second = (self.recent[at] - self.recent[1] for at in (0, 2, 3))
        is_mirrored = first > 0 and abs(before - first) < 1e-3 * first
        return is_mirrored and _SQUARE_LOW < second / first < _SQUARE_HIGH

    def _fire(self, key: str, step: int, course: str, rate: float) -> None:
        if key not in self.findings:
            finding = Finding(
                step=step,
                since=self.context.start_step,
                summary="The schedule seems to be stepped after each batch, and not each epoch: "
                f"the learning rate {course}.",
                advice=_ADVICE,
                measure="learning rate",
                observed=rate,
                expected=self.peak,
            )
            self.report(finding, key)
