"""Finds the tensors inside a call's arguments and result, and names them.

`torch.compile` traces this code.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Named = list[tuple[str, Tensor]]

MOST_TENSORS = 256
_DEEPEST = 8
_SCALARS = (int, float, str, bytes, bool)


def named_inputs(
    names: tuple[str, ...], rest: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Named:
    """`names` are the positional parameters of `forward`, and `rest` is its `*args`."""
    found: Named = []
    for position, value in enumerate(args):
        name = names[position] if position < len(names) else f"{rest}.{position - len(names)}"
        _walk(value, name, found, 1)
    for name, value in kwargs.items():
        _walk(value, name, found, 1)
    return found


def named_outputs(output: Any, joint: str = ".") -> Named:
    if isinstance(output, Tensor):
        return [("0", output)]
    found: Named = []
    for key, value in _members(output):
        _walk(value, key, found, 1, joint)
    return found


def _walk(value: Any, name: str, found: Named, depth: int, joint: str = ".") -> None:
    # One tensor past the limit is kept, which shows that there were more.
    if len(found) > MOST_TENSORS:
        return
    if isinstance(value, Tensor):
        found.append((name, value))
    elif value is not None and depth < _DEEPEST:
        for key, member in _members(value):
            _walk(member, f"{name}{joint}{key}", found, depth + 1, joint)


def _members(value: Any) -> list[tuple[str, Any]]:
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
    return [(field, getattr(value, field, None)) for field in fields]
