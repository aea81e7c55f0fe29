"""Decides which of several optimizers ends a step, where the loop does not fit their order."""

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.optimizers import Member, Optimizers


class StepEnder:
    """Starts from the last optimizer that `watch` was given, and follows what the loop does."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._last_given = optimizers.members[-1]
        # It ends steps until the last one given steps, as a generator does in its pretraining.
        self._stand_in: Member | None = None
        # Until that one's first step: where passes have come in since the last update, and whether
        # any had gradients.
        self.entries: dict[Layer, bool] | None = {} if len(optimizers.members) > 1 else None

    def before_update(self, member: Member, steps_begun: int) -> bool:
        """Says whether it takes over with its second update, so that this step holds two."""
        entries, is_again = self.entries, member.stepped_at == steps_begun
        if entries is not None:
            self.entries = None if member is self._last_given else {}
        enders = [each for each in self._optimizers.members if each.ends_step]
        if member.found_at is not None:
            return not member.ends_step and _takes_over(member, enders, is_again)
        if member is self._stand_in:
            if entries is not None and not _is_absent(self._last_given, member, entries):
                self._choose(self._last_given)
        elif member is not self._last_given:
            is_alone = is_again and all(_is_absent(each, member, entries) for each in enders)
            if is_alone and not member.ends_step:
                self._choose(member, is_stand_in=True)
                return True
        elif self._stand_in is not None:
            self._choose(member)
        elif entries is not None and (later := self._yet_to_step(member, entries)):
            self._choose(later)
        elif is_again and not member.ends_step and all(each.stepped_at < 0 for each in enders):
            self._choose(member)
            return True
        return False

    def _choose(self, ender: Member, is_stand_in: bool = False) -> None:
        self._stand_in = ender if is_stand_in else None
        for member in self._optimizers.members:
            member.ends_step = member is ender

    def _yet_to_step(self, first: Member, entries: dict[Layer, bool]) -> Member | None:
        """One whose model has run, and still awaits its backward pass, as a generator does."""
        ran = _parameters_of([entry for entry, has_gradients in entries.items() if has_gradients])
        for member in reversed(self._optimizers.members):
            own = [each for group in member.groups for each in group["params"]]
            is_waiting = member is not first and member.stepped_at < 0 and not member.is_retired()
            if is_waiting and ran & member.parameter_ids() and all(p.grad is None for p in own):
                return member
        return None


def _takes_over(found: Member, enders: list[Member], is_again: bool) -> bool:
    """One that came later ends steps once the one that did has stopped, as in a second phase."""
    has_stopped = is_again and all(0 <= each.stepped_at < (found.found_at or 0) for each in enders)
    # Where optimizers are made again, the one that ended steps is gone before its heir has stepped.
    is_alone = not found.is_heir and all(each.is_retired() for each in enders)
    found.ends_step = has_stopped or is_alone
    return has_stopped


def _is_absent(ender: Member, other: Member, entries: dict[Layer, bool] | None) -> bool:
    """It has nothing to train that the other has not, or what it has has not begun to run."""
    own = ender.parameter_ids() - other.parameter_ids()
    return not own or (entries is not None and own.isdisjoint(_parameters_of(list(entries))))


def _parameters_of(entries: list[Layer]) -> set[int]:
    return {id(parameter) for entry in entries for _, parameter in entry.all_parameters()}
