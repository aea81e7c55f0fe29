"""A loss that has gone up, and stays up."""

from statistics import median

from msgspec import Struct
from pydantic import Field

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.losses import Loss
from layerwatch_server._alerting.steps import Step

_RECENT = 9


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
        start = loss.first + min(3 * loss.noise, abs(loss.first) / 2)
        best = rise.best if rise else loss.best if is_resumed else min(loss.best, start)
        noise = rise.noise if rise else next(filter(None, self.noises), 0.0)
        setback = self.settings.setback * (2.5 if self.progress.was_disturbed(step.number) else 1)
        least = max(setback * loss.progress, 3 * noise, 0.15 * abs(best))
        has_blown_up = level > 5 * loss.first > 0 and level > 5 * best
        # A policy gradient's loss wanders about zero, and says nothing of progress.
        is_surrogate = min(loss.values) < 0 < max(loss.values) and loss.progress < 10 * noise
        if is_surrogate or self.progress.is_sequential:
            least, has_blown_up = max(least, 5 * abs(loss.first), 30 * noise), False
        if level - best > least or has_blown_up:
            self.rise = rise = rise or _Rise(self.steps[0], best, noise)
            rise.values += 1
            # A modest setback, as from one bad batch, often mends itself.
            is_modest = level - best < 2 * least and not has_blown_up
            if rise.values >= self.settings.values * (3 if is_modest else 1):
                self._fire(loss, level, rise, step.number)
        elif level - best < least / 2 or not self.findings:
            self.rise = None
            self.clear(step.number)

    def _fire(self, loss: Loss, level: float, rise: _Rise, step: int) -> None:
        is_lost = level > loss.first + max(abs(loss.first), loss.progress, 10 * rise.noise)
        known = self.findings.get("")
        if known is None or (
            is_lost and known.severity == "warning" and not self.settings.severity
        ):
            finding = Finding(
                step=known.step if known else step,
                since=rise.since,
                severity="critical" if is_lost else "warning",
                summary=f"`{loss.name}` has risen from {number(rise.best)} to {number(level)} "
                f"since step {rise.since}.",
                advice="Check the targets and the learning rate, and resume from before that step.",
                plot=Plot.of_metric(loss.name),
                measure=loss.name,
                observed=level,
                expected=rise.best,
            )
            self.report(finding)
