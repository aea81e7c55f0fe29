"""A model that predicts the next token, and can see it."""

from msgspec import field

from layerwatch_proto import signals
from layerwatch_server._alerting.causality import open_layers
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, quoted
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.steps import Step

_SAMPLES = 3
_FEWEST_LABELS = 8


class NoCausalMask(Detector[Settings]):
    """The labels are the next tokens, and no attention layer keeps a position from later ones."""

    name = "no_causal_mask"
    plot = Plot.of_signal(signals.ATTENTION_AHEAD, None)
    defaults = Settings()
    caused_by = ()
    worsens = True

    lasting: Lasting = field(default_factory=Lasting)

    def on_step(self, step: Step) -> None:
        match = step.signal(signals.LABEL_MATCHES[1])
        if match is None or match.numel < _FEWEST_LABELS:
            return
        finding = None
        if match.mean > signals.MATCHING_SHARE and (layers := open_layers(step)):
            layers.sort(key=lambda name: "decoder" not in name)
            finding = Finding(
                step=step.number,
                since=step.number,
                layer=self.layout.origin(layers[0]),
                summary="The model has no causal mask, so it can read its answers. "
                f"{match.mean:.0%} of its labels are the next token, and {quoted(layers[0])}"
                f"{and_others(len(layers), 'layer')} let each position attend to later ones.",
                advice="Pass `is_causal=True` or a triangular mask, or make the model a decoder.",
            )
        self.lasting.judge(self, step.number, finding, _SAMPLES)
