"""A loss that is not what its author meant, as its graph and its value show."""

from msgspec import field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.steps import Step

_SAMPLES = 2


class WrongLoss(Detector[Settings]):
    """The loss is given probabilities for logits or the reverse, broadcasts, or is negated."""

    name = "wrong_loss"
    plot = Plot.of_signal(signals.LOSS)
    defaults = Settings()
    caused_by = ()
    worsens = True

    lasting: Lasting = field(default_factory=Lasting)

    def on_step(self, step: Step) -> None:
        if signals.CRITERION not in step.facts:
            return
        shown = {key: each for key, each in signals.GRAPH_MISTAKES.items() if key in step.facts}
        evidence, loss = "Its graph shows that", step.signal(signals.LOSS)
        is_negative = loss is not None and loss.numel == 1 and loss.mean < 0
        if loss and is_negative and signals.ONE_CRITERION in step.facts and not shown:
            is_bare = signals.BARE_LIKELIHOOD in step.facts
            shown["sign"] = signals.NOT_LOGARITHMS if is_bare else signals.WRONG_SIGN
            evidence = f"Its one criterion cannot be negative, and it is {number(loss.mean)}"
        for key in (*signals.GRAPH_MISTAKES, "sign"):
            finding = None
            if (mistake := shown.get(key)) is not None:
                summary = f"{mistake.said}. {evidence} at step {step.number}."
                finding = Finding(step=step.number, since=0, summary=summary, advice=mistake.advice)
            self.lasting.judge(self, step.number, finding, _SAMPLES, key)
