"""A few numbers about all layers, from the latest sampled step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerwatch._base.whole_steps import WholeSteps
from layerwatch_proto.fields import measure
from layerwatch_proto.messages import Series
from layerwatch_proto.parts import PART, Array, Parts, is_nonfinite

_FIELDS = {"output": "rms", "grad_output": "rms", "param_grad": "rms", "update": "ratio"}


class Summary(NamedTuple):
    """For each kind: its least, median and greatest value, and the layers of the two extremes."""

    step: int
    numbers: dict[str, float]
    layers: dict[str, str]


class LatestSample:
    """Keeps this process's records of one step. The sender thread owns it."""

    def __init__(self, series: Sequence[Series]) -> None:
        self._series = series
        self._is_wanted: Array = np.zeros(0, bool)
        self._whole = WholeSteps()
        self._rows: Array = np.zeros(0, PART)

    def add(self, parts: Parts, is_flush: bool) -> None:
        if new := self._series[len(self._is_wanted) :]:
            flags = [each.kind in _FIELDS for each in new]
            self._is_wanted = np.concatenate([self._is_wanted, flags])
        rows = self._whole.add(parts, also_open=is_flush).rows
        if len(rows := rows[self._is_wanted[rows["series"]]]):
            self._rows = rows[rows["step"] == rows["step"].max()]

    def take(self) -> Summary | None:
        """None if there has been no sample since the last."""
        rows, self._rows = self._rows, np.zeros(0, PART)
        if not len(rows):
            return None
        series = [self._series[number] for number in rows["series"].tolist()]
        # Beside training, a validation pass has the same layers' names.
        phase = "train" if any(each.phase == "train" for each in series) else "eval"
        broken = {series[at].layer for at in np.flatnonzero(is_nonfinite(rows))}
        summary = Summary(int(rows["step"][0]), {"non_finite_layers": len(broken)}, {})
        for kind, field in _FIELDS.items():
            is_own = [(each.kind, each.phase) == (kind, phase) for each in series]
            values = np.where(is_own, measure(rows, field), np.nan)
            if not np.isnan(values).all():
                name = f"{kind}_{field}"
                summary.numbers[f"{name}/median"] = float(np.nanmedian(values))
                for end, at in (("min", np.nanargmin(values)), ("max", np.nanargmax(values))):
                    summary.numbers[f"{name}/{end}"] = float(values[at])
                    summary.layers[f"{name}/{end}_layer"] = series[at].layer
        return summary
