"""A loss that has never fallen. One that has fallen and levelled off is a finished training."""

import math

import numpy as np
from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, number
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.losses import Loss
from layerwatch_server._alerting.steps import Step

# The first values show the outputs being calibrated, which is not learning.
_SETTLING_STEPS = 25
_FEWEST_VALUES = 30
# With small batches, a model that will learn may stay at chance until it has had this many labels.
_FEWEST_LABELS = 2500
# Below this update ratio, a flat loss may only be slow.
_BRISK_RATIO = 3e-4
# A loss that is on its way down may yet pass the level of guessing, so it needs this much more.
_IF_FALLING = 10
# The mean loss against that of guessing. Just under it is learning, and a little over is not.
_CHANCE_LOW, _CHANCE_HIGH = 0.985, 1.1
# The slope counts as a fall from this many standard errors on. It is tested at every step.
_FALLING_SIGMAS = 3.5
# A loss this share under its first value has learnt, even if it did so before the line began.
_LEARNT_SHARE = 0.1
# A learning rate that rose within this many steps is warming up, and a flat loss is expected.
_WARM_UP_STEPS = 50


class StalledSettings(Settings):
    """The settings of `stalled_loss`."""

    steps: int = Field(
        default=90, ge=50, description="How long it may stay at chance under brisk updates."
    )
    long_steps: int = Field(default=1000, ge=50, description="How long it may stay flat otherwise.")


class StalledLoss(Detector[StalledSettings]):
    """The loss is no better than guessing, or than it was at the start."""

    name = "stalled_loss"
    defaults = StalledSettings()
    can_lag = True
    has_effects = False

    # Sums for a least-squares line through the loss: of 1, x, y, xx, xy and yy.
    sums: tuple[float, ...] = (0.0,) * 6
    ratio: float = 0.0
    has_learnt: bool = False
    # The most that one pass has had, if the gradient shows them.
    labels: float | None = None

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        ratios = sample.update.ratio[self.layout.is_matrix & (sample.update.ratio >= 0)]
        self.ratio = float(np.median(ratios)) if len(ratios) and not self.has_learnt else 0.0

    def on_step(self, step: Step) -> None:
        loss, age = self.progress.losses.main, step.number
        if (counted := step.signal(signals.COUNTED_SHARE)) is not None:
            self.labels = max(counted.numel * counted.mean, self.labels or 0)
        if self.has_learnt or self.context.start_step or loss is None or age < _SETTLING_STEPS:
            return
        if (value := self.progress.current_losses.get(loss.name)) is None:
            return
        terms = (1, age, value, age * age, age * value, value * value)
        self.sums = tuple(total + term for total, term in zip(self.sums, terms, strict=True))
        if self.sums[0] < _FEWEST_VALUES or age < self.settings.steps:
            return
        mean, chance = self.sums[2] / self.sums[0], self._chance()
        is_at_chance = chance is not None and _CHANCE_LOW < mean / chance < _CHANCE_HIGH
        is_falling = self._trend() < -_FALLING_SIGMAS
        has_fallen = loss.level < loss.first - _LEARNT_SHARE * abs(loss.first)
        known = self.findings.get("")
        is_news = known is None or (is_at_chance and known.own_severity == "info")
        if not is_at_chance and (is_falling or has_fallen):
            self.has_learnt = True
            self.clear(age)
        # A fall from above to the level of guessing is no learning.
        elif is_news and (not is_falling or loss.level > (chance or math.inf)):
            is_warming_up = any(
                r.rose_within(_WARM_UP_STEPS, age) for r in self.progress.rates.values()
            )
            is_brisk = self.ratio > _BRISK_RATIO * (_IF_FALLING if is_falling else 1)
            is_informed = self.labels is None or self.labels * age >= _FEWEST_LABELS
            is_plain = is_at_chance and is_brisk and is_informed and not is_warming_up
            if is_plain or age >= self.settings.long_steps:
                self.report(_finding(loss, mean, chance if is_at_chance else None, age))

    def _trend(self) -> float:
        """The slope, in standard errors."""
        count, x, y, xx, xy, yy = self.sums
        spread_x, spread_y = xx - x * x / count, yy - y * y / count
        if not spread_x * spread_y > 0:
            return 0.0
        correlation = (xy - x * y / count) / math.sqrt(spread_x * spread_y)
        return correlation * math.sqrt((count - 2) / max(1 - correlation**2, 1e-12))

    def _chance(self) -> float | None:
        """The cross-entropy of guessing evenly among the classes that the model outputs."""
        if (classes := self.progress.classes) is not None:
            return math.log(classes) if classes else None
        # A single output has no classes to show, and stands for two.
        outputs = (each for a in self.layout.layers.values() if a.root for each in a.outputs)
        widths = [each.shape[-1] for each in outputs if each.shape and len(each.shape) > 1]
        return math.log(2) if widths[:1] == [1] else None


def _finding(loss: Loss, mean: float, chance: float | None, step: int) -> Finding:
    guessing = "" if chance is None else ", which is what guessing gives"
    return Finding(
        step=step,
        since=0,
        severity="info" if chance is None else "warning",
        summary=f"{loss.title} has not fallen in {step} steps, and stays at "
        f"{number(mean)}{guessing}.",
        advice="Check that the targets belong to the inputs, and the learning rate.",
        plot=loss.plot,
        measure=loss.measure,
        observed=mean,
    )
