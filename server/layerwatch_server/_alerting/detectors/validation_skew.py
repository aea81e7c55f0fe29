"""Validation data that are preprocessed otherwise than training data."""

from pydantic import Field

from layerwatch_proto import sketches
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.explanation import explain_difference, subject
from layerwatch_server._alerting.inputs.tracker import ScoredSketch

_FEWEST_ITEMS = 32


class SkewSettings(Settings):
    """The settings of `validation_skew`."""

    factor: float = Field(default=2.5, gt=1, description="How many times the spreads must differ.")


class ValidationSkew(Detector[SkewSettings]):
    """Validation inputs have another scale or offset than training inputs."""

    name = "validation_skew"
    plot = Plot("input", "std")
    defaults = SkewSettings()
    caused_by = ("input_shift", "input_drift", "odd_input")
    can_lag = True
    has_effects = False

    def on_sketch(self, scored: ScoredSketch) -> None:
        summary, baseline = scored.calls.summary, scored.baseline
        if not scored.is_validation or baseline is None or self.layout.roots > 1:
            return
        # Sampling from a model also runs it in eval mode, on inputs of its own.
        is_like_training = summary.largest[1:] == baseline.largest[1:]
        if sketches.holds_ids(baseline.dtype) or not is_like_training:
            return
        if summary.items * summary.calls < _FEWEST_ITEMS:
            return
        spread, factor = summary.mean[sketches.SPREAD], self.settings.factor
        low, high = baseline.low[sketches.SPREAD], baseline.high[sketches.SPREAD]
        offset = abs(summary.mean[sketches.MEAN] - baseline.mean[sketches.MEAN])
        if low / factor <= spread <= high * factor and offset <= factor * baseline.unit:
            self.clear(scored.step, scored.key)
        elif scored.key not in self.findings:
            explanation = explain_difference(summary.mean, baseline)
            finding = Finding(
                step=scored.step,
                since=scored.step,
                layer="",
                summary=f"{subject(scored)} was {explanation.state} in validation at step "
                f"{scored.step}.",
                advice="Check that validation data are normalised as training data are.",
                measure=explanation.measure,
                observed=explanation.observed,
                expected=explanation.expected,
            )
            self.report(finding, scored.key)
