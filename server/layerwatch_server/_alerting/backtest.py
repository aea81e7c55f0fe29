"""Replays a stored run through the same code as a live one, and stores nothing."""

import heapq
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from operator import attrgetter, itemgetter

from layerwatch_proto.messages import End
from layerwatch_proto.parts import Parts
from layerwatch_server._alerting import public
from layerwatch_server._alerting.detector import Context
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.incident import Incident
from layerwatch_server._alerting.incidents import Incidents
from layerwatch_server._alerting.inputs.reference import NoBaselineError, of_run
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.monitor import Monitor
from layerwatch_server._alerting.peers import Peers
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._store.control_alerts import ORDERLY_ENDS
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import MOST_ROWS_AT_ONCE, StoredParts
from layerwatch_server._store.rows import RunRow, StreamRow

_MOST_ALERTS = 1000
_FEWEST_ROWS = 4096


def backtest(
    stores: Stores,
    run: RunRow,
    policy: Policy,
    only: Collection[str] | None,
    errors: dict[str, str],
) -> list[public.Json]:
    """The alerts that the policy would have raised, or with `only`, that those rules would have."""
    chosen = policy.for_run(run.project, run.id, run.name, json.loads(run.tags))
    chosen = {name: each for name, each in chosen.items() if only is None or name in only}
    series, found = stores.control.structure.series(run.number), []
    for attempt, streams in groupby(stores.control.runs.streams(run.number), attrgetter("attempt")):
        layers = stores.control.structure.layers(run.number, attempt)
        layout, peers = Layout(series, {layer.name: layer for layer in layers}), Peers()
        replays, ranks = [], list(streams)
        # All ranks are replayed at once.
        rows = max(2 * MOST_ROWS_AT_ONCE // max(len(ranks), 2), _FEWEST_ROWS)
        for stream in ranks:
            place = (run.mode, stream.start_step, stream.rank, stream.world_size)
            marks = stores.control.alerts.baseline_marks(stream.number)
            monitor = Monitor(Context(layout, peers, *place), errors, marks=marks)
            monitor.use(chosen)
            if stream.baseline is not None:
                with suppress(NoBaselineError):
                    monitor.baselines.use(of_run(stores, stream.baseline, run.project))
            replays.append(_replay(stores, stream, monitor, rows))
        incidents = Incidents([])
        raised: dict[Incident, None] = {}
        # Ranks take turns, so that they can be compared.
        for _, stream, changes in heapq.merge(*replays, key=itemgetter(0)):
            rank = stream.rank if stream.world_size > 1 else None
            for change in changes:
                raised |= dict.fromkeys(incidents.apply(change, stream.number, rank))
            if len(raised) > _MOST_ALERTS:
                break
        for incident in raised:
            if incident.is_firing and all(each.outcome in ORDERLY_ENDS for each in ranks):
                incident.resolution = "run_ended"
            found.append(public.of_incident(incident) | {"attempt": attempt})
    return found[:_MOST_ALERTS]


def _replay(
    stores: Stores, stream: StreamRow, monitor: Monitor, rows: int
) -> Iterator[tuple[int, StreamRow, list[Change]]]:
    """The records' own times stand in for those of their arrival."""
    now, last = stream.started, None
    for seq, last, details in stores.records.replay(stream.run, stream.number, 0, rows):
        if len(times := last.parts.rows["time"]):
            monitor.tick(float(times.min()), float(times.min()), now)
            now = float(times.max())
        monitor.feed(seq, last, details, None)
        monitor.tick(now, now, now)
        yield monitor.step, stream, monitor.take_changes()
    if stream.outcome is not None:
        nothing = StoredParts(Parts(), last.origins[:0] if last else Parts().rows)
        monitor.feed(stream.seq, nothing, [], End(stream.outcome, stream.detail))
        yield monitor.step, stream, monitor.take_changes()
