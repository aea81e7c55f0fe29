"""Follows the program's GradScaler, and finds one that `watch` was not given."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from layerwatch._torch import optimizers
from layerwatch._torch.autograd import backward_number, begins_at_product

# Searching the heap takes tens of milliseconds, and a program may make a scaler for each step.
_FREE_SEARCHES, _LOOKS_PER_SEARCH = 8, 100
_SEVERAL = "several GradScalers, of which any may have scaled it"
_UNSURE = "a GradScaler may have scaled it: pass `scaler=`"


class UnknownScaleError(Exception):
    """A gradient may carry a loss scale that cannot be told. The text is the reason."""


@dataclass(eq=False, frozen=True)
class Scale:
    """A loss scale between two updates of its scaler. It may be on a device, so is not read."""

    tensor: Tensor


class _Candidate(NamedTuple):
    """A scaler that may be this run's, as it was when the step began."""

    was_used: bool
    round: Mapping[int, Any]


class LossScale:
    """The loss scale of the backward pass under way, and the steps that its scaler skips."""

    def __init__(self, scaler: GradScaler | None = None, may_search: bool = False) -> None:
        # False while every gradient is known to be plain.
        self.is_possible = False
        # Whether no scaler has updated since the last step ended, so the loop may have left it.
        self.is_idle = False
        # Whether each step is to look for scalers, and not only the sampled ones.
        self.is_looking = self._may_search = may_search and optimizers.can_follow_scalers
        # Each scaler in use, with its round when last asked. A program may make one each epoch.
        self._scalers: dict[ref[GradScaler], Mapping[int, Any]] = {}
        self._current: tuple[object, Scale] | None = None
        # A subscripted call would keep the class, which `live_scalers` takes for a new scaler.
        self._candidates: WeakKeyDictionary[GradScaler, _Candidate] = WeakKeyDictionary()
        self._strangers: WeakSet[GradScaler] = WeakSet()
        self._may_be_hidden = False
        self._looks = self._searches = self._thread = 0
        self._loss: tuple[int | None, bool | None] = None, None
        if scaler is not None and scaler.is_enabled():
            self._follow(scaler)

    @property
    def is_scaled(self) -> bool:
        return bool(self._scalers)

    @property
    def is_unsure(self) -> bool:
        return self._may_be_hidden or bool(self._candidates)

    def look(self) -> None:
        """Call as a step's first training pass begins, when the loop's scaler has been made."""
        if not self._may_search:
            return
        is_first, self._looks, self._thread = not self._looks, self._looks + 1, get_ident()
        if optimizers.have_scalers_changed():
            if self._searches >= _FREE_SEARCHES + self._looks // _LOOKS_PER_SEARCH:
                self._may_be_hidden = self.is_possible = True
                return
            self._searches += 1
        scalers, is_complete = optimizers.live_scalers()
        self._may_be_hidden = is_first and not (is_complete or self._scalers)
        for each in scalers:
            if ref(each) not in self._scalers and each not in self._strangers:
                was_used = optimizers.scale_of(each) is not None
                self._candidates[each] = _Candidate(was_used, optimizers.round_of(each))
        self.is_possible |= self.is_unsure

    def look_if_changed(self) -> None:
        """For steps that are not sampled, in which a program may make its scaler too."""
        if self._may_search and not self.is_unsure and optimizers.have_scalers_changed():
            self.look()

    def note_update(self) -> None:
        """Call inside an optimizer's `step`, where the stack shows a scaler for certain."""
        if optimizers.can_follow_scalers and (scaler := optimizers.calling_scaler()):
            self._follow(scaler)

    def end_look(self) -> None:
        """Call when a whole step has been taken."""
        if self._candidates:
            used = [each for each in self._candidates if optimizers.scale_of(each) is not None]
            self._strangers.update(used)
            self._candidates.clear()
        self._may_be_hidden = False
        self.is_possible = self.is_looking = self.is_scaled

    def current(self) -> Scale | None:
        """Raises `UnknownScaleError`."""
        if self.is_unsure:
            self._follow_candidates()
            if self._has_rival() and self._is_loss_a_product():
                raise UnknownScaleError(_SEVERAL if self._scalers else _UNSURE)
        if not (scalers := self._alive()) or self._is_loss_a_product() is False:
            return None
        if len(scalers) > 1:
            raise UnknownScaleError(_SEVERAL)
        if not optimizers.can_follow_scalers:
            raise UnknownScaleError("a GradScaler that cannot be followed in this torch")
        if self.is_idle and optimizers.scale_of(scalers[0]) is not None:
            raise UnknownScaleError("a GradScaler that no longer updates may have scaled it")
        if (tensor := optimizers.scale_of(scalers[0])) is None:
            return None
        latest = optimizers.round_of(scalers[0])
        if self._current is None or self._current[0] is not latest:
            self._current = latest, Scale(tensor)
        return self._current[1]

    def overflows_by_design(self) -> bool:
        """A scale below 1 has been lowered in vain. Only checks ask, since this waits."""
        self._follow_candidates()
        return any(scaler.get_scale() >= 1 for scaler in self._alive())

    def take_stepped(self, own: Collection[int]) -> set[int]:
        """The ids of the optimizers that a scaler has dealt with, in rounds that have ended.

        An overflow calls no optimizer hook. It shows only in the round that `update` ends.
        """
        stepped: set[int] = set()
        if not optimizers.can_follow_scalers:
            return stepped
        self._follow_candidates(own)
        for reference, known in list(self._scalers.items()):
            if (scaler := reference()) is None:
                del self._scalers[reference]
            elif (latest := optimizers.round_of(scaler)) is known:
                continue
            else:
                self._scalers[reference] = latest
            stepped, self.is_idle = stepped | optimizers.stepped_in(known), False
        return stepped

    def _alive(self) -> list[GradScaler]:
        return [scaler for each in self._scalers if (scaler := each()) is not None]

    def _has_rival(self) -> bool:
        """Whether a scaler that is not followed may have scaled this step's loss.

        Beside one that is followed, one that was used before is taken for another model's.
        """
        return self._may_be_hidden or any(
            optimizers.scale_of(scaler) is not None and not (each.was_used and self._scalers)
            for scaler, each in self._candidates.items()
        )

    def _is_loss_a_product(self) -> bool | None:
        """A scaled loss is one. A program may also call `backward` without its scaler."""
        if (number := backward_number()) is None or number != self._loss[0]:
            self._loss = number, begins_at_product(self._thread)
        return self._loss[1]

    def _follow_candidates(self, own: Collection[int] = ()) -> None:
        """Those that have dealt with one of these optimizers, or the first to scale a loss."""
        for scaler, (was_used, known) in list(self._candidates.items()) if self._candidates else ():
            is_fresh = not was_used and optimizers.scale_of(scaler) is not None
            if (is_fresh and not self._alive()) or not known.keys().isdisjoint(own):
                self._follow(scaler)

    def _follow(self, scaler: GradScaler) -> None:
        candidate = self._candidates.pop(scaler, None)
        if ref(scaler) not in self._scalers:
            latest = optimizers.round_of(scaler) if optimizers.can_follow_scalers else {}
            self._scalers[ref(scaler)] = candidate.round if candidate else latest
            self.is_possible, self.is_idle = True, False
