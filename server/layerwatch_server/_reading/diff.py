"""How two runs differ: in their configs, and where their records first part."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from layerwatch_proto.configs import flattened
from layerwatch_proto.fields import measure
from layerwatch_proto.parts import Array
from layerwatch_server._reading.departure import Departure, may_show_it
from layerwatch_server._reading.key_index import KeyIndex
from layerwatch_server._reading.records import RunReader, RunSlice, SeriesFilter
from layerwatch_server._store.rows import SeriesName

# In the order of a step's events, so that the first difference is a cause and not an effect.
_STAGES = {"param": 0, "input": 1, "output": 1, "statistic": 1, "metric": 2}
_STAGES |= {"grad_output": 3, "grad_input": 3, "param_grad": 4, "update": 5, "signal": 6}
_BACKWARD = (3, 4)
_FIELDS = ("numel", "nans", "infs", "mean", "std", "abs_mean", "min", "max", "zeros")
# Most runs that part do so early.
_FIRST_ROWS = 20_000
_MOST_LISTED = 1000


def of_configs(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[dict[str, Any]]:
    a, b = dict(flattened(first)), dict(flattened(second))
    return [
        {"key": key, "a": a.get(key), "b": b.get(key)}
        | {"only_in": "a" if key not in b else "b" if key not in a else None}
        for key in sorted(a.keys() | b.keys())
        if key not in a or key not in b or not is_same(a[key], b[key])
    ]


def is_same(a: object, b: object) -> bool:
    """As in JSON, where `true` is not 1."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def of_records(
    a: RunReader, b: RunReader, wanted: SeriesFilter, run_slice: RunSlice, tolerance: float
) -> dict[str, Any]:
    """Only records that both runs have are compared."""
    # Times and memory differ between any two runs, so signals are compared only on request.
    own = [
        {
            run.series[n]: n
            for n in run.select(wanted)
            if wanted.kind or run.series[n].kind != "signal"
        }
        for run in (a, b)
    ]
    shared = [name for name in own[0] if name in own[1]]
    in_a, in_b = ([numbers[name] for name in shared] for numbers in own)
    as_in_a = np.zeros(len(b.series), np.int64)
    as_in_a[in_b] = in_a
    layers = [dict.fromkeys(name.layer for name in numbers) for numbers in own]
    found: dict[str, Any] = {
        "layers_only_in_a": [each for each in layers[0] if each not in layers[1]][:_MOST_LISTED],
        "layers_only_in_b": [each for each in layers[1] if each not in layers[0]][:_MOST_LISTED],
        "compared": 0,
        "last_agreed_step": None,
        "first_difference": None,
        "first_departure": None,
    }
    for left, right in _pairs(a, b, in_a, in_b, as_in_a, run_slice):
        differs = _differences(left, right, tolerance)
        steps, is_different = left["step"], differs.any(axis=0)
        parting = steps[is_different].min() if is_different.any() else np.inf
        found["compared"] += int((steps <= parting).sum())
        if (steps < parting).any():
            found["last_agreed_step"] = int(steps[steps < parting].max())
        if len(rows := np.flatnonzero(is_different & (steps == parting))):
            order = a.execution_order()
            first = min(rows, key=lambda r: _when(a.series[n := left["series"][r]], order(n)))
            field = _FIELDS[differs[:, first].argmax()]
            values = [float(measure(side[[first]], field)[0]) for side in (left, right)]
            found["first_difference"] = a.series[left["series"][first]]._asdict() | {
                "step": int(parting),
                "field": field,
                "a": values[0],
                "b": values[1],
                "records": len(rows),
            }
            break
    if found["first_difference"] and found["last_agreed_step"] is None:
        levels = [(x, y) for x, y in zip(in_a, in_b, strict=True) if may_show_it(a.series[x])]
        pairs = _pairs(a, b, [x for x, _ in levels], [y for _, y in levels], as_in_a, run_slice)
        found["first_departure"] = _first_of(Departure(a.series).find(pairs), a)
    return found


def _first_of(
    parted: Mapping[int, tuple[int, float, float]], a: RunReader
) -> dict[str, Any] | None:
    if not parted:
        return None
    order = a.execution_order()
    first = min(parted, key=lambda number: _when(a.series[number], order(number)))
    step, *sizes = parted[first]
    values = dict(zip("ab", map(float, sizes), strict=True))
    return (
        a.series[first]._asdict() | {"step": step, "field": "rms", "records": len(parted)} | values
    )


def _pairs(
    a: RunReader,
    b: RunReader,
    in_a: list[int],
    in_b: list[int],
    as_in_a: Array,
    run_slice: RunSlice,
) -> Iterator[tuple[Array, Array]]:
    for stretch in a.stretches(in_a, run_slice, rows=_FIRST_ROWS):
        left = stretch.parts.rows
        keys = KeyIndex(left["series"], left["step"])
        same = replace(
            run_slice, min_step=int(left["step"].min()), max_step=int(left["step"].max())
        )
        for other in b.stretches(in_b, same):
            right = other.parts.rows
            position = keys.find(as_in_a[right["series"]], right["step"])
            # Records that lack different shards describe different elements.
            is_whole = stretch.complete[position] & other.complete
            is_paired = (position >= 0) & (is_whole | (left["numel"][position] == right["numel"]))
            yield left.take(position[is_paired]), right.compress(is_paired)


def _differences(left: Array, right: Array, tolerance: float) -> Array:
    """For each of _FIELDS, in which pairs it differs."""
    typical, found = np.maximum(left["abs_mean"], right["abs_mean"]), []
    for field in _FIELDS:
        a, b = (side["spread" if field == "std" else field] for side in (left, right))
        if field in ("numel", "nans", "infs"):
            found.append(a != b)
        else:
            # A mean near zero, or one more zero among millions, is rounding.
            floor = {"zeros": left["numel"], "std": 0 * typical}.get(field, typical)
            scale = np.maximum(np.maximum(np.abs(a), np.abs(b)), floor)
            found.append(np.abs(a / 2 - b / 2) > tolerance * (scale / 2))
    return np.array(found)


def _when(name: SeriesName, order: float) -> tuple[bool, int, float, bool]:
    stage = _STAGES[name.kind]
    place = -order if stage in _BACKWARD and np.isfinite(order) else order
    return name.phase == "eval", stage, place, name.kind not in ("input", "grad_output")
