"""One value of a loss, far above the rest. It must also undo a real part of the progress."""

from pydantic import Field

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.losses import Loss
from layerwatch_server._alerting.steps import Step

_FEWEST_VALUES, _RECENT_VALUES, _YOUNG_VALUES = 30, 64, 128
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
                    self.report(_finding(loss, value, step.number), name)
            elif name in self.findings and step.number - self.spiked_at[name] > _QUIET_STEPS:
                self.clear(step.number, name)

    def _is_spike(self, loss: Loss, value: float, step: Step) -> bool:
        progress = self.progress
        excess = (value - loss.level) * progress.batch_share
        least = max(
            self.settings.sigmas * loss.noise,
            4 * max(loss.excesses),
            self.settings.setback * loss.progress,
            0.3 * abs(loss.level),
        )
        # Where the loss has only just been, as under mixup, is no spike.
        if value <= max(loss.values[-_RECENT_VALUES:]):
            return False
        # Nor is a young training's stumble back to about where it began.
        if loss.count < _YOUNG_VALUES and value < loss.first + abs(loss.first) / 2:
            return False
        if progress.is_sequential and value < 3 * abs(loss.first):
            return False
        if loss is not progress.losses.main:
            # One term of several, or one player's loss, may rise while the whole improves.
            return excess > 10 * max(least, abs(loss.first))
        return excess > least * (2 if progress.was_disturbed(step.number) else 1)


def _finding(loss: Loss, value: float, step: int) -> Finding:
    return Finding(
        step=step,
        since=step,
        summary=f"`{loss.name}` leapt to {number(value)} at step {step}, from about "
        f"{number(loss.level)}.",
        advice="Check that step's batch and targets, and the learning rate.",
        plot=Plot.of_metric(loss.name),
        measure=loss.name,
        observed=value,
        expected=loss.level,
    )
