"""The features of the model's inputs, and in serving of its outputs too, from a few elements."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from layerwatch._hooks.layers import Site
from layerwatch._kernels import layouts
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.buffer_queue import BufferQueue
from layerwatch._recording.signal import Converted, Reader, Signal
from layerwatch._signals.grids import NEIGHBOUR_EVERY, CellGrid, cell_grid
from layerwatch._signals.table_forms import TableForms
from layerwatch._steps.moment import Moment
from layerwatch_proto import limits, sketches
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import Array, finite_count
from layerwatch_proto.sketches import CELLS, HALVES, Summary


class _Probe(NamedTuple):
    """What was read of one tensor."""

    series: int
    moment: Moment
    dtype: torch.dtype
    grid: CellGrid
    # The ids of the tensor's statistics, and of the values read.
    rows: list[int]
    pick: int
    is_table: bool


class Sketched(NamedTuple):
    """Calls of one series, dtype and number of dimensions, in their order."""

    series: int
    dtype: str
    moments: list[Moment]
    shapes: Array
    features: Array

    def summary(self, calls: slice | Array) -> Summary:
        return Summary.of_calls(self.dtype, self.shapes[calls], self.features[calls])


class Sketches(Signal):
    """Makes one sketch of each of the model's inputs in each step."""

    def __init__(self, buffers: BufferQueue, forms: TableForms) -> None:
        self._buffers = buffers
        self._forms = forms
        self._tensors: set[tuple[Site, str]] = set()
        self._groups: list[Sketched] = []

    def reader(self, site: Site) -> Reader | None:
        return partial(self._read, site) if site.layer.is_root and site.kind == "input" else None

    def derive(self, notes: list[Any], table: RowTable) -> None:
        whole = table.merged([probe.rows for probe in notes])
        self._groups += _sketched(notes, whole, [table.picked(probe.pick) for probe in notes])

    def finish(self, converted: Converted) -> None:
        groups, self._groups = self._groups, []
        converted.details += [sketch for group in groups for sketch in _by_step(group)]

    def _read(
        self, site: Site, name: str, tensor: Tensor, series: int, rows: list[int], moment: Moment
    ) -> None:
        # In training, the inputs that another model computes change as it learns.
        if moment.request is None and tensor.grad_fn is not None:
            return
        if not layouts.is_plain(tensor) or tensor.numel() < 2 or tensor.ndim > limits.DIMENSIONS:
            return
        if (site, name) not in self._tensors:
            if len(self._tensors) == limits.SKETCHED_TENSORS:
                return
            self._tensors.add((site, name))
        grid = cell_grid(tensor.shape, tensor.stride())
        if (pick := self._buffers.reducer.pick(tensor, grid)) is not None:
            is_table = site.kind == "input" and self._forms.is_table(name, tensor)
            self._buffers.open.notes[self].append(
                _Probe(series, moment, tensor.dtype, grid, rows, pick, is_table)
            )


def _sketched(probes: Sequence[_Probe], rows: Array, picks: Sequence[Array]) -> list[Sketched]:
    """`rows` and `picks` hold each probe's statistics and values."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index in np.flatnonzero(finite_count(rows)).tolist():
        series, moment, dtype, grid, *_ = probes[index]
        groups[series, dtype, len(grid.shape), moment.is_validation].append(index)
    found = []
    for members in groups.values():
        own = [probes[index] for index in members]
        dtype_name = str(own[0].dtype).removeprefix("torch.")
        shapes = np.array([probe.grid.shape for probe in own])
        features = _of_statistics(rows[members], shapes)
        sizes = np.array([probe.grid.per_cell for probe in own])
        for per_cell in np.unique(sizes).tolist():
            alike = np.flatnonzero(sizes == per_cell)
            values = np.stack([picks[members[index]] for index in alike.tolist()])
            _add_pattern(features, alike, values, per_cell, sketches.holds_ids(dtype_name))
        is_table = np.array([probe.is_table for probe in own])
        features[is_table, HALVES[sketches.holds_ids(dtype_name)].start :] = 0
        features = np.nan_to_num(features).clip(-sketches.LARGEST, sketches.LARGEST)
        moments = [probe.moment for probe in own]
        found.append(Sketched(own[0].series, dtype_name, moments, shapes, features))
    return found


def _by_step(group: Sketched) -> Iterator[Sketch]:
    """In training, the calls of a step make one sketch."""
    steps = [moment.step for moment in group.moments]
    starts = run_starts(np.array(steps)).tolist()
    packed, shapes = group.features.astype("<f4"), group.shapes.tolist()
    numels = group.shapes.prod(axis=1).tolist()
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
        if end - start == 1:
            sizes = (shapes[start], shapes[start][0], numels[start])
            sketch = Sketch(
                group.series, steps[start], group.dtype, *sizes, packed[start].tobytes()
            )
        else:
            sketch = group.summary(slice(start, end)).to_sketch(group.series, steps[start])
        yield replace(sketch, validation=True) if group.moments[0].is_validation else sketch


def _of_statistics(rows: Array, shapes: Array) -> Array:
    features = np.empty((len(rows), sketches.FEATURES))
    features[:, sketches.MEAN], features[:, sketches.ABS_MEAN] = rows["mean"], rows["abs_mean"]
    features[:, sketches.MIN], features[:, sketches.MAX] = rows["min"], rows["max"]
    features[:, sketches.SPREAD] = rows["spread"]
    features[:, sketches.ZEROS] = rows["zeros"] / rows["numel"]
    features[:, sketches.LOG_LENGTH] = np.log(rows["numel"] / shapes[:, 0])
    return features


def _add_pattern(features: Array, calls: Array, values: Array, per_cell: int, ids: bool) -> None:
    with np.errstate(all="ignore"):
        if not np.isfinite(values.sum()):
            values = np.nan_to_num(values, posinf=0, neginf=0)
        read, neighbours = np.split(values, [CELLS * per_cell], axis=1)
        differences = read[:, ::NEIGHBOUR_EVERY] - neighbours
        cells = read.reshape(len(calls), CELLS, per_cell)
        # A short text has one token in each cell, of which only the power of two may show.
        sizes = np.exp2(np.round(np.log2(np.abs(cells)))) if ids else np.abs(cells)
        magnitudes = np.einsum("ijk->ij", sizes)
        if ids:
            # Padding is a run of equal ids, and ids have a distribution but no distance.
            features[calls, sketches.ROUGHNESS] = (differences != 0).mean(axis=1)
            buckets = read.astype(np.int64) % CELLS + np.arange(len(calls))[:, None] * CELLS
            counts = np.bincount(buckets.ravel(), minlength=len(calls) * CELLS)
            features[calls, HALVES[0]] = counts.reshape(-1, CELLS) / read.shape[1]
        else:
            features[calls, sketches.ROUGHNESS] = np.abs(differences).mean(axis=1)
            features[calls, HALVES[0]] = np.einsum("ijk->ij", cells) / per_cell
        features[calls, HALVES[1]] = magnitudes / per_cell
