"""Faults of a whole training that must show in several samples running."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from layerwatch_server._alerting.detector import Detector
from layerwatch_server._alerting.finding import Finding

_SAMPLES_TO_CLEAR = 3


class Lasting(Struct):
    """For each key: the samples running that have shown a fault, or below zero that have not."""

    counts: dict[str, int] = {}
    since: dict[str, int] = {}

    def judge(
        self,
        detector: Detector[Any],
        step: int,
        finding: Finding | None,
        samples: int,
        key: str = "",
    ) -> None:
        """`finding` is what this sample shows. Its `since` becomes the first one's step."""
        count = self.counts.get(key, 0)
        if finding is None:
            self.counts[key] = max(min(count, 0) - 1, -_SAMPLES_TO_CLEAR)
            if self.counts[key] == -_SAMPLES_TO_CLEAR:
                detector.clear(step, key)
            return
        if count <= 0:
            self.since[key] = step
        self.counts[key], known = max(count, 0) + 1, detector.findings.get(key)
        is_graver = known is not None and (known.own_severity, finding.severity) == (
            "info",
            "warning",
        )
        if self.counts[key] >= samples and (known is None or is_graver):
            detector.report(replace(finding, since=self.since[key]), key)
