"""Follows DeepSpeed's own loss scale, and the steps that it skips."""

from collections.abc import Collection
from threading import get_ident

import torch
from torch import Tensor

from layerwatch._sharding.deepspeed import Masters
from layerwatch._steps.loss_scale import LossScale, Scale


class EngineScale(LossScale):
    """Takes a `GradScaler`'s place. An engine skips a non-finite update even without a scale."""

    def __init__(self, masters: Masters) -> None:
        super().__init__()
        self.is_possible = self.is_looking = True
        self._masters = masters
        # The engine's count of updates as the open step began.
        self._updates: int | None = None
        self._scale: Scale | None = None

    @property
    def is_scaled(self) -> bool:
        return True

    def look(self) -> None:
        self._updates, self._scale, self._thread = self._masters.updates, None, get_ident()

    def note_update(self) -> None:
        """There is no scaler to find."""

    def current(self) -> Scale | None:
        # Without ZeRO, some of its releases have a scale that they never multiply the loss by.
        if not self._masters.is_zero and self._is_loss_a_product() is False:
            return None
        if self._scale is None:
            if isinstance(scale := self._masters.loss_scale, Tensor):
                self._scale = Scale(scale)
            elif scale not in (None, 1):
                self._scale = Scale(torch.tensor(scale, dtype=torch.float32, device="cpu"))
        return self._scale

    def overflows_by_design(self) -> bool:
        return bool((self._masters.loss_scale or 1) > 1)

    def take_stepped(self, own: Collection[int]) -> set[int]:
        if self._updates in (None, self._masters.updates):
            return set()
        self._updates = self._scale = None
        return set(own)
