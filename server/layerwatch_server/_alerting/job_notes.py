"""The alerts that go back to the job, in the acknowledgements of its batches."""

from layerwatch_proto.messages import AlertNote, Feature, Row
from layerwatch_server._alerting import wording
from layerwatch_server._alerting.wording import Json

# By alert: the notes that one stream has been sent.
Told = dict[int, list[AlertNote]]

_MOST_ALERTS = 1000
# An acknowledgement stays small. The rest go with the next.
_MOST_AT_ONCE = 200


class JobNotes:
    """A note for each distinct finding of an attempt's latest alerts. The ingest thread owns it."""

    def __init__(self) -> None:
        self._by_alert: dict[int, list[AlertNote]] = {}

    def update(self, alert: Json) -> None:
        # The job's last batch may raise an alert, which is no less true for the run's end.
        if alert["resolution"] == "run_ended" and alert["id"] in self._by_alert:
            return
        notes = [_note(alert, finding) for finding in reversed(wording.distinct(alert))]
        self._by_alert.pop(alert["id"], None)
        self._by_alert[alert["id"]] = notes
        if len(self._by_alert) > _MOST_ALERTS:
            del self._by_alert[next(iter(self._by_alert))]

    def take_new(self, told: Told) -> list[AlertNote]:
        found: list[AlertNote] = []
        for alert, notes in self._by_alert.items():
            if told.get(alert) is not notes and len(found) < _MOST_AT_ONCE:
                known = told.get(alert, ())
                found += [note for note in notes if not any(_covers(k, note) for k in known)]
                told[alert] = notes
        for forgotten in told.keys() - self._by_alert.keys() if len(told) > _MOST_ALERTS else ():
            del told[forgotten]
        return found


def _note(alert: Json, finding: Json) -> AlertNote:
    shown = wording.about(alert, [finding])
    facts = (
        shown["step"],
        shown["layer"],
        shown["message"],
        [Row(**r) for r in shown["rows"]],
        shown["rank"],
        [Feature(**each) for each in shown["features"]],
    )
    return AlertNote(alert["id"], shown["rule"], shown["severity"], finding["state"], *facts)


def _covers(known: AlertNote, note: AlertNote) -> bool:
    is_same = (known.rule, known.step, known.severity) == (note.rule, note.step, note.severity)
    return is_same and (known.state == "firing" or note.state == "resolved")
