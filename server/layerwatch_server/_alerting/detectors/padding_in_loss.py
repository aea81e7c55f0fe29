"""Padding that the model is trained to predict."""

from statistics import median

from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.steps import Step

# Batches differ in their padding, so the share is that of this many samples together.
_SAMPLES = 4
# Text has runs of one token too, but padding is in nearly all of the last so many samples.
_REMEMBERED, _STEADY_SHARE = 16, 0.75


class PaddingSettings(Settings):
    """The settings of `padding_in_loss`."""

    share: float = Field(
        default=signals.NOTABLE_PADDING, gt=0, lt=1, description="Of the positions that count."
    )


class PaddingInLoss(Detector[PaddingSettings]):
    """One label fills the ends of the rows, and counts in the loss."""

    name = "padding_in_loss"
    plot = Plot.of_signal(signals.PADDING_SHARE)
    defaults = PaddingSettings()
    caused_by = ("input_shift",)
    has_effects = False

    # The latest samples' steps and shares.
    recent: list[tuple[int, float]] = []

    def on_step(self, step: Step) -> None:
        if (reading := step.signal(signals.PADDING_SHARE)) is None:
            return
        self.recent = [*self.recent[1 - _REMEMBERED :], (step.number, reading.mean)]
        share = median(each for _, each in self.recent[-_SAMPLES:])
        padded = [at for at, each in self.recent if each]
        is_steady = len(padded) >= max(_STEADY_SHARE * len(self.recent), _SAMPLES)
        if not share:
            self.clear(step.number)
        elif share > self.settings.share and is_steady and not self.findings:
            finding = Finding(
                step=step.number,
                since=padded[0],
                summary=f"{signals.PADDING_COUNTED.said}: {share:.0%} of the positions that count "
                "lie where one token fills one end of a row. That flatters the loss.",
                advice=signals.PADDING_COUNTED.advice,
                measure="share of padding",
                observed=share,
                expected=0.0,
            )
            self.report(finding)
