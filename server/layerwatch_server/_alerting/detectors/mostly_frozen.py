"""A model of which next to nothing trains."""

import re

from msgspec import field
from pydantic import Field

from layerwatch_proto.messages import ParameterInfo
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, and_others, number, quoted
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step

_ADAPTER = re.compile(
    "lora|adapter|prompt|prefix|ia3|vera|oft|loha|lokr|hada|trainable_tokens", re.I
)
# Fine-tuning that unfreezes bit by bit has often begun to by then.
_SAMPLES = 5


class FrozenSettings(Settings):
    """The settings of `mostly_frozen`."""

    share: float = Field(default=0.02, gt=0, lt=1, description="Of the parameters' elements.")


class MostlyFrozen(Detector[FrozenSettings]):
    """Nearly all parameters are frozen, and those that are left are no adapter."""

    name = "mostly_frozen"
    defaults = FrozenSettings()
    caused_by = ()
    worsens = True

    lasting: Lasting = field(default_factory=Lasting)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if not sample.is_remembered or not sample.param_grad.exists.any():
            return
        # Several models are often one that trains and others that must not.
        share = self.layout.trainable_share if self.layout.roots == 1 else 1.0
        finding = self._finding(sample.step, share) if 0 < share < self.settings.share else None
        self.lasting.judge(self, sample.step, finding, _SAMPLES)

    def _finding(self, step: int, share: float) -> Finding | None:
        layers = sorted(self.layout.layers.values(), key=lambda each: each.index)
        owned = [(layer, each) for layer in layers for each in layer.parameters if not each.tied_to]
        trained = [(layer, each) for layer, each in owned if each.trainable]
        if any(_ADAPTER.search(f"{layer.name}.{each.name}") for layer, each in trained):
            return None
        has_adapters = any("lora" in layer.name for layer, _ in owned)
        has_matrix = any(_is_matrix(each) for _, each in trained)
        # These are methods of their own: a probe, a new embedding, and all biases or norms.
        is_method = has_matrix or 3 * len(trained) > sum(not _is_matrix(p) for _, p in owned)
        is_sure = has_adapters or not is_method
        first = quoted(trained[0][0].name, trained[0][1].name)
        return Finding(
            step=step,
            since=step,
            severity="warning" if is_sure else "info",
            summary=f"Nearly everything is frozen{', the adapters too' if has_adapters else ''}: "
            f"{number(100 * share)}% of the model trains, in {first}"
            f"{and_others(len(trained), 'parameter')}."
            + ("" if is_sure else " Training only a head, biases or norms on purpose looks alike."),
            advice="Check what sets `requires_grad`, and the names that it matches.",
            measure="trainable share",
            observed=share,
        )


def _is_matrix(parameter: ParameterInfo) -> bool:
    return sum(size > 1 for size in parameter.shape or ()) > 1
