"""Parameters that get gradients, but belong to no optimizer."""

from functools import partial

from msgspec import field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# It must stand still for this many samples, since another optimizer may step it now and then.
_SAMPLES = 3


class UnoptimizedParameters(Detector[Settings]):
    """Trainable parameters are missing from the optimizer, and never change."""

    name = "unoptimized_parameters"
    plot = Plot("update", "ratio")
    defaults = Settings()
    caused_by = ()

    norms: Array = empty()
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        # If they change, an optimizer that `watch` was not given holds them.
        is_still = widened(self.norms, len(sample.param.l2)) == sample.param.l2
        self.norms = sample.param.l2.copy()
        describe = partial(self._finding, sample)
        self.streaks.judge(self, sample, sample.is_unoptimized & is_still, _SAMPLES, describe)

    def _finding(self, sample: LayerSample, columns: Array, since: int) -> Finding:
        weights = self.layout.weights
        names = [weights.layer(column) for column in columns.tolist()]
        first = weights.names[weights.first(columns)]
        return Finding(
            step=sample.step,
            since=since,
            uncertainty=sample.gap,
            layer=self.layout.common_layer(names) or self.layout.origin(first[0]),
            summary=f"{quoted(*first)}{and_others(len(columns), 'parameter')} got gradients "
            f"without being in the optimizer, and did not change, since step {since}.",
            advice="Build the optimizer after the model is complete, or freeze them with "
            "`requires_grad_(False)`.",
            measure="update ratio",
            observed=0.0,
        )
