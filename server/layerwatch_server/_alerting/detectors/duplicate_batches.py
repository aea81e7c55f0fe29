"""Batches that come twice, while new ones keep coming."""

import zlib

import numpy as np
from pydantic import Field

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.tracker import ScoredSketch

# A repeat is of one of this many latest batches, and a new one of none of the longer memory.
_NEAR, _MEMORY = 32, 512
_WINDOW = 64
# A small set that is passed over again and again has no new batches.
_NEW_SHARE = 0.05
_FEWEST_ELEMENTS = 32


class DuplicateSettings(Settings):
    """The settings of `duplicate_batches`."""

    share: float = Field(default=0.35, gt=0, lt=1, description="Of the latest 64 batches.")


class DuplicateBatches(Detector[DuplicateSettings]):
    """Exact repeats of recent batches are mixed with new ones, as from workers with one seed."""

    name = "duplicate_batches"
    plot = Plot("input", "mean")
    defaults = DuplicateSettings()
    caused_by = ("input_form", "repeated_input")
    has_effects = False

    # The input that is followed, and the digests of its latest batches.
    key: str = ""
    digests: list[int] = []
    # For each of the window's batches: its step, and how far back its twin is. 0 stands for none.
    window: list[tuple[int, int]] = []

    def on_sketch(self, scored: ScoredSketch) -> None:
        summary = scored.calls.summary
        if scored.name.kind != "input" or scored.is_validation or summary.is_mask:
            return
        if summary.numel < _FEWEST_ELEMENTS or self.key not in ("", scored.key):
            return
        self.key, digest = scored.key, zlib.crc32(summary.mean.tobytes())
        lag = self.digests[::-1].index(digest) + 1 if digest in self.digests else 0
        self.digests.append(digest)
        self.window.append((scored.step, lag))
        del self.digests[:-_MEMORY], self.window[:-_WINDOW]
        if lag or self.findings:
            self._judge(scored.step)

    def _judge(self, step: int) -> None:
        repeats = [(at, lag) for at, lag in self.window if 0 < lag <= _NEAR]
        share = len(repeats) / _WINDOW
        if share < self.settings.share / 2:
            self.clear(step)
        if len(self.window) < _WINDOW or share <= self.settings.share or self.findings:
            return
        # Each quarter must have both, or it is one epoch that has given way to the next.
        quarters = np.array_split([lag for _, lag in self.window], 4)
        is_mixed = all((each == 0).mean() >= _NEW_SHARE and each.any() for each in quarters)
        if is_mixed and self.progress.is_supervised:
            finding = Finding(
                step=step,
                since=repeats[0][0],
                layer="",
                summary="The loader's workers seem to share a seed, or each to read all of the "
                f"data: {len(repeats)} of the last {_WINDOW} batches were exact repeats of a "
                "recent one. Several updates on each batch look alike.",
                advice="Seed each worker's generator in `worker_init_fn`, and split an iterable "
                "dataset by `get_worker_info()`.",
                measure="share of batches that repeat",
                observed=share,
                expected=0.0,
            )
            self.report(finding)
