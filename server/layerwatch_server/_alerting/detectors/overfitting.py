"""A validation loss that climbs while the training loss does not."""

import math

from msgspec import Struct
from pydantic import Field

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.losses import Loss, loss_kind
from layerwatch_server._alerting.steps import Step

_MOST_LOSSES = 16
# Of the training loss's progress. Near zero, a rise by a share of the best value is nothing.
_LEAST_PROGRESS_SHARE = 0.08


class OverfittingSettings(Settings):
    """The settings of `overfitting`."""

    rise: float = Field(default=0.25, gt=0, description="Above its best value, as a share of that.")
    validations: int = Field(default=3, ge=1, description="For how many validations running.")


class _ValidationHistory(Struct):
    """One validation loss's best level, and the steps at which it has since been worse."""

    recent: list[float] = []
    best: float = math.inf
    best_step: int = 0
    training_then: float = math.inf
    worse: list[int] = []


class Overfitting(Detector[OverfittingSettings]):
    """The validation loss has risen well above its best, while the training loss has fallen."""

    name = "overfitting"
    defaults = OverfittingSettings()
    caused_by = ("repeated_input", "input_shift", "validation_skew", "eval_mode", "loss_divergence")
    can_lag = True
    has_effects = False

    courses: dict[str, _ValidationHistory] = {}

    def on_step(self, step: Step) -> None:
        training = self.progress.losses.main
        for name, value in step.metrics.items():
            if training is None or loss_kind(name) != "validation":
                continue
            if name in self.courses or len(self.courses) < _MOST_LOSSES:
                self._judge(
                    name,
                    value,
                    self.courses.setdefault(name, _ValidationHistory()),
                    training,
                    step.number,
                )

    def _judge(
        self, name: str, value: float, history: _ValidationHistory, training: Loss, step: int
    ) -> None:
        # One lucky validation is no level to be held to.
        history.recent = [*history.recent[-1:], value]
        if (level := sum(history.recent) / len(history.recent)) < history.best:
            history.best, history.best_step, history.training_then = level, step, training.level
        least = max(
            self.settings.rise * abs(history.best), _LEAST_PROGRESS_SHARE * training.progress
        )
        is_worse = value - history.best > least and training.level < min(
            history.training_then, value
        )
        history.worse = [*history.worse, step][: self.settings.validations] if is_worse else []
        if value - history.best < least / 2:
            self.clear(step, name)
        elif len(history.worse) == self.settings.validations and name not in self.findings:
            finding = Finding(
                step=step,
                since=history.worse[0],
                summary=f"`{name}` has risen to {number(value)} from {number(history.best)} at "
                f"step {history.best_step}, while `{training.name}` fell to "
                f"{number(training.level)}.",
                advice="Stop early, regularise more, or use more data.",
                plot=Plot.of_metric(name),
                measure=name,
                observed=value,
                expected=history.best,
            )
            self.report(finding, name)
