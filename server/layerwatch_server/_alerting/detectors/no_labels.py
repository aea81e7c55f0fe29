"""Batches in which no position counts in the loss."""

from msgspec import field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.steps import Step

# A batch without labels does no harm now and then, so long as its loss is a number.
_SAMPLES = 3


class NoLabels(Detector[Settings]):
    """Every label is ignored, so the loss is 0 or NaN."""

    name = "no_labels"
    plot = Plot.of_signal(signals.COUNTED_SHARE)
    defaults = Settings()
    caused_by = ()
    worsens = True

    lasting: Lasting = field(default_factory=Lasting)

    def on_step(self, step: Step) -> None:
        counted, loss = step.signal(signals.COUNTED_SHARE), step.signal(signals.LOSS)
        is_empty = signals.NO_LABELS in step.facts
        if counted is None and not is_empty:
            return
        # Only finite signals are given. A mean over no labels is NaN, and has no gradient.
        is_plain = signals.ONE_CRITERION in step.facts
        is_empty |= is_plain and loss is None and counted is not None and not counted.mean
        finding = None
        if is_empty and (loss is None or not loss.mean):
            finding = Finding(
                step=step.number,
                since=step.number,
                summary=f"Every label is ignored: at step {step.number}, no position counted in "
                f"the loss, which was {'NaN' if loss is None else 0}.",
                advice="Check that truncation leaves the answers in, and what sets labels to -100.",
                measure="share of positions that count",
                observed=0.0,
            )
        self.lasting.judge(self, step.number, finding, _SAMPLES if loss else 1)
