"""Baselines from another run, such as the training of the model that is served."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice, starmap
from typing import NamedTuple

import numpy as np

from layerwatch_proto import limits
from layerwatch_proto.messages import Profile, Sketch
from layerwatch_proto.parts import Array
from layerwatch_proto.profiles import Distribution
from layerwatch_proto.sketches import Summary
from layerwatch_server._alerting.inputs.level import Level
from layerwatch_server._alerting.inputs.table_tracker import (
    FEWEST_PROFILES,
    REFERENCE_PROFILES,
    TableKey,
    evenly,
    table_key,
)
from layerwatch_server._alerting.inputs.tracker import BaselineTracker
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import SeriesName

TensorKey = tuple[str, str, str]
_FEWEST_VALIDATION_ITEMS = 256
# The gap between training and validation counts as this many deviations, so it alone is no shift.
_GAP_SIGMAS = 3
MOST_SKETCHES, _MOST_STREAMS = 4000, 8
_MOST_PROFILES = 256


def key_of(name: SeriesName) -> TensorKey:
    """A model that trained in one mode is served in the other."""
    return name.layer, name.kind, name.tensor


class NoBaselineError(Exception):
    """Why a run cannot serve as the reference."""


class Reference(NamedTuple):
    """What another run shows to be normal."""

    levels: dict[TensorKey, Level]
    # For each table, the points of some of its profiles.
    tables: dict[TableKey, list[Array]]


def of_run(stores: Stores, run_id: str, project: str) -> Reference:
    """Learnt from the latest sketches of the run's lowest rank, and from its first profiles."""
    run = stores.control.runs.find(run_id)
    if run is None or run.project != project:
        raise NoBaselineError(f"the project {project!r} has no run {run_id!r} to use as `baseline`")
    series = stores.control.structure.series(run.number)
    streams = stores.control.runs.streams(run.number)
    for stream in sorted(streams, key=lambda each: (-each.attempt, each.rank))[:_MOST_STREAMS]:
        sketches = stores.records.latest_sketches(run.number, stream.number, MOST_SKETCHES)
        # A long run sends them rarely by its end, and one that is thinned has no others.
        first, last = stream.first_step or 0, stream.last_step or 0
        spans = (
            (first, first + MOST_SKETCHES),
            (max(first + MOST_SKETCHES, last - MOST_SKETCHES), last + 1),
        )
        read = partial(stores.records.profiles, run.number, stream.number)
        profiles = chain.from_iterable(starmap(read, (each for each in spans if each[0] < each[1])))
        found = Reference(learn(sketches, series, run.mode == "serve"), _tables(profiles, series))
        if any(found):
            return found
    raise NoBaselineError(f"the run {run_id!r} has too few inputs to use as `baseline`")


def _tables(
    profiles: Iterable[Profile], series: Sequence[SeriesName]
) -> dict[TableKey, list[Array]]:
    found: dict[TableKey, list[Array]] = {}
    for each in islice(profiles, _MOST_PROFILES):
        # A score is against its own process's first calls, and means nothing in another.
        if each.kind != "scores" and each.series < len(series):
            key = table_key(series[each.series], each)
            found.setdefault(key, []).append(Distribution.of(each).points)
    enough = [(key, own) for key, own in found.items() if len(own) >= FEWEST_PROFILES]
    return {key: evenly(own, REFERENCE_PROFILES) for key, own in enough[: limits.TABLES]}


def learn(
    sketches: Iterable[Sketch], series: Sequence[SeriesName], is_serving: bool
) -> dict[TensorKey, Level]:
    trackers: dict[TensorKey, BaselineTracker] = {}
    validation: dict[TensorKey, Summary] = {}
    for sketch in sketches:
        name = series[sketch.series]
        key = key_of(name)
        with np.errstate(all="ignore"):
            scored = trackers.setdefault(key, BaselineTracker(is_serving)).read(name, "", sketch)
        if sketch.validation:
            summary, known = scored.calls.summary, validation.get(key)
            validation[key] = known.merged(summary) if known else summary
    levels = {key: t.own for key, t in trackers.items() if t.own and t.length >= t.periods.warm_up}
    for key, level in levels.items():
        # Augmentation moves training batches away from real inputs, which validation shows.
        if (seen := validation.get(key)) and seen.calls * seen.items >= _FEWEST_VALIDATION_ITEMS:
            gap = seen.mean - level.summary.mean
            level.wander = np.maximum(level.wander, (gap / _GAP_SIGMAS) ** 2)
    return levels
