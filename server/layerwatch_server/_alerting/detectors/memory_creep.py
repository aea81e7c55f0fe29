"""Memory that grows without levelling off. A cache or an allocator's pool levels off."""

import numpy as np
from msgspec import Struct
from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.waste import WINDOW_STEPS

_WINDOWS = 8
# Nearly each window must add this share of the mean gain, and so must the second half of its own.
_STEADY_SHARE, _PACE_SHARE = 0.25, 0.75
_NAMES = {signals.MEMORY: "Memory", signals.HOST_MEMORY: "The host's memory"}


class CreepSettings(Settings):
    """The settings of `memory_creep`."""

    seconds: float = Field(default=240.0, gt=0, description="For how long it must grow, at least.")
    share: float = Field(default=0.25, gt=0, description="By how much of what it was.")
    megabytes: float = Field(default=256.0, ge=0, description="And by how much in all.")


class _Course(Struct):
    """The least memory in each of the latest windows, with its first step. The last is open."""

    floors: list[tuple[int, float]] = []
    steps: int = 0
    seconds: float = 0.0
    # Where the steady growth that is under way began.
    start: tuple[int, float] | None = None


class MemoryCreep(Detector[CreepSettings]):
    """The memory held between steps has grown steadily for minutes."""

    name = "memory_creep"
    defaults = CreepSettings()
    caused_by = ()
    worsens = True
    has_effects = False

    courses: dict[str, _Course] = {}

    def on_step(self, step: Step) -> None:
        seconds = step.signal(signals.STEP_SECONDS)
        for name in _NAMES:
            if seconds is None or (held := step.signal(name)) is None:
                continue
            course = self.courses.get(name) or self.courses.setdefault(name, _Course())
            first, floor = course.floors.pop() if course.steps else (step.number, held.min)
            course.floors.append((first, min(floor, held.min)))
            course.steps, course.seconds = course.steps + 1, course.seconds + seconds.mean
            if course.steps >= WINDOW_STEPS and course.seconds >= self.settings.seconds / _WINDOWS:
                course.floors, course.steps, course.seconds = course.floors[-_WINDOWS:], 0, 0.0
                if len(course.floors) == _WINDOWS:
                    self._judge(name, course, step.number)

    def _judge(self, name: str, course: _Course, step: int) -> None:
        gains, now = np.diff([floor for _, floor in course.floors]), course.floors[-1][1]
        half = len(gains) // 2
        is_steady = (gains > _STEADY_SHARE * max(gains.mean(), 0)).sum() >= len(gains) - 1
        if not is_steady:
            course.start = None
            self.clear(step, name)
            return
        since, start = course.start = course.start or course.floors[0]
        is_much = now - start > max(self.settings.share * start, self.settings.megabytes * 1e6)
        keeps_pace = gains[-half:].sum() > _PACE_SHARE * gains[:half].sum()
        if is_much and keeps_pace and name not in self.findings:
            finding = Finding(
                step=step,
                since=since,
                # An agent's buffer fills in just this way.
                severity="warning" if self.progress.is_supervised else "info",
                summary=f"{_NAMES[name]} creeps: it has grown from {number(start / 1e9)} to "
                f"{number(now / 1e9)} GB since step {since}, by "
                f"{number((now - start) / (step - since) / 1e6)} MB a step.",
                advice="Look for tensors that are kept with their graphs, as in `total += loss`, "
                "and then for a list or a cache that grows.",
                plot=Plot.of_signal(name),
                measure="bytes",
                observed=now,
                expected=start,
            )
            self.report(finding, name)
