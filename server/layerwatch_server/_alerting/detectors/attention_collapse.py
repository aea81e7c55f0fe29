"""Attention whose logits have blown up, so that each query takes a single key."""

from msgspec import field
from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, number, quoted
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.steps import Step

_SAMPLES = 3


class AttentionSettings(Settings):
    """The settings of `attention_collapse`."""

    logit: float = Field(default=50.0, gt=0, description="That every head's largest must pass.")
    entropy: float = Field(default=0.2, gt=0, description="The mean over a layer's heads.")


class AttentionCollapse(Detector[AttentionSettings]):
    """All of a layer's heads have huge logits, and next to no entropy."""

    name = "attention_collapse"
    plot = Plot.of_signal(signals.ATTENTION_LOGIT, None, "max")
    defaults = AttentionSettings()
    can_lag = worsens = True

    lasting: Lasting = field(default_factory=Lasting)

    def on_step(self, step: Step) -> None:
        if not (entropies := step.signals.get(signals.ATTENTION_ENTROPY)):
            return
        # One sharp head leaves the others' entropy, and a sink needs no large logits.
        logits = {
            layer: each
            for layer, each in step.signals.get(signals.ATTENTION_LOGIT, {}).items()
            if each.min > self.settings.logit and layer in entropies
            if entropies[layer].mean < self.settings.entropy
        }
        finding = None
        # A model that has solved its task may be as sharp as it likes.
        if logits and not self.progress.has_converged:
            worst = max(logits, key=lambda layer: logits[layer].max)
            finding = Finding(
                step=step.number,
                since=step.number,
                layer=self.layout.origin(worst),
                summary=f"Attention logits in {quoted(worst)}{and_others(len(logits), 'layer')} "
                f"have blown up to {number(logits[worst].max)}, and its entropy has fallen to "
                f"{number(entropies[worst].mean)}, so each query takes a single key.",
                advice="Lower the learning rate or warm it up, check that the logits are scaled, "
                "or normalise queries and keys.",
                measure="largest attention logit",
                observed=logits[worst].max,
                expected=self.settings.logit,
            )
        self.lasting.judge(self, step.number, finding, _SAMPLES)
