"""Reads a run's curves and layers, and draws them."""

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from layerwatch_proto.boundaries import BACKWARD, measured_by
from layerwatch_proto.parts import Array
from layerwatch_proto.signals import GRADIENT_NORM, LEARNING_RATE, LOSS, STEP_SECONDS
from layerwatch_server._reading import series
from layerwatch_server._reading.matrix import of_run as matrix_of
from layerwatch_server._reading.records import RunReader, RunSlice, SeriesFilter
from layerwatch_server._report import pictures
from layerwatch_server._report.markup import Content, h
from layerwatch_server._report.pictures import Axis

_SIGNALS = (LOSS, LEARNING_RATE, GRADIENT_NORM, STEP_SECONDS)
_MOST_METRICS, _MOST_ROWS = 12, 100
_POINTS, _COLUMNS = 600, 200
_KINDS = {"output": "Outputs", "grad_output": "Gradients of the outputs", "param": "Weights"}


def curves(reader: RunReader, run_slice: RunSlice, axis: Axis) -> Content:
    metrics = reader.select(SeriesFilter("", "metric"))
    signals = [
        n for n in reader.select(SeriesFilter("", "signal")) if reader.series[n].tensor in _SIGNALS
    ]
    chosen = [*metrics[:_MOST_METRICS], *signals]
    found = series.lines(reader.values(chosen, run_slice, "mean"), _POINTS)
    names = {n: reader.series[n].tensor + " (signal)" * (n in signals) for n in chosen}
    drawn = [pictures.line(axis, names[n], found[n].shown()) for n in chosen if n in found]
    more = len(metrics) - _MOST_METRICS
    rest = h("p.faint", f"{more} more metrics are left out.") if more > 0 else None
    return h("section", h("h2", "Metrics and signals"), drawn, rest) if drawn else None


def layers(reader: RunReader, run_slice: RunSlice, axis: Axis) -> Iterator[Element]:
    for kind, title in _KINDS.items():
        chosen = sorted(
            reader.select_one_phase(SeriesFilter(kind=kind)), key=reader.execution_order()
        )
        names = [reader.series[n] for n in chosen]
        labels = [(x.layer or "(model)") + f" {x.tensor}" * (x.tensor != "0") for x in names]
        yield from _section(
            reader, run_slice, axis, f"{title}, by their root mean square", chosen, labels, "rms"
        )


def boundaries(reader: RunReader, run_slice: RunSlice, axis: Axis) -> Iterator[Element]:
    points = {n: found for n, x in enumerate(reader.series) if (found := measured_by(*x[2:]))}
    order = reader.execution_order()
    for is_backward, what in ((False, "forward"), (True, "backward")):
        own = [n for n, each in points.items() if (each.side in BACKWARD) == is_backward]
        own.sort(key=lambda n: -1 if points[n].side == "input" else order(n), reverse=is_backward)
        labels = [f"{reader.series[n].layer or '(model)'} {points[n].side}" for n in own]
        title = f"The largest row at each boundary, going {what}"
        yield from _section(reader, run_slice, axis, title, own, labels, "max")


def _section(
    reader: RunReader,
    run_slice: RunSlice,
    axis: Axis,
    title: str,
    chosen: list[int],
    labels: list[str],
    field: str,
) -> Iterator[Element]:
    matrix = matrix_of(reader, chosen, run_slice, field, "max", _COLUMNS)
    if not matrix["steps"]:
        return
    sizes = np.array(matrix["values"], float)
    before = int(np.searchsorted(matrix["last_steps"], min(axis.onsets, default=math.inf)))
    usual = np.array([[_usual(row, before)] for row in sizes])
    with np.errstate(all="ignore"):
        doublings = np.where(sizes == usual, 0, np.log2(sizes / usual).clip(-99, 99))
    for row, columns in enumerate(matrix["nonfinite"]):
        doublings[row, columns] = np.inf
    said = f"Against each row's median{' before the first alert' * (0 < before < len(sizes[0]))}."
    if (size := math.ceil(len(labels) / _MOST_ROWS)) > 1:
        starts = range(0, len(labels), size)
        doublings = np.array([_strongest(doublings[at : at + size]) for at in starts])
        labels = [labels[at] for at in starts]
        said += f" Each row shows the most extreme of {size} tensors, from the one that it names."
    picture = pictures.heatmap(axis, title, labels, doublings, matrix)
    yield h("section", h("h2", title), h("p.faint", said), picture)


def _usual(row: Array, before: int) -> float:
    """Of the columns before this one, or else of all."""
    known = [each[~np.isnan(each)] for each in (row[:before], row)]
    return next((float(np.median(each)) for each in known if len(each)), np.nan)


def _strongest(rows: Array) -> Array:
    found: Array = rows[np.nan_to_num(abs(rows), nan=-1).argmax(axis=0), np.arange(rows.shape[1])]
    return found
