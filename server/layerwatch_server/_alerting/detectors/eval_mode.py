"""Training after `model.eval()`."""

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step


class EvalMode(Detector[Settings]):
    """The optimizer updates a model in eval mode, so dropout and batch statistics are off."""

    name = "eval_mode"
    defaults = Settings()
    caused_by = ()

    since: int | None = None
    uncertainty: int = 0

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if not step.trains_in_eval_mode:
            self.since = None
            self.clear(sample.step)
        elif (sample.update.rms > 0).any() and self.layout.has_modal_layers:
            if self.since is None:
                self.since, self.uncertainty = sample.step, max(sample.gap - 1, 0)
            elif not self.findings:
                finding = Finding(
                    step=sample.step,
                    since=self.since,
                    uncertainty=self.uncertainty,
                    summary=f"The model has been training in eval mode since step {self.since}, "
                    "with its dropout off and its batch statistics frozen.",
                    advice="Call `model.train()` before training, and again after validation.",
                )
                self.report(finding)
