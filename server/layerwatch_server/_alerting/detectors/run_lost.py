"""A process that has gone silent without saying that it ended."""

from pydantic import Field

from layerwatch_proto import limits
from layerwatch_proto.messages import End
from layerwatch_server._alerting.detector import Clock, Detector, Settings
from layerwatch_server._alerting.finding import Finding


class LostSettings(Settings):
    """The settings of `run_lost`."""

    seconds: float = Field(
        default=limits.LOST_AFTER_SECONDS, ge=1, le=240, description="Of silence."
    )


class RunLost(Detector[LostSettings]):
    """Not even a heartbeat arrives: the process was killed, or cannot reach the server."""

    name = "run_lost"
    defaults = LostSettings()
    caused_by = ("run_failed", "run_stalled")
    can_lag = True
    has_effects = False
    modes = ("train", "serve")

    has_ended: bool = False

    def on_end(self, end: End, step: int) -> None:
        self.has_ended = True
        self.clear(step)

    def on_time(self, clock: Clock) -> None:
        silence = clock.now - clock.heard_at
        if silence <= self.settings.seconds or self.has_ended:
            self.clear(clock.step)
        elif not self.findings:
            finding = Finding(
                step=clock.step,
                since=clock.step,
                summary=f"The process went silent at step {clock.step}, without ending its run.",
                advice="Check whether it was killed, as for lack of memory, and the network.",
                measure="seconds of silence",
                observed=silence,
                expected=limits.HEARTBEAT_SECONDS,
            )
            self.report(finding)
