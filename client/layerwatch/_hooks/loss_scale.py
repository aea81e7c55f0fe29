"""Follows a GradScaler, without calling anything of it that waits for the device."""

import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState


class LossScale:
    def __init__(self, scaler: GradScaler | None) -> None:
        self.follow(scaler)

    def follow(self, scaler: GradScaler | None) -> None:
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._states: dict[int, Any] = self.scaler._per_optimizer_states if self.scaler else {}

    @property
    def value(self) -> Tensor | None:
        return self.scaler._scale if self.scaler else None

    def overflows_by_design(self) -> bool:
        """A scale below 1 has been lowered in vain. Only checks ask, since this waits."""
        return self.scaler is not None and (self.value is None or self.value.item() >= 1)

    def was_stepped(self, other_optimizers: Collection[int]) -> bool:
        """Whether the scaler has dealt with the last optimizer, and updated, since last asked.

        An overflow calls no optimizer hook. It shows only in that `update` replaces these states.
        """
        if self.scaler is None:
            return False
        before, self._states = self._states, self.scaler._per_optimizer_states
        return before is not self._states and any(
            state["stage"] is OptState.STEPPED
            for optimizer, state in before.items()
            if optimizer not in other_optimizers
        )


def calling_scaler() -> GradScaler | None:
    """The enabled scaler whose `step` led to this call, if any did."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is GradScaler.step.__code__:
            scaler: GradScaler = frame.f_locals["self"]
            return scaler if scaler.is_enabled() else None
        frame = frame.f_back
    return None
