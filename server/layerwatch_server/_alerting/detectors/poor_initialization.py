"""Judges a run's first sample. Trained weights are let off: their scales are often extreme."""

import numpy as np
from msgspec.structs import replace
from pydantic import Field

from layerwatch_proto import messages
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, number, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step

# A uniform or a normal draw has these bounds, against its root mean square.
_RANDOM_ABS_MEAN, _RANDOM_PEAK = (0.77, 0.89), 6.5
_LARGE_INPUT = 20.0
# With fewer random-looking weights than this share, the model has been trained, and is let off.
_RANDOM_SHARE = 0.8
# A first sample after this many steps no longer shows the initialisation.
_FIRST_STEPS = 10
# A loss that has converged after this many values shows that the start did no lasting harm.
_CONVERGED_VALUES = 200
# Once activations are huge, a layer with this gain is enough to blame.
_GAIN_IF_HUGE = 3
# The first weight within this factor of the largest gain is named, since the others follow it.
_ALIKE_FACTOR = 5
# With no weight to blame, activations must be this many times their limit.
_UNEXPLAINED_FACTOR = 10
# A faint weight chokes the model if under this share of the gradient gets past it.
_CHOKED_SHARE = 2e-3


class InitializationSettings(Settings):
    """The settings of `poor_initialization`."""

    largest_activation: float = Field(
        default=30.0, gt=0, description="Of a layer's root mean square."
    )
    largest_gain: float = Field(
        default=20.0, gt=1, description="By which a layer scales its input."
    )
    smallest_gain: float = Field(
        default=0.02, gt=0, lt=1, description="The same, for most layers at once."
    )


