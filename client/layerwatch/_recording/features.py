"""Turns the elements that were read of inputs and outputs into sketches, on the sender's thread."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from layerwatch._hooks.observer import Moment
from layerwatch._recording.grids import NEIGHBOUR_EVERY, CellGrid
from layerwatch_proto import sketches
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import Array, finite_count
from layerwatch_proto.sketches import CELLS, HALVES, Summary


class Probe(NamedTuple):
    series: int
    moment: Moment
    dtype: torch.dtype
    grid: CellGrid
    # Of the tensor's statistics, and of the values read.
    tickets: list[int]
    pick: int


class Sketched(NamedTuple):
    """Calls of one series, dtype and number of dimensions, in their order."""

    series: int
    dtype: str
    moments: list[Moment]
    shapes: Array
    features: Array

    def summary(self, calls: slice | Array) -> Summary:
        return Summary.of_calls(self.dtype, self.shapes[calls], self.features[calls])


def sketched(probes: Sequence[Probe], rows: Array, picks: Sequence[Array]) -> list[Sketched]:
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
        features = np.nan_to_num(features).clip(-sketches.LARGEST, sketches.LARGEST)
        moments = [probe.moment for probe in own]
        found.append(Sketched(own[0].series, dtype_name, moments, shapes, features))
    return found


def by_step(group: Sketched) -> Iterator[Sketch]:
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
        magnitudes = np.einsum("ijk->ij", np.abs(cells))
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
