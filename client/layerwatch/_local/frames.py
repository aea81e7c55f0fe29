"""A run's history as pandas frames."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from layerwatch._base.text import nearest, require_among
from layerwatch._local.history import History
from layerwatch_proto import extras
from layerwatch_proto.fields import NAMES, measures
from layerwatch_proto.messages import RECORD_KINDS, Series
from layerwatch_proto.parts import COUNTS, Array


class Frames:
    """Makes the frames of `Run.dataframe` and `Run.summary`."""

    def __init__(
        self, history: History, series: Sequence[Series], layers: Callable[[], list[str]]
    ) -> None:
        self._history = history
        self._series = series
        self._layers = layers

    def records(self, layer: str | None, kind: str | None) -> Any:
        rows = self._history.sample()
        rows = rows[self._chosen(layer, kind)[rows["series"]]]
        times = {name: rows[name] for name in ("step", "time")}
        counts = {name: rows[name] for name in COUNTS}
        return _frame(times | self._names(rows["series"]) | measures(rows) | counts)

    def summary(self, layer: str | None, kind: str | None) -> Any:
        columns = self._history.averages()
        seen = np.flatnonzero(columns["steps"])
        seen = seen[self._chosen(layer, kind)[seen]]
        return _frame(self._names(seen) | {name: values[seen] for name, values in columns.items()})

    def _chosen(self, layer: str | None, kind: str | None) -> Array:
        if kind is not None:
            require_among("kind", kind, RECORD_KINDS)
        # Those that have left the model still have their records.
        known = list(dict.fromkeys([*self._layers(), *(each.layer for each in self._series)]))
        layers = {"", *known}
        if layer is not None:
            layers = {layer} & layers or {each for each in layers if fnmatchcase(each, layer)}
        if not layers:
            raise ValueError(f"`layer`: no layer matches {layer!r}{nearest(layer, known)}")
        kinds = RECORD_KINDS if kind is None else (kind,)
        return np.array([s.layer in layers and s.kind in kinds for s in self._series], bool)

    def _names(self, numbers: Array) -> dict[str, Array]:
        series = list(self._series)
        return {n: np.array([getattr(each, n) for each in series], object)[numbers] for n in NAMES}


def _frame(columns: dict[str, Array]) -> Any:
    extras.require("pandas", "a data frame")
    import pandas

    return pandas.DataFrame(columns)
