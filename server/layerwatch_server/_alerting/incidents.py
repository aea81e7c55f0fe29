"""Groups the findings of all of an attempt's ranks into incidents: one for each cause."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from layerwatch_proto.messages import SEVERITIES, Severity
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.finding import Change, Finding

# A fault that comes back this soon is the same incident.
_REOPEN_STEPS = 100
# Onsets this close are simultaneous, and an effect follows its cause within the other.
_TOGETHER_STEPS, _LAG_STEPS = 15, 300
# A finding that began later than this after the first cannot be its cause.
_AT_ONCE_STEPS = 3
_MOST_FINDINGS, _MOST_RESOLVED = 64, 100
_PRECEDENCE = {name: place for place, name in enumerate(DETECTORS)}


class TrackedFinding(Struct):
    """A finding in an incident, and the streams that still show it."""

    rule: str
    key: str
    finding: Finding
    # The stream whose evidence it is, and its rank if there are several.
    source: int
    rank: int | None
    streams: list[int]
    ended: int | None = None

    def is_current(self, step: int, within: int) -> bool:
        return self.ended is None or step <= self.ended + within


class Incident(Struct, eq=False):
    """The findings that have one cause, which users see as one alert."""

    # Where it first fired.
    step: int
    findings: list[TrackedFinding]
    id: int | None = None

    @property
    def is_firing(self) -> bool:
        return any(tracked.ended is None for tracked in self.findings)

    @property
    def ended(self) -> int | None:
        return None if self.is_firing else max(tracked.ended or 0 for tracked in self.findings)

    @property
    def severity(self) -> Severity:
        return max((tracked.finding.severity for tracked in self.findings), key=SEVERITIES.index)

    @property
    def lead(self) -> TrackedFinding:
        """Of the findings that nothing preceded, the most basic. The others are its effects."""
        onset = min(tracked.finding.since for tracked in self.findings)
        first = [h for h in self.findings if h.finding.earliest <= onset + _AT_ONCE_STEPS]
        return min(
            first, key=lambda tracked: (_PRECEDENCE.get(tracked.rule, 0), tracked.finding.since)
        )

    @property
    def message(self) -> str:
        lead = self.lead
        rank = "" if lead.rank is None else f"Rank {lead.rank}: "
        # An alert says why it is as grave as it is.
        graver = [
            h for h in self.findings if h.finding.severity == self.severity != lead.finding.severity
        ]
        sentences = (
            lead.finding.summary,
            *(h.finding.summary for h in graver[:1]),
            lead.finding.advice,
        )
        return rank + " ".join(filter(None, sentences))


class Incidents:
    """Sorts an attempt's findings into incidents, by their onsets and their possible causes."""

    def __init__(self, earlier: list[Incident]) -> None:
        self.all = earlier

    def apply(self, change: Change, stream: int, rank: int | None) -> Incident | None:
        """Returns the incident that it changed."""
        finding = change.finding
        for incident, tracked in self._holding(change.rule, change.key):
            if finding is None and stream in tracked.streams:
                tracked.streams.remove(stream)
                tracked.ended = None if tracked.streams else change.step
                return incident
            if finding is not None and tracked.is_current(finding.since, _REOPEN_STEPS):
                _update(tracked, finding, stream, rank)
                return incident
        if finding is None:
            return None
        new = TrackedFinding(change.rule, change.key, finding, stream, rank, [stream])
        for incident in reversed(self.all):
            has_room = len(incident.findings) < _MOST_FINDINGS
            if has_room and any(_are_related(tracked, new) for tracked in incident.findings):
                incident.findings.append(new)
                return incident
        forgotten = [each for each in self.all if not each.is_firing][:-_MOST_RESOLVED]
        self.all = [each for each in self.all if each not in forgotten]
        self.all.append(Incident(finding.step, [new]))
        return self.all[-1]

    def shown_by(self, stream: int) -> set[tuple[str, str]]:
        return {(h.rule, h.key) for i in self.all for h in i.findings if stream in h.streams}

    def _holding(self, rule: str, key: str) -> Iterator[tuple[Incident, TrackedFinding]]:
        for incident in reversed(self.all):
            for tracked in incident.findings:
                if (tracked.rule, tracked.key) == (rule, key):
                    yield incident, tracked


def _update(tracked: TrackedFinding, finding: Finding, stream: int, rank: int | None) -> None:
    """A stream may correct itself. Among ranks and recurrences, the earliest origin stands."""
    known = tracked.finding
    severity = max(known.severity, finding.severity, key=SEVERITIES.index)
    is_correction = tracked.source == stream and stream in tracked.streams
    if is_correction or (finding.layer is None, finding.step) < (known.layer is None, known.step):
        tracked.finding, tracked.source, tracked.rank = finding, stream, rank
    tracked.finding = replace(tracked.finding, severity=severity)
    tracked.streams, tracked.ended = sorted({*tracked.streams, stream}), None


def _are_related(known: TrackedFinding, new: TrackedFinding) -> bool:
    if not {known.rule, new.rule} <= DETECTORS.keys():
        return False
    if "info" in (known.finding.severity, new.finding.severity):
        return False
    return _explains(known, new) or _explains(new, known)


def _explains(cause: TrackedFinding, effect: TrackedFinding) -> bool:
    source, kind = DETECTORS[cause.rule], DETECTORS[effect.rule]
    first, second = cause.finding, effect.finding
    if first.earliest > second.since + _TOGETHER_STEPS:
        return False
    if not cause.is_current(second.earliest, _TOGETHER_STEPS):
        return False
    is_together = second.earliest <= first.since + _TOGETHER_STEPS
    if cause.rule == effect.rule:
        return is_together and kind.has_one_cause
    causes = kind.causes_of(second)
    if not (source.has_effects if causes is None else cause.rule in causes):
        return False
    can_lag = kind.can_lag or source.worsens
    return is_together or (can_lag and second.earliest <= max(first.since, first.step) + _LAG_STEPS)
