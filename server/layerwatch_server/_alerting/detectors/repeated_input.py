"""The same batches over and over, or blank ones from the start."""

from msgspec import Struct
from pydantic import Field

from layerwatch_proto import sketches
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.explanation import subject
from layerwatch_server._alerting.inputs.tracker import ScoredSketch, Stretch, extended

_REMEMBERED = 16
# Repeats must go on this many times longer than ever before, since some loaders repeat by design.
_LONGEST_FACTOR = 4
# An input with fewer elements, such as a flag or a time step, may be constant.
_FEWEST_ELEMENTS = 8


class RepeatSettings(Settings):
    """The settings of `repeated_input`."""

    steps: int = Field(default=20, ge=2, description="How many repeats running, in training.")
    calls: int = Field(default=100, ge=2, description="The same, in serving.")


class _Repeats(Struct):
    """One input's latest fingerprints, and its present and longest runs of repeats."""

    fingerprints: list[bytes] = []
    running: Stretch | None = None
    fresh: int = 0
    longest: int = 0


class RepeatedInput(Detector[RepeatSettings]):
    """Inputs that used to vary now repeat, or the model has only ever been given blank ones."""

    name = "repeated_input"
    plot = Plot("input", "std")
    defaults = RepeatSettings()
    caused_by = ("input_form",)
    modes = ("train", "serve")

    by_input: dict[str, _Repeats] = {}

    def on_sketch(self, scored: ScoredSketch) -> None:
        summary, key = scored.calls.summary, scored.key
        if scored.name.kind != "input" or scored.is_validation or summary.is_mask:
            return
        state = self.by_input.setdefault(key, _Repeats())
        # The moments do not depend on the order of a batch's items, except in their last bits.
        fingerprint = summary.mean[: sketches.PATTERN.start + 4].tobytes()
        is_uniform = summary.calls > 2 and not (summary.high - summary.low).any()
        if is_uniform or fingerprint in state.fingerprints:
            state.running = extended(state.running, scored.calls)
            self._judge(scored, state, state.running)
        else:
            if state.running is not None and key not in self.findings:
                state.longest = max(state.longest, state.running.length)
            state.running = None
            state.fresh += scored.calls.length
            self.clear(scored.step, key)
        if fingerprint not in state.fingerprints:
            state.fingerprints = [*state.fingerprints[1 - _REMEMBERED :], fingerprint]

    def _judge(self, scored: ScoredSketch, state: _Repeats, running: Stretch) -> None:
        is_serving = scored.tracker.is_serving
        enough = self.settings.calls if is_serving else self.settings.steps
        enough = max(enough, _LONGEST_FACTOR * state.longest)
        if running.length < enough or scored.key in self.findings:
            return
        summary, mark = running.summary, running.first
        is_blank = not summary.high[sketches.SPREAD] and summary.numel >= _FEWEST_ELEMENTS
        # A small set that is trained on again and again has repeated from the start.
        has_varied = state.fresh > 2 * _REMEMBERED
        is_first_input = scored.key == next(iter(self.by_input))
        if has_varied or (is_blank and is_first_input and not is_serving):
            what = "blank or constant" if is_blank else "a repeat of earlier ones"
            finding = Finding(
                step=scored.step,
                since=mark.step,
                layer="",
                label=mark.label,
                summary=f"{subject(scored)} has been {what} since {mark}.",
                advice="Check that the loader advances, and that nothing caches or reseeds it.",
                measure="repeats running",
                observed=running.length,
                expected=state.longest,
            )
            self.report(finding, scored.key)
