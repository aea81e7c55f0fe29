"""Follows the program's GradScaler, and finds one that `watch` was not given."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from layerwatch._torch import optimizers
from layerwatch._torch.autograd import backward_roots


class UnknownScaleError(Exception):
    """A gradient may carry a loss scale that cannot be told. The text is the reason."""


@dataclass(eq=False, frozen=True)
class Scale:
    """A loss scale between two updates of its scaler. It may be on a device, so is not read."""

    tensor: Tensor


class _Candidate(NamedTuple):
    """A scaler that may be this run's, as it was when the run began to train."""

    was_used: bool
    round: Mapping[int, Any]


class LossScale:
    """The loss scale of the backward pass under way, and the steps that its scaler skips."""

    def __init__(self, scaler: GradScaler | None = None, may_search: bool = False) -> None:
        # False while every gradient is known to be plain.
        self.is_possible = False
        # Each scaler in use, with its round when last asked.
        self._scalers: dict[GradScaler, Mapping[int, Any]] = {}
        self._current: tuple[object, Scale] | None = None
        self.may_search = may_search and scaler is None and optimizers.can_follow_scalers
        # A subscripted call would keep the class, which `live_scalers` takes for a new scaler.
        self._candidates: WeakKeyDictionary[GradScaler, _Candidate] = WeakKeyDictionary()
        self._may_be_hidden = False
        self._thread = 0
        if scaler is not None and scaler.is_enabled():
            self._follow(scaler)

    @property
    def is_scaled(self) -> bool:
        return bool(self._scalers)

    def search(self) -> None:
        """Call as the first training pass begins, when the loop's scaler has been made."""
        if self.may_search:
            self.may_search, self._thread = False, threading.get_ident()
            scalers, is_complete = optimizers.live_scalers()
            for each in scalers:
                was_used = optimizers.scale_of(each) is not None
                self._candidates[each] = _Candidate(was_used, optimizers.round_of(each))
            self._may_be_hidden = not is_complete
            self.is_possible |= bool(scalers) or not is_complete

    def note_update(self) -> None:
        """Call inside an optimizer's `step`, where the stack shows a scaler for certain."""
        if optimizers.can_follow_scalers and (scaler := optimizers.calling_scaler()):
            self._follow(scaler)

    def end_search(self) -> None:
        """Call when a whole step has been taken."""
        self.may_search = self._may_be_hidden = False
        if self._candidates:
            self._candidates.clear()
        self.is_possible = self.is_scaled

    def current(self) -> Scale | None:
        """Raises `UnknownScaleError`."""
        if self._candidates or self._may_be_hidden:
            self._choose_candidate()
        if not self._scalers:
            return None
        if len(self._scalers) > 1:
            raise UnknownScaleError("several GradScalers, of which any may have scaled it")
        if not optimizers.can_follow_scalers:
            raise UnknownScaleError("a GradScaler that cannot be followed in this torch")
        (scaler,) = self._scalers
        if (tensor := optimizers.scale_of(scaler)) is None:
            return None
        latest = optimizers.round_of(scaler)
        if self._current is None or self._current[0] is not latest:
            self._current = latest, Scale(tensor)
        return self._current[1]

    def overflows_by_design(self) -> bool:
        """A scale below 1 has been lowered in vain. Only checks ask, since this waits."""
        self._follow_candidates()
        return any(scaler.get_scale() >= 1 for scaler in self._scalers)

    def take_stepped(self, own: Collection[int]) -> set[int]:
        """The ids of the optimizers that a scaler has dealt with, in rounds that have ended.

        An overflow calls no optimizer hook. It shows only in the round that `update` ends.
        """
        stepped: set[int] = set()
        if not optimizers.can_follow_scalers:
            return stepped
        self._follow_candidates(own)
        for scaler, known in self._scalers.items():
            if (latest := optimizers.round_of(scaler)) is not known:
                self._scalers[scaler] = latest
                stepped |= optimizers.stepped_in(known)
        return stepped

    def _choose_candidate(self) -> None:
        self._follow_candidates()
        # One that was used before may be another model's. If it is ours, the loss is a product.
        is_unsure = self._may_be_hidden or any(each.was_used for each in self._candidates.values())
        if is_unsure and not self._scalers:
            roots = backward_roots(self._thread)
            if any(root is not None and root.name() == "MulBackward0" for root in roots):
                raise UnknownScaleError("a GradScaler may have scaled it: pass `scaler=`")

    def _follow_candidates(self, own: Collection[int] = ()) -> None:
        """Those that have scaled their first loss since, or dealt with one of these optimizers."""
        for scaler, (was_used, known) in list(self._candidates.items()) if self._candidates else ():
            is_fresh = not was_used and optimizers.scale_of(scaler) is not None
            if is_fresh or not known.keys().isdisjoint(own):
                self._follow(scaler)

    def _follow(self, scaler: GradScaler) -> None:
        candidate = self._candidates.pop(scaler, None)
        if scaler not in self._scalers:
            latest = optimizers.round_of(scaler) if optimizers.can_follow_scalers else {}
            self._scalers[scaler] = candidate.round if candidate else latest
            self.is_possible = True
