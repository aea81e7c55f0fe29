"""A boundary's largest row that leaps far beyond all before it, in any one step.

There are four kinds, in the order in which a step would show them:
- an output against the highest that it has ever been;
- the gradient at the model's output likewise, if the layers' gradients have leapt with it;
- a boundary's gain, which is its gradient over that at the output, against its recent highs. A
  gradient varies by orders of magnitude from batch to batch, but its gain is steadier;
- likewise its jump, which is its gradient over the largest before it. That stays steady even where
  the gains build up from block to block in some healthy steps.
A series that ranges widely, as one with heavy tails does, must go that much farther.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from pydantic import Field

from layerwatch_proto.boundaries import BACKWARD
from layerwatch_proto.messages import OddRows
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.boundary_origin import OF_OTHER_STAGE, Origin, locate
from layerwatch_server._alerting.columns import widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.layout import Point
from layerwatch_server._alerting.odd_rows import with_rows
from layerwatch_server._alerting.steps import Step

_FEWEST_STEPS = 10
# In a step, a recent high fades by this share, and the typical size moves by that one.
_FADING, _SMOOTHING = 0.01, 0.05
# This far above its recent high, a boundary has a part in an explosion, and may be its origin.
_ORIGIN_FACTOR = 3
# A parameter's gradient also varies with its layer's input, and with how its rows cancel.
_PARAMETER_FACTOR = 3
# If an output had grown this much in the step before, the weights are blowing up everywhere.
_GROWING_FACTOR = 2
# One that goes on for this many steps is a new state, in which samples can find the very layer.
_LASTING_STEPS = 3
# Until this many calm steps have passed, further leaps are the first one's aftermath.
_CALM_STEPS = 20
# After this long, the new sizes are taken for the normal ones.
_ADAPT_STEPS = 300

_EVERYWHERE = Origin(
    None,
    "grew over several steps, so no one layer is its origin",
    "Check the learning rate, and the weight decay.",
)


class ExplosionSettings(Settings):
    """The settings of `explosion`."""

    factor: float = Field(default=10.0, gt=1, description="How many times the highest before.")


class _Levels(Struct):
    """How high each point's size, jump and gain have been."""

    # The highest, the recent high, the typical logarithm, and the number of steps.
    state: Array = field(default_factory=lambda: np.zeros((4, 3, 0)))

    def of(self, points: Array, width: int) -> Array:
        self.state = widened(self.state, width, 0)
        return self.state.take(points, axis=2)

    def learn(self, points: Array, known: Array, values: Array) -> None:
        """`known` is what `of` gave."""
        highest, recent, typical, steps = known
        after = np.empty_like(known)
        np.maximum(highest, values, out=after[0])
        np.maximum(recent * (1 - _FADING), values, out=after[1])
        after[3] = steps + 1
        after[2] = typical + (np.log(values) - typical) * np.maximum(1 / after[3], _SMOOTHING)
        self.state[:, :, points] = np.where((values > 0) & (values < np.inf), after, known)


class _Leap(NamedTuple):
    """An explosion in one step: the position of its first point, and its size there."""

    position: int
    factor: float


