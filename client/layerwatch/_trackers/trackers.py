"""All of a run's trackers, of which it usually has none."""

from collections.abc import Mapping, Sequence

from layerwatch._base.notices import Notices
from layerwatch._trackers.relay import Relay
from layerwatch._trackers.tracker import Tracker
from layerwatch_proto.messages import AlertNote, Series, TrackerName
from layerwatch_proto.parts import Parts


class Trackers:
    """Tells each one's relay."""

    def __init__(
        self,
        chosen: Mapping[TrackerName, Tracker],
        series: Sequence[Series],
        rank: int,
        notices: Notices,
    ) -> None:
        self._relays = {n: Relay(n, each, series, rank, notices) for n, each in chosen.items()}

    def links(self) -> dict[TrackerName, str]:
        """To their runs, as far as those are known."""
        return {name: each.their_run for name, each in self._relays.items() if each.their_run}

    def link(self, run_id: str, dashboard: str | None) -> None:
        for each in self._relays.values():
            each.link(run_id, dashboard)

    def alert(self, note: AlertNote) -> None:
        for each in self._relays.values():
            each.alert(note)

    def add(self, parts: Parts, is_flush: bool) -> None:
        for each in self._relays.values():
            each.add(parts, is_flush)

    def look_for_runs(self) -> None:
        for each in self._relays.values():
            each.look_for_run()

    def close(self, deadline: float | None) -> None:
        for each in self._relays.values():
            each.close(deadline)
