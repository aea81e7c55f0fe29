"""Puts hooks on a module so that they reach no copy, pickle or TorchScript version of it."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from operator import call, itemgetter
from typing import Any

from torch import nn

from layerwatch._torch.private import has

Table = OrderedDict[int, Any]
# One of a module's tables of hooks, and what layerwatch keeps there.
Placed = tuple[weakref.ref[Table], Any]

_FLAGS = "_forward_pre_hooks_with_kwargs _forward_hooks_with_kwargs _forward_hooks_always_called"
_HOOKS = "_forward_pre_hooks _forward_hooks"
_has_tables = has(nn.Module(), f"{_FLAGS} {_HOOKS}", "layers' inputs, outputs and their gradients")
_our_keys: set[int] = set()
_USERS = "layerwatch_keys"


def free_key(modules: Iterable[nn.Module | None]) -> int:
    """One key for all of a run's hooks, and where it can be, the same as the last run's.

    A compiled graph holds the key, so identical blocks and a sweep's trials then share one.
    Torch's own keys are never negative.
    """
    taken = set().union(*map(keys_on, modules))
    key = next(each for each in itertools.count(-1, -1) if each not in taken)
    _our_keys.add(key)
    return key


def keys_on(module: nn.Module | None) -> set[int]:
    """Those of layerwatch's hooks, even while they are parked."""
    return getattr(getattr(module, "_forward_hooks", None), _USERS, set())


class ModuleHooks:
    """A forward hook on one module, maybe with a pre-hook. It does not keep the module alive."""

    def __init__(
        self,
        module: nn.Module,
        key: int,
        before: Callable[..., None] | None,
        after: Callable[..., None],
    ) -> None:
        """With a pre-hook, the other also runs when `forward` raises."""
        self._key = key
        # The flags come first and go last, since another thread may be calling the module.
        is_paired = True if before else None
        values = (is_paired, True, is_paired, before, after) if _has_tables else ()
        self._placed: list[Placed] = []
        for name, value in zip(f"{_FLAGS} {_HOOKS}".split(), values, strict=False):
            if value is not None:
                table = getattr(module, name)
                table[key] = value
                view = _ProgramsView(table)
                vars(table).update(__reduce_ex__=view.reduce, values=view.values)
                vars(table).setdefault(_USERS, set()).add(key)
                self._placed.append((weakref.ref(table), value))
        self.hooks = [placed for placed in self._placed if callable(placed[1])]

    def remove(self) -> None:
        tables = [table for reference, _ in self._placed if (table := reference()) is not None]
        for table in reversed(tables):
            table.pop(self._key, None)
            # Another run's hook may be parked, and come back to it.
            vars(table)[_USERS].discard(self._key)
            if not vars(table)[_USERS]:
                for name in ("__reduce_ex__", "values", _USERS):
                    del vars(table)[name]


def move_last(hooks: Sequence[Placed], key: int) -> None:
    """Make them run after the program's hooks, and so see the tensors that those let through."""
    tables = list(filter(None, map(call, map(itemgetter(0), hooks))))
    if max(map(len, tables), default=0) > 1:
        for table in tables:
            if key in table:
                table.move_to_end(key)


class _ProgramsView:
    """A table of hooks without layerwatch's.

    pickle and deepcopy look `__reduce_ex__` up on the instance. TorchScript and quantization copy
    hooks through `values`, whereas calling a module uses `items`.
    """

    def __init__(self, table: Table) -> None:
        self._table = weakref.ref(table)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self._others().items())

    def values(self) -> Any:
        return self._others().values()

    def _others(self) -> dict[int, Any]:
        return {key: hook for key, hook in (self._table() or {}).items() if key not in _our_keys}
