"""Reads the flight recorder: each step's sizes at the boundaries, and its odd rows."""

from typing import Any

import msgspec

from layerwatch_proto.boundaries import measured_by
from layerwatch_proto.fields import measure
from layerwatch_proto.messages import SKIPPED
from layerwatch_server._alerting.layout import Point, orders, place_in_step
from layerwatch_server._reading import history
from layerwatch_server._reading.records import Items, RunReader, RunSlice
from layerwatch_server._store.folder import Stores


def boundary_steps(
    stores: Stores, run: int, run_slice: RunSlice, limit: int
) -> tuple[Items, int | None]:
    """So many steps, and the one at which the next page begins."""
    reader = RunReader(stores, run)
    points = {
        number: Point(number, name.layer, *measured)
        for number, name in enumerate(reader.series)
        if (measured := measured_by(name.kind, name.tensor))
    }
    skips = [n for n, name in enumerate(reader.series) if name[1:] == ("", "state", SKIPPED)]
    ends, _ = orders(reader.layers())
    places = {number: place_in_step(point, ends) for number, point in points.items()}
    ranks = max([1, *(stream.world_size for stream in reader.streams)])
    steps: dict[int, dict[str, Any]] = {}
    expected = 2 * (limit + 1) * max(len(points), 1) * ranks
    for stretch in reader.stretches([*points, *skips], run_slice, rows=expected):
        rows = stretch.parts.rows
        columns = [rows[name] for name in ("series", "step", "time", "numel", "nans", "infs")]
        columns += [reader.attempts(stretch), *(measure(rows, n) for n in ("mean", "min", "max"))]
        for series, step, time, count, nans, infs, attempt, *sizes in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            place = {"step": step, "time": time, "attempt": attempt, "rank": run_slice.rank}
            item = steps.setdefault(step, place | {"skipped": False, "tensors": {}, "rows": []})
            item["skipped"] |= series not in points
            if series in points and count:
                counts = {"rows": count, "nan_rows": nans, "inf_rows": infs}
                sized = dict(zip(("mean", "min", "max"), sizes, strict=True))
                item["tensors"][places[series]] = _named(points[series]) | counts | sized
        if len(steps) > limit:
            break
    numbers = sorted(steps)
    items = {step: steps[step] for step in numbers[:limit]}
    for item in items.values():
        item["tensors"] = [tensor for _, tensor in sorted(item["tensors"].items())]
    _add_odd_rows(stores, reader, run_slice, points, items)
    return list(items.values()), numbers[limit] if len(numbers) > limit else None


def _add_odd_rows(
    stores: Stores,
    reader: RunReader,
    run_slice: RunSlice,
    points: dict[int, Point],
    items: dict[int, dict[str, Any]],
) -> None:
    ends = history.visible_ends(reader.streams, run_slice.attempt)
    for stream in reader.streams if items else ():
        if stream.number not in ends or run_slice.rank not in (None, stream.rank):
            continue
        bounds = (min(items), min(max(items) + 1, ends[stream.number]))
        for odd in stores.records.odd_rows(stream.run, stream.number, *bounds):
            if odd.step in items and odd.series in points:
                place = {"rank": stream.rank} | _named(points[odd.series])
                items[odd.step]["rows"] += [msgspec.structs.asdict(r) | place for r in odd.rows]


def _named(point: Point) -> dict[str, Any]:
    return {"layer": point.layer, "kind": point.side, "tensor": point.tensor}
