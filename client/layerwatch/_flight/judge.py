"""Decides whether a step's gradients are bad, in torch's operators, so that nothing need wait.

Three sizes are followed: the norm of the parameters' gradients, and two that clipping cannot hide,
which are the largest row of the deepest boundary's gradient and the first layer's own gradient.
So are the running variances, since batch norm hides from all three an explosion that ruins those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from layerwatch._kernels import layouts
from layerwatch._kernels.base import Values
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import MicroBatch
from layerwatch_proto.boundaries import BACKWARD, Side
from layerwatch_proto.messages import SKIPPED_NONFINITE, SKIPPED_SPIKE

_FEWEST_STEPS = 10
# A spike is this many times the recent high, which fades by that share in each step. After a long
# easy stretch a hard batch would pass for one, so it must also top all earlier steps by a factor.
_RECENT_FACTOR, _FADING, _EVER_FACTOR = 10.0, 0.005, 2.0
# The usual size of a batch moves by this share of a difference.
_SMOOTHING = 0.05
_MOST_NOTED = 4096


class Verdict(NamedTuple):
    """Each is 0, `SKIPPED_SPIKE` or `SKIPPED_NONFINITE`, as a float on the gradients' device."""

    whole: Tensor
    # By what this rank's own backward pass showed, before other ranks' gradients were added.
    own: Tensor


@dataclass
class _History:
    """What one optimizer's earlier steps were like."""

    highest: Tensor
    recent: Tensor
    gradients: int
    steps: int = 0
    elements: float = 0.0


class GradientJudge:
    """Judges each update by the ones before it. The training thread owns it."""

    def __init__(self) -> None:
        self._noted: dict[tuple[MicroBatch, Side], tuple[Values, Scale | None]] = {}
        self._histories: dict[int, _History] = {}
        self._latest: tuple[_History, Tensor] | None = None

    def note_gradient(
        self, side: Side, batch: MicroBatch, sizes: Values, scale: Scale | None
    ) -> None:
        """The deepest boundary's comes last, and stays."""
        if len(self._noted) >= _MOST_NOTED:
            self.forget_step()
        self._noted[batch, side] = sizes, scale

    def forget_step(self) -> None:
        self._noted = {}

    def judge(
        self,
        optimizer: int,
        gradients: Sequence[Tensor],
        scale: Tensor | None,
        variances: Sequence[Tensor],
    ) -> Verdict:
        """`scale` is the loss scale that the gradients still carry."""
        noted, self._noted = self._noted, {}
        pieces = [piece for each in gradients for piece in layouts.plain_elements(each)[0]]
        norm = get_total_norm(pieces).float()
        norm = norm if scale is None else norm / scale.to(norm.device, non_blocking=True)
        deepest = [
            _largest([own for key, own in noted.items() if key[1] == side], norm)
            for side in BACKWARD
        ]
        history = self._histories.get(optimizer)
        # Layers that have just been unfrozen, or moved, have no history.
        if not history or len(pieces) > history.gradients or history.recent.device != norm.device:
            nothing = norm.new_zeros(2 + len(deepest))
            history = self._histories[optimizer] = _History(nothing, nothing, len(pieces))
        share = _share_of_usual(history, sum(b.elements for b in {batch for batch, _ in noted}))
        # A mean over fewer rows has larger gradients, and noisier ones.
        own = [norm * share**0.5, deepest[0] * share, deepest[1] * share**0.5]
        variance = (
            get_total_norm(variances, torch.inf).to(norm) if variances else norm.new_zeros(())
        )
        sizes = torch.stack([*own, variance.nan_to_num()])
        limit = torch.maximum(_RECENT_FACTOR * history.recent, _EVER_FACTOR * history.highest)
        is_spike = (sizes > limit) & (limit > 0) & (history.steps >= _FEWEST_STEPS)
        is_finite = sizes.isfinite()
        # The program may have cleaned what was not finite on its way.
        codes = torch.where(is_finite, is_spike * float(SKIPPED_SPIKE), SKIPPED_NONFINITE)
        whole = torch.maximum(codes[0], (codes * is_finite).max())
        self._latest = history, sizes.where(is_finite, 0)
        return Verdict(whole, codes[1:].max() if noted else whole)

    def learn(self, is_taken: Tensor) -> None:
        """From the step that was judged last, if its update happens."""
        if self._latest is not None:
            (history, sizes), self._latest = self._latest, None
            sizes = sizes * is_taken
            history.highest = torch.maximum(history.highest, sizes)
            history.recent = torch.maximum(history.recent * (1 - _FADING), sizes)
            history.steps += 1


def _largest(noted: list[tuple[Values, Scale | None]], like: Tensor) -> Tensor:
    largest = like.new_zeros(())
    for sizes, scale in noted:
        own = torch.as_tensor(sizes).max()
        own = own if scale is None else own / scale.tensor.to(own.device).reshape(())
        largest = torch.maximum(largest, own.to(like.device, like.dtype))
    return largest


def _share_of_usual(history: _History, elements: int) -> float:
    usual = history.elements or elements
    history.elements = usual + _SMOOTHING * (elements - usual) if elements else usual
    return min(elements / usual, 1.0) if elements else 1.0
