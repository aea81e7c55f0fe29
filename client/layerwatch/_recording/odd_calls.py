"""Picks the calls of a served model that each window keeps whole. Runs on the sender's thread."""

from dataclasses import dataclass

import numpy as np

from layerwatch._capture.observer import Request
from layerwatch._recording.page import NO_REQUEST
from layerwatch._text import as_name
from layerwatch_proto.columns import to_columns
from layerwatch_proto.merge import group_numbers, run_starts
from layerwatch_proto.messages import OddCall
from layerwatch_proto.parts import Array, Parts

_NONFINITE_PER_WINDOW = 16
_EXTREME_PER_WINDOW = 4
_HISTORY = 512
_MOST_SERIES = 256
_FEATURES = ("mean", "spread", "min", "max")
_NONFINITE_SCORE = 1e300


@dataclass(frozen=True)
class _Candidate:
    score: float
    request: Request
    parts: Parts


class OddCalls:
    """A call's score is the farthest that any of its statistics lies from recent calls' median,
    in units of their median absolute deviation."""

    def __init__(self) -> None:
        self._unfinished = Parts()
        self._unfinished_requests = np.empty(0, np.int64)
        self._history: dict[int, Array] = {}
        # By window.
        self._extreme: dict[int, list[_Candidate]] = {}
        self._nonfinite_sent: dict[int, int] = {}
        self._sent_scores: dict[int, list[float]] = {}

    def add(self, parts: Parts, numbers: Array, finished: list[Request]) -> list[OddCall]:
        """Take in more parts, and return the non-finite calls, which do not wait."""
        parts = Parts.concatenate([self._unfinished, parts])
        numbers = np.concatenate([self._unfinished_requests, numbers])
        requests = {request.number: request for request in finished}
        is_finished = np.isin(numbers, list(requests))
        # A call that was interrupted never finishes, so only the latest ones are waited for.
        waiting = np.flatnonzero(~is_finished & (numbers != NO_REQUEST))[-10_000:]
        self._unfinished, self._unfinished_requests = parts.take(waiting), numbers[waiting]
        order = np.flatnonzero(is_finished)
        if not len(order):
            return []
        order = order[np.argsort(numbers[order], kind="stable")]
        parts, numbers = parts.take(order), numbers[order]
        starts = run_starts(numbers)
        calls = group_numbers(starts, len(numbers))
        scores = np.maximum.reduceat(self._scores(parts.rows), starts)
        windows = parts.rows["step"][starts]

        def candidate(call: int) -> _Candidate:
            own = parts.take(np.flatnonzero(calls == call))
            return _Candidate(float(scores[call]), requests[int(numbers[starts[call]])], own)

        found = []
        for window in np.unique(windows).tolist():
            members = np.flatnonzero(windows == window)
            is_nonfinite = scores[members] == _NONFINITE_SCORE
            room = _NONFINITE_PER_WINDOW - self._nonfinite_sent.get(window, 0)
            nonfinite = members[is_nonfinite][:room]
            self._nonfinite_sent[window] = _NONFINITE_PER_WINDOW - room + len(nonfinite)
            found += [_message(candidate(call), "non-finite") for call in nonfinite]
            finite = members[~is_nonfinite]
            best = finite[np.argsort(-scores[finite], kind="stable")[:_EXTREME_PER_WINDOW]]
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
        self._nonfinite_sent = {w: n for w, n in self._nonfinite_sent.items() if w >= oldest}
        self._sent_scores = {w: scores for w, scores in self._sent_scores.items() if w >= oldest}
        return found

    def _scores(self, rows: Array) -> Array:
        scores = np.zeros(len(rows))
        features = np.column_stack([rows[name] for name in _FEATURES]).clip(-1e150, 1e150)
        is_mask = (rows["zeros"] > 0) & (rows["zeros"] + rows["infs"] == rows["numel"])
        is_nonfinite = (rows["nans"] > 0) | ((rows["infs"] > 0) & ~is_mask)
        for series in np.unique(rows["series"])[:_MOST_SERIES].tolist():
            own = np.flatnonzero((rows["series"] == series) & ~is_nonfinite)
            if not len(own):
                continue
            recent = np.concatenate([self._history.get(series, features[:0]), features[own]])
            self._history[series] = recent[-_HISTORY:]
            center = np.median(recent, axis=0)
            # The floor keeps a statistic that never varies from making any change infinite.
            floor = 1e-3 * np.abs(center).max() + 1e-30
            deviation = np.maximum(np.median(np.abs(recent - center), axis=0), floor)
            scores[own] = (np.abs(features[own] - center) / deviation).max(axis=1)
        return np.where(is_nonfinite, _NONFINITE_SCORE, scores)


def _message(call: _Candidate, reason: str) -> OddCall:
    label = None if call.request.label is None else as_name(call.request.label)
    return OddCall(call.request.number, label, reason, call.score, to_columns(call.parts))