class Explosion(Detector[ExplosionSettings]):
    """An activation or a gradient has exploded at the boundary of a block, in any one step."""

    name = "explosion"
    defaults = ExplosionSettings()
    worsens = True

    levels: _Levels = field(default_factory=_Levels)
    # Of the latest finding: its key and first point, and the steps since it began.
    key: str = ""
    point: int = -1
    steps: int = 0
    calm_steps: int = 0
    was_growing: bool = False

    def on_step(self, step: Step) -> None:
        if not len(step.points):
            return
        layout, share = self.layout, self.progress.batch_share
        order = layout.point_order[step.points].argsort()
        points, sizes = step.points[order], step.largest_rows[order]
        is_backward = layout.is_backward[points]
        top = int(is_backward.argmax())
        # A mean over fewer rows has larger gradients, and noisier ones.
        sizes = np.where(is_backward, sizes * share, sizes)
        gains = np.where(is_backward, sizes / sizes[top] * share, np.nan)
        values = np.array([sizes, gains * share, gains])
        values[1, 0] = np.nan
        values[1, 1:] /= np.fmax.accumulate(gains[:-1])
        highest, recent, typical, steps = known = self.levels.of(points, len(layout.points))
        judged = np.where(steps >= _FEWEST_STEPS, values, np.nan)
        ever, lately, leap = judged[0] / highest[0], judged / recent, None
        if (lately[0] > _ORIGIN_FACTOR).any():
            slack = np.sqrt(np.fmax(recent / np.exp(typical), 1))
            leap = self._leap(points, ever / slack[0], lately[0], slack[0], (lately / slack)[1:])
        if leap is not None:
            self._note(step, points, sizes, leap)
        else:
            self.calm_steps += 1
            if self.calm_steps == _CALM_STEPS:
                self.clear(step.number, self.key)
        self.steps += 1
        self.was_growing = bool((ever[~is_backward] > _GROWING_FACTOR).any())
        if leap is None or self.steps > _ADAPT_STEPS:
            self.levels.learn(points, known, values)

    def _leap(
        self, points: Array, ever: Array, lately: Array, slack: Array, ratios: Array
    ) -> _Leap | None:
        sides = np.array([self.layout.points[each].side for each in points.tolist()])
        factor, is_backward = self.settings.factor, self.layout.is_backward[points]
        is_raised = lately > _ORIGIN_FACTOR * slack
        jumped, gained = np.where(sides == "param_grad", ratios / _PARAMETER_FACTOR, ratios)
        has_jumped = (jumped > factor) & (lately > 1)
        # A gain that builds up evenly from block to block, as in a young Llama, must go farther.
        least_gain = factor * (1 if (jumped > _ORIGIN_FACTOR).any() else _ORIGIN_FACTOR)
        at_outputs = np.flatnonzero(sides == "grad_output")
        if (ever[sides == "output"] > factor).any():
            shown = is_raised & ~is_backward
        elif (
            len(at_outputs)
            and ever[at_outputs[0]] > factor
            # The gradient of probabilities is 1/p, which their softmax takes back.
            and is_raised[at_outputs].mean() > 1 / 2
        ):
            shown = is_backward
        elif (is_raised & (gained > least_gain)).any():
            shown = (is_raised & (gained > _ORIGIN_FACTOR)) | has_jumped
        else:
            shown = has_jumped
        first = int(shown.argmax())
        return _Leap(first, float(lately[first])) if shown.any() else None

    def _note(self, step: Step, points: Array, sizes: Array, leap: _Leap) -> None:
        known, point = self.findings.get(self.key), int(points[leap.position])
        is_unbroken, self.calm_steps = not self.calm_steps and point == self.point, 0
        if known is None:
            finding = self._finding(step, points, float(sizes[leap.position]), leap)
            self.key, self.point, self.steps = finding.layer or "", point, 0
            self.report(finding, self.key)
        elif not is_unbroken:
            self.point = -1
        elif self.steps + 1 == _LASTING_STEPS:
            self.report(replace(known, is_exact=False), self.key)

    def _finding(self, step: Step, points: Array, size: float, leap: _Leap) -> Finding:
        layout = self.layout
        passed = [layout.points[each] for each in points.tolist()]
        first = passed[leap.position]
        is_backward = first.side in BACKWARD
        is_gradual = self.was_growing and first.side == "output"
        origin = _EVERYWHERE if is_gradual else locate(passed, first, layout.layers, None)
        what = "gradient" if is_backward else "input" if first.side == "input" else "activation"
        finding = Finding(
            step=step.number,
            since=step.number,
            layer=origin.layer,
            summary=f"At step {step.number}, an explosion {origin.account}: the {what} was "
            f"{number(leap.factor)} times its recent high.",
            advice=origin.advice,
            measure=f"largest row of the {what}",
            observed=size,
            expected=size / leap.factor,
            plot=Plot("grad_output", "l2") if is_backward else Plot("output"),
            is_exact=not is_gradual,
            is_passed_on=origin.advice == OF_OTHER_STAGE,
        )
        return with_rows(finding, self._odd_rows(step.number, passed, leap), layout)

    def _odd_rows(self, step: int, passed: list[Point], leap: _Leap) -> OddRows | None:
        """Those that stand out where it began or after, in the same pass."""
        is_backward = passed[leap.position].side in BACKWARD
        own = [each for each in passed if (each.side in BACKWARD) == is_backward]
        reached = own[own.index(passed[leap.position]) :]
        odd = self.context.odd_rows.clearest(step, {each.series for each in reached})
        # At the model's output some always do, so there they must account for it.
        is_at_output = is_backward and odd is not None and odd.series == own[0].series
        return (
            None
            if odd and is_at_output and odd.rows[0].score < leap.factor / _ORIGIN_FACTOR
            else odd
        )
