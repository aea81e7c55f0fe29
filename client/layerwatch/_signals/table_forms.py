"""Which inputs are tables, which have channels, and what of them is read."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from torch import Tensor, nn

from layerwatch._base.text import as_name
from layerwatch._hooks.layers import LayerTree
from layerwatch._kernels.base import Positions
from layerwatch_proto import limits

FeatureNames = Iterable[str] | Mapping[str, Iterable[str]]
Kind = Literal["columns", "channels"]

_NOT_FEATURES = re.compile(
    r"(^|[._])(labels?|targets?|masks?|positions?|index|ptr|offsets|tokens?|input_ids|timesteps?)"
    r"(_|$)|\.batch$|edges$"
)
_CODES = re.compile("cat|code|feat|sparse|col")
_READS_SEQUENCES = re.compile("Attention|Attn|Transformer|LSTM|GRU|RNN|Conv1[dD]|Mamba|Block")
_MOST_ROWS = 32
# Training reads at every step, so of a wide table it reads fewer rows.
_TRAINING_ELEMENTS, _FEWEST_ROWS = 4096, 2
_MOST_IMAGE_CHANNELS = 4
# A channel's value is one element of each item. The calls take turns among this many places.
_TURNS = 16
_PLACES = np.random.RandomState(0).random_sample((_TURNS, _MOST_ROWS, limits.DIMENSIONS))


class RowGrid(Positions):
    """All columns of some evenly spaced rows."""

    def __init__(
        self, shape: Sequence[int], strides: Sequence[int], axis: int, rows: int, turn: int
    ) -> None:
        self.kind: Kind = "channels" if len(shape) > 2 else "columns"
        self.items, self.rows, self.width = shape[0], rows, shape[axis]
        index = (_PLACES[turn, :rows, : len(shape)] * shape).astype(np.int64)
        index[:, 0], index[:, axis] = np.arange(rows) * shape[0] // rows, 0
        super().__init__(
            np.ravel((index @ strides)[:, None] + np.arange(self.width) * strides[axis])
        )


_row_grid = lru_cache(maxsize=512)(RowGrid)


class TableForms:
    """Tells an input's form by its name, its shape, `feature_names` and the model's layers."""

    def __init__(self, tree: LayerTree, names: FeatureNames | None, is_serving: bool) -> None:
        """Raises `TypeError` or `ValueError` for wrong `feature_names`."""
        self.given = _checked(names)
        self._is_serving = is_serving
        self._widths = set(map(len, self.given.values()))
        modules = [layer.module() for layer in tree.layers]
        self._reads_text = any(_READS_SEQUENCES.search(type(x).__name__) for x in modules) and any(
            isinstance(x, nn.Embedding) for x in modules
        )
        first = next(
            (x for x in modules if isinstance(x, nn.Linear | nn.Conv1d | nn.RNNBase)), None
        )
        self._row_width = getattr(first, "in_features", None)
        self._channels = getattr(first, "in_channels", None)
        self._is_data: dict[str, bool] = {}

    def is_table(self, name: str, tensor: Tensor) -> bool:
        if tensor.ndim > 2 or not self._may_be_data(name):
            return False
        if tensor.ndim < 2:
            return tensor.is_floating_point() or not self._reads_text or bool(self.given)
        is_named = tensor.shape[1] in self._widths or _CODES.search(name) is not None
        are_values = tensor.is_floating_point() or is_named or not self._reads_text
        return are_values and tensor.shape[1] <= limits.COLUMNS

    def grid(self, name: str, tensor: Tensor, turn: int) -> RowGrid | None:
        shape, strides, axis = tuple(tensor.shape), tensor.stride(), 1
        if 0 in shape:
            return None
        if len(shape) > 2:
            if (axis := self._channel_axis(name, tensor)) == 0:
                return None
        elif not self.is_table(name, tensor):
            return None
        elif len(shape) < 2:
            size, stride = math.prod(shape), max(strides, default=0)
            is_row = "." not in name and (size in self._widths or size == self._row_width)
            is_row &= size <= limits.COLUMNS
            shape, strides = ((1, size), (0, stride)) if is_row else ((size, 1), (stride, 0))
        rows = min(shape[0], _MOST_ROWS)
        if not self._is_serving:
            rows = min(rows, max(_TRAINING_ELEMENTS // shape[axis], _FEWEST_ROWS))
        return _row_grid(shape, strides, axis, rows, turn % _TURNS if len(shape) > 2 else 0)

    def names(self, tensors: Sequence[tuple[str, int]]) -> list[str] | None:
        """For the columns of these inputs and widths, side by side. None where numbers will do."""
        common, found, is_named = self.given.get("", []), list[str](), len(tensors) > 1
        if len(common) == sum(width for _, width in tensors):
            return common
        for name, width in tensors:
            key = name.rpartition(".")[2]
            own = self.given.get(name) or self.given.get(key) or common
            is_named |= len(own) == width or "." in name
            if len(own) != width:
                own = [key] if width == 1 else [f"{key}[{index}]" for index in range(width)]
            found += map(as_name, own)
        return found if is_named else None

    def _may_be_data(self, name: str) -> bool:
        if (known := self._is_data.get(name)) is None:
            known = name in self.given or _NOT_FEATURES.search(name) is None
            if len(self._is_data) < limits.COLUMNS:
                self._is_data[name] = known
        return known

    def _channel_axis(self, name: str, tensor: Tensor) -> int:
        """0 if it has no channels to tell apart."""
        shape, last = tensor.shape, tensor.ndim - 1
        is_numeric = tensor.is_floating_point() or tensor.element_size() == 1
        if tensor.ndim > limits.DIMENSIONS or not (is_numeric and self._may_be_data(name)):
            return 0
        named = [axis for axis in (last, 1) if shape[axis] in self._widths]
        if named:
            axis = named[0]
        elif tensor.ndim == 3:
            axis = 1 if shape[1] == self._channels else last
        else:
            axis = last if shape[last] <= _MOST_IMAGE_CHANNELS < shape[1] else 1
        return axis if 1 < shape[axis] <= limits.COLUMNS else 0


def _checked(given: FeatureNames | None) -> dict[str, list[str]]:
    """By input. One list for whichever input it fits stands under the empty name."""
    if given is None:
        return {}
    found = {}
    for key, names in (given if isinstance(given, Mapping) else {"": given}).items():
        if isinstance(names, str | bytes | set) or not isinstance(names, Iterable):
            kind = type(names).__name__
            raise TypeError(
                f"`feature_names` takes a list of names, or a dict of lists, not {kind}"
            )
        found[str(key)] = own = [as_name(str(each)) for each in names]
        if not 0 < len(own) <= limits.COLUMNS:
            raise ValueError(f"`feature_names` takes 1 to {limits.COLUMNS} names, not {len(own)}")
    return found
