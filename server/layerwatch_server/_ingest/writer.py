"""Commits a group of batches to both stores.

The control store goes first, and remembers the last batch that it noted. The records go second,
with the watermark that decides what is acknowledged. After a crash between the two, the client
resends, and only the records are added.
"""

from collections.abc import Iterable, Sequence

import msgpack
import numpy as np

from layerwatch_proto.columns import to_columns
from layerwatch_proto.parts import Parts
from layerwatch_server._ingest.session import Accepted, Session
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import ORIGIN, StoredParts, StoredSketches
from layerwatch_server._store.rows import CallRow


def commit(
    stores: Stores, accepted: Sequence[Accepted], heard: Iterable[Session], now: float
) -> None:
    with stores.control.transaction():
        for each in accepted:
            if is_new := each.batch.seq > each.session.stream.seq:
                _note(stores.control, each)
            each.session.alerts.evaluate(each.batch, each.stored, each.sketches, is_new, now)
        stores.control.runs.save_progress(session.stream for session in heard)
    if accepted:
        parts = Parts.concatenate([each.stored.parts for each in accepted])
        origins = np.concatenate([each.stored.origins for each in accepted], dtype=ORIGIN)
        watermarks = {each.session.stream.number: each.batch.seq for each in accepted}
        sketches = [
            StoredSketches(a.session.stream.run, a.session.stream.number, a.batch.seq, a.sketches)
            for a in accepted
        ]
        stores.records.append(StoredParts(parts, origins), sketches, watermarks)


def _note(control: ControlStore, accepted: Accepted) -> None:
    batch, stream, rows = accepted.batch, accepted.session.stream, accepted.stored.parts.rows
    stream.seq = batch.seq
    if len(rows):
        stream.last_step = max(stream.last_step or 0, int(rows["step"].max()))
        for series in accepted.session.catalogue.skipped_step_series():
            stream.skipped_steps += int((rows["series"] == series).sum())
    if batch.step is not None:
        stream.last_step = max(stream.last_step or 0, batch.step)
    if batch.end is not None:
        stream.outcome, stream.detail = batch.end.outcome, batch.end.detail
    if batch.layers:
        control.structure.save_layers(stream.run, stream.attempt, batch.layers)
    if batch.skips:
        control.notes.add_skips(stream.run, batch.skips)
    control.notes.add_gaps(stream.number, batch.gaps)
    for call, parts in zip(batch.calls, accepted.calls, strict=True):
        facts = (call.number, call.label, call.reason, call.score)
        packed = msgpack.packb(to_columns(parts))
        control.notes.add_call(CallRow(None, stream.run, stream.number, *facts, packed))
