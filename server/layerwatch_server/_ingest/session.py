"""What the server remembers about a connected stream."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from layerwatch_proto import limits, sketches
from layerwatch_proto.columns import from_columns
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Batch, Declare, RefusalCode, Series, Sketch
from layerwatch_proto.parts import Array, Parts
from layerwatch_server._alerting.engine import StreamAlerts
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._store.records import ORIGIN, StoredParts
from layerwatch_server._store.rows import SeriesName, StreamRow

_DECLARED = np.dtype(
    [("number", "<u4"), ("shard", "<i4"), ("shards", "<i4"), ("may_be_split", "?")], align=True
)


@dataclass(frozen=True)
class Accepted:
    """A checked batch, with its series renumbered as the run's."""

    session: "Session"
    batch: Batch
    stored: StoredParts
    calls: list[Parts]
    sketches: list[Sketch]


class Session:
    def __init__(
        self,
        stream: StreamRow,
        catalogue: Catalogue,
        alerts: StreamAlerts,
        stored_seq: int,
        opened: float,
    ) -> None:
        self.stream = stream
        self.catalogue = catalogue
        self.alerts = alerts
        self.accepted_seq = stored_seq
        self.opened = opened
        # Where answers go. It changes when the client reconnects.
        self.peer = b""
        self.declared: Array = np.zeros(0, _DECLARED)
        self._was_declaring_refused = False

    def declare(self, message: Declare) -> None:
        known = len(self.declared)
        if message.first > known:
            raise ProtocolError("out_of_order", f"series {known} must be declared next")
        try:
            self._add(message.series[known - message.first :])
        except ProtocolError:
            self._was_declaring_refused = True
            raise

    def _add(self, new: list[Series]) -> None:
        known = len(self.declared)
        if known + len(new) > limits.SERIES_PER_RUN:
            raise ProtocolError(
                "over_limit", f"a stream has at most {limits.SERIES_PER_RUN} series"
            )
        numbers = self.catalogue.number(
            [SeriesName(s.phase, s.layer, s.kind, s.tensor) for s in new]
        )
        rows = [(n, s.shard, s.shards, s.may_be_split) for n, s in zip(numbers, new, strict=True)]
        self.declared = np.concatenate([self.declared, np.array(rows, _DECLARED)], dtype=_DECLARED)

    def accept(self, batch: Batch) -> Accepted | None:
        """None for a batch that has been accepted before."""
        if batch.seq <= self.accepted_seq:
            return None
        if batch.seq > self.accepted_seq + 1:
            raise ProtocolError("out_of_order", f"batch {self.accepted_seq + 1} must come next")
        parts, declared = self._renumbered(batch.parts)
        calls = [self._renumbered(call.parts)[0] for call in batch.calls]
        if not all(map(len, calls)):
            raise ProtocolError("malformed", "a call has no parts")
        sketched = list(map(self._renumbered_sketch, batch.sketches))
        self.catalogue.describe(batch.layers)
        origins = np.zeros(len(parts), ORIGIN)
        origins["run"], origins["stream"] = self.stream.run, self.stream.number
        origins["seq"] = batch.seq
        for name in ("shard", "shards", "may_be_split"):
            origins[name] = declared[name]
        self.accepted_seq = batch.seq
        return Accepted(self, batch, StoredParts(parts, origins), calls, sketched)

    def _renumbered(self, columns: dict[str, bytes]) -> tuple[Parts, Array]:
        parts = from_columns(columns)
        series = parts.rows["series"]
        if len(series):
            self._require_declared(int(series.max()))
        declared = self.declared.take(series)
        parts.rows["series"] = declared["number"]
        return parts, declared

    def _renumbered_sketch(self, sketch: Sketch) -> Sketch:
        sketches.check(sketch)
        self._require_declared(sketch.series)
        return replace(sketch, series=int(self.declared["number"][sketch.series]))

    def _require_declared(self, series: int) -> None:
        if series >= len(self.declared):
            # The declaration may have been lost, which a new greeting mends, unless it was refused.
            code: RefusalCode = "over_limit" if self._was_declaring_refused else "out_of_order"
            raise ProtocolError(code, f"series {series} has not been declared")
