"""The values that users log, as numbers and tensors."""

import decimal
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from layerwatch._base.notices import Refuse
from layerwatch_proto import limits


def named(
    values: Mapping[Any, Any], refuse: Refuse, prefix: str = ""
) -> Iterator[tuple[str, float | torch.Tensor]]:
    """Each value as a number or a tensor. Nested dicts join their keys with a slash."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        if type(value) is torch.Tensor or type(value) is float:
            yield name, value
            continue
        if isinstance(value, Mapping) and prefix.count("/") < limits.CONFIG_DEPTH:
            yield from named(value, refuse, f"{name}/")
            continue
        try:
            yield name, _numeric(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            refuse(name, f"{type(value).__name__} is not a number, a tensor or an array")


def _numeric(value: Any) -> float | torch.Tensor:
    if isinstance(value, float | torch.Tensor):
        return value
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
        return float(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return torch.cat([tensor.detach().flatten() for tensor in value])
    return torch.from_numpy(np.asarray(value).astype(np.float64, casting="same_kind"))