class PoorInitialization(Detector[InitializationSettings]):
    """Fresh weights, or unscaled inputs, make the first activations huge, tiny or all alike."""

    name = "poor_initialization"
    plot = Plot("output")
    defaults = InitializationSettings()
    caused_by = ()
    worsens = True

    is_done: bool = False

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if not self.is_done and self.context.start_step == 0 and sample.step < _FIRST_STEPS:
            weights = self.layout.weights
            is_linear = self.layout.is_matrix & (weights.role != messages.EMBEDDING)
            columns = np.flatnonzero(is_linear & sample.param.exists & (weights.order < np.inf))
            for judge in (self._alike, self._too_large, self._too_small) if len(columns) else ():
                if finding := judge(sample, step, columns):
                    self.report(finding)
                    break
        elif (
            (loss := self.progress.losses.main)
            and loss.count > _CONVERGED_VALUES
            and self.progress.has_converged
        ):
            self.clear(sample.step)
        self.is_done = True

    def _alike(self, sample: LayerSample, step: Step, columns: Array) -> Finding | None:
        param = sample.param
        is_constant = (param.spread[columns] == 0) & sample.param_grad.exists[columns]
        # Starting a branch or a head at zero is good practice. Starting everything there is not.
        alike = columns[
            is_constant & ((param.mean[columns] != 0) | (is_constant.all() & (len(columns) > 1)))
        ]
        if not len(alike):
            return None
        column = self.layout.weights.first(alike)
        name = self.layout.weights.names[column]
        return self._finding(
            sample,
            name[0],
            f"{quoted(*name)}{and_others(len(alike), 'weight')} began with all elements equal to "
            f"{number(param.mean[column])}, so the units compute the same thing.",
            ("std", 0.0, self.layout.fan_in[column] ** -0.5),
        )

    def _too_large(self, sample: LayerSample, step: Step, columns: Array) -> Finding | None:
        param, weights, sites = sample.param, self.layout.weights, self.layout.sites
        shape, peak = param.abs_mean / param.rms, np.fmax(param.max, -param.min) / param.rms
        least, most = _RANDOM_ABS_MEAN
        chance = param.numel**-0.5 / 2
        is_random = (shape > least - chance) & (shape < most + chance) & (peak < _RANDOM_PEAK)
        drawn = columns[param.rms[columns] > 0]
        if not len(drawn) or is_random[drawn].mean() < _RANDOM_SHARE:
            return None
        gain = self._gain(sample)
        # A first step has no gradients where its loss scale was unknown.
        is_learnt = sample.gradient.exists
        if not is_learnt.any():
            is_learnt = sites.order >= weights.order[columns].min()
        sizes = np.where((sample.output.numel > 1) & is_learnt, sample.output.rms, 0)
        largest = int(np.nan_to_num(sizes).argmax()) if len(sizes) else None
        size = 0.0 if largest is None else sizes[largest]
        if step.input_rms > _LARGE_INPUT and size > _LARGE_INPUT and self._takes_floats(step):
            return replace(
                self._finding(
                    sample,
                    "",
                    f"The model's input has a root mean square of {number(step.input_rms)}, and "
                    "reaches its layers unscaled.",
                    ("root mean square", step.input_rms, 1.0),
                ),
                layer="",
                advice="Normalise the data, as by dividing pixels by 255.",
            )
        is_huge = size > self.settings.largest_activation
        loud = drawn[gain[drawn] > (_GAIN_IF_HUGE if is_huge else self.settings.largest_gain)]
        if len(loud):
            # The first of those that are about as loud as the loudest.
            column = weights.first(loud[gain[loud] > gain[loud].max() / _ALIKE_FACTOR])
            name = weights.names[column]
            summary = (
                f"{quoted(*name)}{and_others(len(loud), 'weight')} began so large as to scale "
                f"its input by {number(gain[column])}."
            )
            return self._finding(sample, name[0], summary, ("gain", gain[column], 1.0))
        if largest is not None and size > _UNEXPLAINED_FACTOR * self.settings.largest_activation:
            layer = sites.layer(sites.first(np.flatnonzero(sizes > size / 10)))
            summary = (
                f"The first activations reach a size of {number(size)}, from {quoted(layer)} on."
            )
            return self._finding(sample, layer, summary, ("root mean square", size, 1.0))
        return None

    def _too_small(self, sample: LayerSample, step: Step, columns: Array) -> Finding | None:
        weights, sites, gain = self.layout.weights, self.layout.sites, self._gain(sample)
        faint = columns[(gain[columns] > 0) & (gain[columns] < self.settings.smallest_gain)]
        if not len(faint):
            return None
        column = weights.first(faint)
        # A faint branch, adapter or head is a design. One that all gradients must cross is not.
        before = sample.gradient.l2[(sites.order < weights.order[column]) & sample.gradient.exists]
        is_last = weights.order[column] == weights.order[columns].max()
        is_choked = (
            len(before) and not is_last and before.max() < _CHOKED_SHARE * sample.top_gradient
        )
        if not is_choked and not len(faint) > max(len(columns) / 2, 1):
            return None
        name = weights.names[column]
        summary = (
            f"{quoted(*name)}{and_others(len(faint), 'weight')} began so small as to scale its "
            f"input by {number(gain[column])}."
        )
        return self._finding(sample, name[0], summary, ("gain", gain[column], 1.0))

    def _gain(self, sample: LayerSample) -> Array:
        gain: Array = sample.param.rms * np.sqrt(self.layout.fan_in)
        return gain

    def _takes_floats(self, step: Step) -> bool:
        name = self.layout.series[step.input_series]
        info = self.layout.layers.get(name.layer)
        return any(
            t.name == name.tensor and "float" in t.dtype for t in (info.inputs if info else ())
        )

    def _finding(
        self, sample: LayerSample, layer: str, summary: str, values: tuple[str, float, float]
    ) -> Finding:
        return Finding(
            step=sample.step,
            since=sample.step,
            layer=self.layout.origin(layer),
            summary=summary,
            advice="Draw weights with a standard deviation near 1 / sqrt(fan_in).",
            measure=values[0],
            observed=values[1],
            expected=values[2],
        )
