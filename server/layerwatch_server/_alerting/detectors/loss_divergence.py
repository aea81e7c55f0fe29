"""A loss that has gone up, and stays up.

The median of the latest values is compared with the best level so far. The rise must be large
against the progress, the noise and that level, and must last.
"""

from statistics import median

from msgspec import Struct
from pydantic import Field

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, number
from layerwatch_server._alerting.losses import Loss
from layerwatch_server._alerting.steps import Step

# The level is the median of this many values, which a spike or two cannot move.
_RECENT = 9
# A rise must exceed this many deviations of the noise, so that chance does not pass for one.
_NOISE_SIGMAS = 3
# And this share of the best level, so that a smooth loss on a plateau may wobble.
_LEAST_SHARE = 0.15
# After a warm restart, a warm-up or unfreezing, a sound loss rises for a while.
_DISTURBED_FACTOR = 2.5
# This many times both the first and the best loss is a blow-up, which inflates the noise too.
_BLOW_UP_FACTOR = 5
# A loss that changes sign, and has fallen by fewer deviations than this, measures no progress.
_SURROGATE_SIGMAS = 10
# Such a loss, or one of sequential batches, must rise by so many first losses and deviations.
_WANDERING_FACTOR, _WANDERING_SIGMAS = 5, 30
# A rise under this many times the least one often mends itself, so it must last longer.
_MODEST_FACTOR, _MODEST_PATIENCE = 2, 3
# To be critical, the loss must be this many deviations above its first value.
_LOST_SIGMAS = 10


class DivergenceSettings(Settings):
    """The settings of `loss_divergence`."""

    setback: float = Field(
        default=0.2, gt=0, description="The rise, as a share of the progress so far."
    )
    values: int = Field(default=20, ge=1, description="For how many logged values running.")


class _Rise(Struct):
    """A rise of the loss that is under way, and the level that it began from."""

    since: int
    best: float
    # The noise from before it, which it would otherwise inflate.
    noise: float
    values: int = 0


class LossDivergence(Detector[DivergenceSettings]):
    """The loss has risen well above its best level. Critical once it is above where it began."""

    name = "loss_divergence"
    defaults = DivergenceSettings()
    can_lag = worsens = True

    rise: _Rise | None = None
    steps: list[int] = []
    noises: list[float] = []

    def on_step(self, step: Step) -> None:
        loss = self.progress.losses.main
        if loss is None or loss.name not in self.progress.current_losses:
            return
        self.steps = [*self.steps[-_RECENT // 2 :], step.number]
        self.noises = [*self.noises[-3 * _RECENT :], loss.noise]
        # A trained model's losses vary widely, and its first may be a lucky one.
        is_resumed = self.context.start_step > 0
        if loss.count < (3 * _RECENT if is_resumed else _RECENT):
            return
        level, rise = median(loss.values[-_RECENT:]), self.rise
        # A loss that rises from its first step has never had a good level.
        start = loss.first + min(_NOISE_SIGMAS * loss.noise, abs(loss.first) / 2)
        best = rise.best if rise else loss.best if is_resumed else min(loss.best, start)
        noise = rise.noise if rise else next(filter(None, self.noises), 0.0)
        slack = _DISTURBED_FACTOR if self.progress.was_disturbed(step.number) else 1
        setback = self.settings.setback * slack
        least = max(setback * loss.progress, _NOISE_SIGMAS * noise, _LEAST_SHARE * abs(best))
        has_blown_up = level > _BLOW_UP_FACTOR * loss.first > 0 and level > _BLOW_UP_FACTOR * best
        # A policy gradient's loss wanders about zero, and says nothing of progress.
        is_surrogate = (
            min(loss.values) < 0 < max(loss.values) and loss.progress < _SURROGATE_SIGMAS * noise
        )
        if is_surrogate or self.progress.is_sequential:
            least = max(least, _WANDERING_FACTOR * abs(loss.first), _WANDERING_SIGMAS * noise)
            has_blown_up = False
        if level - best > least or has_blown_up:
            self.rise = rise = rise or _Rise(self.steps[0], best, noise)
            rise.values += 1
            is_modest = level - best < _MODEST_FACTOR * least and not has_blown_up
            if rise.values >= self.settings.values * (_MODEST_PATIENCE if is_modest else 1):
                self._fire(loss, level, rise, step.number)
        elif level - best < least / 2 or not self.findings:
            self.rise = None
            self.clear(step.number)

    def _fire(self, loss: Loss, level: float, rise: _Rise, step: int) -> None:
        margin = max(abs(loss.first), loss.progress, _LOST_SIGMAS * rise.noise)
        is_lost = level > loss.first + margin
        known = self.findings.get("")
        if known is None or (is_lost and known.own_severity == "warning"):
            finding = Finding(
                step=known.step if known else step,
                since=rise.since,
                severity="critical" if is_lost else "warning",
                summary=f"{loss.title} has risen from {number(rise.best)} to {number(level)} "
                f"since step {rise.since}.",
                advice="Check the targets and the learning rate, and resume from before that step.",
                plot=loss.plot,
                measure=loss.measure,
                observed=level,
                expected=rise.best,
            )
            self.report(finding)
