"""A language model that is never taught where a text ends."""

from msgspec import field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.steps import Step

_SAMPLES = 3


class NoEndToken(Detector[Settings]):
    """Padded texts have no end token among their labels. It is only `info`."""

    name = "no_end_token"
    defaults = Settings()
    caused_by = ()
    has_effects = False

    lasting: Lasting = field(default_factory=Lasting)

    def on_step(self, step: Step) -> None:
        if (match := step.signal(signals.LABEL_MATCHES[1])) is None:
            return
        finding = None
        if signals.NO_END in step.facts and match.mean > signals.MATCHING_SHARE:
            finding = Finding(
                step=step.number,
                since=step.number,
                severity="info",
                summary="The end token seems to be masked with the padding, so the model will not "
                "learn to stop: padded rows' last labels have nothing in common. Texts that are "
                "meant to have no end look alike.",
                advice="Give the tokenizer a `pad_token` that is not its `eos_token`, and end "
                "each text with the latter.",
            )
        self.lasting.judge(self, step.number, finding, _SAMPLES)
