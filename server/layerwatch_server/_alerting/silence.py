"""How long a stream has been silent, apart from the time in which it could not be heard."""

from layerwatch_server._alerting.detectors.run_lost import RunLost
from layerwatch_server._alerting.detectors.run_stalled import RunStalled
from layerwatch_server._alerting.incidents import Incidents
from layerwatch_server._alerting.workers.host import Times
from layerwatch_server._store.rows import StreamRow


class Silence:
    """Keeps the times of a `Clock`. An alert that fires already is not ended by an outage."""

    def __init__(self, stream: StreamRow, incidents: Incidents, now: float) -> None:
        self.progressed_at = self._receptive_since = now
        self._deaf_until = 0.0
        self._stream = stream
        self._incidents = incidents

    def restore(self, progressed_at: float) -> None:
        """From a saved monitor, which has 0 if it has none."""
        if progressed_at and self._is_firing(RunStalled.name):
            self.progressed_at = min(progressed_at, self.progressed_at)

    def note_deafness(self, now: float) -> None:
        """A client cannot be heard while the server is down, or held up."""
        if not self._is_firing(RunLost.name):
            self._deaf_until = now
        self.note_held_back(now)

    def note_held_back(self, now: float) -> None:
        """A run whose records were turned away, or could not get through, has not stalled."""
        self._receptive_since = now
        if not self._is_firing(RunStalled.name):
            self.progressed_at = now

    def times(self, now: float, is_speaking: bool = False) -> Times:
        if self._stream.is_relayed and not is_speaking:
            # Silence after an upload says nothing about the process.
            self._deaf_until = self.progressed_at = self._receptive_since = now
        heard_at = now if is_speaking else max(self._stream.last_seen, self._deaf_until)
        return now, heard_at, self.progressed_at, self._receptive_since

    def _is_firing(self, rule: str) -> bool:
        return (rule, "") in self._incidents.shown_by(self._stream.number)
