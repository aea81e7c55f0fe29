"""Updates that are too small for 16-bit weights to hold."""

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step

_SAMPLES = 3
# A gradient with more zeros, as of unused rows or dead units, explains those of its update.
_DENSE_SHARE = 0.3
# Under this share of its peak, a schedule is winding down.
_FULL_RATE_SHARE = 0.5


class RoundedSettings(Settings):
    """The settings of `rounded_updates`."""

    share: float = Field(default=0.8, gt=0, lt=1, description="Of the elements that stay the same.")


class RoundedUpdates(Detector[RoundedSettings]):
    """Most of each update rounds away, since the weights are kept in bfloat16 or float16."""

    name = "rounded_updates"
    plot = Plot("update", "zero_share")
    defaults = RoundedSettings()
    caused_by = ()
    worsens = True

    is_plain: bool = False
    lasting: Lasting = field(default_factory=Lasting)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        self.is_plain |= signals.PLAIN_OPTIMIZERS in step.facts
        layout, rates = self.layout, self.progress.rates.values()
        is_dense = (sample.param_grad.zero_share < _DENSE_SHARE) & sample.update.exists
        columns = np.flatnonzero(is_dense & layout.is_matrix & layout.is_narrow)
        # A warm-up's first updates are meant to be faint.
        is_at_full_rate = all(r.change <= 0 and r.value > _FULL_RATE_SHARE * r.peak for r in rates)
        if not len(columns) or not is_at_full_rate or self.progress.has_converged:
            return
        share, finding = float(np.median(sample.update.zero_share[columns])), None
        if share > self.settings.share and (info := layout.parameters[columns[0]]):
            finding = Finding(
                step=sample.step,
                since=sample.step,
                severity="warning" if self.is_plain else "info",
                summary=f"Updates round away in {info.dtype}: {share:.0%} of the weights did not "
                f"change at step {sample.step}, though they had gradients."
                + ("" if self.is_plain else " An optimizer that rounds at random looks alike."),
                advice="Keep the weights in float32 and use autocast, or use an optimizer with "
                "master weights or stochastic rounding.",
                measure="share of an update that is zero",
                observed=share,
                expected=0.0,
            )
        self.lasting.judge(self, sample.step, finding, _SAMPLES)
