"""A model that spends much of its time waiting for the next batch."""

from msgspec import field
from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.waste import WINDOW_STEPS, Waste, WasteSettings

# The longest wait of a window may be a checkpoint, or an epoch's start.
_LEFT_OUT = 1


class StarvedSettings(WasteSettings):
    """The settings of `starved_model`."""

    share: float = Field(default=0.4, gt=0, lt=1, description="Of the time, spent waiting.")


class StarvedModel(Detector[StarvedSettings]):
    """The loader keeps the model waiting, and minutes have been lost."""

    name = "starved_model"
    plot = Plot.of_signal(signals.WAIT_SECONDS)
    defaults = StarvedSettings()
    caused_by = ("memory_creep",)
    worsens = True
    has_effects = False

    # For each step of the open window: its wait, its seconds and its number.
    window: list[tuple[float, float, int]] = []
    waste: Waste = field(default_factory=Waste)

    def on_step(self, step: Step) -> None:
        wait, seconds = step.signal(signals.WAIT_SECONDS), step.signal(signals.STEP_SECONDS)
        if wait is None or seconds is None:
            return
        self.window.append((wait.mean, seconds.mean, step.number))
        if len(self.window) < WINDOW_STEPS:
            return
        (waits, totals, steps), self.window = (
            zip(*sorted(self.window)[:-_LEFT_OUT], strict=True),
            [],
        )
        share = sum(waits) / max(sum(totals), 1e-9)
        self.waste.add(min(steps), sum(waits) * (share > self.settings.share))
        if self.waste.since is None:
            self.clear(step.number)
        elif self.waste.seconds > self.settings.seconds and not self.findings:
            # Between an agent's steps lies its world, and no loader.
            is_sure = self.progress.is_supervised
            finding = Finding(
                step=step.number,
                since=self.waste.since,
                uncertainty=WINDOW_STEPS,
                severity="warning" if is_sure else "info",
                summary=f"The data loader starves the model, which waits for {share:.0%} of each "
                f"step. That has cost {self.waste} since step {self.waste.since}. Other work "
                "between steps, such as a model that is not watched, looks alike.",
                advice="Raise `num_workers`, or prepare the data ahead.",
                measure="share of the time spent waiting",
                observed=share,
                expected=0.0,
            )
            self.report(finding)
