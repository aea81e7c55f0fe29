"""An incident: the findings that have one cause, and how they change over time."""

from typing import Literal

from msgspec import Struct

from layerwatch_proto.messages import SEVERITIES, Severity
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._alerting.layout import holds

Resolution = Literal[
    "recovered", "run_ended", "superseded", "rule_changed", "rule_removed", "closed"
]

# A finding that began later than this after the first is neither its cause nor the same event.
_AT_ONCE_STEPS = 3
# Of a fault that keeps returning, the first occurrence is kept, and this many of the latest.
_LATEST_OCCURRENCES = 9
_PRECEDENCE = {name: place for place, name in enumerate(DETECTORS)}


class TrackedFinding(Struct, eq=False):
    """A finding in an incident, and the streams that still show it. It is stored as JSON."""

    rule: str
    key: str
    finding: Finding
    # The stream whose evidence it is, and its rank if there are several.
    source: int
    rank: int | None
    streams: list[int]
    ended: int | None = None
    # It came to light when the incident seemed to be over.
    is_late: bool = False

    def is_current(self, step: int, within: int) -> bool:
        return self.ended is None or step <= self.ended + within

    def is_edited_by(self, finding: Finding) -> bool:
        return self.ended is None and self.finding.condition not in ("", finding.condition)

    def is_followed_by(self, finding: Finding, stream: int) -> bool:
        """Whether that is another occurrence, and not more evidence of this one."""
        if self.ended is not None:
            return stream == self.source or finding.step > max(self.ended, self.finding.step)
        is_own = stream == self.source and stream in self.streams
        return is_own and finding.since > self.finding.since and not self.is_edited_by(finding)

    def show(self, stream: int) -> None:
        self.streams, self.ended = sorted({*self.streams, stream}), None

    def release(self, stream: int, step: int) -> None:
        if stream in self.streams:
            self.streams.remove(stream)
            if not self.streams:
                # A rank that lags may be the last to let go.
                self.end(max(step, self.finding.since))

    def end(self, step: int) -> None:
        self.streams, self.ended = [], step if self.ended is None else self.ended


