"""Validation whose results are random. Monte Carlo dropout and sampling look just the same."""

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._alerting.steps import Step

# A teacher or a reference model runs without gradients at every step, and validation seldom.
_FEWEST_STEPS_BETWEEN = 5


class RandomValidation(Detector[Settings]):
    """Dropout is active in validation. It is only `info`."""

    name = "random_validation"
    defaults = Settings()
    caused_by = ()
    has_effects = False

    last_at: int | None = None

    def on_step(self, step: Step) -> None:
        if signals.VALIDATED_IN_TRAINING_MODE in step.facts:
            last, self.last_at = self.last_at, step.number
            is_seldom = last is not None and step.number - last >= _FEWEST_STEPS_BETWEEN
            if is_seldom and self.layout.has_modal_layers:
                said = "ran without gradients in training mode, with dropout or batch statistics on"
                self._fire(step.number, said, "Call `model.eval()` before validation.")
        elif signals.RANDOM_IN_EVAL in step.facts:
            said = "drew random numbers in eval mode, so repeated calls differ"
            self._fire(step.number, said, "Pass `training=self.training` to functional dropout.")

    def _fire(self, step: int, said: str, advice: str) -> None:
        # An agent samples its actions.
        if self.progress.is_supervised and not self.findings:
            summary = (
                f"Dropout seems to be active in validation: after step {step}, the model {said}. "
                "Monte Carlo dropout, and a model that samples, look alike."
            )
            self.report(
                Finding(step=step, since=step, severity="info", summary=summary, advice=advice)
            )
