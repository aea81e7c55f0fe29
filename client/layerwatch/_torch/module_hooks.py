"""Puts hooks on a module so that they reach no copy, pickle or TorchScript version of it."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from layerwatch._torch.private import has

Table = OrderedDict[int, Any]
# One of a module's tables of hooks, and what layerwatch keeps there.
Placed = tuple[weakref.ref[Table], Any]

_FLAGS = "_forward_pre_hooks_with_kwargs _forward_hooks_with_kwargs _forward_hooks_always_called"
_HOOKS = "_forward_pre_hooks _forward_hooks"
_has_tables = has(nn.Module(), f"{_FLAGS} {_HOOKS}", "layers' inputs, outputs and their gradients")
_our_keys: set[int] = set()


def new_key() -> int:
    """One key for all of a run's hooks, which lets identical blocks share a compiled graph."""
    key = RemovableHandle(OrderedDict()).id
    _our_keys.add(key)
    return key


class ModuleHooks:
    """A forward pre-hook and a forward hook on one module, which it does not keep alive."""

    def __init__(
        self, module: nn.Module, key: int, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        self._key = key
        # The flags come first and go last, since another thread may be calling the module.
        names = f"{_FLAGS} {_HOOKS}".split() if _has_tables else []
        self._placed: list[Placed] = []
        for name, value in zip(names, (True, True, True, before, after), strict=False):
            table = getattr(module, name)
            table[key] = value
            view = _ProgramsView(table)
            vars(table).update(__reduce_ex__=view.reduce, values=view.values)
            self._placed.append((weakref.ref(table), value))
        self.hooks = self._placed[-2:]

    def move_last(self) -> None:
        """Run after the program's hooks, and so see the tensors that they let through."""
        for reference, _ in self.hooks:
            if (table := reference()) and len(table) > 1 and self._key in table:
                table.move_to_end(self._key)

    def remove(self) -> None:
        tables = [table for reference, _ in self._placed if (table := reference()) is not None]
        for table in reversed(tables):
            table.pop(self._key, None)
        # Another run's hooks may be parked, but its flags are not.
        if all(map(_our_keys.isdisjoint, tables)):
            for table in tables:
                vars(table).pop("__reduce_ex__", None)
                vars(table).pop("values", None)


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
