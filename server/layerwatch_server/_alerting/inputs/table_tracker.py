"""Follows one table's profiles: learns its baseline, and keeps the columns that have changed.

The baseline is the stream's recent past, so a daily rhythm carries it along, and only a leap is a
shift. A slow change shows against the fixed baseline: the first one, a pinned one or another run's.
"""

from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
from msgspec import Struct

from layerwatch_proto import profiles
from layerwatch_proto.messages import Profile
from layerwatch_proto.parts import Array
from layerwatch_proto.profiles import Distribution
from layerwatch_server._alerting.inputs import change_test
from layerwatch_server._alerting.inputs.change_test import (
    ABOVE_MEDIAN,
    IS_GROSS,
    IS_TAIL,
    QUESTIONS,
    Shares,
)
from layerwatch_server._alerting.inputs.tracker import Mark
from layerwatch_server._store.rows import SeriesName

# The model, the kind of table, its width, and its first tensor.
TableKey = tuple[str, str, int, str]
_Item = TypeVar("_Item")

# In profiles: the baseline, and those that a change must last for, or a gross one.
FEWEST_PROFILES, REFERENCE_PROFILES = 3, 16
_LASTING, _GROSS_LASTING = 6, 2
# The baseline learns a profile only after this many, by when a change in it has been found.
_RECENT = 8
# So many are kept from all of the past, and from its beginning.
_HISTORY, _ORIGIN = 16, 5
# As angles: the least change of a share against the recent past, and against each fixed baseline.
_EFFECT, _SCORES_EFFECT = 0.1, 0.07
_FIXED_EFFECTS = {"first": 0.55, "pinned": 0.1, "reference": 0.2}
_FIXED_EVERY = 2
_TAIL_SLACK, _TAIL_LEAP = 0.03, -0.1
# It must also move this many times as far as it has varied.
_RESTLESS_FACTOR = 1.5
# A column has recovered once it has been this near to its baseline for so many profiles.
_RECOVERED_SHARE, _RECOVERED = 0.4, 3
# In one user's burst, the spreads of so many of the columns shrink to this share. One that goes on
# for more profiles is a change.
_BURST_COLUMNS, _BURST_SPREAD, _LONGEST_BURST = 1 / 3, 0.5, 4


def table_key(name: SeriesName, profile: Profile) -> TableKey:
    tensor = name.tensor if profile.names is None or "." not in name.tensor else profile.names[0]
    return name.layer, profile.kind, profile.width, tensor


def evenly(items: list[_Item], most: int) -> list[_Item]:
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


class Change(Struct):
    """A column that has changed, with the question that shows it best."""

    column: int
    # Against the recent past, or else the source of the fixed baseline.
    against: Literal["recent", "first", "pinned", "reference"]
    since: Mark
    kind: int
    value: float
    share: float
    usual_share: float
    # Sorted points.
    points: Array
    usual: Array
    calm: int = 0

    @property
    def distance(self) -> float:
        return float(np.ptp(change_test.angle(np.array([self.share, self.usual_share]))))

    def share_in(self, points: Array) -> float:
        return change_test.share(points[self.column], self.kind, self.value)


@dataclass
class ScoredProfile:
    """One profile, with the columns that are changed as of it, the farthest first."""

    name: SeriesName
    key: str
    profile: Profile
    changes: list[Change]


