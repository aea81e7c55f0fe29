"""All that one stream's inputs and outputs are measured against."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from layerwatch_proto import limits, profiles
from layerwatch_proto.messages import Baseline, Profile, Sketch
from layerwatch_proto.parts import Array
from layerwatch_proto.profiles import Distribution
from layerwatch_server._alerting.inputs.level import Level
from layerwatch_server._alerting.inputs.reference import Reference, TensorKey, key_of
from layerwatch_server._alerting.inputs.table_tracker import (
    ScoredProfile,
    TableKey,
    TableTracker,
    table_key,
)
from layerwatch_server._alerting.inputs.tracker import BaselineTracker, ScoredSketch
from layerwatch_server._store.alert_rows import BaselineAction
from layerwatch_server._store.rows import SeriesName


class Baselines(Struct):
    """A tracker for each tensor and each table. Its fields are saved with the monitor's state."""

    # By their keys as text, which is also that of their findings.
    tensors: dict[str, BaselineTracker] = {}
    tables: dict[str, TableTracker] = {}
    reference_levels: list[tuple[TensorKey, Level]] = []
    reference_tables: list[tuple[TableKey, list[Array]]] = []
    # Once a user has accepted a shift, no reference run counts.
    is_accepted: bool = False

    @property
    def lacks_reference(self) -> bool:
        return not (self.reference_levels or self.reference_tables or self.is_accepted)

    @property
    def is_sequential(self) -> bool:
        return any(tracker.order.is_sequential for tracker in self.tensors.values())

    def use(self, reference: Reference) -> None:
        self.reference_levels = list(reference.levels.items())[: limits.SKETCHED_TENSORS]
        self.reference_tables = list(reference.tables.items())

    def for_client(self) -> tuple[list[Baseline], list[Profile]]:
        tensors = [
            Baseline(layer, kind, tensor, level.summary.to_sketch(0, 0))  # type: ignore[arg-type]
            for (layer, kind, tensor), level in self.reference_levels
        ]
        tables = [_ranges(points) for key, points in self.reference_tables if key[1] == "columns"]
        return tensors, tables

    def follow(self, action: BaselineAction) -> None:
        if action == "accept":
            self.tensors, self.tables, self.is_accepted = {}, {}, True
            self.reference_levels, self.reference_tables = [], []
            return
        for tracker in self.tensors.values():
            tracker.reference = tracker.reference or (tracker.level and replace(tracker.level))
        for table in self.tables.values():
            table.pin()

    def read_sketch(
        self, name: SeriesName, sketch: Sketch, is_serving: bool
    ) -> ScoredSketch | None:
        if (key := "/".join(key_of(name))) not in self.tensors:
            if len(self.tensors) >= limits.SKETCHED_TENSORS:
                return None
            reference = dict(self.reference_levels).get(key_of(name))
            self.tensors[key] = BaselineTracker(is_serving, reference)
        return self.tensors[key].read(name, key, sketch)

    def read_profile(self, name: SeriesName, profile: Profile) -> ScoredProfile | None:
        own = table_key(name, profile)
        if (key := "/".join(map(str, own))) not in self.tables:
            if len(self.tables) >= limits.TABLES:
                return None
            fixed = dict(self.reference_tables).get(own, [])
            self.tables[key] = TableTracker(fixed, "reference" if fixed else "first")
        return self.tables[key].read(name, key, profile)


def _ranges(points: list[Array]) -> Profile:
    """With each column's least and greatest point, by which a client judges single requests."""
    whole = profiles.pooled(points)
    own = profiles.quantiles(whole, np.linspace(0, 1, profiles.POINTS))
    own[np.isnan(whole[:, -1]), profiles.POINTS // 2] = np.nan
    packed = Distribution(own[:, 0] * 0, np.isnan(whole).mean(axis=1), own).packed()
    return Profile(0, 0, "columns", len(own), len(points) * profiles.ROWS, packed)
