"""Facts about the passes that do not train: how many there are, and whether they are random."""

import torch
from torch import Tensor

from layerwatch._hooks.layers import Site
from layerwatch._hooks.subscriptions import (
    ActivationHandler,
    Arguments,
    Backward,
    StepListener,
    Subscription,
)
from layerwatch._hooks.walk import Named
from layerwatch._recording.signal_log import SignalLog, fact
from layerwatch._steps.moment import Moment
from layerwatch._steps.tracker import StepTracker
from layerwatch._torch.modes import isolated
from layerwatch_proto.signals import MOSTLY_TRAINS, RANDOM_IN_EVAL, VALIDATED_IN_TRAINING_MODE


class OtherPasses(StepListener):
    """Counts passes without gradients, and compares the generators around a validation pass."""

    def __init__(self, log: SignalLog, steps: StepTracker) -> None:
        self._log = log
        self._steps = steps
        # Passes without gradients, less those with.
        self._surplus = 0
        self._reported_at = -1
        self._generator: tuple[torch.device, bytes | int] | None = None

    def subscription(self, every: int) -> Subscription:
        return Subscription(
            every, every, self._activations_of, reaches_layers=False, is_silent=True, listener=self
        )

    def pass_began(self, moment: Moment, has_gradients: bool) -> None:
        self._surplus += -1 if has_gradients else 1
        if has_gradients or moment.phase == "eval":
            return
        steps = self._steps
        if steps.is_between_steps and steps.begun and self._reported_at != steps.begun:
            self._reported_at = steps.begun
            self._log.add(steps.moment("train"), fact(VALIDATED_IN_TRAINING_MODE))

    def backward_began(self, backward: Backward, is_due: bool) -> None:
        if is_due and self._surplus < 0:
            self._log.add(backward.moment, fact(MOSTLY_TRAINS))

    def _activations_of(self, site: Site) -> ActivationHandler | None:
        if not site.layer.is_root:
            return None
        return self._before if site.kind == "input" else self._after

    def _before(self, inputs: Named, moment: Moment, call: Arguments) -> None:
        is_first = moment.is_validation and not moment.index and inputs
        self._generator = _generator_of(inputs[0][1]) if is_first else None

    def _after(self, outputs: Named, moment: Moment, call: Arguments) -> None:
        before, self._generator = self._generator, None
        if before is not None and before[1] != _state(before[0]):
            self._log.add(moment, fact(RANDOM_IN_EVAL))


def _generator_of(tensor: Tensor) -> tuple[torch.device, bytes | int] | None:
    is_known = tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())
    return (tensor.device, _state(tensor.device)) if is_known else None


def _state(device: torch.device) -> bytes | int:
    """A GPU's generator lives on the host, so reading it is no wait."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].get_offset()
    with isolated():
        return torch.get_rng_state().numpy().tobytes()