class TableTracker(Struct):
    """Each of its lists holds the points of profiles, oldest first."""

    fixed: list[Array]
    source: Literal["first", "pinned", "reference"]
    baseline: list[Array] = []
    recent: list[Array] = []
    marks: list[Mark] = []
    history: list[Array] = []
    history_every: int = 1
    # The very first. A return to them ends a change, even one that was too faint to report.
    origin: list[Array] = []
    count: int = 0
    # Those that may be one user's burst, and how many such have come in a row.
    held: list[tuple[Array, Mark]] = []
    burst: int = 0
    changes: dict[int, Change] = {}
    # These have left the first baseline slowly, and have come back.
    rhythmic: set[int] = set()

    def pin(self) -> None:
        self.fixed, self.source = list(self.baseline or self.recent), "pinned"

    def read(self, name: SeriesName, key: str, profile: Profile) -> ScoredProfile | None:
        points = np.sort(Distribution.of(profile).points)
        if any(each[0].shape != points.shape for each in (self.recent, self.fixed) if each):
            return None
        self.held.append((points, Mark(profile.step, profile.number, profile.label)))
        if not self._is_burst(points, profile.kind == "predictions"):
            # A burst that has ended is forgotten.
            self.held, self.burst = self.held[-1:], 0
        elif (burst := self.burst + 1) <= _LONGEST_BURST:
            self.burst = burst
            return None
        for each, mark in self.held:
            self._add(each, mark)
            self._follow_changes(each)
        self.held, are_scores = [], profile.kind == "scores"
        # Only a rise in their tail matters. Any other share may move either way.
        questions = int(IS_TAIL.sum()) if are_scores else 2 * QUESTIONS * len(points)
        evidence = change_test.least_evidence(questions, self.count)
        self._test_recent(evidence, are_scores)
        if self.source != "first" or self.count % _FIXED_EVERY == 0:
            self._test_fixed(evidence, are_scores)
        changes = [each for each in self.changes.values() if each.calm < _RECOVERED]
        return ScoredProfile(name, key, profile, sorted(changes, key=lambda each: -each.distance))

    def _is_burst(self, points: Array, is_one_enough: bool) -> bool:
        if not (known := [*self.baseline, *self.recent][:FEWEST_PROFILES]):
            return False
        usual = np.median(_spreads(np.array(known)), axis=0)
        is_narrow = (_spreads(points) < _BURST_SPREAD * usual)[usual > 0]
        return bool(is_narrow.sum() > max(len(is_narrow) * _BURST_COLUMNS, not is_one_enough))

    def _add(self, points: Array, mark: Mark) -> None:
        self.count += 1
        self.recent, self.marks = [*self.recent, points], [*self.marks[1 - _RECENT :], mark]
        if len(self.recent) <= _RECENT:
            return
        learnt = self.recent.pop(0)
        # It must not learn what it is reporting.
        offset = self.count * 0.618 % 1
        for column, change in self.changes.items():
            if change.against == "recent":
                learnt[column] = profiles.thinned(change.usual, learnt.shape[1], offset)
        self.baseline = [*self.baseline[1 - REFERENCE_PROFILES :], learnt]
        if len(self.origin) < _ORIGIN:
            self.origin.append(learnt)
        if not self.fixed and len(self.baseline) == REFERENCE_PROFILES:
            self.fixed = list(self.baseline)
        if self.count % self.history_every == 0:
            self.history.append(learnt)
            if len(self.history) > _HISTORY:
                self.history, self.history_every = self.history[::2], 2 * self.history_every

    def _follow_changes(self, points: Array) -> None:
        for column, each in list(self.changes.items()):
            moved = (each.share_in(points) - each.usual_share) / (each.share - each.usual_share)
            is_over = each.calm >= _RECOVERED
            each.calm = each.calm + 1 if is_over or moved < _RECOVERED_SHARE else 0
            # By then, the profiles that showed it have gone by.
            if each.calm > _RECENT:
                del self.changes[column]
                self.rhythmic |= {column} if each.against == "first" else set()

    def _test_recent(self, evidence: float, are_scores: bool) -> None:
        whole = [*self.baseline, *self.recent]
        if len(whole) < FEWEST_PROFILES + _GROSS_LASTING:
            return
        # A young stream cannot spare the profiles between the baseline and the latest.
        known = max(len(self.baseline), FEWEST_PROFILES)
        shares = change_test.ask(
            whole[:known], whole[-_LASTING:], [*whole, *self.history, *self.origin]
        )
        ends = np.cumsum([len(whole), len(self.history)])
        answers, earlier, origin = np.split(shares.answers, ends, axis=-1)
        before = answers[..., :known]
        least = _RESTLESS_FACTOR * change_test.restlessness(before, earlier)
        least += _SCORES_EFFECT if are_scores else _EFFECT
        # One user's burst can score far above all others, so scores get no shorter way.
        durations = (_LASTING,) if are_scores else (_LASTING, _GROSS_LASTING)
        for lasting in (n for n in durations if len(whole) - n >= known):
            after = answers[..., -lasting:]
            found = change_test.excess(before, after, least, evidence, whole[0].shape[1])
            found *= (IS_GROSS | (lasting == _LASTING)) & _may_count(before, after, are_scores)
            if known > _ORIGIN and found.any():
                now = after.mean(axis=-1)
                found *= ~change_test.is_known(before, after, earlier)
                found *= 2 * abs(now - origin.mean(axis=-1)) > abs(now - before.mean(axis=-1))
            for column in set(np.flatnonzero(found.any(axis=1)).tolist()) - self.changes.keys():
                question = int(found[column].argmax())
                first = _leap(answers[column], question, known, lasting, are_scores)
                if first is not None and not _is_clock(whole, column, known):
                    since = self.marks[max(first - len(whole), -len(self.marks))]
                    # The first of them may have begun before the change did.
                    latest = whole[min(max(first + 1 - len(whole), 1 - lasting), -2) :]
                    evidence_of = (shares, column, question, whole[:known], latest)
                    self.changes[column] = _change("recent", since, *evidence_of)

    def _test_fixed(self, evidence: float, are_scores: bool) -> None:
        if len(self.fixed) < FEWEST_PROFILES or len(self.recent) < _LASTING:
            return
        latest = self.recent[-_LASTING:]
        shares = change_test.ask(self.fixed, latest, [*self.fixed, *latest])
        before, after = np.split(shares.answers, [len(self.fixed)], axis=-1)
        least = _RESTLESS_FACTOR * change_test.restlessness(before, before)
        least += _FIXED_EFFECTS[self.source]
        found = change_test.excess(before, after, least, evidence, latest[0].shape[1])
        found *= _may_count(before, after, are_scores)
        found[list(self.rhythmic) if self.source == "first" else []] = 0
        for column in set(np.flatnonzero(found.any(axis=1)).tolist()) - self.changes.keys():
            if not _is_clock([*self.fixed, *latest], column, len(self.fixed)):
                evidence_of = (shares, column, int(found[column].argmax()), self.fixed, latest)
                self.changes[column] = _change(self.source, self.marks[-_LASTING], *evidence_of)


