"""Time that a training loses, which is worth a warning only once it adds up to minutes."""

from msgspec import Struct
from pydantic import Field

from layerwatch_server._alerting.detector import Settings

# Timing is judged in windows of this many steps, so that a checkpoint or a hiccup is outvoted.
WINDOW_STEPS = 32
_SOUND_WINDOWS = 3


class WasteSettings(Settings):
    """What the settings of all timing detectors share."""

    seconds: float = Field(default=180.0, gt=0, description="How much must have been wasted.")


class Waste(Struct):
    """The seconds lost since a step, which a few sound windows in a row wipe out."""

    since: int | None = None
    seconds: float = 0.0
    sound_windows: int = 0

    def add(self, first_step: int, seconds: float) -> None:
        self.sound_windows = 0 if seconds else self.sound_windows + 1
        if seconds:
            self.since = first_step if self.since is None else self.since
            self.seconds += seconds
        elif self.sound_windows >= _SOUND_WINDOWS:
            self.since, self.seconds = None, 0.0

    def __str__(self) -> str:
        return (
            f"{self.seconds / 60:.0f} minutes"
            if self.seconds > 90
            else f"{self.seconds:.0f} seconds"
        )
