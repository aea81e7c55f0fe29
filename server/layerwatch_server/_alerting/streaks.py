"""Faults that must last, for detectors that judge every layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import widened
from layerwatch_server._alerting.detector import Detector
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._alerting.layer_sample import LayerSample

_QUIET_STEPS = 30
# Columns that go wrong this soon after others belong to the same finding.
_JOIN_STEPS = 100
_MOST_FINDINGS = 16


class Streaks(Struct):
    """Turns columns that stay flagged into findings, one for each group with a common onset."""

    # By column: the streak's length in samples, its first step, the gap before that, the last
    # step that was flagged, and the onset of its finding or NaN.
    state: Array = field(default_factory=lambda: np.zeros((5, 0)))
    keys: dict[int, str] = {}

    def steps(self, sample: LayerSample, width: int) -> Array:
        """How long each column has been flagged. NaN for those that are not."""
        if not self.state.size:
            return np.full(width, np.nan)
        count, since, *_ = widened(self.state, width)
        return np.where(count > 0, sample.step - since, np.nan)

    def judge(
        self,
        detector: Detector[Any],
        sample: LayerSample,
        flagged: Array,
        samples: int | Array,
        describe: Callable[[Array, int], Finding],
        prefix: str = "",
    ) -> None:
        """`describe` is given the columns of a new finding, and the step since which it holds.

        A column must be flagged in so many samples running, and for nearly as many steps as those
        would span by default.
        """
        if not flagged.any() and not self.state.size:
            return
        self.state = widened(self.state, len(flagged))
        count, since, gap, latest, onset = self.state
        begins = flagged & ~(count > 0)
        since[begins], gap[begins], latest[flagged] = sample.step, sample.gap, sample.step
        count[:] = np.where(flagged, np.nan_to_num(count) + 1, 0)
        onset[sample.step - latest >= _QUIET_STEPS] = np.nan
        has_lasted = (count >= samples) & (sample.step - since >= 5 * (samples - 1))
        new = np.flatnonzero(flagged & has_lasted & np.isnan(onset))
        for over in [each for each in self.keys if not (onset == each).any()]:
            detector.clear(sample.step, self.keys.pop(over))
        if len(new):
            first = int(since[new].min())
            joined = [each for each in self.keys if abs(first - each) <= _JOIN_STEPS]
            # What is only `info` must not absorb a warning.
            known = [detector.findings.get(self.keys[each]) for each in joined]
            is_mild = all(each is None or each.own_severity == "info" for each in known)
            if joined and first not in joined and is_mild:
                joined = joined if describe(new, first).severity == "info" else []
            onset[new] = max(joined, default=first)
            if not joined and len(self.keys) < _MOST_FINDINGS:
                finding = describe(new, first)
                key = f"{prefix}{finding.layer or ''}"
                self.keys[first] = key if key not in self.keys.values() else f"{key}@{first}"
                uncertainty = max(int(gap[new][since[new].argmin()]) - 1, finding.uncertainty)
                detector.report(replace(finding, uncertainty=uncertainty), self.keys[first])
        if not self.keys and not count.any():
            self.state = self.state[:, :0]
