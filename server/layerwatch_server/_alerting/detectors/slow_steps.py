"""Steps that have become slower, though their work is the same."""

from statistics import median

from msgspec import field
from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.waste import WINDOW_STEPS, Waste, WasteSettings

# Inputs that have grown or shrunk by this factor are other work, which has a pace of its own.
_SIZE_FACTOR = 1.2
# The usual time is the median of this many windows.
_WINDOWS = 3


class SlowSettings(WasteSettings):
    """The settings of `slow_steps`."""

    factor: float = Field(default=1.5, gt=1, description="How many times the usual time.")


class SlowSteps(Detector[SlowSettings]):
    """Steps take far longer than they used to, and minutes have been lost."""

    name = "slow_steps"
    plot = Plot.of_signal(signals.STEP_SECONDS)
    defaults = SlowSettings()
    caused_by = ("starved_model", "straggler", "memory_creep")
    can_lag = True
    has_effects = False

    # For each step of the open window: its number, its seconds and its input's size.
    window: list[tuple[int, float, int]] = []
    # The latest windows' times, and the lowest that their median has been at this size.
    recent: list[float] = []
    usual: float | None = None
    size: float = 0.0
    waste: Waste = field(default_factory=Waste)

    def on_step(self, step: Step) -> None:
        if (seconds := step.signal(signals.STEP_SECONDS)) is None:
            return
        self.window.append((step.number, seconds.mean, step.input_numel))
        if len(self.window) < WINDOW_STEPS:
            return
        (steps, seen, sizes), self.window = zip(*self.window, strict=True), []
        now, size = median(seen), median(sizes)
        is_alike = self.size / _SIZE_FACTOR <= size <= self.size * _SIZE_FACTOR
        if not is_alike or self.progress.was_unfrozen(step.number, step.number - steps[0]):
            self.recent, self.usual, self.size = [], None, size
        self.recent = [*self.recent[1 - _WINDOWS :], now]
        if len(self.recent) == _WINDOWS:
            self.usual = min(median(self.recent), self.usual or now)
        usual = self.usual or now
        self.waste.add(steps[0], (now - usual) * len(steps) * (now > self.settings.factor * usual))
        if self.waste.since is None:
            self.clear(step.number)
        elif self.waste.seconds > self.settings.seconds and not self.findings:
            finding = Finding(
                step=step.number,
                since=self.waste.since,
                uncertainty=WINDOW_STEPS,
                summary=f"Steps have slowed down from {number(usual)} to {number(now)} seconds "
                f"since about step {self.waste.since}, which has cost {self.waste}.",
                advice="Check for a list or a graph that grows, for recompiling, and for another "
                "job on the machine.",
                measure="seconds a step",
                observed=now,
                expected=usual,
            )
            self.report(finding)
