"""The optimizers that train a model: those that `watch` was given, and those that come later."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from layerwatch._hooks.layers import LayerTree, Weight
from layerwatch._hooks.storage import viewed, with_slices
from layerwatch._hooks.subscriptions import FinishUpdate
from layerwatch._sharding.copies import MasterCopies
from layerwatch._sharding.deepspeed import Masters, engine_of
from layerwatch._sharding.fsdp import FlatParameters
from layerwatch._sharding.slices import SliceSource
from layerwatch._torch.modules import any_flat
from layerwatch._torch.optimizers import runs_step_hooks

# Their wrappers only pass `step` on.
_TRAINERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
_DEEPEST = 4


@dataclass(eq=False)
class Member:
    """One optimizer whose `step` runs hooks, and its part in the loop."""

    optimizer: weakref.ref[Optimizer]
    ends_step: bool
    # Around it, and running no hooks, so the weights may move before and after its own `step`.
    wrapper: weakref.ref[Any] | None = None
    # The tracker's count of steps when it last stepped, and when it was found.
    stepped_at: int = -1
    found_at: int | None = None
    # Its update, if the weights before it were taken as the step began.
    early: list[FinishUpdate] | None = None
    # Whether it has replaced one that held some of its parameters.
    is_heir: bool = False
    # Sampled steps in a row in which it did not step, though it did between them.
    misses: int = 0
    # DeepSpeed's, if it steps those.
    masters: Masters | None = None

    def __post_init__(self) -> None:
        self._first_ids = self.parameter_ids()

    def overlaps(self, ids: set[int]) -> bool:
        """Even once its optimizer is gone."""
        return not ids.isdisjoint(self.parameter_ids() or self._first_ids)

    @property
    def groups(self) -> list[dict[str, Any]]:
        optimizer = self.optimizer()
        if optimizer is None:
            return []
        return optimizer.param_groups if self.masters is None else self.masters.groups(optimizer)

    def parameter_ids(self) -> set[int]:
        return {id(parameter) for group in self.groups for parameter in group["params"]}

    def is_retired(self) -> bool:
        return not any(each.requires_grad for group in self.groups for each in group["params"])


class Optimizers:
    """A run's optimizers in their order, none of which it keeps alive."""

    def __init__(self, given: object, tree: LayerTree, models: Sequence[nn.Module] = ()) -> None:
        """Raises `TypeError` unless it is given None, an optimizer, or a list of them.

        `models` are the tree's roots with their wrappers, if it is to follow what those keep.
        """
        self._tree = tree
        engine = engine_of(list(models), {id(x.module()) for x in tree.roots}) if models else None
        self.has_engine = engine is not None
        self.masters = None if engine is None else Masters.of(engine)
        if engine is not None:
            # Whatever stands around it, this is the one that runs hooks.
            given = engine.optimizer.optimizer if self.masters else engine.optimizer
        found: dict[Optimizer, Any] = {}
        for each in _listed(given):
            if not (inside := list(_hooked_inside(each, None, 0))):
                raise TypeError(
                    "`optimizer` must be a torch.optim.Optimizer or a list of them, "
                    f"not {type(each).__name__}"
                )
            found |= inside
        self.members = [
            Member(weakref.ref(optimizer), False, None if wrapper is None else weakref.ref(wrapper))
            for optimizer, wrapper in found.items()
        ]
        for member in self.members[-1:]:
            member.ends_step, member.masters = True, self.masters
        self._sources = self._find_sources(list(models)) if self.members and models else []
        # Each under its optimizer's id, which another may have by now.
        self.by_id = {id(member.optimizer()): member for member in self.members}
        # Those that train something else.
        self._strangers = weakref.WeakSet[Optimizer]()

    def find_or_adopt(self, optimizer: Optimizer, steps_begun: int) -> Member | None:
        """A new one that trains the model replaces those whose parameters it holds."""
        if (known := self.by_id.get(id(optimizer))) and known.optimizer() is optimizer:
            return known
        if optimizer in self._strangers:
            return None
        member = Member(weakref.ref(optimizer), False, found_at=steps_begun)
        own = member.parameter_ids()
        if self.masters or own.isdisjoint(id(weight.parameter) for weight in self._tree.weights()):
            self._strangers.add(optimizer)
            return None
        replaced = [each for each in self.members if each.overlaps(own)]
        member.is_heir = bool(replaced)
        replaced = replaced or [each for each in self.members if each.optimizer() is None]
        member.ends_step = any(each.ends_step for each in replaced)
        place = self.members.index(replaced[0]) if replaced else len(self.members)
        self.members = [each for each in self.members if each not in replaced]
        self.members.insert(place, member)
        self.by_id = {id(each.optimizer()): each for each in self.members}
        return member

    def ids_that_end_no_step(self) -> set[int]:
        others = [member.optimizer() for member in self.members if not member.ends_step]
        return set(map(id, [*others, *self._strangers]))

    def groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.groups]

    def group_numbers(self) -> dict[int, int]:
        """The number of each parameter's group, by the parameter's id."""
        if self.masters is not None:
            return self.masters.group_numbers()
        groups = enumerate(self.groups())
        return {id(parameter): number for number, group in groups for parameter in group["params"]}

    def weights(self) -> list[Weight]:
        """The model's, each with the tensor that an optimizer would hold for it."""
        return with_slices(self._tree, self._sources)

    def weights_of(self, member: Member, is_stepping: bool = True) -> list[Weight]:
        """One that ends steps also answers for the parameters that belong to none."""
        weights = self._owned_by(member, self.weights())
        if member.masters and is_stepping and (inner := member.optimizer()) is not None:
            now = {id(each) for group in inner.param_groups for each in group["params"]}
            others = member.masters.group_numbers().keys() - now
            if member.masters.is_last_call(inner):
                weights = [each for each in weights if id(each.parameter) not in others]
            else:
                weights = [each for each in weights if id(each.parameter) in now]
        return viewed(weights) if self._sources else weights

    def _owned_by(self, member: Member, weights: list[Weight]) -> list[Weight]:
        if len(self.members) == 1:
            return weights
        in_order = sorted(self.members, key=attrgetter("ends_step"))
        owners = {key: each for each in in_order for key in each.parameter_ids()}
        rest = member if member.ends_step else None
        return [each for each in weights if owners.get(id(each.parameter), rest) is member]

    def _find_sources(self, models: list[nn.Module]) -> list[SliceSource]:
        if self.masters is not None:
            return [self.masters]
        parameters = [each.parameter for each in self._tree.weights()]
        if any_flat(parameters):
            flat = FlatParameters.find(models, {id(x.module()) for x in self._tree.layers})
            return [] if flat is None else [flat]
        sources: list[SliceSource] = []
        for member in self.members:
            if copies := MasterCopies.find(partial(getattr, member, "groups"), parameters):
                # What its wrapper does afterwards is only to copy them back.
                member.wrapper = None
                sources.append(copies)
        return sources


