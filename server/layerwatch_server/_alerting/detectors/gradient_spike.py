"""A gradient far above any before. Healthy ones vary by orders of magnitude, but downwards."""

import math
from functools import partial

import numpy as np
from msgspec import field
from msgspec.structs import replace
from pydantic import Field

from layerwatch_proto import messages
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number, times
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

_FEWEST_SAMPLES = 5
_FEWEST_LOGGED = 50
_QUIET_STEPS = 50
# A few samples have not shown how far one hard batch can reach. So a spike must last for several,
# unless it is this many times the threshold.
_SAMPLES, _GROSS_FACTOR = 3, 3
# After this long, the new level is taken for the normal one.
_ADAPT_STEPS = 300


class GradientSpikeSettings(Settings):
    """The settings of `gradient_spike`."""

    factor: float = Field(default=10.0, gt=1, description="How many times the highest so far.")


class GradientSpike(Detector[GradientSpikeSettings]):
    """A gradient, or a logged `grad_norm`, is many times larger than it has ever been."""

    name = "gradient_spike"
    plot = Plot("param_grad", "l2")
    defaults = GradientSpikeSettings()
    can_lag = True

    highest: Array = empty()
    samples: Array = empty()
    streaks: Streaks = field(default_factory=Streaks)
    logged_highest: float = 0.0
    logged_count: int = 0
    logged_spike_at: int = 0

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if sample.has_overflowed:
            return
        # Clipping flattens what the optimizer receives, and not the gradients of outputs.
        weights = np.where(self.layout.is_matrix, sample.param_grad.l2, np.nan)
        # The gradient of probabilities is 1/p, which their softmax or sigmoid takes back.
        is_plain = ~((sample.output.min >= 0) & (sample.output.max <= 1))
        sites = np.flatnonzero(is_plain & (sample.gradient.numel > 1))
        norms = np.array(
            [
                np.fmax.reduce(sample.gradient.l2[is_plain], initial=0),
                sample.gradient.l2[self.layout.sites.last(sites)] if len(sites) else np.nan,
                math.sqrt(np.nansum(weights**2)),
            ]
        )
        norms = norms * self.progress.batch_share
        highest, samples = widened(self.highest, 3), widened(self.samples, 3, 0)
        is_spike = (norms > self.settings.factor * highest) & (samples >= _FEWEST_SAMPLES)
        # Layers that have just been unfrozen have no history.
        is_spike &= np.array([False, True, False]) | (self.progress.unfrozen_at != sample.step)
        needed = np.where(norms > _GROSS_FACTOR * self.settings.factor * highest, 1, _SAMPLES)
        self.streaks.judge(
            self, sample, is_spike, needed, partial(self._finding, sample, norms, highest)
        )
        is_learnt = ~is_spike | (self.streaks.steps(sample, 3) > _ADAPT_STEPS)
        self.highest = np.where(is_learnt, np.fmax(highest, norms), highest)
        self.samples = samples + (norms > 0) * sample.is_remembered

    def on_step(self, step: Step) -> None:
        for name, value in step.metrics.items():
            if name.endswith(("grad_norm", "gradient_norm")) and messages.SKIPPED not in step.facts:
                self._judge_logged(name, value * self.progress.batch_share, step.number)
                break

    def _judge_logged(self, name: str, value: float, step: int) -> None:
        self.logged_count += 1
        is_spike = value > self.settings.factor * self.logged_highest > 0
        if is_spike and self.logged_count > _FEWEST_LOGGED:
            self.logged_spike_at = step
            if "logged" not in self.findings:
                spike = _spike(f"`{name}`", step, step, value, self.logged_highest)
                self.report(replace(spike, plot=Plot.of_metric(name)), "logged")
            return
        self.logged_highest = max(self.logged_highest, value)
        if step - self.logged_spike_at > _QUIET_STEPS:
            self.clear(step, "logged")

    def _finding(
        self, sample: LayerSample, norms: Array, highest: Array, columns: Array, since: int
    ) -> Finding:
        worst = columns[(norms / highest)[columns].argmax()]
        return _spike("The gradient norm", sample.step, since, norms[worst], highest[worst])


def _spike(what: str, step: int, since: int, value: float, highest: float) -> Finding:
    return Finding(
        step=step,
        since=since,
        summary=f"{what} was {number(value)} at step {since}, {times(value / highest)} than "
        "ever before.",
        advice="Check how the loss is scaled, and how the targets are made.",
        measure="gradient norm",
        observed=value,
        expected=highest,
    )
