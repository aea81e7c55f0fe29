"""Puts hooks on a module so that they reach no copy, pickle or TorchScript version of it."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

Table = OrderedDict[int, Any]

_our_keys: set[int] = set()


def new_key() -> int:
    """One key for all of a run's hooks, which lets identical blocks share a compiled graph."""
    key = RemovableHandle(OrderedDict()).id
    _our_keys.add(key)
    return key


class ModuleHooks:
    def __init__(
        self, module: nn.Module, key: int, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        self._key = key
        # The flags come first and go last, since another thread may be calling the module.
        entries: list[tuple[Any, object]] = [
            (module._forward_pre_hooks_with_kwargs, True),
            (module._forward_hooks_with_kwargs, True),
            (module._forward_hooks_always_called, True),
            (module._forward_pre_hooks, before),
            (module._forward_hooks, after),
        ]
        self._tables: list[weakref.ref[Table]] = [weakref.ref(table) for table, _ in entries]
        self.before, self.after = (self._tables[-2], before), (self._tables[-1], after)
        for table, value in entries:
            table[key] = value
            view = _HostView(table)
            vars(table).update(__reduce_ex__=view.reduce, values=view.values)

    def move_last(self) -> None:
        """Run after the host's hooks, and so see the tensors that they let through."""
        for reference in self._tables[-2:]:
            if (table := reference()) and len(table) > 1 and self._key in table:
                table.move_to_end(self._key)

    def remove(self) -> None:
        tables = [table for reference in self._tables if (table := reference()) is not None]
        for table in reversed(tables):
            table.pop(self._key, None)
        # Another capture's hooks may be parked, but its flags are not.
        if all(map(_our_keys.isdisjoint, tables)):
            for table in tables:
                vars(table).pop("__reduce_ex__", None)
                vars(table).pop("values", None)


class _HostView:
    """A table of hooks without ours.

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
