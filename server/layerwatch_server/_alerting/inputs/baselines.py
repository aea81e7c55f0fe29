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

    tracks: list[tuple[TensorKey, BaselineTracker]] = []
    references: list[tuple[TensorKey, Level]] = []
    # By their keys as text, which is also that of their findings.
    tables: dict[str, TableTracker] = {}
    reference_tables: list[tuple[TableKey, list[Array]]] = []
    # Once a user has accepted a shift, no reference run counts.
    is_accepted: bool = False

    @property
    def lacks_reference(self) -> bool:
        return not (self.references or self.reference_tables or self.is_accepted)

    @property
    def is_sequential(self) -> bool:
        return any(tracker.order.is_sequential for _, tracker in self.tracks)

    def use(self, reference: Reference) -> None:
        self.references = list(reference.levels.items())[: limits.SKETCHED_TENSORS]
        self.reference_tables = list(reference.tables.items())

    def for_client(self) -> tuple[list[Baseline], list[Profile]]:
        tensors = [
            Baseline(layer, kind, tensor, level.summary.to_sketch(0, 0))  # type: ignore[arg-type]
            for (layer, kind, tensor), level in self.references
        ]
        tables = [_ranges(points) for key, points in self.reference_tables if key[1] == "columns"]
        return tensors, tables

    def follow(self, action: BaselineAction) -> None:
        if action == "accept":
            self.tracks, self.tables, self.is_accepted = [], {}, True
            self.references, self.reference_tables = [], []
            return
        for _, tracker in self.tracks:
            tracker.reference = tracker.reference or (tracker.level and replace(tracker.level))
        for table in self.tables.values():
            table.pin()

    def read_sketch(
        self, name: SeriesName, sketch: Sketch, is_serving: bool
    ) -> ScoredSketch | None:
        key = key_of(name)
        if (tracker := dict(self.tracks).get(key)) is None:
            if len(self.tracks) >= limits.SKETCHED_TENSORS:
                return None
            tracker = BaselineTracker(is_serving, dict(self.references).get(key))
            self.tracks.append((key, tracker))
        return tracker.read(name, "/".join(key), sketch)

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
