"""One value of a loss, far above the rest.

A value's excess is its height over the median of the latest values, scaled down if its batch is
small. It is a spike if that is large against each of four yardsticks: the loss's noise, its recent
excesses, the progress so far, and the level itself.
"""

from pydantic import Field

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, number
from layerwatch_server._alerting.losses import Loss
from layerwatch_server._alerting.odd_rows import with_rows
from layerwatch_server._alerting.steps import Step

# With fewer values, the level and the noise are not known.
_FEWEST_VALUES = 30
# A spike must top this many of the latest values. A loss that alternates, as under mixup, does not.
_RECENT_VALUES = 64
# Up to this many values, a training may stumble back to its first loss, and this share beyond.
_YOUNG_VALUES, _STUMBLE_SHARE = 128, 0.5
# Times the largest recent excess. Hard batches give a loss a tail that its noise does not show.
_TAIL_FACTOR = 4
# Of the level. A loss that is flat and smooth would otherwise spike at any wobble.
_LEAST_SHARE = 0.3
# Times the first loss. With batches in sequence, the loss follows the data up and down.
_SEQUENTIAL_FACTOR = 3
# One term of several, or one player's loss, may rise while the whole improves.
_SIDE_LOSS_FACTOR = 10
# After a warm restart, a warm-up or unfreezing, a sound loss rises for a while.
_DISTURBED_FACTOR = 2
# The finding ends after this many steps without another spike.
_QUIET_STEPS = 50


class LossSpikeSettings(Settings):
    """The settings of `loss_spike`."""

    sigmas: float = Field(
        default=8.0, gt=0, description="Above the recent level, against its noise."
    )
    setback: float = Field(default=0.5, ge=0, description="And as a share of the progress so far.")


class LossSpike(Detector[LossSpikeSettings]):
    """The loss has leapt up for a step or more."""

    name = "loss_spike"
    defaults = LossSpikeSettings()
    can_lag = True

    spiked_at: dict[str, int] = {}
    logged_before: list[str] = []

    def on_step(self, step: Step) -> None:
        for name, value in self.progress.current_losses.items():
            loss = self.progress.losses.by_name.get(name)
            if loss is None or loss.count < _FEWEST_VALUES:
                continue
            if value - loss.level > self.settings.sigmas * loss.noise and self._is_spike(
                loss, value, step
            ):
                self.spiked_at[name] = step.number
                if name not in self.findings:
                    self.report(self._with_rows(_finding(loss, value, step.number), name), name)
            elif name in self.findings and step.number - self.spiked_at[name] > _QUIET_STEPS:
                self.clear(step.number, name)
        self.logged_before = list(self.progress.current_losses)

    def _with_rows(self, finding: Finding, name: str) -> Finding:
        """A loss that is logged only now and then may be a mean over many steps' batches."""
        odd = self.context.odd_rows.clearest(finding.step) if name in self.logged_before else None
        return with_rows(finding, odd, self.layout)

    def _is_spike(self, loss: Loss, value: float, step: Step) -> bool:
        progress = self.progress
        excess = (value - loss.level) * progress.batch_share
        least = max(
            self.settings.sigmas * loss.noise,
            _TAIL_FACTOR * max(loss.excesses),
            self.settings.setback * loss.progress,
            _LEAST_SHARE * abs(loss.level),
        )
        if value <= max(loss.values[-_RECENT_VALUES:]):
            return False
        if loss.count < _YOUNG_VALUES and value < loss.first + _STUMBLE_SHARE * abs(loss.first):
            return False
        if progress.is_sequential and value < _SEQUENTIAL_FACTOR * abs(loss.first):
            return False
        if loss is not progress.losses.main:
            return excess > _SIDE_LOSS_FACTOR * max(least, abs(loss.first))
        return excess > least * (_DISTURBED_FACTOR if progress.was_disturbed(step.number) else 1)


def _finding(loss: Loss, value: float, step: int) -> Finding:
    return Finding(
        step=step,
        since=step,
        summary=f"{loss.title} leapt to {number(value)} at step {step}, from about "
        f"{number(loss.level)}.",
        advice="Check the learning rate, and how the targets are made.",
        plot=loss.plot,
        measure=loss.measure,
        observed=value,
        expected=loss.level,
    )
