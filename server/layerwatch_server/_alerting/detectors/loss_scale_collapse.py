"""A loss scaler halves its scale at each overflow. That is routine until it no longer helps."""

from pydantic import Field

from layerwatch_proto import messages
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.steps import Step

_SETTLED_STEPS = 20


class LossScaleSettings(Settings):
    """The settings of `loss_scale_collapse`."""

    halvings: int = Field(
        default=10, ge=2, description="How far below its settled value it must fall."
    )


class LossScaleCollapse(Detector[LossScaleSettings]):
    """The loss scale keeps falling, and the scaler skips step after step."""

    name = "loss_scale_collapse"
    plot = Plot("grad_output", "l2")
    defaults = LossScaleSettings()

    # The scale at which steps last went through for a while.
    settled: float | None = None
    scale: float | None = None
    taken_running: int = 0
    first_skip: int | None = None

    def on_step(self, step: Step) -> None:
        is_skipped = messages.SKIPPED in step.facts
        self.taken_running = 0 if is_skipped else self.taken_running + 1
        if is_skipped and self.first_skip is None:
            self.first_skip = step.number
        self.scale = scale = step.facts.get(messages.LOSS_SCALE, self.scale)
        if scale is None:
            return
        if self.taken_running >= _SETTLED_STEPS:
            self.settled, self.first_skip = scale, None
            self.clear(step.number)
        # At the start, a scaler may need any number of halvings to find its level.
        floor = max((self.settled or 0) / 2**self.settings.halvings, 1.0)
        if self.first_skip is None or scale >= floor or not is_skipped:
            return
        known = self.findings.get("")
        if known is None or (scale < 1 and known.own_severity == "warning"):
            finding = Finding(
                step=known.step if known else step.number,
                since=self.first_skip,
                severity="critical" if scale < 1 else "warning",
                summary=f"The loss scale has fallen to {number(scale)}, with steps skipped since "
                f"step {self.first_skip}.",
                advice="Look for an overflow that does not depend on the scale, or use bfloat16.",
                measure="loss scale",
                observed=scale,
                expected=self.settled,
            )
            self.report(finding)
