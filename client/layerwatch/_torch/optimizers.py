"""The insides of optimizers and of `GradScaler`. Nothing here waits for a device."""

import gc
import sys
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from layerwatch._torch.instances import with_subclasses
from layerwatch._torch.private import find, has

_SCALING = "following a GradScaler"
_stepped = find("torch.amp.grad_scaler:OptState.STEPPED", _SCALING)
can_follow_scalers = has(GradScaler("cpu"), "_scale _per_optimizer_states", _SCALING) and bool(
    _stepped
)


class _Search(NamedTuple):
    """What a search of the heap found, and the classes' reference counts at the time."""

    counts: list[int]
    scalers: list[weakref.ref[GradScaler]]
    is_complete: bool


_last_search = _Search([], [], is_complete=False)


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


def have_scalers_changed() -> bool:
    """Since the last search. An object holds its class, so a new scaler shows in the counts."""
    return _counts() != _last_search.counts or any(each() is None for each in _last_search.scalers)


def live_scalers() -> tuple[list[GradScaler], bool]:
    """The enabled scalers in the process, and whether those are all.

    Torch keeps no list, so all objects are searched, but for those that `gc.freeze` has hidden.
    """
    global _last_search
    if have_scalers_changed():
        counts, classes = _counts(), with_subclasses(GradScaler)
        holders = gc.get_referrers(*classes)
        # `isinstance` would ask proxies for their class, which can have effects.
        found = [weakref.ref(each) for each in holders if type(each) in classes]
        # The class is older than any scaler, so it would have been hidden too.
        _last_search = _Search(counts, found, any(each is GradScaler.__mro__ for each in holders))
    scalers = [each for reference in _last_search.scalers if (each := reference()) is not None]
    enabled = [each for each in scalers if "_enabled" in vars(each) and each.is_enabled()]
    return enabled, _last_search.is_complete


def _counts() -> list[int]:
    return list(map(sys.getrefcount, with_subclasses(GradScaler)))
