"""A process that lives, and takes no steps."""

from pydantic import Field

from layerwatch_proto import limits
from layerwatch_proto.messages import End
from layerwatch_server._alerting.detector import Clock, Detector, Settings
from layerwatch_server._alerting.finding import Finding

# After this many missed heartbeats the process is lost, which is another detector's finding.
_MISSED_HEARTBEATS = 3


class StallSettings(Settings):
    """The settings of `run_stalled`."""

    seconds: float = Field(default=600.0, ge=1, description="The least time without a record.")
    factor: float = Field(
        default=3.0, ge=1, description="And how many times its longest pause so far."
    )


class RunStalled(Detector[StallSettings]):
    """Heartbeats go on, but no records come, as in a deadlock or a loader that hangs."""

    name = "run_stalled"
    defaults = StallSettings()
    caused_by = ("run_failed", "run_lost")
    can_lag = True
    has_effects = False

    has_ended: bool = False
    progressed_at: float | None = None
    # Only what was seen of a pause counts, so that an outage does not pass for one.
    pause: float = 0.0
    longest_pause: float = 0.0

    def on_end(self, end: End, step: int) -> None:
        self.has_ended = True
        self.clear(step)

    def on_time(self, clock: Clock) -> None:
        # Loading and compiling may take any time.
        if self.has_ended or clock.step <= self.context.start_step:
            return
        if clock.progressed_at != self.progressed_at:
            if not self.findings:
                self.longest_pause = max(self.longest_pause, self.pause)
            self.progressed_at, self.pause = clock.progressed_at, 0.0
            self.clear(clock.step)
        idle = clock.now - clock.progressed_at
        is_alive = clock.now - clock.heard_at < _MISSED_HEARTBEATS * limits.HEARTBEAT_SECONDS
        self.pause = idle if is_alive else self.pause
        patience = max(self.settings.seconds, self.settings.factor * self.longest_pause)
        if is_alive and idle > patience and not self.findings:
            finding = Finding(
                step=clock.step,
                since=clock.step,
                summary=f"The run has been stuck at step {clock.step} for {idle:.0f} seconds.",
                advice="Check for a hung collective or loader, or close the run if it is done.",
                measure="seconds without a record",
                observed=idle,
                expected=self.longest_pause,
            )
            self.report(finding)
