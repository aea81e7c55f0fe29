"""A language model's labels that are not the next tokens."""

from msgspec import field

from layerwatch_proto import signals
from layerwatch_server._alerting.causality import is_causal, sees_ahead
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.steps import Step

_SAMPLES = 3
_FEWEST_LABELS = 8
# At any other offset, tokens match by chance alone.
_CHANCE_SHARE = 0.6


class LabelOffset(Detector[Settings]):
    """The labels equal the inputs, or are shifted twice."""

    name = "label_offset"
    defaults = Settings()
    caused_by = ()
    worsens = True

    lasting: Lasting = field(default_factory=Lasting)
    # An encoder shows nothing in a step whose sampled row is mostly padding.
    has_encoder: bool = False

    def on_step(self, step: Step) -> None:
        self.has_encoder |= sees_ahead(step)
        readings = [each for name in signals.LABEL_MATCHES if (each := step.signal(name))]
        if len(readings) < len(signals.LABEL_MATCHES) or readings[0].numel < _FEWEST_LABELS:
            return
        same, following, skipped = (each.mean for each in readings)
        finding = None
        if following < _CHANCE_SHARE and max(same, skipped) > signals.MATCHING_SHARE:
            finding = self._finding(step, 0 if same > skipped else 2, max(same, skipped), following)
        self.lasting.judge(self, step.number, finding, _SAMPLES)

    def _finding(self, step: Step, offset: int, share: float, following: float) -> Finding:
        mistake = signals.SHIFTED_TWICE if offset else signals.UNSHIFTED
        which = "the token after the next" if offset else "the input's own token"
        # An autoencoder copies by design, and to do so it must see all of its input.
        is_blind = is_causal(step, self.layout.layers) and not self.has_encoder
        is_sure = bool(offset) or is_blind or signals.OF_DECODER in step.facts
        return Finding(
            step=step.number,
            since=step.number,
            severity="warning" if is_sure else "info",
            summary=f"{mistake.said}. At step {step.number}, {share:.0%} of the labels were "
            f"{which}, and {following:.0%} the next one."
            + ("" if is_sure else " An autoencoder looks alike."),
            advice=mistake.advice,
            plot=Plot.of_signal(signals.LABEL_MATCHES[offset]),
            measure="share of labels that are the next token",
            observed=following,
            expected=1.0,
        )