class Incident(Struct, eq=False):
    """The findings that have one cause, which users see as one alert."""

    # Where it first fired.
    step: int
    findings: list[TrackedFinding]
    id: int | None = None
    # Past occurrences of findings that have returned.
    earlier: list[TrackedFinding] = []
    # Why it is over, or will be once its findings are.
    resolution: Resolution = "recovered"
    # Something graver or newer has happened since it was last stored.
    has_news: bool = False

    @property
    def is_dismissed(self) -> bool:
        """It is over, though its findings may not be."""
        return self.resolution in ("closed", "run_ended")

    @property
    def is_firing(self) -> bool:
        return not self.is_dismissed and any(each.ended is None for each in self.findings)

    @property
    def ended(self) -> int | None:
        if self.is_firing or self.is_dismissed:
            return None
        return max(tracked.ended or 0 for tracked in self.findings)

    @property
    def severity(self) -> Severity:
        return max((tracked.finding.severity for tracked in self.findings), key=SEVERITIES.index)

    @property
    def lead(self) -> TrackedFinding:
        """Of the findings that nothing preceded, the most basic. The others are its effects."""
        onset = min(tracked.finding.since for tracked in self.findings)
        first = [each for each in self.findings if each.finding.earliest <= onset + _AT_ONCE_STEPS]
        if exact := [each.finding.since for each in first if each.finding.is_exact]:
            first = [each for each in first if each.finding.since <= min(exact)]
        return min(
            first,
            key=lambda each: (
                _PRECEDENCE.get(each.rule, 0),
                each.finding.vagueness,
                -each.finding.level,
                each.finding.since,
            ),
        )

    def separate(self) -> list[TrackedFinding]:
        """The effects that are graver or newer than the lead, and so events of their own."""
        lead = self.lead
        return [
            each
            for each in self.findings
            if each is not lead
            and (
                each.finding.level > lead.finding.level
                or each.finding.earliest > lead.finding.since + _AT_ONCE_STEPS
                or each.is_late
                or (each.rule, each.key) == (lead.rule, lead.key)
            )
        ]

    def add(self, new: TrackedFinding) -> None:
        new.is_late, level = not self.is_firing, SEVERITIES.index(self.severity)
        self.findings.append(new)
        self._note_rank(new)
        self.resolution = "recovered"
        # A milder cause that is found later only explains what is known.
        is_new_lead = new is self.lead and new.finding.level >= level
        self.has_news |= is_new_lead or new in self.separate()

    def merge(self, tracked: TrackedFinding, new: TrackedFinding) -> None:
        """A stream may correct itself. Among ranks, the gravest stands, and then the earliest."""
        known, finding = tracked.finding, new.finding
        is_edit = tracked.is_edited_by(finding)
        is_correction = tracked.source == new.source and new.source in tracked.streams
        # A rank that lags may only now report what the others have left behind.
        is_past = any(
            (each.rule, each.key) == (new.rule, new.key) and each.is_current(finding.step, 0)
            for each in self.earlier
        )
        is_better = (-finding.level, finding.vagueness, finding.step) < (
            -known.level,
            known.vagueness,
            known.step,
        )
        # Only the first of several replicas has the weights, which may show the very layer.
        is_better |= _is_finer(finding, known)
        if is_edit or is_correction or finding.level > known.level or (is_better and not is_past):
            tracked.finding, tracked.source, tracked.rank = finding, new.source, new.rank
            self.has_news |= finding.level > known.level and not is_edit
            self._note_rank(new)
        if is_edit:
            self._retire(
                [each for each in self.findings if each.finding.condition != finding.condition]
            )
        tracked.show(new.source)
        self.resolution = "recovered"

    def can_recur(self, tracked: TrackedFinding, finding: Finding) -> bool:
        """Another request is another alert, and a milder fault must not replace a graver one."""
        known = tracked.finding.level if self.is_firing else SEVERITIES.index(self.severity)
        return finding.label == tracked.finding.label and finding.level >= known

    def recur(self, tracked: TrackedFinding, new: TrackedFinding) -> None:
        """The new occurrence takes the place of the old, unless that still explains others."""
        new.streams = sorted({*tracked.streams, *new.streams})
        tracked.end(new.finding.step)
        lead = self.lead
        # A NaN that came with one batch shows again in the weights, with no origin of its own.
        explains = lead.finding.layer is not None and new.finding.layer is None
        kept = lead if explains or self.is_firing else None
        past = [tracked] if self.is_firing else self.findings
        self._retire([each for each in past if each is not kept])
        self.findings.append(new)
        self.resolution, self.has_news = "recovered", True

    def end(self, step: int, resolution: Resolution, rule: str | None = None) -> None:
        """End its findings, or those of one rule."""
        for tracked in self.findings:
            if rule in (None, tracked.rule):
                tracked.end(step)
        if not self.is_firing:
            self.resolution = resolution

    def _note_rank(self, new: TrackedFinding) -> None:
        """The rank on which a fault began may be heard after those to which it has spread."""
        if new.rank is not None and new.finding.step < self.step:
            self.step, self.has_news = new.finding.step, True

    def _retire(self, past: list[TrackedFinding]) -> None:
        self.earlier += past
        del self.earlier[1:-_LATEST_OCCURRENCES]
        self.findings = [each for each in self.findings if each not in past]


def _is_finer(finding: Finding, known: Finding) -> bool:
    """Whether it tells of the same onset, and names a layer inside the known one."""
    is_alike = (finding.level, finding.since) == (known.level, known.since)
    inner, outer = finding.layer, known.layer
    return bool(is_alike and inner and outer and inner != outer and holds(outer, inner))
