"""A step that `skip_bad_steps` has left out. It raises an alert, so that no bug is hidden."""

from layerwatch_proto.messages import ALLOWED_SPIKE, BAD_STEP, SKIPPED_NONFINITE
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.steps import Step

# The finding ends after this many steps without another.
_QUIET_STEPS = 20
_GAVE_UP, _NONFINITE = "allowed", "non-finite"


class SkippedStep(Detector[Settings]):
    """The job has skipped a bad step's update, or has stopped skipping spikes that go on."""

    name = "skipped_step"
    plot = Plot("param_grad", "l2")
    defaults = Settings()
    can_lag = True

    quiet_steps: int = 0

    def on_step(self, step: Step) -> None:
        verdict, at = step.facts.get(BAD_STEP), step.number
        self.quiet_steps = 0 if verdict else self.quiet_steps + 1
        if self.quiet_steps >= _QUIET_STEPS:
            self.clear_all(at)
        elif verdict == ALLOWED_SPIKE and _GAVE_UP not in self.findings:
            summary = (
                f"Gradients have spiked in several steps in a row, so from step {at} on such "
                "steps are no longer skipped."
            )
            advice = "Check whether the loss, its scale or the data have changed for good."
            self.report(Finding(step=at, since=at, summary=summary, advice=advice), _GAVE_UP)
        elif verdict and verdict != ALLOWED_SPIKE:
            is_nonfinite = verdict == SKIPPED_NONFINITE
            key = _NONFINITE if is_nonfinite else ""
            if not {key, _NONFINITE} & self.findings.keys():
                cause = "were not finite" if is_nonfinite else "or running variances spiked"
                finding = Finding(
                    step=at,
                    since=at,
                    severity="critical" if is_nonfinite else "warning",
                    summary=f"The update of step {at} was skipped, since its gradients {cause}.",
                    advice="The model is as it was before that step, but the cause remains.",
                    was_skipped=True,
                )
                self.report(finding, key)
