"""Gradients that are never cleared. The client sees whether one was empty when the next came."""

from layerwatch_proto import messages
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.steps import Step

_SIGHTINGS = 3


class PilingGradients(Detector[Settings]):
    """Each step's gradient is added to those of earlier steps."""

    name = "piling_gradients"
    plot = Plot("param_grad", "l2")
    defaults = Settings()
    caused_by = ()
    worsens = True

    # By optimizer: the steps running at which a gradient was carried over.
    carried: dict[str, list[int]] = {}
    last_clear: int | None = None

    def on_step(self, step: Step) -> None:
        for name, was_carried in step.facts.items():
            if not name.startswith(messages.CARRIED_GRADIENT_PREFIX):
                continue
            if not was_carried:
                self.carried.pop(name, None)
                self.last_clear = step.number
                self.clear(step.number, name)
            elif name not in self.findings:
                steps = self.carried.setdefault(name, [])
                steps.append(step.number)
                if len(steps) == _SIGHTINGS:
                    self.report(self._finding(steps), name)

    def _finding(self, steps: list[int]) -> Finding:
        clear = self.context.start_step if self.last_clear is None else self.last_clear
        return Finding(
            step=steps[-1],
            since=steps[0],
            uncertainty=max(steps[0] - clear, 0),
            summary=f"Gradients have piled up since step {steps[0]}: each optimizer step still "
            "holds those of the steps before it.",
            advice="Call `optimizer.zero_grad()` once for each step.",
        )
