"""A new dtype or number of dimensions, or a new size of a dimension that had been fixed."""

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.explanation import subject
from layerwatch_server._alerting.inputs.tracker import ScoredSketch, Stretch, extended

# A dimension counts as fixed once it has kept its size for this many warm-ups.
_TRUSTED_WARM_UPS = 4
# The finding ends after this many stretches in the usual form.
_QUIET_STRETCHES = 5


class InputForm(Detector[Settings]):
    """An input's dtype or shape has changed. The first dimension, the batch, is free to."""

    name = "input_form"
    plot = Plot("input", "std")
    defaults = Settings()
    caused_by = ()
    modes = ("train", "serve")

    # By input: its shape as it has always been, with -1 for a dimension that varies.
    shapes: dict[str, list[int]] = {}
    changed: dict[str, Stretch] = {}
    quiet: dict[str, int] = {}

    def on_sketch(self, scored: ScoredSketch) -> None:
        baseline, key, periods = scored.baseline, scored.key, scored.tracker.periods
        if scored.name.kind != "input" or scored.is_validation or baseline is None:
            return
        summary = scored.calls.summary
        if key not in self.shapes:
            pairs = zip(baseline.smallest[1:], baseline.largest[1:], strict=True)
            self.shapes[key] = [-1, *(low if low == high else -1 for low, high in pairs)]
        shape = self.shapes[key]
        sizes = zip(shape, summary.smallest, summary.largest, strict=False)
        moved = {
            axis: high > size
            for axis, (size, low, high) in enumerate(sizes)
            if size >= 0 and not low == high == size
        }
        if scored.is_foreign or (moved and summary.form == baseline.form):
            self.quiet[key] = 0
            changed = self.changed[key] = extended(self.changed.get(key), scored.calls)
            # A last, short batch or a short sequence is usual. Growing is not.
            is_trusted = (
                scored.tracker.reference
                or scored.tracker.length >= _TRUSTED_WARM_UPS * periods.warm_up
            )
            has_lasted = changed.length >= periods.stretch
            if scored.is_foreign or (is_trusted and (has_lasted or any(moved.values()))):
                self._fire(scored, changed, baseline.dtype)
            elif not is_trusted:
                self.shapes[key] = [-1 if axis in moved else n for axis, n in enumerate(shape)]
        else:
            self.changed.pop(key, None)
            self.quiet[key] = self.quiet.get(key, 0) + scored.calls.length
            if self.quiet[key] >= _QUIET_STRETCHES * periods.stretch:
                self.clear(scored.step, key)

    def _fire(self, scored: ScoredSketch, changed: Stretch, usual_dtype: str) -> None:
        if scored.key in self.findings:
            return
        summary, mark = scored.calls.summary, changed.first
        usual = ", ".join("*" if size < 0 else str(size) for size in self.shapes[scored.key])
        finding = Finding(
            step=scored.step,
            since=mark.step,
            layer="",
            label=mark.label,
            summary=f"{subject(scored)} became {summary.dtype} {list(summary.largest)} at {mark}, "
            f"after {usual_dtype} [{usual}].",
            advice="Check the preprocessing, and the order of the dimensions.",
        )
        self.report(finding, scored.key)
