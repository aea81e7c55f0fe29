"""Chooses which records of an old run stay. A record stays whole, with all its ranks."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.lib.recfunctions import repack_fields

from layerwatch_proto.fields import MEASURES, measure
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import SKIPPED
from layerwatch_proto.parts import COUNTS, PART, Array, is_nonfinite
from layerwatch_server._alerting import public
from layerwatch_server._alerting.inputs.reference import MOST_SKETCHES
from layerwatch_server._reading import extremes
from layerwatch_server._reading.key_index import KeyIndex
from layerwatch_server._reading.ranks import MergedRecords
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import Thinning
from layerwatch_server._store.rows import RunRow

# As powers of two: evenly spaced records, those of them with histograms, and sets of extremes.
_EVEN, _HISTOGRAMS, _EXTREMES = 8, 5, 3
_STEPS_AROUND_ALERTS = 50
_EXTREME_CALLS = 1000
_KEY = ["series", "step"]


def thin(stores: Stores, run: RunRow, is_stopping: Callable[[], bool]) -> bool:
    """False if it was stopped, and then nothing has changed."""
    streams = stores.control.runs.streams(run.number)
    judged = {each.number: stores.records.watermark(each.number).seq for each in streams}
    reader = RunReader(stores, run.number)
    everything = range(len(reader.series))
    chosen = [repack_fields(np.zeros(0, PART)[_KEY])]
    for attempt in {stream.attempt for stream in reader.streams}:
        own = [stream for stream in reader.streams if stream.attempt == attempt]
        length = max(s.last_step or 0 for s in own) - min(s.start_step for s in own)
        stretches = reader.stretches(everything, RunSlice(attempt=attempt), histograms=True)
        for keys in _kept_keys(stretches, max(length, 0).bit_length()):
            chosen.append(keys)
            if is_stopping():
                return False
    found = np.concatenate(chosen)
    notable = KeyIndex(found["series"], found["step"])
    whole = [n for n, name in enumerate(reader.series) if name[2:] == ("state", SKIPPED)]
    alerted = np.array([-np.inf, *_alerted_steps(stores, run), np.inf])

    def kept(series: Array, steps: Array) -> Array:
        following = alerted[alerted.searchsorted(steps - _STEPS_AROUND_ALERTS)]
        is_kept: Array = following <= steps + _STEPS_AROUND_ALERTS
        return is_kept | np.isin(series, whole) | (notable.find(series, steps) >= 0)

    with stores.rollups.rewriting(run.number):
        stores.records.thin(run.number, Thinning(kept, judged, MOST_SKETCHES))
    stores.control.notes.thin_calls(run.number, _EXTREME_CALLS)
    return True


def _alerted_steps(stores: Stores, run: RunRow) -> list[int]:
    alerts = [public.of_row(row, run) for row in stores.control.alerts.matching(run.number, None)]
    findings = [each for alert in alerts for each in (alert, alert["cause"], *alert["effects"])]
    return sorted({each[name] for each in findings for name in ("since", "step")})


def _kept_keys(stretches: Iterable[MergedRecords], bits: int) -> Iterator[Array]:
    """`bits` is the logarithm of the number of steps. A bucket may span several stretches."""
    held: Array = np.zeros(0, PART)
    for stretch in stretches:
        rows = np.concatenate([held, stretch.parts.rows], dtype=PART)
        rows = _notable(rows.take(np.argsort(rows["series"], kind="stable")), bits)
        buckets = rows["step"] >> max(bits - _EXTREMES, 0)
        is_open = buckets == buckets.max()
        held = rows[is_open]
        yield repack_fields(rows[~is_open][_KEY])
    yield repack_fields(held[_KEY])


def _notable(rows: Array, bits: int) -> Array:
    def starts(buckets: int) -> Array:
        return run_starts(rows["series"], rows["step"] >> max(bits - buckets, 0))

    wide = starts(_EXTREMES)
    kept = [
        starts(_EVEN),
        extremes.firsts(starts(_HISTOGRAMS), rows["buckets"] > 0),
        extremes.firsts(starts(_EVEN), is_nonfinite(rows)),
        np.append(wide[1:], len(rows)) - 1,
        *(extremes.peaks(wide, measure(rows, field)) for field in (*MEASURES, *COUNTS)),
    ]
    return rows.take(np.unique(np.concatenate(kept)))
