"""The insides of optimizers and of `GradScaler`. Nothing here waits for a device."""

import gc
import sys
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from layerwatch._torch.private import find, has

_SCALING = "following a GradScaler"
_stepped = find("torch.amp.grad_scaler:OptState.STEPPED", _SCALING)
can_follow_scalers = has(GradScaler("cpu"), "_scale _per_optimizer_states", _SCALING) and bool(
    _stepped
)
_last_search: tuple[list[int], list[weakref.ref[GradScaler]]] = [], []


def runs_step_hooks(optimizer: Any) -> bool:
    """False for a wrapper whose class `Optimizer.__init__` has never prepared."""
    return bool(getattr(getattr(type(optimizer), "step", None), "hooked", False))


def scale_of(scaler: GradScaler) -> Tensor | None:
    """None until it has scaled a loss. `update` changes it in place."""
    return scaler._scale


def round_of(scaler: GradScaler) -> Mapping[int, Any]:
    """What it has done since its last `update`, which replaces this object."""
    return scaler._per_optimizer_states


def stepped_in(scaler_round: Mapping[int, Any]) -> set[int]:
    """The ids of the optimizers that the scaler stepped, or skipped."""
    return {key for key, state in scaler_round.items() if state["stage"] is _stepped}


def calling_scaler() -> GradScaler | None:
    """The enabled scaler whose `step` led to this call, if any did."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is GradScaler.step.__code__:
            scaler: GradScaler = frame.f_locals["self"]
            return scaler if scaler.is_enabled() else None
        frame = frame.f_back
    return None


def live_scalers() -> list[GradScaler]:
    """Every enabled scaler in the process. Torch keeps no list, so all objects are searched."""
    global _last_search
    classes: list[type] = [GradScaler]
    for kind in classes:
        classes += kind.__subclasses__()
    # An object holds a reference to its class, so a new scaler shows in these counts.
    counts, (known_counts, known) = list(map(sys.getrefcount, classes)), _last_search
    if counts != known_counts or any(reference() is None for reference in known):
        # `isinstance` would ask proxies for their class, which can have effects.
        known = [weakref.ref(each) for each in gc.get_referrers(*classes) if type(each) in classes]
        _last_search = counts, known
    scalers = [each for reference in known if (each := reference()) is not None]
    return [each for each in scalers if "_enabled" in vars(each) and each.is_enabled()]
