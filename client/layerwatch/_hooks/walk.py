"""Finds the tensors inside a call's arguments and result, and names them.

`torch.compile` traces this code.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from layerwatch._torch.compiler import is_tracing

Named = list[tuple[str, Tensor]]

MOST_TENSORS = 256
BOUNDARY_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_OF_MODEL = 4
_DEEPEST = 8
# Of one call, since an object may lead to all of a program's state.
_MOST_OBJECTS = 64
_SCALARS = (int, float, str, bytes, bool)
_NOT_OBJECTS = (Tensor, *_SCALARS, tuple, list, Mapping, nn.Module, Optimizer, type, Enum)


def named_inputs(
    names: tuple[str, ...], rest: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Named:
    """`names` are the positional parameters of `forward`, and `rest` is its `*args`."""
    if len(args) == 1 and names and not kwargs and type(args[0]) is Tensor:
        return [(names[0], args[0])]
    walk = _Walk(".")
    for position, value in enumerate(args):
        name = names[position] if position < len(names) else f"{rest}.{position - len(names)}"
        walk.visit(value, name, 1)
    for name, value in kwargs.items():
        walk.visit(value, name, 1)
    return walk.found


def named_outputs(output: Any, joint: str = ".") -> Named:
    if isinstance(output, Tensor):
        return [("0", output)]
    walk = _Walk(joint)
    walk.visit(output, "", 0)
    return walk.found


def boundary_tensors(tensors: Named, is_root: bool) -> Named:
    """Those of a layer's outputs, or of the model's inputs, that are measured at every step.

    A block may carry two streams of one form. What else it returns, such as attention weights or a
    mask, is large, and shows in the next block.
    """
    found = [(n, t) for n, t in tensors if t.dtype in BOUNDARY_DTYPES]
    if is_root or len(found) < 2:
        return found[:_MOST_OF_MODEL]
    is_stream = found[1][1].ndim == found[0][1].ndim and found[1][1] is not found[0][1]
    return found[: 1 + is_stream]


def is_plain_object(value: Any) -> bool:
    """Whether it may hold a call's tensors in attributes. Modules and caches hold only state."""
    if value is None or isinstance(value, _NOT_OBJECTS):
        return False
    kind = type(value)
    if "Cache" in kind.__name__ or kind.__module__ in ("builtins", "torch", "numpy"):
        return False
    return not hasattr(kind, "__dataclass_fields__")


class _Walk:
    """One search through nested values."""

    def __init__(self, joint: str) -> None:
        self.found: Named = []
        self._joint = joint
        # The ids of the objects that have been opened.
        self._objects: list[int] = []

    def visit(self, value: Any, name: str, depth: int) -> None:
        # One tensor past the limit is kept, which shows that there were more.
        if len(self.found) > MOST_TENSORS or value is None:
            return
        if isinstance(value, Tensor):
            self.found.append((name, value))
        elif depth < _DEEPEST and not isinstance(value, _SCALARS):
            members = _members(value)
            for key, member in members or ():
                self.visit(member, self._joined(name, key), depth + 1)
            if members is None and not is_tracing() and len(self._objects) < _MOST_OBJECTS:
                self._visit_object(value, name, depth)

    def _visit_object(self, value: Any, name: str, depth: int) -> None:
        """Its attributes are read without running its code."""
        if not is_plain_object(value) or id(value) in self._objects:
            return
        self._objects.append(id(value))
        attributes, first = _attributes(value), len(self.found)
        for key, member in attributes:
            if not key.startswith("_"):
                self.visit(member, self._joined(name, key), depth + 1)
        if len(self.found) > first:
            return
        # It keeps its tensors in private stores, and shows them under their keys.
        for key, member in attributes:
            own = self._joined(name, key.lstrip("_")) if isinstance(member, Tensor) else name
            if key.startswith("_"):
                self.visit(member, own, depth + 1)
        by_name = dict(reversed(self.found[first:]))
        self.found[first:] = [(key, by_name[key]) for key in dict(self.found[first:])]

    def _joined(self, name: str, key: str) -> str:
        return f"{name}{self._joint}{key}" if name else key


def _members(value: Any) -> list[tuple[str, Any]] | None:
    """None unless it is a container."""
    if isinstance(value, PackedSequence):
        return [("data", value.data)]
    if isinstance(value, (tuple, list)):
        if hasattr(value, "_fields"):
            return [(field, value[index]) for index, field in enumerate(value._fields)]
        if len(value) > MOST_TENSORS and isinstance(value[0], _SCALARS):
            return []
        return [(f"{index}", member) for index, member in enumerate(value[: 2 * MOST_TENSORS])]
    if isinstance(value, Mapping):
        return [(f"{key}", member) for key, member in value.items()]
    fields = getattr(type(value), "__dataclass_fields__", ())
    return [(field, getattr(value, field, None)) for field in fields] if fields else None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    try:
        state = object.__getstate__(value)
    except TypeError:  # Native code holds its state.
        return []
    tables = state if isinstance(state, tuple) else (state,)
    return [(str(key), member) for table in tables if table for key, member in table.items()]
