"""A run's series, arranged in columns so that a detector handles all layers at once.

A site is one output of a layer, with its gradient. A weight is one parameter, with its gradient
and its update. Columns are only ever appended, so a detector's state stays aligned with them.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import count
from typing import NamedTuple

import numpy as np

from layerwatch_proto import messages
from layerwatch_proto.boundaries import BACKWARD, SIDES, Side, measured_by
from layerwatch_proto.messages import LayerInfo
from layerwatch_proto.parts import Array
from layerwatch_proto.signals import ADAM_RATIO, EXPERT_LOAD
from layerwatch_server._alerting.copies import originals
from layerwatch_server._store.rows import SeriesName


class Slot(IntEnum):
    """The array of a `LayerSample`, or the field of a `Step`, that takes a series' rows."""

    OUTPUT, GRADIENT, DEAD_UNITS, DETACHED = range(4)
    PARAM, PARAM_GRAD, UPDATE, NO_GRADIENT, UNOPTIMIZED = range(4, 9)
    # Numbers about a whole step.
    METRIC, FACT, INPUT, SIGNAL = range(9, 13)
    NONE, BOUNDARY = 13, 14


_SITE_KINDS = {"output": Slot.OUTPUT, "grad_output": Slot.GRADIENT}
WEIGHT_KINDS = {"param": Slot.PARAM, "param_grad": Slot.PARAM_GRAD, "update": Slot.UPDATE}
_SITE_FACTS = {messages.DEAD_UNITS: Slot.DEAD_UNITS, messages.DETACHED: Slot.DETACHED}
_WEIGHT_FACTS = {
    messages.NO_GRADIENT_PREFIX: Slot.NO_GRADIENT,
    messages.UNOPTIMIZED_PREFIX: Slot.UNOPTIMIZED,
}


class Point(NamedTuple):
    """A tensor that the flight recorder measures at every step."""

    series: int
    layer: str
    side: Side
    tensor: str


class Columns:
    """Sites or weights, each with its layer's place in the order of execution and its role."""

    def __init__(self) -> None:
        self.names: list[tuple[str, str]] = []
        self.order: Array = np.zeros(0)
        self.role: Array = np.zeros(0, object)
        self.is_root: Array = np.zeros(0, bool)
        self._numbers: dict[tuple[str, str], int] = {}

    def __len__(self) -> int:
        return len(self.names)

    def number(self, layer: str, tensor: str) -> int:
        if (layer, tensor) not in self._numbers:
            self._numbers[layer, tensor] = len(self.names)
            self.names.append((layer, tensor))
        return self._numbers[layer, tensor]

    def layer(self, column: int) -> str:
        return self.names[column][0]

    def first(self, columns: Array) -> int:
        return int(columns[self.order[columns].argmin()])

    def last(self, columns: Array) -> int:
        return int(columns[self.order[columns].argmax()])

    def describe(self, layers: Mapping[str, LayerInfo], orders: Mapping[str, float]) -> None:
        infos = [layers.get(layer) for layer, _ in self.names]
        self.order = np.array([orders.get(layer, np.inf) for layer, _ in self.names], float)
        self.role = np.array([info.role if info else "" for info in infos], object)
        self.is_root = np.array([bool(info and info.root) for info in infos], bool)


