"""Groups the findings of all of an attempt's ranks into incidents: one for each cause."""

from collections.abc import Iterator

from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.finding import Change, Finding
from layerwatch_server._alerting.incident import Incident, TrackedFinding

# A fault that comes back this soon is the same incident.
_REOPEN_STEPS = 100
# Onsets this close are simultaneous, and an effect follows its cause within the other.
_TOGETHER_STEPS, _LAG_STEPS = 15, 300
_MOST_FINDINGS, _MOST_RESOLVED = 64, 100


class Incidents:
    """Sorts an attempt's findings into incidents, by their onsets and their possible causes."""

    def __init__(self, earlier: list[Incident]) -> None:
        self.all = earlier

    def apply(self, change: Change, stream: int, rank: int | None) -> list[Incident]:
        """Returns the incidents that it changed."""
        finding, holding = change.finding, list(self._holding(change.rule, change.key))
        shown = [(incident, each) for incident, each in holding if stream in each.streams]
        if finding is not None:
            new = TrackedFinding(change.rule, change.key, finding, stream, rank, [stream])
            recent = [each for each in holding if each[1].is_current(finding.since, _REOPEN_STEPS)]
            for incident, tracked in (shown or recent)[:1]:
                causes = _causes(tracked)
                if _continues(incident, tracked, new):
                    return [
                        incident,
                        *(self._split(incident) if _causes(tracked) != causes else ()),
                    ]
        for _, tracked in shown:
            tracked.release(stream, change.step)
        changed = [incident for incident, _ in shown]
        return changed if finding is None else [*changed, self._place(new)]

    def shown_by(self, stream: int) -> dict[tuple[str, str], Finding]:
        """By rule and key."""
        return {
            (tracked.rule, tracked.key): tracked.finding
            for incident in self.all
            for tracked in incident.findings
            if stream in tracked.streams
        }

    def _place(self, new: TrackedFinding) -> Incident:
        for incident in reversed(self.all):
            if _is_open_to(incident, new) and any(_are_related(t, new) for t in incident.findings):
                incident.add(new)
                return incident
        over = [each for each in self.all if not any(t.streams for t in each.findings)]
        self.all = [each for each in self.all if each not in over[:-_MOST_RESOLVED]]
        self.all.append(Incident(new.finding.step, [new]))
        return self.all[-1]

    def _split(self, incident: Incident) -> list[Incident]:
        """Better evidence, as from the rank where a fault began, may show a cause of its own."""
        kept, *others = incident.findings
        related = [kept]
        for each in related:
            found = [other for other in others if _are_related(each, other)]
            others = [other for other in others if other not in found]
            related += found
        incident.findings = [each for each in incident.findings if each in related]
        return [self._place(each) for each in others]

    def _holding(self, rule: str, key: str) -> Iterator[tuple[Incident, TrackedFinding]]:
        for incident in reversed(self.all):
            for tracked in reversed(incident.findings):
                if (tracked.rule, tracked.key) == (rule, key):
                    yield incident, tracked


def _continues(incident: Incident, tracked: TrackedFinding, new: TrackedFinding) -> bool:
    """Enters more evidence of a finding, or its return. False if it does not belong there."""
    finding = new.finding
    is_newer = tracked.is_followed_by(finding, new.source)
    if incident.resolution == "superseded":
        # Its findings were cut short, so their streams may still correct them.
        is_newer = finding.since > tracked.finding.since
    if incident.is_dismissed:
        if is_newer or tracked.is_edited_by(finding) or finding.level > tracked.finding.level:
            return False
        tracked.show(new.source)
    elif not is_newer:
        incident.merge(tracked, new)
    elif incident.can_recur(tracked, finding):
        incident.recur(tracked, new)
    else:
        return False
    return True


def _causes(tracked: TrackedFinding) -> tuple[str, ...] | None:
    detector = DETECTORS.get(tracked.rule)
    return detector.causes_of(tracked.finding) if detector else None


def _is_open_to(incident: Incident, new: TrackedFinding) -> bool:
    """One that is over takes only what had begun by then, and came to light later."""
    if incident.is_dismissed or len(incident.findings) >= _MOST_FINDINGS:
        return False
    # A step that was skipped has left nothing behind that could cause a later fault.
    skipped = {each.finding.since for each in incident.findings if each.finding.was_skipped}
    is_harmless = {each.finding.since for each in incident.findings} <= skipped
    if is_harmless and new.finding.earliest > max(skipped) + _TOGETHER_STEPS:
        return False
    if (ended := incident.ended) is None:
        return True
    is_other_rule = all(tracked.rule != new.rule for tracked in incident.findings)
    is_same_request = new.finding.label in (None, incident.lead.finding.label)
    return is_other_rule and is_same_request and new.finding.earliest <= ended


def _are_related(known: TrackedFinding, new: TrackedFinding) -> bool:
    if not {known.rule, new.rule} <= DETECTORS.keys():
        # A user's rule that spreads to further series is still one alert.
        return known.rule == new.rule and known.ended is None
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
        is_other_request = kind.is_of_one_request and first.label != second.label
        return is_together and kind.has_one_cause and not is_other_request
    causes = kind.causes_of(second)
    if not (source.can_harm(cause.key) if causes is None else cause.rule in causes):
        return False
    can_lag = kind.can_lag or source.worsens
    return is_together or (can_lag and second.earliest <= max(first.since, first.step) + _LAG_STEPS)