def checked_scaler(value: object, optimizer: object) -> GradScaler | None:
    """The argument `scaler`, or else the one that Accelerate's optimizers carry."""
    if value is None:
        carried = getattr((_listed(optimizer) or [None])[-1], "scaler", None)
        return carried if isinstance(carried, GradScaler) else None
    if isinstance(value, GradScaler):
        return value
    raise TypeError(f"`scaler` must be a torch.amp.GradScaler, not {type(value).__name__}")


def _listed(value: object) -> Sequence[object]:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _hooked_inside(given: Any, wrapper: Any, depth: int) -> Iterator[tuple[Optimizer, Any]]:
    """The optimizers whose hooks run when this one steps, each with its outermost wrapper."""
    if depth > _DEEPEST or not callable(getattr(type(given), "step", None)):
        return
    is_optimizer = isinstance(given, Optimizer)
    if is_optimizer and runs_step_hooks(given):
        yield given, wrapper
        return
    # A scheduler has a `step` and an optimizer too.
    if not (is_optimizer or hasattr(given, "zero_grad")):
        return
    packages = {each.__module__.partition(".")[0] for each in type(given).__mro__}
    outermost = given if wrapper is None and packages.isdisjoint(_TRAINERS) else wrapper
    members = [each for value in getattr(given, "__dict__", {}).values() for each in _listed(value)]
    inside = [found for each in members for found in _hooked_inside(each, outermost, depth + 1)]
    if inside or not (is_optimizer and "param_groups" in vars(given)):
        yield from inside
    else:
        yield given, wrapper