class Layout:
    """Maps a run's series to slots and columns, and holds what is known of each column's layer."""

    def __init__(self, series: Sequence[SeriesName], layers: Mapping[str, LayerInfo]) -> None:
        """Both keep growing. `refresh` catches up with them."""
        self.series = series
        self.layers = layers
        self.sites, self.weights = Columns(), Columns()
        self.points: list[Point] = []
        self.replica_series: list[int] = []
        # By series.
        self.slot: Array = np.zeros(0, np.int8)
        self.column: Array = np.zeros(0, np.int64)
        self.is_eval: Array = np.zeros(0, bool)
        self._is_stale = True
        self.refresh()

    def note_changed_layers(self) -> None:
        self._is_stale = True

    def refresh(self) -> None:
        if new := self.series[len(self.slot) :]:
            slots, columns = zip(*map(self._place, count(len(self.slot)), new), strict=True)
            self.slot = np.concatenate([self.slot, slots], dtype=np.int8, casting="unsafe")
            self.column = np.concatenate([self.column, columns])
            self.is_eval = np.concatenate([self.is_eval, [name.phase == "eval" for name in new]])
        if new or self._is_stale:
            self._is_stale = False
            self._describe()

    def point(self, series: int) -> Point | None:
        return self.points[self.column[series]] if self.slot[series] == Slot.BOUNDARY else None

    def origin(self, layer: str) -> str | None:
        """The empty name is kept for the model's input."""
        return layer or None

    def common_layer(self, names: Sequence[str]) -> str | None:
        """The innermost layer that holds all of these, unless that is the whole model."""
        return next((a for a in lineage(names[0]) if a and all(holds(a, n) for n in names)), None)

    def _place(self, series: int, name: SeriesName) -> tuple[Slot, int]:
        _, layer, kind, tensor = name
        if measured := measured_by(kind, tensor):
            self.points.append(Point(series, layer, *measured))
            return Slot.BOUNDARY, len(self.points) - 1
        if kind in _SITE_KINDS:
            return _SITE_KINDS[kind], self.sites.number(layer, tensor)
        if kind in WEIGHT_KINDS:
            return WEIGHT_KINDS[kind], self.weights.number(layer, tensor)
        if kind == "state":
            self.replica_series += [series] * (tensor == messages.REPLICA)
            if tensor in _SITE_FACTS:
                return _SITE_FACTS[tensor], self.sites.number(layer, "0")
            for prefix, slot in _WEIGHT_FACTS.items():
                if tensor.startswith(prefix):
                    return slot, self.weights.number(layer, tensor.removeprefix(prefix))
            return (Slot.NONE if layer else Slot.FACT), 0
        if kind == "input":
            info = self.layers.get(layer)
            return (Slot.INPUT if (info.root if info else not layer) else Slot.NONE), 0
        if kind == "signal":
            # No detector reads these, and a large model has many.
            is_idle = tensor == ADAM_RATIO or tensor.startswith(f"{EXPERT_LOAD}.")
            return (Slot.NONE if is_idle else Slot.SIGNAL), 0
        return (Slot.METRIC if kind == "metric" else Slot.NONE), 0

    def _describe(self) -> None:
        layers = self.layers
        ends, starts = orders(layers)
        self.sites.describe(layers, ends)
        self.weights.describe(layers, starts)
        places = [place_in_step(point, ends) for point in self.points]
        # Each point's rank in the order of a step, and whether it is a gradient's.
        self.point_order = np.argsort(sorted(range(len(places)), key=places.__getitem__))
        self.is_backward = np.array([point.side in BACKWARD for point in self.points], bool)

        described = {(name, p.name): p for name, a in layers.items() for p in a.parameters}
        infos = [described.get(name) for name in self.weights.names]
        shapes = [(info.shape if info else None) or [] for info in infos]
        # Biases and gains are too few or too faint to judge as a layer's main weight is.
        self.is_matrix = np.array([sum(n > 1 for n in shape) > 1 for shape in shapes], bool)
        self.parameters = infos
        self.is_narrow = np.array([bool(i and i.dtype.endswith("float16")) for i in infos], bool)
        self.fan_in = np.array([math.prod(shape[1:]) for shape in shapes], float)
        self.group = np.array([-1 if not i or i.group is None else i.group for i in infos], int)
        site_of = {layer: site for site, (layer, _) in reversed(list(enumerate(self.sites.names)))}
        self.site_of_weight = np.array([site_of.get(a, -1) for a, _ in self.weights.names], int)
        sizes = [
            (math.prod(p.shape or ()), p.trainable) for p in described.values() if not p.tied_to
        ]
        self.trainable_share = sum(n for n, own in sizes if own) / max(sum(n for n, _ in sizes), 1)
        copied = originals(layers)
        self.is_copy = np.array([layer in copied for layer, _ in self.sites.names], bool)
        numbers = {name: column for column, name in enumerate(self.weights.names)}
        # For each weight of a copy, the one that it is copied from.
        self.original = np.array(
            [
                numbers.get((copied[a], name), -1) if a in copied else -1
                for a, name in self.weights.names
            ],
            int,
        )
        self.has_modal_layers = any(layer.role == messages.MODAL for layer in layers.values())
        self.roots = sum(layer.root for layer in layers.values())


def orders(layers: Mapping[str, LayerInfo]) -> tuple[dict[str, float], dict[str, float]]:
    """Each layer's place in execution: that of its outputs, and that of its weights."""
    ends = {name: float(a.order) for name, a in layers.items() if a.order is not None}
    # A container's own parameter, such as a position embedding, may be used before its layers.
    starts = dict(ends)
    for name, order in ends.items():
        for outer in lineage(name)[1:]:
            starts[outer] = min(starts.get(outer, order), order)
    # A layer whose weights another borrows, as attention does, runs with that one.
    for name in layers.keys() - starts.keys():
        parent = name.rpartition(".")[0]
        if parent in ends and starts[parent] == ends[parent]:
            starts[name] = ends[parent]
    return ends, starts


def place_in_step(point: Point, ends: Mapping[str, float]) -> tuple[int, float, int]:
    """A key that sorts points as a step passes them, or else as they were first measured."""
    order = ends.get(point.layer, 0.0)
    return SIDES.index(point.side), -order if point.side in BACKWARD else order, point.series


def lineage(layer: str) -> list[str]:
    """The layer, and those around it from the inside out."""
    names = [layer]
    while names[-1]:
        names.append(names[-1].rpartition(".")[0])
    return names


def holds(outer: str, inner: str) -> bool:
    return not outer or inner == outer or inner.startswith(f"{outer}.")
