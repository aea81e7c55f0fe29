"""A group of batches on its way into both stores, with the answers that wait for it.

The control store commits first, and remembers the last batch that it noted. The records go
second, with the watermark that decides what is acknowledged. After a crash between the two, the
client resends, and only the records are added.
"""

import json
from dataclasses import dataclass, field

import msgpack
import msgspec
import numpy as np

from layerwatch_proto.columns import to_columns
from layerwatch_proto.masking import masked_text
from layerwatch_proto.messages import Gap
from layerwatch_proto.parts import Parts, joined
from layerwatch_server._ingest.held_replies import HeldReply, Reply
from layerwatch_server._ingest.session import AcceptedBatch, Session
from layerwatch_server._store import arrow
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.losses import note_stand_in
from layerwatch_server._store.position import Position
from layerwatch_server._store.record_reader import NO_END
from layerwatch_server._store.records import (
    ORIGIN,
    StoredParts,
    StoredSketches,
    Watermark,
)
from layerwatch_server._store.rows import CallRow


@dataclass
class CommitGroup:
    """The batches that are committed together, and the replies that wait for that.

    The ingest thread fills it, and then hands it to the writer thread.
    """

    replies: list[Reply] = field(default_factory=list)
    held: list[HeldReply] = field(default_factory=list)
    watermarks: dict[int, Watermark] = field(default_factory=dict)
    stored: list[StoredParts] = field(default_factory=list)
    sketches: list[StoredSketches] = field(default_factory=list)
    given_up: list[tuple[int, int, int]] = field(default_factory=list)
    # By run.
    first_steps: dict[int, int] = field(default_factory=dict)
    # Of the messages that brought it.
    bytes: int = 0

    def add(
        self, control: ControlStore, session: Session, accepted: AcceptedBatch, now: float
    ) -> None:
        """Call inside a transaction of the control store."""
        batch, stream, rows = accepted.batch, session.stream, accepted.stored.parts.rows
        self.watermarks[stream.number] = session.watermark
        self.first_steps.setdefault(stream.run, NO_END)
        if accepted.has_new_records:
            self.stored.append(accepted.stored)
            self.sketches.append(
                StoredSketches(stream.run, stream.number, batch.seq, accepted.details)
            )
        if not batch.early and (batch.first_seq or (batch.gaps and not len(rows))):
            last = batch.seq - bool(len(rows) or accepted.details)
            self.given_up.append((stream.number, batch.first_seq or batch.seq, last))
        if (taken := batch.first_taken) is not None:
            stream.first_taken = (
                taken if stream.first_taken is None else min(stream.first_taken, taken)
            )
        gaps = [] if batch.early else _settle_losses(control, session, accepted)
        if len(rows):
            steps = rows["step"].copy()
            first, last = int(steps.min()), int(steps.max())
            self.first_steps[stream.run] = min(self.first_steps[stream.run], first)
            stream.last_step = max(stream.last_step or 0, last)
            stream.first_step = (
                first if stream.first_step is None else min(stream.first_step, first)
            )
            stream.own_recorded = max(stream.own_recorded or 0.0, float(rows["time"].max()))
        # The notes and the alerts take batches in their turn alone.
        if not batch.early:
            if batch.seq > stream.seq:
                if len(rows):
                    control.batches.add(stream.number, batch.seq, first, last, len(rows))
                control.notes.add_gaps(stream.number, gaps)
                _note(control, session, accepted)
            session.alerts.evaluate(batch, accepted.stored, accepted.details, now)

    def append_to(self, stores: Stores, position: Position | None = None) -> int:
        """Says how many parts it stored. `position` is the control store's, after its commit."""
        parts = Parts.concatenate([each.parts for each in self.stored])
        origins = [np.zeros(0, ORIGIN), *(each.origins for each in self.stored)]
        stored = StoredParts(parts, joined(origins, ORIGIN))
        tables = arrow.to_tables(stored, self.sketches)
        with stores.rollups.changing(self.first_steps):
            stores.records.append(tables, self.watermarks, position, self.given_up)
        return len(parts)


def _settle_losses(control: ControlStore, session: Session, accepted: AcceptedBatch) -> list[Gap]:
    """A batch may bring back what the record store has lost, or give it up. Says its own gaps."""
    batch, stream = accepted.batch, session.stream
    if batch.first_seq is not None:
        step = stream.start_step if stream.last_step is None else stream.last_step + 1
        return note_stand_in(control, stream.number, (batch.first_seq, batch.seq), batch.gaps, step)
    if batch.seq <= stream.seq:
        if batch.gaps and not len(accepted.stored.parts):
            control.batches.give_up_one(stream.number, batch.seq)
        control.batches.note_resent(stream.number, batch.seq)
    return batch.gaps


def _note(control: ControlStore, session: Session, accepted: AcceptedBatch) -> None:
    batch, stream, rows = accepted.batch, session.stream, accepted.stored.parts.rows
    stream.seq = batch.seq
    for series in session.catalogue.skipped_step_series():
        stream.skipped_steps += int((rows["series"] == series).sum())
    if batch.step is not None:
        stream.last_step = max(stream.last_step or 0, batch.step)
    if batch.end is not None:
        stream.outcome, stream.detail = batch.end.outcome, masked_text(batch.end.detail)
    if batch.cost is not None:
        stream.cost = msgspec.json.encode(batch.cost).decode()
    if batch.layers:
        control.structure.save_layers(stream.run, stream.attempt, batch.layers)
    if batch.links:
        links = {f"{name}_run": masked_text(link) for name, link in batch.links.items()}
        stream.environment = json.dumps(json.loads(stream.environment) | links)
        control.runs.save_environment(stream)
    if batch.skips:
        control.notes.add_skips(stream.run, batch.skips)
    for call, parts in zip(batch.calls, accepted.calls, strict=True):
        facts = (call.number, call.label, call.reason, call.score, int(parts.rows["step"][0]))
        packed = msgpack.packb(to_columns(parts))
        control.notes.add_call(CallRow(None, stream.run, stream.number, *facts, packed))
