"""Picks the calls of a served model that each window keeps whole. Runs on the sender's thread."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from layerwatch._base.text import as_name
from layerwatch._recording.buffer import NO_REQUEST
from layerwatch._steps.moment import Request
from layerwatch_proto.boundaries import NONFINITE_SCORE
from layerwatch_proto.columns import to_columns
from layerwatch_proto.merge import group_numbers, run_starts
from layerwatch_proto.messages import OddCall
from layerwatch_proto.parts import Array, Parts, is_nonfinite

# Of the non-finite calls, and as many of the odd and of the unfamiliar ones.
_URGENT_PER_WINDOW = 16
_EXTREME_PER_WINDOW = 4


@dataclass(frozen=True)
class _Candidate:
    """A request that may be kept whole."""

    score: float
    request: Request
    parts: Parts


class OddCalls:
    """Chooses the requests to keep whole: the non-finite, the odd, and each window's extremes."""

    def __init__(self) -> None:
        self._unfinished = Parts()
        self._unfinished_requests = np.empty(0, np.int64)
        self._unfinished_scores: dict[int, float] = {}
        # By window.
        self._extreme: dict[int, list[_Candidate]] = {}
        self._urgent_sent: Counter[tuple[int, str]] = Counter()
        self._sent_scores: dict[int, list[float]] = {}

    def add(
        self,
        parts: Parts,
        numbers: Array,
        finished: list[Request],
        oddness: dict[int, float],
        unfamiliar: dict[int, float],
    ) -> list[OddCall]:
        """Take in more parts, and return the calls that stand out, which do not wait."""
        for number, score in self._unfinished_scores.items():
            oddness[number] = max(oddness.get(number, 0.0), score)
        parts = Parts.concatenate([self._unfinished, parts])
        numbers = np.concatenate([self._unfinished_requests, numbers])
        requests = {request.number: request for request in finished}
        is_finished = np.isin(numbers, list(requests))
        # A call that was interrupted never finishes, so only the latest ones are waited for.
        waiting = np.flatnonzero(~is_finished & (numbers != NO_REQUEST))[-10_000:]
        self._unfinished, self._unfinished_requests = parts.take(waiting), numbers[waiting]
        self._unfinished_scores = {n: oddness.get(n, 0.0) for n in numbers[waiting].tolist()}
        order = np.flatnonzero(is_finished)
        if not len(order):
            return []
        order = order[np.argsort(numbers[order], kind="stable")]
        parts, numbers = parts.take(order), numbers[order]
        starts = run_starts(numbers)
        calls = group_numbers(starts, len(numbers))
        scores = np.array([oddness.get(number, 0.0) for number in numbers[starts].tolist()])
        scores[np.logical_or.reduceat(is_nonfinite(parts.rows), starts)] = NONFINITE_SCORE
        windows = parts.rows["step"][starts]

        def candidate(call: int) -> _Candidate:
            own = parts.take(np.flatnonzero(calls == call))
            return _Candidate(float(scores[call]), requests[int(numbers[starts[call]])], own)

        found = []
        for window in np.unique(windows).tolist():
            members_left = members = np.flatnonzero(windows == window)
            is_broken, is_usual = scores[members] == NONFINITE_SCORE, scores[members] < 1
            is_new = is_usual & np.isin(numbers[starts[members]], list(unfamiliar))
            reasons = {"non-finite": is_broken, "odd": ~is_broken & ~is_usual, "unfamiliar": is_new}
            for reason, is_urgent in reasons.items():
                urgent = members[is_urgent][
                    : _URGENT_PER_WINDOW - self._urgent_sent[window, reason]
                ]
                self._urgent_sent[window, reason] += len(urgent)
                if reason == "unfamiliar":
                    scores[urgent] = [unfamiliar[n] for n in numbers[starts[urgent]].tolist()]
                found += [_message(candidate(call), reason) for call in urgent]
                members_left = np.setdiff1d(members_left, urgent)
            rest = members_left[scores[members_left] < NONFINITE_SCORE]
            best = rest[np.argsort(-scores[rest], kind="stable")[:_EXTREME_PER_WINDOW]]
            held = [*self._extreme.get(window, ()), *map(candidate, best)]
            self._extreme[window] = sorted(held, key=lambda c: -c.score)[:_EXTREME_PER_WINDOW]
        return found

    def release(self, current_window: int, also_open: bool) -> list[OddCall]:
        """The most extreme calls of the windows that are over, and if asked, of the open one."""
        found = []
        for window in [each for each in self._extreme if also_open or each < current_window]:
            # After an early release, a window sends only calls that belong among its best.
            scores = self._sent_scores.setdefault(window, [])
            for held in self._extreme.pop(window):
                if sum(score >= held.score for score in scores) < _EXTREME_PER_WINDOW:
                    scores.append(held.score)
                    found.append(_message(held, "extreme"))
        oldest = current_window - 2
        self._urgent_sent = Counter({k: n for k, n in self._urgent_sent.items() if k[0] >= oldest})
        self._sent_scores = {w: scores for w, scores in self._sent_scores.items() if w >= oldest}
        return found


def _message(call: _Candidate, reason: str) -> OddCall:
    label = None if call.request.label is None else as_name(call.request.label)
    return OddCall(call.request.number, label, reason, call.score, to_columns(call.parts))