def _leap(answers: Array, question: int, known: int, lasting: int, are_scores: bool) -> int | None:
    """The profile at which one column's change began, unless a rhythm explains it as well."""
    first, leap = change_test.onset(answers[question], known)
    rises = answers[:, -lasting:].mean(axis=-1) - answers[:, :known].mean(axis=-1)
    # A rhythm moves all scores a little, and some foreign requests only the tail.
    is_tail = are_scores and rises[ABOVE_MEDIAN] < rises[question] + _TAIL_SLACK
    return first if leap > (_TAIL_LEAP if is_tail else 1) or IS_GROSS[question] else None


def _may_count(before: Array, after: Array, are_scores: bool) -> Array | bool:
    return IS_TAIL & (after.mean(axis=-1) > before.mean(axis=-1)) if are_scores else True


def _is_clock(points: list[Array], column: int, known: int) -> bool:
    """A date or an hour has one value at a time, and then moves on."""
    is_constant = np.array([each[column, 0] == each[column, -1] for each in points])
    return bool(min(is_constant[:known].mean(), is_constant[-_LASTING:].mean()) >= 1 / 2)


def _change(
    against: Literal["recent", "first", "pinned", "reference"],
    since: Mark,
    shares: Shares,
    column: int,
    question: int,
    usual: list[Array],
    latest: list[Array],
) -> Change:
    points, before = (profiles.pooled([x[column] for x in each]) for each in (latest, usual))
    asked = shares.question(column, question)
    now, usual_share = (change_test.share(each, *asked) for each in (points, before))
    return Change(column, against, since, *asked, now, usual_share, points, before)


def _spreads(points: Array) -> Array:
    return np.diff(profiles.quantiles(points, (0.1, 0.9)))[..., 0]
